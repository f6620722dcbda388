// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The command line of `ferro bench`.

use anyhow::{ensure, Result};
use clap::{value_parser, Parser, ValueEnum};
use std::{fmt, path::PathBuf};

/// Measure speed and cost beside rxe and siw (Documentation/performance.rst)
#[derive(Debug, Parser)]
#[command(bin_name = "ferro bench", args_override_self = true)]
pub struct Args {
    /// What to measure [default: everything but setup]
    #[arg(value_name = "PART")]
    parts: Vec<Part>,
    /// Samples of each figure, 1 to 100 [default: 3; 9 for memory, 1 for sizes, topology and setup]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=100))]
    rounds: Option<u8>,
    /// Also write the results as JSON
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Plot the part sizes as latency.svg and bandwidth.svg
    #[arg(long, value_name = "DIR")]
    pub plots: Option<PathBuf>,
    /// Use what was last built
    #[arg(long)]
    pub no_build: bool,
    /// Take the samples of the part uplink, in the network namespace that was made for it
    #[arg(long, hide = true)]
    pub in_namespace: bool,
}

/// The parts, in the order in which they run. Each doc comment is also its table's title.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Part {
    /// perftest within one guest with two CPUs
    Peers,
    /// the host, with no guest in the path
    Floors,
    /// perftest between two guests with one CPU each
    Guests,
    /// the same on RoCE, beside InfiniBand
    Roce,
    /// RoCE between two emulators on a Linux bridge, beside rxe between two guests
    Uplink,
    /// perftest within one guest, against message size
    Sizes,
    /// many QPs, and small messages beside large ones
    Scale,
    /// 1 MiB writes with each kind of region, and page faults beside rxe's
    Memory,
    /// fat trees of 600 and 6,000 adapters under OpenSM
    Topology,
    /// perftest over links with a rate or a delay, and across three switches
    Links,
    /// the time for each object
    Control,
    /// the emulator's process
    Cost,
    /// from typing a command to its end
    Start,
    /// the same from a bundle, and from an empty cache
    Setup,
}

impl Part {
    pub fn title(self) -> String {
        let help = self.to_possible_value().and_then(|v| v.get_help().cloned());
        help.unwrap_or_default().to_string()
    }
}

impl fmt::Display for Part {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl Args {
    /// The selected parts, once each and in order.
    pub fn parts(&self) -> Result<Vec<Part>> {
        let mut parts = Part::value_variants().to_vec();
        // `setup` downloads everything again.
        parts.retain(|part| {
            self.parts.contains(part) || (self.parts.is_empty() && *part != Part::Setup)
        });
        let can_plot = self.plots.is_none() || parts.contains(&Part::Sizes);
        ensure!(can_plot, "--plots draws the part sizes, so name that too");
        Ok(parts)
    }

    pub fn rounds(&self, part: Part) -> usize {
        let default = match part {
            Part::Sizes | Part::Topology | Part::Setup => 1,
            Part::Memory => 9,
            _ => 3,
        };
        self.rounds.unwrap_or(default).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Args> {
        Ok(Args::try_parse_from(
            ["bench"].into_iter().chain(line.split_whitespace()),
        )?)
    }

    #[test]
    fn parts_run_once_each_and_in_order() {
        let all_but_setup = Part::value_variants().strip_suffix(&[Part::Setup]);
        assert_eq!(parse("").unwrap().parts().unwrap(), all_but_setup.unwrap());
        let args = parse("cost floors --json out peers cost").unwrap();
        assert_eq!(
            args.parts().unwrap(),
            [Part::Peers, Part::Floors, Part::Cost]
        );
        assert_eq!(args.json, Some("out".into()));
    }

    #[test]
    fn given_rounds_apply_to_every_part() {
        let rounds =
            |line| [Part::Peers, Part::Sizes].map(|part| parse(line).unwrap().rounds(part));
        assert_eq!(rounds(""), [3, 1]);
        assert_eq!(rounds("--rounds=4"), [4, 4]);
    }

    #[test]
    fn refusals_name_the_cause() {
        for (line, cause) in [
            ("--rounds 0", "not in 1..=100"),
            ("--rounds many", "'many' for '--rounds"),
            ("--json", "required for '--json"),
            ("--nodes 2", "'--nodes'"),
            ("peer", "possible values: peers, floors"),
            ("--plots here peers", "the part sizes"),
        ] {
            let message = parse(line)
                .and_then(|args| args.parts())
                .unwrap_err()
                .to_string();
            assert!(message.contains(cause), "{line}: {message}");
        }
    }
}
