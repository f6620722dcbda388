// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Takes things away from under traffic, or carries the traffic while something else does.

mod disk;
mod flood;
mod load;
mod memory;
mod orders;
mod processes;
mod stream;

use anyhow::{bail, ensure, Context as _, Result};
use ferro_verbs::{pattern, Memory};
use std::time::{Duration, Instant};
use std::{env, thread};

const USAGE: &str = "usage: ferro-teardown load | within SEED ORDERS";

/// Only turns a hang into a message.
const PATIENCE: Duration = Duration::from_secs(200);
const PAUSE: Duration = Duration::from_millis(2);
const POISON: u8 = 0x6b;

/// Repeats `look` until it finds something.
fn until<T>(what: &str, mut look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(found) = look()? {
            return Ok(found);
        }
        ensure!(start.elapsed() < PATIENCE, "waited in vain for {what}");
        thread::sleep(PAUSE);
    }
}

fn holds(memory: &Memory, expected: &[u8]) -> Result<()> {
    let difference = pattern::difference(&memory.to_vec(), expected);
    difference.map_or(Ok(()), |difference| bail!(difference))
}

/// Memory that the device must no longer write to.
struct Poisoned(Memory);

impl Poisoned {
    fn new(memory: &Memory) -> Self {
        memory.write(0, &vec![POISON; memory.size()]);
        Self(memory.clone())
    }

    fn check(&self) -> Result<()> {
        holds(&self.0, &vec![POISON; self.0.size()]).context("the device wrote where it may not")
    }
}

/// Everything that a program can do to itself.
fn within(seed: u64, orders: usize) -> Result<()> {
    let mut flood = flood::Flood::new(ferro_verbs::QpType::RC)?;
    let mut blind = flood::Flood::new(ferro_verbs::QpType::UC)?;
    let step = |name: &'static str, result: Result<()>| {
        result.context(name).map(|()| println!("{name}: ok"))
    };
    step("deregister", memory::deregister(&mut flood, &mut blind))?;
    step("unmap", memory::unmap(&mut flood))?;
    step("fork", processes::fork(&mut flood))?;
    step("kill", processes::kill(&mut blind))?;
    step("orphan", processes::orphan(&mut flood))?;
    step("orders", orders::run(&mut flood, seed, orders))
}

fn main() -> Result<()> {
    // Otherwise libibverbs reports EIO for destroying what the kernel has already taken away.
    env::set_var("RDMAV_ALLOW_DISASSOC_DESTROY", "1");
    let arguments = Vec::from_iter(env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["load"] => load::serve(),
        ["within", seed, orders] => {
            within(seed.parse().context(USAGE)?, orders.parse().context(USAGE)?)
        }
        _ => bail!(USAGE),
    }
}
