// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The command line.

use crate::bench::options::Plan;
use crate::commands::package::Wanted;
use anyhow::{anyhow, bail, ensure, Context, Result};
use clap::Parser as _;
use ferro_control::{
    args::FaultCommandArgs,
    fault::{values, Faults, Source},
};
use lexopt::prelude::*;
use lexopt::Parser;
use std::ffi::OsString;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

const MAX_NODES: usize = 16;
/// The debug kernel's `NR_CPUS`.
const MAX_CPUS: usize = 8;
const MAX_PORTS: usize = 2;
const MIN_MEMORY_MIB: u64 = 512;

/// The help text.
pub fn usage() -> &'static str {
    include_str!("../usage.txt")
        .split_once('\n')
        .map_or("", |(_licence, text)| text)
}

/// Which kernel the guests boot.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kernel {
    Stock,
    Debug,
}

impl Kernel {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stock => "stock",
            Self::Debug => "debug",
        }
    }

    fn parse(parser: &mut Parser) -> Result<Self> {
        choice(
            parser,
            "--kernel",
            &[("stock", Self::Stock), ("debug", Self::Debug)],
        )
    }
}

/// What gives the ports their addresses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SubnetManager {
    /// Stock OpenSM on node0, with IPoIB on every node.
    OpenSm,
    /// The emulator, in advance.
    Static,
    /// Nothing, until the command starts a manager.
    None,
}

impl SubnetManager {
    pub fn name(self) -> &'static str {
        match self {
            Self::OpenSm => "opensm",
            Self::Static => "static",
            Self::None => "none",
        }
    }

    fn parse(parser: &mut Parser) -> Result<Self> {
        let choices = [Self::OpenSm, Self::Static, Self::None].map(|mode| (mode.name(), mode));
        choice(parser, "--sm", &choices)
    }
}

/// How far the HCA is brought up before the command starts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hca {
    Absent,
    Unbound,
    Active,
}

/// The shape of a cluster, and how a command runs on it.
#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    pub nodes: usize,
    pub ports: usize,
    pub cpus: Option<usize>,
    pub memory_mib: Option<u64>,
    pub kernel: Kernel,
    pub kernel_args: Vec<String>,
    pub subnet_manager: SubnetManager,
    pub shares: Vec<PathBuf>,
    pub timeout: Option<Duration>,
    /// Whether the other nodes' commands go on after one has failed.
    pub keep_going: bool,
    pub accelerator: &'static str,
    /// The nodes whose HCA is behind a virtual IOMMU.
    pub iommu_nodes: Range<usize>,
    pub hca: Hca,
    /// Put in force once the cluster is ready.
    pub faults: Faults,
    /// Where `ferro fault` finds the run.
    pub control: Option<PathBuf>,
    pub explain: bool,
    pub capture: Option<PathBuf>,
    pub capture_mebibytes: Option<u64>,
    pub build: bool,
    pub verbose: bool,
}

/// The cluster that is ready soonest. The command line differs in one thing: it starts OpenSM.
impl Default for Options {
    fn default() -> Self {
        Self {
            nodes: 1,
            ports: 1,
            cpus: None,
            memory_mib: None,
            kernel: Kernel::Stock,
            kernel_args: Vec::new(),
            subnet_manager: SubnetManager::Static,
            shares: Vec::new(),
            timeout: None,
            keep_going: false,
            accelerator: "tcg",
            iommu_nodes: 0..0,
            hca: Hca::Active,
            faults: Faults::default(),
            control: None,
            explain: false,
            capture: None,
            capture_mebibytes: None,
            build: true,
            verbose: false,
        }
    }
}

/// What the caller asked for.
#[derive(Debug, PartialEq)]
pub enum Request {
    Help,
    Build(Kernel),
    Run(Options, Vec<OsString>),
    Shell(Options),
    Fault(PathBuf, FaultCommandArgs),
    Demo,
    Bench(Plan),
    Package(Wanted),
    Test(Selection),
}

#[derive(clap::Parser)]
#[command(no_binary_name = true)]
struct FaultOptions {
    #[arg(long)]
    control: Option<PathBuf>,
    #[command(flatten)]
    command: FaultCommandArgs,
}

/// Which tests to run.
#[derive(Debug, Default, PartialEq)]
pub struct Selection {
    /// The long forms, instead of the short ones.
    pub soak: bool,
    pub filter: String,
    pub list: bool,
    pub seed: Option<u32>,
}

impl Request {
    pub fn parse(parser: Parser) -> Result<Self> {
        match Self::command(parser) {
            Err(error) if error.is::<HelpWanted>() => Ok(Self::Help),
            request => request,
        }
    }

    fn command(mut parser: Parser) -> Result<Self> {
        let command = parser.value()?.string()?;
        match command.as_str() {
            "bench" => Plan::parse(parser).map(Self::Bench),
            "build" => Self::build(parser),
            "demo" => parser
                .next()?
                .map_or(Ok(Self::Demo), |extra| Err(unexpected(extra))),
            "fault" => {
                let options = FaultOptions::try_parse_from(parser.raw_args()?)?;
                let socket = options
                    .control
                    .context("fault needs --control SOCKET, as the run was given it")?;
                Ok(Self::Fault(socket, options.command))
            }
            "package" => Wanted::parse(parser).map(Self::Package),
            "test" => Self::test(parser, false),
            "soak" => Self::test(parser, true),
            "run" => {
                let (options, argv) = Options::parse(parser)?;
                ensure!(
                    !argv.is_empty(),
                    "run needs a command, as in: run -- ibv_devinfo"
                );
                Ok(Self::Run(options, argv))
            }
            "shell" => {
                let (options, argv) = Options::parse(parser)?;
                ensure!(argv.is_empty(), "shell takes no command: use run");
                Ok(Self::Shell(options))
            }
            _ => bail!("unknown command {command:?}"),
        }
    }

    fn test(mut parser: Parser, soak: bool) -> Result<Self> {
        let (mut filter, mut list, mut seed) = (None, false, None);
        while let Some(argument) = parser.next()? {
            match argument {
                Long("list") => list = true,
                Long("seed") => seed = Some(parser.value()?.parse().context("--seed")?),
                Value(text) if filter.is_none() => filter = Some(text.string()?),
                other => return Err(unexpected(other)),
            }
        }
        Ok(Self::Test(Selection {
            soak,
            filter: filter.unwrap_or_default(),
            list,
            seed,
        }))
    }

    fn build(mut parser: Parser) -> Result<Self> {
        let mut kernel = Kernel::Stock;
        while let Some(argument) = parser.next()? {
            match argument {
                Long("kernel") => kernel = Kernel::parse(&mut parser)?,
                other => return Err(unexpected(other)),
            }
        }
        Ok(Self::Build(kernel))
    }
}

impl Options {
    /// Reads options up to the first other word, and returns them with the rest of the line.
    fn parse(mut parser: Parser) -> Result<(Self, Vec<OsString>)> {
        let mut options = Self {
            subnet_manager: SubnetManager::OpenSm,
            ..Self::default()
        };
        let mut argv = Vec::new();
        while let Some(argument) = parser.next()? {
            match argument {
                Long("nodes") => options.nodes = count(&mut parser, "--nodes", MAX_NODES)?,
                Long("ports") => options.ports = count(&mut parser, "--ports", MAX_PORTS)?,
                Long("cpus") => options.cpus = Some(count(&mut parser, "--cpus", MAX_CPUS)?),
                Long("memory") => {
                    options.memory_mib = Some(size(&mut parser, "--memory", MIN_MEMORY_MIB)?)
                }
                Long("kernel") => options.kernel = Kernel::parse(&mut parser)?,
                Long("kernel-arg") => options.kernel_args.push(parser.value()?.string()?),
                Long("sm") => options.subnet_manager = SubnetManager::parse(&mut parser)?,
                Long("share") => options.shares.push(parser.value()?.into()),
                Long("timeout") => options.timeout = Some(seconds(&parser.value()?.string()?)?),
                Long("keep-going") => options.keep_going = true,
                Long("accel") => {
                    let accelerators = [("tcg", "tcg"), ("kvm", "kvm")];
                    options.accelerator = choice(&mut parser, "--accel", &accelerators)?;
                }
                Long("iommu") => options.iommu_nodes = 0..MAX_NODES,
                Long("no-driver") if options.hca == Hca::Absent => {}
                Long("no-driver") => options.hca = Hca::Unbound,
                Long("no-hca") => options.hca = Hca::Absent,
                Long("fault") => options
                    .faults
                    .sources
                    .push(Source::Spec(parser.value()?.string()?)),
                Long("faults") => {
                    let name = PathBuf::from(parser.value()?);
                    options
                        .faults
                        .sources
                        .push(Source::read_plan(&name, &crate::paths::of_caller(&name)?)?);
                }
                Long("seed") => {
                    options.faults.seed = Some(values::number(
                        "the seed",
                        &parser.value()?.string()?,
                        0..=u64::MAX,
                    )?)
                }
                Long("control") => options.control = Some(parser.value()?.into()),
                Long("explain") => options.explain = true,
                Long("capture") => options.capture = Some(parser.value()?.into()),
                Long("capture-limit") => {
                    options.capture_mebibytes = Some(size(&mut parser, "--capture-limit", 1)?);
                }
                Long("no-build") => options.build = false,
                Long("verbose") => options.verbose = true,
                Value(program) => {
                    argv.push(program);
                    argv.extend(parser.raw_args()?);
                }
                other => return Err(unexpected(other)),
            }
        }
        let files = [&options.control, &options.capture];
        let is_plain = options.faults.is_empty() && !options.explain && files == [&None; 2];
        ensure!(
            is_plain || options.hca != Hca::Absent,
            "faults, --control, --explain and --capture need the HCA that --no-hca leaves out"
        );
        Ok((options, argv))
    }

    pub fn cpus(&self) -> usize {
        self.cpus.unwrap_or(if self.nodes == 1 { 2 } else { 1 })
    }

    pub fn memory_mib(&self) -> u64 {
        self.memory_mib.unwrap_or(match self.kernel {
            Kernel::Stock => 1024,
            Kernel::Debug => 2048,
        })
    }
}

/// Ends parsing from wherever `--help` is met.
#[derive(Debug)]
struct HelpWanted;

impl std::fmt::Display for HelpWanted {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(usage())
    }
}

pub fn unexpected(argument: lexopt::Arg) -> anyhow::Error {
    match argument {
        Long("help") | Short('h') => anyhow!(HelpWanted),
        other => anyhow!("{}; see --help", other.unexpected()),
    }
}

fn choice<T: Copy>(parser: &mut Parser, option: &str, choices: &[(&str, T)]) -> Result<T> {
    let value = parser.value()?;
    let found = choices.iter().find(|(name, _)| value == *name);
    found.map(|&(_, choice)| choice).with_context(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        format!("{option} takes {}, not {value:?}", names.join(" or "))
    })
}

pub fn count(parser: &mut Parser, option: &str, most: usize) -> Result<usize> {
    let text = parser.value()?.string()?;
    let count = text.parse().ok().filter(|count| (1..=most).contains(count));
    count.with_context(|| format!("{option} takes a number from 1 to {most}, not {text:?}"))
}

fn seconds(text: &str) -> Result<Duration> {
    let seconds = text.strip_suffix('s').unwrap_or(text).parse().ok();
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let positive = duration.filter(|duration| !duration.is_zero());
    positive.with_context(|| format!("--timeout takes a positive number of seconds, not {text:?}"))
}

fn size(parser: &mut Parser, option: &str, least: u64) -> Result<u64> {
    let text = parser.value()?.string()?;
    let size = mebibytes(&text).filter(|&size| size >= least);
    size.with_context(|| {
        format!("{option} takes a size of at least {least}M, such as 4G, not {text:?}")
    })
}

/// A bare number is in MiB, as for QEMU.
fn mebibytes(text: &str) -> Option<u64> {
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = match text[number.len()..].to_ascii_lowercase().as_str() {
        "" | "m" | "mb" | "mib" => Some(1.0),
        "g" | "gb" | "gib" => Some(1024.0),
        _ => None,
    };
    Some((number.trim().parse::<f64>().ok()? * unit?).ceil() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Request> {
        Request::parse(Parser::from_args(line.split(' ')))
    }

    #[test]
    fn the_command_keeps_its_own_options() {
        let options = Options {
            nodes: 2,
            subnet_manager: SubnetManager::OpenSm,
            ..Options::default()
        };
        let argv = ["ls", "--nodes", "--", "-l"].map(OsString::from).to_vec();
        let expected = Request::Run(options, argv);
        assert_eq!(
            parse("run --nodes 2 -- ls --nodes -- -l").unwrap(),
            expected
        );
        assert_eq!(parse("run --nodes=2 ls --nodes -- -l").unwrap(), expected);
    }

    #[test]
    fn help_belongs_to_whoever_it_follows() {
        assert_eq!(parse("run --nodes 2 --help").unwrap(), Request::Help);
        assert!(matches!(
            parse("run -- ls --help").unwrap(),
            Request::Run(..)
        ));
        assert!(matches!(parse("run ls --help").unwrap(), Request::Run(..)));
    }

    #[test]
    fn sizes_read_as_people_type_them() {
        for (text, size) in [("512", 512), ("512M", 512), ("2g", 2048), ("1.5GiB", 1536)] {
            assert_eq!(mebibytes(text).unwrap(), size);
        }
    }

    #[test]
    fn refusals_name_the_cause() {
        for (line, cause) in [
            ("run", "needs a command"),
            ("run --nodes 17 true", "from 1 to 16"),
            ("run --cpus 0 true", "from 1 to 8"),
            ("run --memory 2 true", "at least 512M"),
            ("run --memory 1X true", "at least 512M"),
            ("run --capture-limit 0 true", "at least 1M"),
            ("run --timeout -1 true", "positive"),
            ("run --timeout nan true", "positive"),
            ("run --kernel fast true", "stock or debug"),
            ("run --sm open true", "opensm or static or none"),
            ("run --node 2 true", "'--node'"),
            ("run --no-hca --explain true", "need the HCA"),
            ("fault drop", "needs --control"),
            ("shell ls", "use run"),
        ] {
            let message = parse(line).unwrap_err().to_string();
            assert!(message.contains(cause), "{line}: {message}");
        }
    }
}
