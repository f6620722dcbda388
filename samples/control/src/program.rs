// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The `main` function of the programs behind `scripts/ferro`.

use anyhow::{anyhow, Result};
use clap::Parser;
use std::process::ExitCode;

/// The exit status for Ferro's own failures, as with `env` and `timeout`.
pub const FAILED: u8 = 125;

/// Parses the command line and calls `run`, which returns the exit status. Any error, in the
/// arguments too, is printed after `ferro: ` and gives [`FAILED`].
pub fn main<A: Parser>(run: impl FnOnce(A) -> Result<u8>) -> ExitCode {
    let status = A::try_parse().map_err(one_line).and_then(run);
    status
        .inspect_err(|error| eprintln!("ferro: {error:#}"))
        .unwrap_or(FAILED)
        .into()
}

/// Shortens clap's message to the cause. Exits if the user only asked for help.
pub fn one_line(error: clap::Error) -> anyhow::Error {
    if !error.use_stderr() {
        error.exit();
    }
    let text = error.to_string();
    let lines = text.trim_start_matches("error: ").lines().map(str::trim);
    let is_footer = |line: &str| line.starts_with("Usage:") || line.starts_with("For more");
    let lines = lines.take_while(|line| !is_footer(line));
    // That tip suggests `--`, which would run a mistyped option as the command.
    let cause = Vec::from_iter(lines.filter(|line| !line.starts_with("tip: to pass"))).join(" ");
    anyhow!("{}; see --help", cause.trim_end().replace("  ", "; "))
}
