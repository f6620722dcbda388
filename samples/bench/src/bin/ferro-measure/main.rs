// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Measures what perftest cannot: many queue pairs, kinds of region, the control path. It runs on any
//! device, with both ends of each connection in this one thread.

#![forbid(unsafe_code)]

mod control;
mod device;
mod memory;
mod scale;

use clap::{Parser, Subcommand};
use std::num::NonZeroUsize;

/// Print a line of name, value and unit for each result of a case
#[derive(Parser)]
struct Args {
    /// The RDMA device, such as ferro0
    device: String,
    #[command(subcommand)]
    case: Case,
}

#[derive(Subcommand)]
enum Case {
    /// Latency alone, and beside COUNT connected idle QPs
    IdleQps {
        #[arg(default_value = "10000")]
        count: NonZeroUsize,
    },
    /// Bandwidth of one QP, and of COUNT at once
    ActiveQps {
        #[arg(default_value = "1000")]
        count: NonZeroUsize,
    },
    /// Time for a small write while another QP moves 1 GiB messages
    BehindBulk,
    /// Bandwidth of 1 MiB writes with each kind of region
    Regions { ordering: memory::Ordering },
    /// Time for a small write with ODP, with and without a page fault
    PageFaults,
    /// Time to allocate and free each of COUNT PDs
    Pd { count: NonZeroUsize },
    /// Time to create, connect and destroy each of COUNT QPs
    Qp { count: NonZeroUsize },
    /// Time to register and deregister each of COUNT regions
    Register {
        bytes: NonZeroUsize,
        #[arg(default_value = "1")]
        count: NonZeroUsize,
    },
    /// Keep COUNT connected QPs until the input ends
    Hold { count: NonZeroUsize },
}

fn report(name: &str, value: f64, unit: &str) {
    println!("{name}\t{value:.3}\t{unit}");
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let device = device::Device::open(&args.device)?;
    match args.case {
        Case::IdleQps { count } => scale::idle_qps(&device, count.get()),
        Case::ActiveQps { count } => scale::active_qps(&device, count.get()),
        Case::BehindBulk => scale::behind_bulk(&device),
        Case::Regions { ordering } => memory::regions(&device, ordering),
        Case::PageFaults => memory::page_faults(&device),
        Case::Pd { count } => control::domains(&device, count.get()),
        Case::Qp { count } => control::queue_pairs(&device, count.get()),
        Case::Register { bytes, count } => control::regions(&device, bytes.get(), count.get()),
        Case::Hold { count } => scale::hold(&device, count.get()),
    }
}
