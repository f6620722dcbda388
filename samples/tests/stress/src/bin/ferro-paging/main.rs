// SPDX-License-Identifier: GPL-2.0 OR MIT

//! On-demand paging under stress.

mod changes;
mod races;
mod slot;
mod sparse;
mod stall;

use anyhow::Result;
use clap::Parser;
use ferro_stress::loopback::ALL_ACCESS;
use ferro_verbs::Access;
use std::{env, io};

/// On-demand paging under stress.
#[derive(Parser)]
#[command(name = "ferro-paging")]
enum Mode {
    /// Check traffic while threads take its pages in every way. The guest must have swap, and be
    /// short of memory
    Races {
        seed: u64,
        /// How often at least each thread does so
        rounds: u32,
    },
    /// Register 64 GiB, write to scattered pages and discard them. Each step prints a line and
    /// waits for one
    Sparse { pages: usize },
    /// Print a line once a QP is stuck in a page fault, and another once the device is lost. Then
    /// let the fault end
    Stall,
    /// Print a line once this many QPs have a fault that is stuck, and wait for one. Then every
    /// request must complete
    Flood { qps: usize },
}

const ON_DEMAND: Access = ALL_ACCESS.union(Access::ON_DEMAND);

/// Reports a step, and waits until the test has looked at it.
fn pause(step: &str) -> Result<()> {
    println!("{step}");
    Ok(io::stdin().read_line(&mut String::new()).map(drop)?)
}

fn main() -> Result<()> {
    // Otherwise destroying an object of a removed device fails with EIO.
    env::set_var("RDMAV_ALLOW_DISASSOC_DESTROY", "1");
    match Mode::parse() {
        Mode::Races { seed, rounds } => races::run(seed, rounds),
        Mode::Sparse { pages } => sparse::run(pages),
        Mode::Stall => stall::run(),
        Mode::Flood { qps } => stall::flood(qps),
    }
}
