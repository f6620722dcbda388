// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Destroys resources under traffic, or supplies the traffic while a test removes the device.

mod destroy_order;
mod disk;
mod flood;
mod load;
mod memory;
mod processes;
mod stream;

use anyhow::{bail, ensure, Context as _, Result};
use clap::Parser;
use ferro_verbs::{pattern, Memory};
use std::time::{Duration, Instant};
use std::{env, thread};

/// Destroys resources under traffic, or supplies the traffic while a test removes the device.
#[derive(Parser)]
#[command(name = "ferro-teardown")]
enum Mode {
    /// Keep an RC stream and an NVMe disk busy, under commands from stdin
    Load,
    /// Deregister, unmap, fork, kill and destroy under this program's own traffic
    Within {
        seed: u64,
        /// How many of the 720 orders of destroying the objects to try
        orders: usize,
    },
}

/// Long enough for any healthy run; it turns a hang into an error message.
const TIME_LIMIT: Duration = Duration::from_secs(200);
const PAUSE: Duration = Duration::from_millis(2);
const POISON: u8 = 0x6b;

/// Calls `probe` until it returns a value, for at most [`TIME_LIMIT`].
fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(found) = probe()? {
            return Ok(found);
        }
        ensure!(start.elapsed() < TIME_LIMIT, "waited in vain for {what}");
        thread::sleep(PAUSE);
    }
}

fn ensure_contents(memory: &Memory, expected: &[u8]) -> Result<()> {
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
        ensure_contents(&self.0, &vec![POISON; self.0.size()])
            .context("the device wrote where it may not")
    }
}

/// The teardowns that a program can cause by itself.
fn within(seed: u64, orders: usize) -> Result<()> {
    let mut flood = flood::Flood::new(ferro_verbs::QpType::RC)?;
    let mut uc_flood = flood::Flood::new(ferro_verbs::QpType::UC)?;
    let step = |name: &'static str, result: Result<()>| {
        result.context(name).map(|()| println!("{name}: ok"))
    };
    step("deregister", memory::deregister(&mut flood, &mut uc_flood))?;
    step("unmap", memory::unmap(&mut flood))?;
    step("fork", processes::fork(&mut flood))?;
    step("kill", processes::kill(&mut uc_flood))?;
    step("orphan", processes::orphan(&mut flood))?;
    step("orders", destroy_order::run(&mut flood, seed, orders))
}

fn main() -> Result<()> {
    // Otherwise destroying an object of a removed device fails with EIO.
    env::set_var("RDMAV_ALLOW_DISASSOC_DESTROY", "1");
    match Mode::parse() {
        Mode::Load => load::serve(),
        Mode::Within { seed, orders } => within(seed, orders),
    }
}
