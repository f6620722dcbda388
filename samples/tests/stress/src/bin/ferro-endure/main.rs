// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One end of checked traffic between two guests, for the `endurance` suite.
//!
//! Each line of input is a number of connections to create, use and destroy, and both ends must be
//! given the same. The reply is a line of totals. Between lines the program holds no queue and no
//! region. The line `heap` gets the bytes that malloc has handed out, and the size of its arena.

mod mixed;
mod peer;
mod rounds;
mod session;

use anyhow::{bail, Context as _, Result};
use clap::{Parser, ValueEnum};
use ferro_verbs::{pattern, Memory};
use std::{io, net::SocketAddr, time::Duration};

/// Only turns a hang into an error.
const TIMEOUT: Duration = Duration::from_secs(120);

/// Make as many connections as each line of input says, and check their data
#[derive(Parser)]
struct Args {
    workload: WorkloadName,
    side: Side,
    /// The server's ADDRESS:PORT
    server: SocketAddr,
    /// The same on both sides
    seed: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum WorkloadName {
    /// Random requests on every transport, which faults may fail
    Mixed,
    /// One message each way on each rdma_cm connection
    Rounds,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Side {
    Server,
    Client,
}

trait Workload {
    /// Creates, uses and destroys one connection. Both ends have the same seed for it.
    fn connection(&mut self, seed: u64) -> Result<()>;

    /// Pairs of a name and a count, as in `rounds=3`.
    fn totals(&self) -> String;
}

fn check_contents(memory: &Memory, expected: &[u8]) -> Result<()> {
    let difference = pattern::difference(&memory.to_vec(), expected);
    difference.map_or(Ok(()), |difference| bail!("wrong data: {difference}"))
}

fn print_heap() {
    // SAFETY: `mallinfo2` takes no arguments, and reads malloc's statistics under its locks.
    let heap = unsafe { libc::mallinfo2() };
    println!("{} {}", heap.uordblks, heap.arena);
}

fn serve(mut workload: impl Workload, seed: u64) -> Result<()> {
    let (mut numbers, mut seeds) = (0u64.., pattern::Random(seed));
    for line in io::stdin().lines() {
        let line = line?;
        if line == "heap" {
            print_heap();
            continue;
        }
        let count = line.parse().context("expected a number of connections")?;
        for number in numbers.by_ref().take(count) {
            (workload.connection(seeds.word())).with_context(|| format!("connection {number}"))?;
        }
        println!("{}", workload.totals());
    }
    Ok(())
}

fn main() -> Result<()> {
    let args = Args::parse();
    match args.workload {
        WorkloadName::Mixed => serve(mixed::Mixed::new(args.side, args.server)?, args.seed),
        WorkloadName::Rounds => serve(rounds::Rounds::new(args.side, args.server)?, args.seed),
    }
}
