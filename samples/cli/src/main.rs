// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The `ferro` command. `scripts/ferro` starts it inside the Debian root, as process 1 of its own
//! pid namespace: when it ends, however it ends, so does everything that it started.

#![forbid(unsafe_code)]

mod bench;
mod build;
mod cluster;
mod commands;
mod masks;
mod options;
mod paths;
mod suites;
mod traffic;

use options::Request;
use std::process::ExitCode;

/// The status for Ferro's own failures, as with `env` and `timeout`.
const FAILED: u8 = 125;

fn dispatch() -> anyhow::Result<u8> {
    match Request::parse(lexopt::Parser::from_env())? {
        Request::Help => {
            print!("{}", options::usage());
            Ok(0)
        }
        Request::Build(kernel) => build::everything(kernel).map(|()| 0),
        Request::Run(options, argv) => commands::run::run(&options, argv),
        Request::Fault(socket, orders) => commands::fault::fault(&socket, &orders).map(|()| 0),
        Request::Demo => commands::demo::demo().map(|()| 0),
        Request::Bench(plan) => commands::bench::bench(&plan).map(|()| 0),
        Request::Package(wanted) => commands::package::package(&wanted).map(|()| 0),
        Request::Test(selection) => commands::test::test(&selection),
        Request::Shell(options) => commands::run::shell(&options),
    }
}

fn main() -> ExitCode {
    ExitCode::from(dispatch().unwrap_or_else(|error| {
        eprintln!("ferro: {error:#}");
        FAILED
    }))
}
