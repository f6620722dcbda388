// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The command line of `ferro bench`.

use crate::options::{count, unexpected};
use anyhow::{ensure, Context, Result};
use lexopt::prelude::*;
use lexopt::Parser;
use std::path::PathBuf;

const MAX_ROUNDS: usize = 100;

/// What can be measured alone, in the order of a run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Peers,
    Floors,
    Guests,
    Sizes,
    Scale,
    Control,
    Cost,
}

impl Part {
    const ALL: [Self; 7] = [
        Self::Peers,
        Self::Floors,
        Self::Guests,
        Self::Sizes,
        Self::Scale,
        Self::Control,
        Self::Cost,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Peers => "peers",
            Self::Floors => "floors",
            Self::Guests => "guests",
            Self::Sizes => "sizes",
            Self::Scale => "scale",
            Self::Control => "control",
            Self::Cost => "cost",
        }
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Peers => "perftest within one guest with two CPUs",
            Self::Floors => "the host, with no guest in the path",
            Self::Guests => "perftest between two guests with one CPU each",
            Self::Sizes => "perftest within one guest, against message size",
            Self::Scale => "many QPs, and small messages beside large ones",
            Self::Control => "the time for each object",
            Self::Cost => "the emulator's process",
        }
    }

    fn named(name: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|part| part.name() == name);
        found.with_context(|| {
            let names = Self::ALL.map(Self::name).join(", ");
            format!("bench has no part {name:?}; the parts are {names}")
        })
    }
}

/// What to measure, and where the results go.
#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub parts: Vec<Part>,
    rounds: Option<usize>,
    pub json: Option<PathBuf>,
    pub plots: Option<PathBuf>,
    pub no_build: bool,
}

impl Plan {
    pub fn parse(mut parser: Parser) -> Result<Self> {
        let (mut plan, mut named) = (Self::default(), Vec::new());
        while let Some(argument) = parser.next()? {
            match argument {
                Long("rounds") => plan.rounds = Some(count(&mut parser, "--rounds", MAX_ROUNDS)?),
                Long("json") => plan.json = Some(parser.value()?.into()),
                Long("plots") => plan.plots = Some(parser.value()?.into()),
                Long("no-build") => plan.no_build = true,
                Value(name) => named.push(Part::named(&name.string()?)?),
                other => return Err(unexpected(other)),
            }
        }
        let wanted = |part: &Part| named.is_empty() || named.contains(part);
        plan.parts = Part::ALL.into_iter().filter(wanted).collect();
        ensure!(
            plan.plots.is_none() || plan.parts.contains(&Part::Sizes),
            "--plots draws the part sizes, so name that too"
        );
        Ok(plan)
    }

    /// The defaults keep a whole run short, and spend most on the comparison with the peers.
    pub fn rounds(&self, part: Part) -> usize {
        self.rounds.unwrap_or(match part {
            Part::Sizes => 1,
            _ => 3,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Plan> {
        Plan::parse(Parser::from_args(line.split_whitespace()))
    }

    #[test]
    fn parts_run_once_each_and_in_order() {
        assert_eq!(parse("").unwrap().parts, Part::ALL);
        let plan = parse("cost floors --json out peers cost").unwrap();
        assert_eq!(plan.parts, [Part::Peers, Part::Floors, Part::Cost]);
        assert_eq!(plan.json, Some("out".into()));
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
            ("--rounds 0", "from 1 to 100"),
            ("--rounds many", "from 1 to 100"),
            ("--json", "'--json'"),
            ("--nodes 2", "'--nodes'"),
            ("peer", "the parts are peers, floors"),
            ("--plots here peers", "the part sizes"),
        ] {
            let message = parse(line).unwrap_err().to_string();
            assert!(message.contains(cause), "{line}: {message}");
        }
    }
}
