// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The test suites, one a file.

mod abi;
mod bypass;
mod capture;
mod clients;
mod cm;
mod conformance;
mod explain;
mod faults;
mod host;
mod hpc;
mod kbuild;
mod kunit;
mod lint;
mod mask;
mod pyverbs;
mod reload;
mod run;
mod service;
mod storage;
mod subnet;
mod tap;
mod transports;

use crate::commands::test::{Lane, Suite};
use anyhow::{ensure, Context, Result};
use std::process::{Command, Stdio};

macro_rules! suites {
    ($($lane:ident: $($name:ident)+;)+) => {
        &[$($(Suite { name: stringify!($name), lane: Lane::$lane, cases: $name::cases },)+)+]
    };
}

/// Neighbours that want the same cluster share one boot. The debug kernel is needed last, since
/// from an empty cache it is still being built.
pub const SUITES: &[Suite] = suites! {
    First: run bypass transports clients mask abi subnet hpc cm explain faults capture storage;
    Second: host kbuild conformance pyverbs lint kunit reload;
};

/// Runs a command in the root that must succeed, and returns its stdout.
fn output_of(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {command:?}"))?;
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|data| String::from_utf8_lossy(data));
    ensure!(
        output.status.success(),
        "{command:?}: {}\n{stdout}{stderr}",
        output.status
    );
    Ok(stdout.into_owned())
}
