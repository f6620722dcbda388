// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Seeded random verbs, legal and illegal, from several threads on one context. A model predicts
//! each refusal, state, completion and byte.
//!
//! Each thread has objects of its own, and all of them use one PD, CQ, SRQ and two regions too.
//! A seed fixes what each thread tries, but not how the threads interleave.

mod keys;
mod memory;
mod posting;
mod qps;
mod queues;
mod shared;
mod transport;
mod worker;

use anyhow::{ensure, Context as _, Result};
use clap::Parser;
use ferro_stress::resources::ResourceCounter;
use ferro_verbs::Context;
use shared::SharedOwner;
use std::{fs, process, thread};
use worker::{Tally, Worker};

/// Runs seeded random verbs from several threads, and compares each result with a model.
#[derive(Parser)]
#[command(name = "ferro-model")]
struct Args {
    seed: u64,
    #[arg(value_parser = clap::value_parser!(u64).range(1..=8))]
    threads: u64,
    /// How often to start the threads afresh and check for leaks
    rounds: u64,
    /// Steps of each thread in a round
    steps: u64,
}

/// Allowed growth of the process, for malloc's arenas, which settle only after a few rounds.
const SLACK_KIB: u64 = 4096;

fn main() -> Result<()> {
    let Args {
        seed,
        threads,
        rounds,
        steps,
    } = Args::parse();
    let context = Context::open(None)?;
    let (mut seeds, mut tally) = (fastrand::Rng::with_seed(seed), Tally::new());
    let resources = ResourceCounter::new()?;
    let (before, mut first_size) = (resources.snapshot()?, None);
    for number in 0..rounds {
        let name = format!("seed {seed}, round {number}");
        let thread_seeds = Vec::from_iter((0..threads).map(|_| seeds.u64(..)));
        for (what, count) in round(&context, &name, &thread_seeds, steps).context(name)? {
            *tally.entry(what).or_default() += count;
        }
        resources.snapshot()?.must_equal(&before)?;
        let size = resident_kibibytes()?;
        let first = *first_size.get_or_insert(size);
        ensure!(size <= first + SLACK_KIB, "grew from {first} to {size} KiB");
    }
    for (what, count) in tally {
        println!("{count} {what}");
    }
    Ok(())
}

fn round(context: &Context, name: &str, seeds: &[u64], steps: u64) -> Result<Vec<(String, u64)>> {
    let owner = SharedOwner::new(context, seeds.len())?;
    let shared = &owner.shared;
    let tallies = thread::scope(|scope| {
        let start = |(index, &seed)| {
            scope.spawn(move || {
                let work = || Worker::new(shared, index, seed)?.run(steps);
                // The other threads may be waiting for this one.
                let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
                let outcome = outcome.unwrap_or_else(|_| Err(anyhow::anyhow!("it panicked")));
                outcome.unwrap_or_else(|error| {
                    eprintln!("{name}, thread {index}: {error:#}");
                    process::exit(1)
                })
            })
        };
        let threads = Vec::from_iter(seeds.iter().enumerate().map(start));
        Vec::from_iter(
            threads
                .into_iter()
                .flat_map(|thread| thread.join().unwrap()),
        )
    });
    owner.check()?;
    Ok(tallies)
}

fn resident_kibibytes() -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find(|line| line.starts_with("VmRSS"));
    let value = line.and_then(|line| line.split_whitespace().nth(1));
    Ok(value.context("no VmRSS")?.parse()?)
}
