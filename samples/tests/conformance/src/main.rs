// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Tests an RDMA device through public libibverbs, and reports in TAP.

mod areas;
mod control;
mod link;
mod rig;
mod runner;

use ferro_verbs::Context;
use lexopt::prelude::*;
use runner::{FATAL_AREA, SLOW_AREA};
use std::{
    num::NonZeroU16,
    process::{self, ExitCode},
    sync::atomic::Ordering,
};

const USAGE: &str = "\
Usage: ferro-conformance [--device NAME] [--deadline SECONDS] [--all | --list] [FILTER...]

Tests an RDMA device through libibverbs, and reports in TAP.

  -d, --device NAME   the device to test (default: the first)
  --deadline SECONDS  how long to wait for a completion or an event (default: 30)
  -a, --all           also run the tests that otherwise need a FILTER: capacity::, which is slow,
                      and fatal::, which resets the device under every other user, OpenSM included
  -l, --list          print the tests' names instead of running them
  FILTER              run only the tests whose names contain one of these";

#[derive(Default)]
struct Args {
    device: Option<String>,
    all: bool,
    list: bool,
    filters: Vec<String>,
}

impl Args {
    fn parse() -> Result<Self, lexopt::Error> {
        let mut args = Self::default();
        let mut parser = lexopt::Parser::from_env();
        while let Some(argument) = parser.next()? {
            match argument {
                Short('d') | Long("device") => args.device = Some(parser.value()?.string()?),
                Long("deadline") => {
                    let seconds: NonZeroU16 = parser.value()?.parse()?;
                    rig::DEADLINE_SECONDS.store(seconds.get().into(), Ordering::Relaxed);
                }
                Short('a') | Long("all") => args.all = true,
                Short('l') | Long("list") => args.list = true,
                Short('h') | Long("help") => {
                    println!("{USAGE}");
                    process::exit(0);
                }
                Value(filter) => args.filters.push(filter.string()?),
                _ => return Err(argument.unexpected()),
            }
        }
        Ok(args)
    }
}

fn main() -> ExitCode {
    let args = Args::parse().unwrap_or_else(|error| {
        eprintln!("{error}\n\n{USAGE}");
        process::exit(2);
    });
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
