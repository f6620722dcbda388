// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ferro test` and `ferro soak`: selects cases, runs them on two workers, and counts the results.

#![forbid(unsafe_code)]

mod harness;
mod suites;
mod support;

use crate::support::root::SOURCE;
use anyhow::{ensure, Result};
use clap::{Args, Parser};
use harness::{Harness, Suite, Totals};
use std::io::{BufRead, BufReader};
use std::process::{Command, ExitCode, Stdio};
use std::sync::Mutex;
use std::time::{Instant, UNIX_EPOCH};
use suites::{GROUPS, SOAK_GROUPS};

/// How many groups of suites run at once. One alone often leaves a core idle.
const WORKERS: usize = 2;

#[derive(Parser)]
#[command(bin_name = "ferro", args_override_self = true)]
enum Cli {
    /// Run the tests (Documentation/testing.rst)
    Test(Selection),
    /// Run the long tests and the fuzzers (Documentation/testing.rst)
    Soak(Selection),
}

#[derive(Args)]
struct Selection {
    /// SUITE, SUITE/TEXT or TEXT, where TEXT is part of a case's name [default: everything]
    filter: Option<String>,
    /// Only print the names of the cases
    #[arg(long)]
    list: bool,
    /// Seed the random choices [default: 1 for test, random for soak]
    #[arg(long, value_name = "N")]
    seed: Option<u32>,
}

fn main() -> ExitCode {
    ferro_control::program::main(|cli| match cli {
        Cli::Test(selection) => run(GROUPS, &selection, selection.seed.unwrap_or(1)),
        Cli::Soak(selection) => {
            let seed = (selection.seed).unwrap_or(UNIX_EPOCH.elapsed()?.subsec_nanos());
            if !selection.list {
                println!("---- seed {seed}");
            }
            run(SOAK_GROUPS, &selection, seed)
        }
    })
}

/// Starts the longest build step early. A case that needs the result waits for the step's lock.
fn build_debug_kernel_in_background() -> Result<()> {
    // Through a pipe, progress comes as whole lines, which can mix with other output.
    let mut build = Command::new("nice")
        .args([
            "-n",
            "19",
            &format!("{SOURCE}/scripts/setup/kernel"),
            "debug",
        ])
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    let progress = BufReader::new(build.stderr.take().expect("stderr is piped"));
    std::thread::spawn(move || {
        for line in progress.lines().map_while(Result::ok) {
            eprintln!("{line}");
        }
        build.wait()
    });
    Ok(())
}

fn names<'a>(groups: &'a [&[Suite]]) -> impl Iterator<Item = &'static str> + 'a {
    groups.iter().copied().flatten().map(|suite| suite.name)
}

/// Splits a filter into the suite that it names, if any, and the text to look for.
fn split<'a>(groups: &[&[Suite]], filter: &'a str) -> (Option<&'a str>, &'a str) {
    let (suite, text) = filter.split_once('/').unwrap_or((filter, ""));
    if names(groups).any(|known| known == suite) {
        (Some(suite), text)
    } else {
        (None, filter)
    }
}

fn run(groups: &[&[Suite]], selection: &Selection, seed: u32) -> Result<u8> {
    let (filter, list_only) = (selection.filter.as_deref().unwrap_or(""), selection.list);
    if filter.is_empty() && !list_only {
        build_debug_kernel_in_background()?;
    }
    let (only, text) = split(groups, filter);
    let waiting = Mutex::new(groups.iter().copied());
    let worker = || {
        let mut harness = Harness::new(text, only.is_some() || filter.is_empty(), list_only, seed);
        for group in std::iter::from_fn(|| waiting.lock().ok()?.next()) {
            let is_selected = |suite: &&Suite| only.is_none_or(|name| name == suite.name);
            for suite in group.iter().filter(is_selected) {
                let started = Instant::now();
                harness.run_suite(suite);
                if filter.is_empty() && !list_only {
                    println!("---- {} took {} s", suite.name, started.elapsed().as_secs());
                }
            }
            // Which group comes next depends on timing, so none may inherit guests.
            harness.shut_down();
        }
        harness.totals
    };
    let all_totals: Vec<_> = std::thread::scope(|scope| {
        let count = if list_only { 1 } else { WORKERS };
        let workers: Vec<_> = (0..count).map(|_| scope.spawn(worker)).collect();
        let joined = workers.into_iter().map(|worker| worker.join());
        joined
            .map(|totals| totals.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    });

    let total = |count: fn(&Totals) -> usize| all_totals.iter().map(count).sum::<usize>();
    let (listed, passed, skipped) = (
        total(|t| t.listed),
        total(|t| t.passed),
        total(|t| t.skipped),
    );
    let failed: Vec<_> = all_totals
        .iter()
        .flat_map(|totals| &totals.failed)
        .collect();
    let suites = Vec::from_iter(names(groups)).join(", ");
    ensure!(
        listed + passed + skipped + failed.len() > 0,
        "no test matches {filter:?}; the suites are {suites}"
    );
    if !list_only {
        failed.iter().for_each(|name| println!("failed: {name}"));
        println!(
            "{passed} passed, {} failed, {skipped} skipped",
            failed.len()
        );
    }
    Ok((!failed.is_empty()).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filters_name_a_suite_or_text() {
        let split = |filter| split(GROUPS, filter);
        assert_eq!(split(""), (None, ""));
        assert_eq!(split("lint"), (Some("lint"), ""));
        assert_eq!(
            split("clients/between/ib_"),
            (Some("clients"), "between/ib_")
        );
        assert_eq!(split("between/ib_"), (None, "between/ib_"));
    }
}
