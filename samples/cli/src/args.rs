// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The command line. The help, the man pages and the shell completions are generated from it.

mod values;

use clap::builder::{OsStringValueParser, PathBufValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueHint};
use ferro_cluster::{directory::Name, Config, Kernel, Package, Share};
use ferro_control::args::{FaultArgs, FaultCommandArgs, Generate};
use ferro_control::PictureFormat;
use ferro_topology::FatTree;
use std::{ffi::OsString, path::PathBuf, time::Duration};
use values::{node, nodes, seconds, variable};

const ABOUT_FERRO: &str = "\
Ferro needs no hardware and no KVM. The first command downloads a toolchain, QEMU and a kernel, and
builds Ferro, which takes minutes and needs root or user namespaces. It keeps them in $FERRO_CACHE
(default: $XDG_CACHE_HOME/ferro or ~/.cache/ferro), which must hold nothing else. A bundle needs
none of that.

`ferro COMMAND --help` shows a command's options. The manual is in Documentation/ of the source,
and in /usr/share/doc/ferro/Documentation once installed.";

const ABOUT_RUN: &str = "\
The command runs in the current directory, which the guests share. For example:
  ferro run --nodes 2 -- sh -c 'gcc -o /tmp/prog prog.c -lrdmacm -libverbs && /tmp/prog'

The exit status is that of the first node whose command fails. Otherwise it is 124 if --timeout
ran out, 125 if Ferro failed, a guest's kernel reported a bug or a fault never fired, and else 0.";

const ABOUT_EXEC: &str = "\
The command runs as root in the current directory, which the guests then share. Interrupting it ends
the command and leaves the cluster up. The exit status is as for `ferro run`.";

const ABOUT_STATUS: &str = "\
The exit status is 0 if the cluster is up, 1 if there is none, and 125 if it has crashed. Without
--name, the user's other clusters are listed too.";

const ABOUT_NATIVE: &str = "\
The command runs at the host's speed and has its network. It can write to the current directory and
to each --share, and to a private /tmp. For example:
  ferro native --package libz-dev -- make";

/// Run commands on an emulated InfiniBand or RoCE cluster
#[derive(Debug, Parser)]
#[command(name = "ferro", bin_name = "ferro", after_help = ABOUT_FERRO)]
#[command(args_override_self = true, disable_help_subcommand = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// Print the man page or shell completions
    #[arg(long, hide = true)]
    pub generate: Option<Generate>,
    /// Print this command's man page instead
    #[arg(long, hide = true)]
    pub page: Option<String>,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Boot two guests, move checked data between them, and show the modify_qp mask
    Demo,
    /// Start a cluster, run a command as root on every node, and end the cluster
    #[command(after_help = ABOUT_RUN)]
    Run {
        #[command(flatten)]
        args: RunArgs,
        #[command(flatten)]
        program: Program,
    },
    /// Start a cluster, and leave it running
    Up(UpArgs),
    /// Run a command in a cluster that is up
    #[command(after_help = ABOUT_EXEC)]
    Exec(ExecArgs),
    /// Show whether a cluster is up, and what runs it
    #[command(after_help = ABOUT_STATUS)]
    Status {
        /// The cluster's name [default: default]
        #[arg(long)]
        name: Option<Name>,
    },
    /// End a cluster, and report its faults
    Down(NameArg),
    /// Open a shell on node0: of the cluster that is up, or with options for one, of a new one
    Shell {
        /// Join this cluster [default: default, if that is up]
        #[arg(long)]
        name: Option<Name>,
        #[command(flatten)]
        args: RunArgs,
    },
    /// Change the faults of a running cluster (Documentation/faults.rst)
    Fault {
        #[command(flatten)]
        cluster: RunningArgs,
        #[command(flatten)]
        args: FaultCommandArgs,
    },
    /// Draw a running cluster's fabric, with each link's traffic, errors and state
    Draw(DrawArgs),
    /// Print a fat tree, for --topology (Documentation/topology.rst)
    FatTree(FatTree),
    /// Run a command in the guests' Debian on the host's CPU, to build what the guests run
    #[command(after_help = ABOUT_NATIVE)]
    Native(NativeArgs),
    /// Set up and build, without booting anything
    Build {
        /// The kernel to build the driver for
        #[arg(long, value_name = "stock|debug|DIR", default_value = "stock")]
        kernel: Kernel,
        /// Also download this Debian package; repeatable
        #[arg(long = "package", value_name = "NAME")]
        packages: Vec<Package>,
    },
    /// Write an archive that runs clusters with no set-up or privilege (Documentation/bundle.rst)
    Bundle(BundleArgs),
    /// Build Debian packages, and print their paths (Documentation/installing.rst)
    Package(PackageArgs),
    // `scripts/ferro` carries out the rest, or hands them to other programs.
    /// Run the tests; `ferro test --help` shows how to select them
    Test(Rest),
    /// Run the long tests and the fuzzers; `ferro soak --help` shows how to select them
    Soak(Rest),
    /// Measure speed and cost beside rxe and siw; `ferro bench --help` shows the options
    Bench(Rest),
    /// Write the driver as a patch series for Linux; `ferro series --help` shows the options
    Series(Rest),
    /// Run a host program that uses the ferro-cluster crate; meant as cargo's runner
    Enter {
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        program: Vec<OsString>,
    },
    /// Free the cache, unless a run is using it
    Clean,
}

impl Command {
    /// The name of a command that a bundle cannot carry out.
    pub fn needs_checkout(&self) -> Option<&'static str> {
        match self {
            Self::Native(_) => Some("native"),
            Self::Build { .. } => Some("build"),
            Self::Bundle(_) => Some("bundle"),
            Self::Package(_) => Some("package"),
            Self::Test(_) => Some("test"),
            Self::Soak(_) => Some("soak"),
            Self::Bench(_) => Some("bench"),
            Self::Series(_) => Some("series"),
            Self::Enter { .. } => Some("enter"),
            Self::Clean => Some("clean"),
            _ => None,
        }
    }
}

// The arguments of a command that another program reads.
#[derive(Args, Debug)]
pub struct Rest {
    #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
    _arguments: Vec<OsString>,
}

#[derive(Args, Debug)]
pub struct Program {
    /// The program and its arguments, which no shell interprets
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}

#[derive(Args, Debug)]
pub struct NameArg {
    /// The cluster's name
    #[arg(long, default_value = "default")]
    pub name: Name,
}

// A cluster that is up, or a run.
#[derive(Args, Debug)]
pub struct RunningArgs {
    /// The socket that a run was given with --control
    #[arg(long, value_name = "SOCKET", conflicts_with = "name")]
    pub control: Option<PathBuf>,
    #[command(flatten)]
    pub name: NameArg,
}

#[derive(Args, Debug)]
pub struct DrawArgs {
    #[command(flatten)]
    pub cluster: RunningArgs,
    /// Draw this topology instead, which needs no cluster
    #[arg(long, value_name = "FILE", conflicts_with_all = ["name", "control"])]
    pub topology: Option<PathBuf>,
    /// The file to write [default: standard output]
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// The format [default: by the file's extension, and else svg]
    #[arg(long, ignore_case = true)]
    pub format: Option<PictureFormat>,
}

#[derive(Args, Debug)]
pub struct EnvArgs {
    /// Set a variable for the command, or pass on your own; repeatable
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = OsStringValueParser::new().try_map(variable))]
    env: Vec<Option<OsString>>,
}

impl EnvArgs {
    /// Each as `NAME=VALUE`.
    pub fn variables(&self) -> Vec<OsString> {
        self.env.iter().flatten().cloned().collect()
    }
}

// How to start a cluster.
#[derive(Args, Debug)]
pub struct StartArgs {
    #[command(flatten)]
    pub config: Config,
    #[command(flatten)]
    pub faults: FaultArgs,
    /// Use what was last built
    #[arg(long)]
    pub no_build: bool,
}

// How to run a command in it.
#[derive(Args, Debug)]
pub struct CommandArgs {
    #[command(flatten)]
    pub env: EnvArgs,
    /// End the command after this long, with status 124; building and booting do not count
    #[arg(long, value_name = "SECONDS", value_parser = seconds, allow_negative_numbers = true)]
    pub timeout: Option<Duration>,
    /// Do not kill the other nodes' commands 5 s after one has failed
    #[arg(long)]
    pub keep_going: bool,
    /// This node's command never exits: kill it once the others have; repeatable
    #[arg(long = "server", value_name = "N", value_parser = node)]
    pub servers: Vec<usize>,
    /// Let a program that crashes leave core.NODE.PROGRAM.PID in its directory
    #[arg(long)]
    pub core: bool,
}

#[derive(Args, Debug)]
pub struct RunArgs {
    #[command(flatten)]
    pub start: StartArgs,
    #[command(flatten)]
    pub command: CommandArgs,
}

#[derive(Args, Debug)]
pub struct UpArgs {
    #[command(flatten)]
    pub name: NameArg,
    #[command(flatten)]
    pub start: StartArgs,
    #[command(flatten)]
    pub env: EnvArgs,
    /// Be the process that stays
    #[arg(long, hide = true)]
    pub serve: bool,
}

#[derive(Args, Debug)]
pub struct ExecArgs {
    #[command(flatten)]
    pub name: NameArg,
    /// The node to run it on [default: the first]
    #[arg(long, value_name = "N|all", value_parser = nodes)]
    pub node: Option<Nodes>,
    #[command(flatten)]
    pub args: CommandArgs,
    #[command(flatten)]
    pub program: Program,
}

#[derive(Clone, Copy, Debug)]
pub enum Nodes {
    First,
    One(usize),
    All,
}

#[derive(Args, Debug)]
pub struct NativeArgs {
    /// Add a Debian package, as for the guests; repeatable
    #[arg(long = "package", value_name = "NAME")]
    pub packages: Vec<Package>,
    /// Also show this directory, read-write at the same path; repeatable
    #[arg(long = "share", value_name = "DIR")]
    #[arg(value_parser = PathBufValueParser::new().try_map(Share::new))]
    pub shares: Vec<Share>,
    #[command(flatten)]
    pub env: EnvArgs,
    #[command(flatten)]
    pub program: Program,
}

#[derive(Args, Debug)]
pub struct BundleArgs {
    /// The archive to write, such as ferro.tar.zst
    #[arg(long, value_name = "FILE")]
    pub output: PathBuf,
    /// Add a Debian package to its guests; repeatable
    #[arg(long = "package", value_name = "NAME")]
    pub packages: Vec<Package>,
}

#[derive(Args, Debug)]
pub struct PackageArgs {
    /// Where to put the packages [default: in the cache]
    #[arg(long, value_name = "DIR")]
    pub output: Option<PathBuf>,
    /// Build the module for this flavour of Debian's kernel [default: that of the guests]
    #[arg(long, value_name = "RELEASE")]
    pub kernel: Option<String>,
    /// Package this ferro.ko, which you built for your own kernel
    #[arg(long, value_name = "FILE")]
    pub module: Option<PathBuf>,
    /// Use what was last built
    #[arg(long)]
    pub no_build: bool,
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::error::ErrorKind;

    fn parse(line: &str) -> Result<Cli, clap::Error> {
        Cli::try_parse_from(["ferro"].into_iter().chain(line.split(' ')))
    }

    fn run(line: &str) -> (RunArgs, Vec<OsString>) {
        match parse(line).unwrap().command {
            Some(Command::Run { args, program }) => (args, program.command),
            other => panic!("{line}: {other:?}"),
        }
    }

    #[test]
    fn the_command_keeps_its_own_options() {
        for line in [
            "run --nodes 2 -- ls --nodes -- -l",
            "run --nodes=2 ls --nodes -- -l",
        ] {
            let (args, command) = run(line);
            assert_eq!(
                args.start.config,
                Config {
                    nodes: 2,
                    ..Config::default()
                }
            );
            assert_eq!(command, ["ls", "--nodes", "--", "-l"]);
        }
    }

    #[test]
    fn the_last_of_a_repeated_option_counts() {
        let (args, _) = run("run --timeout 9 --kernel-arg a --timeout 2s --kernel-arg b true");
        assert_eq!(args.command.timeout, Some(Duration::from_secs(2)));
        assert_eq!(args.start.config.kernel_args, ["a", "b"]);
    }

    #[test]
    fn a_variable_is_set_or_passed_on() {
        let (args, _) = run("run --env A=b=c --env PATH --env FERRO_UNSET --env E= true");
        let path = format!("PATH={}", std::env::var("PATH").unwrap());
        assert_eq!(args.command.env.variables(), ["A=b=c", &path, "E="]);
    }

    #[test]
    fn help_belongs_to_whoever_it_follows() {
        let help = parse("run --nodes 2 --help").unwrap_err();
        assert_eq!(help.kind(), ErrorKind::DisplayHelp);
        assert_eq!(run("run -- ls --help").1, ["ls", "--help"]);
        assert_eq!(run("run ls --help").1, ["ls", "--help"]);
    }

    #[test]
    fn refusals_name_the_cause() {
        for (line, cause) in [
            ("run", "not provided: <COMMAND>"),
            ("run --nodes 17 true", "from 1 to 16"),
            ("run --cpus 0 true", "from 1 to 8"),
            ("run --memory 2 true", "at least 512M"),
            ("run --memory 1X true", "at least 512M"),
            ("run --capture-limit 0 true", "at least 1M"),
            ("run --timeout -1 true", "positive"),
            ("run --timeout nan true", "positive"),
            ("run --kernel fast true", "stock, debug"),
            ("run --sm open true", "opensm, static, none"),
            ("run --node 2 true", "'--node'"),
            ("run --env =1 true", "NAME=VALUE"),
            ("run --env A-B true", "NAME=VALUE"),
            ("run --package a,b true", "one Debian package"),
            ("exec --node first true", "or all"),
            ("up --name ../x", "letters, digits"),
            ("fault --control c --name n drop", "cannot be used with"),
            ("shell ls", "unexpected argument 'ls'"),
        ] {
            let message = ferro_control::program::one_line(parse(line).unwrap_err()).to_string();
            assert!(
                message.contains(cause) && !message.contains('\n'),
                "{line}: {message}"
            );
        }
    }
}
