// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Changes the faults from inside a guest, over a serial port that leads to the emulator.

use anyhow::Result;
use clap::Parser;
use ferro_control::{
    args::{parse_or_exit, FaultCommandArgs},
    GuestPort,
};
use std::process::ExitCode;

/// Change the faults of the running cluster
#[derive(Parser)]
#[command(name = "ferro-fault", args_override_self = true)]
struct Options {
    #[command(flatten)]
    command: FaultCommandArgs,
}

fn run(options: Options) -> Result<()> {
    let requests = options.command.requests()?;
    let port = GuestPort::open()?;
    for request in &requests {
        print!("{}", port.ask(request)?);
    }
    Ok(())
}

fn main() -> ExitCode {
    match run(parse_or_exit(1)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("ferro-fault: {error:#}");
            ExitCode::FAILURE
        }
    }
}
