// SPDX-License-Identifier: GPL-2.0 OR MIT

//! rdma-core's own tests as Debian ships them, without those for other vendors' HCAs.

use crate::harness::{Harness, Outcome};
use crate::support::managed;
use anyhow::{ensure, Result};
use ferro_cluster::{Config, Counters};
use std::collections::BTreeMap;
use std::time::Duration;

const ALLOWED_SKIPS: &str = include_str!("pyverbs/skips.txt");
const TIMEOUT: Duration = Duration::from_secs(1800);
/// Well under what the whole suite sends, whose sizes are partly random.
const MIN_PACKETS: u64 = 1000;

const UNPACK: &str = "rm -rf rdma-core; mkdir rdma-core; cd rdma-core
    cp -r /usr/share/doc/rdma-core/tests .; cd tests; rm test_mlx5_* test_efa*; gunzip ./*.gz";

/// Gives each test a process that ends without cleaning up, since pyverbs crashes in Python 3.13's
/// garbage collector on any device. The alarm ends a test that hangs.
const RUNNER: &str = "
import gc, os, signal, sys, unittest
gc.disable()
sys.path[:0] = ['rdma-core', 'rdma-core/tests']
import args_parser, tests
args_parser.parser.parse_args()
for module in tests.__test_modules__:
    for group in unittest.defaultTestLoader.loadTestsFromModule(module):
        for case in (case for case in group if sys.argv[-1] in case.id()):
            print('\\n@@@', case.id().removeprefix('tests.'))
            if os.fork() == 0:
                os.dup2(1, 2)
                signal.alarm(120)
                unittest.TextTestRunner(verbosity=2).run(case)
                os._exit(0)
            print('@@ wait status', os.wait()[1])
";

/// The tests that may skip, each with the reason that heads its paragraph.
fn allowed_skips() -> BTreeMap<&'static str, &'static str> {
    let paragraphs = ALLOWED_SKIPS.split("\n\n").filter(|p| !p.starts_with('#'));
    paragraphs
        .filter_map(|paragraph| paragraph.split_once(":\n"))
        .flat_map(|(reason, names)| names.lines().map(move |name| (name.trim(), reason)))
        .collect()
}

/// Judges one test by its output, given the reason for which it may skip.
fn judge(output: &str, may_skip: Option<&str>) -> Outcome {
    let verdict = output.trim_end().strip_suffix("\n@@ wait status 0");
    match (verdict.and_then(|text| text.lines().last()), may_skip) {
        (Some("OK"), None) => Outcome::Passed,
        (Some("OK"), Some(_)) => Outcome::Failed("it passes: take it out of skips.txt".into()),
        (Some("OK (skipped=1)"), Some(reason)) => Outcome::Skipped(reason.into()),
        (Some("OK (skipped=1)"), None) => {
            Outcome::Failed(format!("a skip that skips.txt does not allow\n{output}"))
        }
        _ => Outcome::Failed(output.into()),
    }
}

pub fn cases(harness: &mut Harness) -> Result<()> {
    run(harness, &managed(1))
}

pub fn run(harness: &mut Harness, config: &Config) -> Result<()> {
    harness.batch(|harness, filter| {
        // Results are kept even if the kernel's log then fails the suite.
        let mut report = String::new();
        let ran = harness.on_cluster(config, |cluster| {
            let node = &cluster.nodes[0];
            node.shell(UNPACK)?;
            let before = Counters::read(node)?;
            let runner = node.start(["python3", "-uc", RUNNER, "--dev", "ferro0", filter])?;
            report = runner.wait(TIMEOUT)?.success()?.stdout;
            let moved = Counters::read(node)?.since(before);
            ensure!(
                !filter.is_empty() || moved.tx_packets.min(moved.rx_packets) >= MIN_PACKETS,
                "the device counted too little traffic: {moved:?}"
            );
            Ok(())
        });

        let mut skips = allowed_skips();
        skips.retain(|_, reason| !(config.is_roce() && *reason == "RoCE only"));
        for section in report.split("\n@@@ ").skip(1) {
            let (name, output) = section.split_once('\n').unwrap_or((section, ""));
            harness.record(name, judge(output, skips.remove(name)));
        }
        ran?;
        ensure!(
            !filter.is_empty() || skips.is_empty(),
            "skips.txt names tests that did not run: {:?}",
            skips.keys()
        );
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clean_end_passes_and_only_a_listed_test_skips() {
        let judge = |last: &str, status, may_skip| {
            judge(
                &format!("Ran 1 test\n\n{last}\n@@ wait status {status}\n"),
                may_skip,
            )
        };
        assert_eq!(judge("OK", 0, None), Outcome::Passed);
        let skipped = judge("OK (skipped=1)", 0, Some("why"));
        assert_eq!(skipped, Outcome::Skipped("why".into()));
        for outcome in [
            judge("OK", 11, None),
            judge("OK", 0, Some("why")),
            judge("OK (skipped=1)", 0, None),
            judge("FAILED (errors=1)", 0, Some("why")),
        ] {
            assert!(matches!(outcome, Outcome::Failed(_)));
        }
    }
}
