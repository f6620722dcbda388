// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Command-line options that `ferro`, `ferro-fault` and `ferro-emulator` share.

mod fabric;

pub use fabric::{FabricArgs, LinkArgs, TopologyFile};

use crate::fault::{values, Faults, Source};
use crate::Request;
use anyhow::{ensure, Result};
use clap::{
    value_parser, Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, Parser, ValueEnum,
};
use clap_complete::Shell;
use std::io;
use std::path::PathBuf;

const SPEC: &str = "fault";
const PLAN: &str = "faults";
const SEED: &str = "seed";
const SPEC_WORDS: &str = "words";

/// `--fault`, `--faults` and `--seed`.
///
/// Faults are numbered in the order of the command line. A derived parser would lose the order
/// between the two options, so this one is built by hand.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FaultArgs {
    sources: Vec<SourceArg>,
    seed: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
enum SourceArg {
    Spec(String),
    Plan(PathBuf),
}

impl FaultArgs {
    /// Reads the plans.
    pub fn read(&self) -> Result<Faults> {
        let sources = self.sources.iter().map(|source| match source {
            SourceArg::Spec(spec) => Ok(Source::Spec(spec.clone())),
            SourceArg::Plan(path) => Source::read_plan(path),
        });
        Ok(Faults {
            sources: sources.collect::<Result<_>>()?,
            seed: self.seed,
        })
    }
}

impl Args for FaultArgs {
    fn augment_args(command: Command) -> Command {
        let option = |name, value_name| Arg::new(name).long(name).value_name(value_name);
        command.args([
            option(SPEC, "SPEC")
                .action(ArgAction::Append)
                .help("Inject a fault, such as 'drop probability=5%'; repeatable (Documentation/faults.rst)"),
            option(PLAN, "FILE")
                .action(ArgAction::Append)
                .value_parser(value_parser!(PathBuf))
                .help("Inject the faults of a TOML plan; repeatable"),
            option(SEED, "N")
                .value_parser(|text: &str| values::number("the seed", text, 0..=u64::MAX))
                .help("Seed the faults, to repeat an earlier run [default: random]"),
        ])
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for FaultArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let ids = (matches.ids().map(clap::Id::as_str))
            .filter(|id| [SPEC, PLAN, SPEC_WORDS].contains(id));
        let mut given = Vec::from_iter(ids.flat_map(|id| {
            let indices = matches.indices_of(id).into_iter().flatten();
            let values = matches.get_raw(id).into_iter().flatten();
            indices.zip(values).map(move |value| (value, id))
        }));
        given.sort();
        let mut sources = Vec::new();
        for ((_, value), id) in given {
            let text = value.to_string_lossy();
            match (id, sources.last_mut()) {
                (PLAN, _) => sources.push(SourceArg::Plan(value.into())),
                (SPEC_WORDS, Some(SourceArg::Spec(spec))) if is_setting(&text) => {
                    spec.extend([" ", &values::quote_name(&text)]);
                }
                _ => sources.push(SourceArg::Spec(text.into())),
            }
        }
        let seed = matches.get_one(SEED).copied();
        Ok(Self { sources, seed })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|args| *self = args)
    }
}

/// Whether a word is `KEY=VALUE`, and so continues the spec before it.
pub fn is_setting(word: &str) -> bool {
    let key = word.split_once('=').map(|(key, _)| key);
    key.is_some_and(|key| key.chars().all(char::is_alphabetic))
}

// The arguments of `ferro fault` and `ferro-fault`. A doc comment would replace their own help.
#[derive(Args, Clone, Debug, PartialEq)]

pub struct FaultCommandArgs {
    #[command(flatten)]
    faults: FaultArgs,
    /// Faults to inject, which need no quotes: link-down node=1 time=2s
    // `FaultArgs` reads these too, to keep them in order with its own.
    #[arg(id = SPEC_WORDS, value_name = "SPEC")]
    _words: Vec<String>,
    /// First end every fault, and bring the links and switches back up
    #[arg(long)]
    clear: bool,
    /// Print how often each fault has fired
    #[arg(long)]
    report: bool,
    /// Print how many objects of each kind each HCA holds
    #[arg(long)]
    objects: bool,
}

impl FaultCommandArgs {
    /// The requests to send, in order.
    pub fn requests(&self) -> Result<Vec<Request>> {
        let (faults, clear) = (self.faults.read()?, self.clear);
        let requests = [
            (clear || !faults.is_empty()).then_some(Request::Inject { faults, clear }),
            self.report.then_some(Request::Report),
            self.objects.then_some(Request::Objects),
        ];
        let requests = Vec::from_iter(requests.into_iter().flatten());
        ensure!(
            !requests.is_empty(),
            "give a fault, such as: link-down node=0 time=2s; or --faults, --clear or --report"
        );
        Ok(requests)
    }
}

/// Parses the program's arguments. Help exits with status 0, and a usage error with `status`.
pub fn parse_or_exit<T: Parser>(status: i32) -> T {
    T::try_parse().unwrap_or_else(|error| {
        _ = error.print();
        std::process::exit(if error.use_stderr() { status } else { 0 })
    })
}

/// A file that packages install beside a program.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Generate {
    Man,
    Bash,
    Zsh,
    Fish,
}

impl Generate {
    /// Prints the man page or the shell completions of `command`.
    pub fn print(self, mut command: Command) -> io::Result<()> {
        let shell = match self {
            Self::Man => return clap_mangen::Man::new(command).render(&mut io::stdout()),
            Self::Bash => Shell::Bash,
            Self::Zsh => Shell::Zsh,
            Self::Fish => Shell::Fish,
        };
        let name = command.get_name().to_owned();
        clap_complete::generate(shell, &mut command, name, &mut io::stdout());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_join_the_spec_before_them_and_sources_keep_their_order() {
        let command = FaultCommandArgs::augment_args(Command::new("ferro-fault"));
        let line =
            "ferro-fault,--clear,drop,nth=2,node=1,--faults,plan,delay time=1s,--fault,rnr,nth=3";
        let matches = command.get_matches_from(line.split(','));
        let args = FaultCommandArgs::from_arg_matches(&matches).unwrap();
        let spec = |text: &str| SourceArg::Spec(text.into());
        let expected = [
            spec("drop nth=2 node=1"),
            SourceArg::Plan("plan".into()),
            spec("delay time=1s"),
            spec("rnr nth=3"),
        ];
        assert_eq!(args.faults.sources, expected);
        assert!(args.clear && !args.report);
    }
}
