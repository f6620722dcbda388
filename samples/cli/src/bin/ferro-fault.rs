// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Changes the faults from inside a guest, over a serial port that leads to the emulator.

use anyhow::{ensure, Context, Result};
use ferro_cli::control::{self, Order};
use rustix::fs::{flock, FlockOperation};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

const USAGE: &str = "\
Usage: ferro-fault [--clear] [--seed N] [--faults FILE] [--report] [SPEC...]

Changes the faults of the running cluster, as in: ferro-fault link-down node=1 time=2s

  --clear        first end every fault, and bring the links back up
  --seed N       the seed of the faults from now on
  --faults FILE  add those of a plan
  --report       print what each fault has done";

fn port() -> Result<PathBuf> {
    let mut ports = fs::read_dir("/sys/class/virtio-ports")?.map_while(Result::ok);
    let ours = ports.find(|port| {
        fs::read_to_string(port.path().join("name")).is_ok_and(|name| name.trim() == "ferro.faults")
    });
    Ok(Path::new("/dev").join(ours.context("this guest has no HCA")?.file_name()))
}

fn run() -> Result<()> {
    let Some((orders, socket)) = Order::parse(lexopt::Parser::from_env())? else {
        println!("{USAGE}");
        return Ok(());
    };
    ensure!(
        socket.is_none(),
        "--control is for the host; a guest needs none"
    );
    let request = control::request(&orders, |path| Ok(path.into()))?;
    // The port takes one process at a time.
    let turn = File::create("/run/ferro-fault.lock").context("cannot lock; run this as root")?;
    flock(&turn, FlockOperation::LockExclusive)?;
    let port = File::options().read(true).write(true).open(port()?)?;
    print!("{}", control::ask(port, &request)?);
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
