// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Checked traffic between two guests, for as long as anyone asks.
//!
//! Each line of input is a number of connections to make, use and destroy, and both ends must be
//! given the same. The answer is a line of totals. Until the next the program holds no queue and
//! no region, so that its memory can be compared with what it had before.

mod mixed;
mod partner;
mod rounds;
mod session;

use anyhow::{bail, Context as _, Result};
use ferro_verbs::{pattern, Memory};
use std::net::SocketAddr;
use std::time::Duration;
use std::{env, io};

const USAGE: &str = "usage: ferro-endure mixed|rounds server|client SERVER_ADDRESS:PORT SEED";

/// Only turns a hang into a message.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Server,
    Client,
}

trait Work {
    /// Goes through the life of one connection. Both ends have the same seed for it.
    fn connection(&mut self, seed: u64) -> Result<()>;

    /// Pairs of a name and a count, as in `rounds=3`.
    fn totals(&self) -> String;
}

fn holds(memory: &Memory, expected: &[u8]) -> Result<()> {
    let difference = pattern::difference(&memory.to_vec(), expected);
    difference.map_or(Ok(()), |difference| bail!("wrong data: {difference}"))
}

fn serve(mut work: impl Work, seed: u64) -> Result<()> {
    let (mut numbers, mut seeds) = (0u64.., pattern::Random(seed));
    for line in io::stdin().lines() {
        let count = line?.parse().context("a line is a number of connections")?;
        for number in numbers.by_ref().take(count) {
            (work.connection(seeds.word())).with_context(|| format!("connection {number}"))?;
        }
        println!("{}", work.totals());
    }
    Ok(())
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(env::args().skip(1));
    let [work, side, server, seed] = &arguments[..] else {
        bail!(USAGE);
    };
    let side = match side.as_str() {
        "server" => Side::Server,
        "client" => Side::Client,
        _ => bail!(USAGE),
    };
    let server: SocketAddr = server.parse().context(USAGE)?;
    let seed = seed.parse().context(USAGE)?;
    match work.as_str() {
        "mixed" => serve(mixed::Mixed::new(side, server)?, seed),
        "rounds" => serve(rounds::Rounds::new(side, server)?, seed),
        _ => bail!(USAGE),
    }
}
