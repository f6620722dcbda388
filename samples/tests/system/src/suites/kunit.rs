// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The module's KUnit suites, which run when it is loaded into the debug kernel.

use crate::harness::{Harness, Outcome};
use crate::support::{load_driver, static_subnet, tap};
use anyhow::{ensure, Result};
use ferro_cluster::{Config, Kernel, Node};

pub const RESULTS: &str = "/sys/kernel/debug/kunit";

pub fn cases(harness: &mut Harness) -> Result<()> {
    let config = Config {
        kernel: Kernel::Debug,
        kernel_args: vec!["kunit.enable=1".into()],
        no_driver: true,
        ..static_subnet(1)
    };
    harness.batch(|harness, text| {
        let results = harness.on_cluster(&config, |cluster| {
            let node = &cluster.nodes[0];
            load_driver(node)?;
            let results = results(node)?;
            node.run(["rmmod", "ferro"]).map(|_| results)
        })?;
        for (name, outcome) in results.into_iter().filter(|(name, _)| name.contains(text)) {
            harness.record(&name, outcome);
        }
        Ok(())
    })
}

/// The outcome of each case that the node's kernel has run.
pub fn results(node: &Node) -> Result<Vec<(String, Outcome)>> {
    let mut results = Vec::new();
    for suite in node.run(["ls", RESULTS])?.lines() {
        let report = node.run(["cat", &format!("{RESULTS}/{suite}/results")])?;
        let cases = tap::parse(&report, "    ");
        let has_failure = cases
            .iter()
            .any(|(_, outcome)| matches!(outcome, Outcome::Failed(_)));
        let passed = matches!(
            tap::parse(&report, "")[..],
            [(_, Outcome::Passed | Outcome::Skipped(_))]
        );
        ensure!(
            has_failure || (passed && !cases.is_empty()),
            "{suite} did not run:\n{report}"
        );
        results.extend(
            cases
                .into_iter()
                .map(|(name, outcome)| (format!("{suite}/{name}"), outcome)),
        );
    }
    ensure!(!results.is_empty(), "the module has no KUnit suite");
    Ok(results)
}
