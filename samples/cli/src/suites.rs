// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The test suites, one a file.

mod abi;
mod bypass;
mod capture;
pub mod checked;
mod clients;
mod clock;
mod cm;
mod conformance;
mod endurance;
mod explain;
mod faults;
mod fuzz;
mod host;
mod hpc;
mod injection;
mod kbuild;
mod kunit;
mod lint;
mod mask;
mod model;
mod packages;
mod pyverbs;
mod reboot;
mod reload;
mod run;
mod service;
mod setup;
mod storage;
mod subnet;
mod tap;
mod teardown;
mod transports;
mod unprivileged;

use crate::commands::test::Suite;
use anyhow::{ensure, Context, Result};
use std::process::{Command, Stdio};

macro_rules! groups {
    ($cases:ident: $($($name:ident)+;)+) => {
        &[$(&[$(Suite { name: stringify!($name), cases: $name::$cases }),+]),+]
    };
}

/// A group's suites run in order, and neighbours that want the same cluster share one boot. The
/// long groups come first, so that the lanes end together.
pub const GROUPS: &[&[Suite]] = groups! {
    cases:
    lint host kbuild;
    reload model unprivileged injection storage reboot teardown;
    subnet hpc cm endurance;
    pyverbs;
    conformance kunit;
    transports bypass clients clock mask abi;
    explain faults capture;
    run;
    packages setup;
};

/// The long forms.
pub const SOAK_GROUPS: &[&[Suite]] = groups! {
    soak:
    fuzz;
    endurance;
    teardown reboot;
    reload unprivileged injection model;
    conformance;
    packages;
    setup;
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
