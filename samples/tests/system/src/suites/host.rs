// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `cargo test` over the workspace, with each of its tests counted.

use crate::harness::{Harness, Outcome};
use crate::support::root::{low_priority, SOURCE};
use anyhow::{ensure, Result};
use std::path::Path;
use std::process::Stdio;
use std::thread::available_parallelism;

pub fn cases(harness: &mut Harness) -> Result<()> {
    harness.batch(|harness, text| {
        // Cargo names each test program on stderr, and the program reports on stdout.
        let line = r#"timeout 1200 cargo test --locked --workspace --no-fail-fast -- "$0" 2>&1"#;
        let mut cargo = low_priority("sh");
        cargo
            .args(["-c", line, text])
            // On one thread, a child's output would come between a test's name and its result.
            .env(
                "RUST_TEST_THREADS",
                available_parallelism()?.get().max(2).to_string(),
            )
            .current_dir(Path::new(SOURCE).join("samples"));
        let output = cargo.stdin(Stdio::null()).output()?;
        let log = String::from_utf8_lossy(&output.stdout);
        let results = parse(&log);
        let has_failure = results
            .iter()
            .any(|(_, outcome)| matches!(outcome, Outcome::Failed(_)));
        results
            .into_iter()
            .for_each(|(name, outcome)| harness.record(&name, outcome));
        ensure!(
            output.status.success() || has_failure,
            "cargo test: {}\n{log}",
            output.status
        );
        Ok(())
    })
}

fn parse(log: &str) -> Vec<(String, Outcome)> {
    let mut program = "";
    let mut results = Vec::new();
    for line in log.lines().map(str::trim) {
        if line.starts_with("Running ") {
            program = line.rsplit(['/', '-']).nth(1).unwrap_or(line);
        } else if let Some(library) = line.strip_prefix("Doc-tests ") {
            program = library;
        } else if let Some((name, verdict)) = line
            .strip_prefix("test ")
            .and_then(|l| l.split_once(" ... "))
        {
            let outcome = match verdict {
                "ok" => Outcome::Passed,
                _ if verdict.starts_with("ignored") => Outcome::Skipped(verdict.into()),
                _ => {
                    let output = log
                        .split(&format!("---- {name} stdout ----\n"))
                        .nth(1)
                        .unwrap_or(verdict);
                    let end = ["\n---- ", "\nfailures:"]
                        .iter()
                        .filter_map(|end| output.find(end))
                        .min();
                    Outcome::Failed(output[..end.unwrap_or(output.len())].trim().into())
                }
            };
            results.push((format!("{program}::{name}"), outcome));
        }
    }
    results
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_verdict_is_counted_as_itself() {
        let log = "     Running unittests src/lib.rs (/t/debug/deps/wire-0123)\n\
                   test a ... ok\ntest b ... FAILED\ntest c ... ignored, slow\n\n\
                   ---- b stdout ----\nboom\n\nfailures:\n    b\ntest result: FAILED.\n";
        let expected = [
            ("wire::a".to_owned(), Outcome::Passed),
            ("wire::b".to_owned(), Outcome::Failed("boom".into())),
            (
                "wire::c".to_owned(),
                Outcome::Skipped("ignored, slow".into()),
            ),
        ];
        assert_eq!(parse(log), expected);
    }
}
