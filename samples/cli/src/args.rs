// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The command line. The help, the man pages and the shell completions are generated from it.

use clap::{Args, Parser, Subcommand, ValueHint};
use ferro_cluster::{Config, Kernel};
use ferro_control::args::{FaultArgs, FaultCommandArgs, Generate};
use std::{ffi::OsString, path::PathBuf, time::Duration};

const ABOUT_FERRO: &str = "\
Ferro needs no hardware and no KVM, and runs as root or with user namespaces. The first command
downloads a toolchain, QEMU and a kernel, and builds Ferro, which takes minutes. It keeps them in
$FERRO_CACHE (default: $XDG_CACHE_HOME/ferro or ~/.cache/ferro), which must hold nothing else.

`ferro COMMAND --help` shows a command's options. The manual is in Documentation/ of the source,
and in /usr/share/doc/ferro/Documentation once installed.";

const ABOUT_RUN: &str = "\
The command runs in the current directory, which the guests share. For example:
  ferro run --nodes 2 -- sh -c 'gcc -o /tmp/prog prog.c -lrdmacm -libverbs && /tmp/prog'

The exit status is that of the first node whose command fails. Otherwise it is 124 if --timeout
ran out, 125 if Ferro failed, a guest's kernel reported a bug or a fault never fired, and else 0.";

/// Run commands on an emulated InfiniBand cluster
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
    /// Run a command as root on every node
    #[command(after_help = ABOUT_RUN)]
    Run {
        #[command(flatten)]
        args: RunArgs,
        /// The program and its arguments, which no shell interprets
        #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
        command: Vec<OsString>,
    },
    /// Open a shell on node0
    Shell(RunArgs),
    /// Change the faults of a running cluster (Documentation/faults.rst)
    Fault {
        /// The socket that the run was given with --control
        #[arg(long, value_name = "SOCKET")]
        control: PathBuf,
        #[command(flatten)]
        args: FaultCommandArgs,
    },
    /// Set up and build, without booting anything
    Build {
        /// The kernel to build the driver for
        #[arg(long, default_value = "stock")]
        kernel: Kernel,
    },
    /// Build Debian packages, and print their paths (Documentation/installing.rst)
    Package(PackageArgs),
    // `scripts/ferro` carries out the rest, or hands them to other programs.
    /// Run the tests; `ferro test --help` shows how to select them
    Test,
    /// Run the long tests and the fuzzers; `ferro soak --help` shows how to select them
    Soak,
    /// Measure speed and cost beside rxe and siw; `ferro bench --help` shows the options
    Bench,
    /// Run a host program that uses the ferro-cluster crate; meant as cargo's runner
    Enter {
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        program: Vec<OsString>,
    },
    /// Free the cache, unless a run is using it
    Clean,
}

#[derive(Args, Debug)]
pub struct RunArgs {
    #[command(flatten)]
    pub config: Config,
    #[command(flatten)]
    pub faults: FaultArgs,
    /// End the command after this long, with status 124; building and booting do not count
    #[arg(long, value_name = "SECONDS", value_parser = seconds, allow_negative_numbers = true)]
    pub timeout: Option<Duration>,
    /// Do not kill the other nodes' commands 5 s after one has failed
    #[arg(long)]
    pub keep_going: bool,
    /// Use what was last built
    #[arg(long)]
    pub no_build: bool,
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

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.strip_suffix('s').unwrap_or(text).parse().ok();
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let positive = duration.filter(|duration| !duration.is_zero());
    positive.ok_or("expected a positive number of seconds")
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
            Some(Command::Run { args, command }) => (args, command),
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
                args.config,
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
        assert_eq!(args.timeout, Some(Duration::from_secs(2)));
        assert_eq!(args.config.kernel_args, ["a", "b"]);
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
            ("fault drop", "not provided: --control"),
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
