// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Changes the faults from inside a guest, over a serial port that leads to the emulator.

use anyhow::{ensure, Result};
use ferro_cli::control::{GuestPort, Order};
use std::process::ExitCode;

const USAGE: &str = "\
Usage: ferro-fault [--clear] [--seed N] [--faults FILE] [--report] [--objects] [SPEC...]

Changes the faults of the running cluster, as in: ferro-fault link-down node=1 time=2s

  --clear        first end every fault, and bring the links back up
  --seed N       the seed of the faults from now on
  --faults FILE  add those of a plan
  --report       print what each fault has done
  --objects      print how many objects of each kind each adapter holds";

fn run() -> Result<()> {
    let Some((orders, socket)) = Order::parse(lexopt::Parser::from_env())? else {
        println!("{USAGE}");
        return Ok(());
    };
    ensure!(
        socket.is_none(),
        "--control is for the host; a guest needs none"
    );
    print!("{}", GuestPort::open()?.ask(&orders)?);
    Ok(())
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("ferro-fault: {error:#}");
            ExitCode::FAILURE
        }
    }
}
