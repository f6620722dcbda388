// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Seeded random verbs, legal and illegal, from several threads on one context. A model predicts
//! each refusal, state, completion and byte.
//!
//! Each thread has objects of its own, and all of them use one PD, CQ, SRQ and two regions too.
//! A seed fixes what each thread tries, but not how the threads interleave.

mod common;
mod keys;
mod links;
mod memory;
mod posting;
mod queues;
mod transport;
mod worker;

use anyhow::{ensure, Context as _, Result};
use common::Hosted;
use ferro_stress::census::Census;
use ferro_verbs::Context;
use lexopt::prelude::*;
use std::{fs, process, thread};
use worker::{Tally, Worker};

const USAGE: &str = "usage: ferro-model SEED THREADS ROUNDS STEPS";
/// For the allocator's arenas, which settle only after a few rounds.
const SLACK_KIB: u64 = 4096;

fn main() -> Result<()> {
    let mut parser = lexopt::Parser::from_env();
    let mut number = || -> Result<u64> { Ok(parser.value().context(USAGE)?.parse()?) };
    let (seed, threads, rounds, steps) = (number()?, number()?, number()?, number()?);
    ensure!((1..=8).contains(&threads), "THREADS is from 1 to 8");
    let context = Context::open(None)?;
    let (mut seeds, mut tally) = (fastrand::Rng::with_seed(seed), Tally::new());
    let census = Census::new()?;
    let (before, mut first_size) = (census.take()?, None);
    for number in 0..rounds {
        let name = format!("seed {seed}, round {number}");
        let thread_seeds = Vec::from_iter((0..threads).map(|_| seeds.u64(..)));
        for (what, count) in round(&context, &name, &thread_seeds, steps).context(name)? {
            *tally.entry(what).or_default() += count;
        }
        census.take()?.must_equal(&before)?;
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
    let hosted = Hosted::new(context, seeds.len())?;
    let common = &hosted.common;
    let tallies = thread::scope(|scope| {
        let start = |(index, &seed)| {
            scope.spawn(move || {
                let work = || Worker::new(common, index, seed)?.run(steps);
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
    hosted.check()?;
    Ok(tallies)
}

fn resident_kibibytes() -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find(|line| line.starts_with("VmRSS"));
    let value = line.and_then(|line| line.split_whitespace().nth(1));
    Ok(value.context("no VmRSS")?.parse()?)
}
