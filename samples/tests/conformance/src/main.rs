// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Tests an RDMA device through public libibverbs, and reports in TAP.

mod areas;
mod control;
mod device;
mod pair;
mod rdma_tool;
mod runner;

use clap::Parser;
use ferro_verbs::Context;
use runner::{FATAL_AREA, SLOW_AREA};
use std::{num::NonZeroU16, process::ExitCode, sync::atomic::Ordering};

/// Tests an RDMA device through libibverbs, and reports in TAP.
#[derive(Parser)]
#[command(args_override_self = true)]
struct Args {
    /// The device to test [default: the first]
    #[arg(short, long, value_name = "NAME")]
    device: Option<String>,
    /// How long to wait for a completion or an event
    #[arg(long, value_name = "SECONDS", default_value = "30")]
    deadline: NonZeroU16,
    /// Also run the tests that otherwise need a FILTER: capacity::, which is slow, and fatal::,
    /// which resets the device under every other user, OpenSM included
    #[arg(short, long)]
    all: bool,
    /// Print the tests' names instead of running them
    #[arg(short, long)]
    list: bool,
    /// Run only the tests whose names contain one of these
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
}

fn main() -> ExitCode {
    let args = Args::parse();
    device::DEADLINE_SECONDS.store(args.deadline.get().into(), Ordering::Relaxed);
    let mut tests = areas::all();
    let matches_none = |filter: &&String| !tests.iter().any(|test| test.name.contains(*filter));
    if let Some(filter) = args.filters.iter().find(matches_none) {
        eprintln!("no test's name contains {filter:?}; --list shows them all");
        return ExitCode::from(2);
    }
    if !args.filters.is_empty() {
        tests.retain(|test| args.filters.iter().any(|filter| test.name.contains(filter)));
    }
    if args.list {
        let names: String = tests.iter().map(|test| test.name.clone() + "\n").collect();
        print!("{names}");
        return ExitCode::SUCCESS;
    }

    if args.filters.is_empty() && !args.all {
        tests.retain(|test| !test.is_slow() && !test.name.starts_with(FATAL_AREA));
        println!("# only with --all or a filter: {SLOW_AREA} takes minutes, {FATAL_AREA} resets the device");
    }

    // This also loads the providers once, for all the tests' processes.
    match Context::open(args.device.as_deref()).map(|context| context.name()) {
        Ok(device) if runner::run(&device, &tests) => ExitCode::SUCCESS,
        Ok(_) => ExitCode::FAILURE,
        Err(error) => {
            println!("Bail out! {error}");
            ExitCode::FAILURE
        }
    }
}
