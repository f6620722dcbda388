// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The tests of `samples/tests/conformance`, on the stock kernel.

use crate::harness::{Harness, Outcome};
use crate::support::{output_of, static_subnet, tap};
use anyhow::{ensure, Result};
use ferro_cluster::{build, runtime, Config};
use std::process::Command;
use std::time::Duration;

const PROGRAM: &str = "ferro-conformance";
/// These fill the device, which takes minutes.
const SLOW_AREA: &str = "capacity::";
const FATAL_AREA: &str = "fatal::";
const TIMEOUT: Duration = Duration::from_secs(2400);

pub fn cases(harness: &mut Harness) -> Result<()> {
    run(harness, &static_subnet(1), false)
}

pub fn soak(harness: &mut Harness) -> Result<()> {
    run(harness, &static_subnet(1), true)
}

/// Runs the slow area or all others, on a node with two ports.
pub fn run(harness: &mut Harness, config: &Config, slow: bool) -> Result<()> {
    build::parts(&[build::Part::Programs])?;
    let program = runtime::file("programs/guest/usr/local/bin")?.join(PROGRAM);
    let list = output_of(Command::new(program).arg("--list"))?;
    ensure!(!list.is_empty(), "{PROGRAM} lists no tests");
    let names: Vec<_> = list
        .lines()
        .filter(|name| name.starts_with(SLOW_AREA) == slow)
        .filter(|name| harness.wants(name) && !harness.lists(name))
        .collect();
    if names.is_empty() {
        return Ok(());
    }

    let is_everything = !slow && list.lines().all(|name| harness.wants(name));

    // Results are kept even if the kernel's log then fails the suite.
    let mut results = Vec::new();
    let config = Config {
        ports: 2,
        ..config.clone()
    };
    let ran = harness.on_cluster(&config, |cluster| {
        let node = &cluster.nodes[0];
        let mut run = |names: &[&str]| {
            let argv = [PROGRAM, "--device", "ferro0"].iter().chain(names);
            let output = node.start(argv)?.wait(TIMEOUT)?;
            results.extend(tap::parse(&output.stdout, ""));
            let has_failure = results
                .iter()
                .any(|(_, outcome)| matches!(outcome, Outcome::Failed(_)));
            if has_failure {
                Ok(())
            } else {
                output.success().map(drop)
            }
        };
        if !is_everything {
            return run(&names);
        }
        // With no filter the program must not run the tests that kill the device.
        run(&[])?;
        node.shell("! dmesg | grep 'giving up on the device'")?;
        run(&[FATAL_AREA])
    });
    // Some tests leave the device dead on purpose.
    harness.shut_down();
    for name in names {
        let found = results.iter().position(|(reported, _)| reported == name);
        let outcome = found.map(|index| results.swap_remove(index).1);
        if outcome.is_some() || ran.is_ok() {
            harness.record(name, outcome.unwrap_or(Outcome::Failed("no result".into())));
        }
    }
    ran
}
