// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The test suites, one a file.

mod bypass;
mod clients;
mod cm;
mod conformance;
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

use crate::commands::test::Suite;
use anyhow::{ensure, Context, Result};
use std::process::{Command, Stdio};

/// Neighbours that want the same cluster share one boot. The debug kernel is needed last, since
/// from an empty cache it is still being built.
pub const SUITES: [Suite; 16] = [
    Suite {
        name: "host",
        cases: host::cases,
    },
    Suite {
        name: "kbuild",
        cases: kbuild::cases,
    },
    Suite {
        name: "run",
        cases: run::cases,
    },
    Suite {
        name: "bypass",
        cases: bypass::cases,
    },
    Suite {
        name: "transports",
        cases: transports::cases,
    },
    Suite {
        name: "clients",
        cases: clients::cases,
    },
    Suite {
        name: "mask",
        cases: mask::cases,
    },
    Suite {
        name: "conformance",
        cases: conformance::cases,
    },
    Suite {
        name: "pyverbs",
        cases: pyverbs::cases,
    },
    Suite {
        name: "subnet",
        cases: subnet::cases,
    },
    Suite {
        name: "lint",
        cases: lint::cases,
    },
    Suite {
        name: "hpc",
        cases: hpc::cases,
    },
    Suite {
        name: "cm",
        cases: cm::cases,
    },
    Suite {
        name: "storage",
        cases: storage::cases,
    },
    Suite {
        name: "kunit",
        cases: kunit::cases,
    },
    Suite {
        name: "reload",
        cases: reload::cases,
    },
];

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
