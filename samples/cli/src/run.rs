// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ferro run` and `ferro shell`: boots a cluster, runs the command, and reports what happened.

mod streams;
mod supervisor;
mod terminal;

use crate::args::RunArgs;
use anyhow::{ensure, Result};
use ferro_cluster::{build, root, Cluster, Node, Share};
use ferro_control::args::{is_setting, FaultArgs};
use ferro_control::{agent::Spawn, program::FAILED, Request, Shape};
use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::{ffi::OsString, time::Duration};
use streams::log;
use supervisor::TIMED_OUT;

/// How long a run that has timed out may take to print its report.
const REPORT_TIMEOUT: Duration = Duration::from_secs(60);

/// Runs `argv` on every node, and returns the first non-zero status.
pub fn run(args: RunArgs, argv: Vec<OsString>) -> Result<u8> {
    let program = argv[0].to_string_lossy();
    ensure!(
        args.faults == FaultArgs::default() || !is_setting(&program),
        "{program:?} is not a command; quote a fault's whole spec, as in --fault 'drop nth=1'"
    );
    session(args, argv, false)
}

/// Runs a shell on node0.
pub fn shell(args: RunArgs) -> Result<u8> {
    let mut term = OsString::from("TERM=");
    term.push(std::env::var_os("TERM").unwrap_or_default());
    session(args, vec!["env".into(), term, "bash".into()], true)
}

fn session(mut args: RunArgs, argv: Vec<OsString>, is_shell: bool) -> Result<u8> {
    let spawn = Spawn {
        directory: root::env_path("FERRO_CWD")?.into(),
        argv,
        terminal: is_shell && io::stdin().is_terminal(),
    };
    args.config.shares.push(Share::new(".")?);
    let cluster = start(&args)?;
    let nodes = &cluster.nodes[..if is_shell { 1 } else { args.config.nodes }];

    let watchdog = args.timeout.map(start_watchdog);
    let outcome = supervisor::supervise(&cluster, nodes, &spawn, &args);
    let all_exited = outcome.as_ref().is_ok_and(|outcome| outcome.all_exited);
    let _watchdog = watchdog.filter(|_| !all_exited);
    let mut results = vec![report_faults(&cluster, all_exited && !is_shell)];
    if all_exited {
        results.push(cluster.check());
    } else if outcome.is_ok() {
        // The command may still be running, and its guest may not respond.
        results.push(cluster.nodes.iter().try_for_each(Node::check_console));
    }
    if args.config.capture.is_some() {
        results.push(cluster.emulator()?.stop().map(|lines| log(lines, "\n")));
    }
    let status = outcome?.status;
    let errors = Vec::from_iter(results.into_iter().filter_map(Result::err));
    log(errors.iter().map(|error| format!("{error:#}")), "\n");
    Ok(if status == 0 && !errors.is_empty() {
        FAILED
    } else {
        status
    })
}

/// Builds and boots the cluster, and injects the faults. Bad faults are refused first.
fn start(args: &RunArgs) -> Result<Cluster> {
    let (config, faults) = (&args.config, args.faults.read(root::host_path)?);
    let has_files = config.control.is_some() || config.capture.is_some();
    ensure!(
        !config.no_hca || (faults.is_empty() && !config.explain && !has_files),
        "faults, --control, --explain and --capture need the HCA that --no-hca leaves out"
    );
    let (nodes, ports, clear) = (config.nodes, config.ports, false);
    faults.parse(Shape { nodes, ports })?;
    if !args.no_build {
        build::for_config(config)?;
    }
    let cluster = Cluster::start(config)?;
    if !faults.is_empty() {
        cluster
            .emulator()?
            .ask(&Request::Inject { faults, clear })?;
    }
    Ok(cluster)
}

/// Enforces `--timeout` even if the run is blocked, as by a full stderr. Drop the result to cancel.
fn start_watchdog(timeout: Duration) -> mpsc::Sender<()> {
    let (guard, dropped) = mpsc::channel();
    std::thread::spawn(move || {
        let timeout = timeout.saturating_add(REPORT_TIMEOUT);
        if dropped.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout) {
            std::process::exit(TIMED_OUT.into());
        }
    });
    guard
}

/// Prints the rest of the log, and how often each fault has fired.
fn report_faults(cluster: &Cluster, must_have_fired: bool) -> Result<()> {
    let Ok(emulator) = cluster.emulator() else {
        return Ok(());
    };
    let (lines, capture) = cluster.sync_log();
    log(lines, "\n");
    let report = emulator.ask(&Request::Report)?;
    // The log has already given the seed.
    let is_new = |line: &&str| !line.starts_with("fault seed ");
    log(report.lines().filter(is_new), "\n");
    capture?;
    if must_have_fired {
        emulator.ask(&Request::CheckFired)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::args::{Cli, Command};
    use clap::Parser;

    #[test]
    fn an_unquoted_spec_is_refused_before_anything_boots() {
        let cli = Cli::parse_from("ferro run --fault drop nth=1 -- true".split(' '));
        let Some(Command::Run { args, command }) = cli.command else {
            panic!("{cli:?}");
        };
        let error = run(args, command).unwrap_err().to_string();
        assert!(error.contains("quote a fault's whole spec"), "{error}");
    }

    #[test]
    fn options_that_need_the_hca_are_refused_without_it() {
        for option in ["--explain", "--fault=drop", "--capture=x", "--control=x"] {
            let cli = Cli::parse_from(["ferro", "shell", "--no-hca", option]);
            let Some(Command::Shell(args)) = cli.command else {
                panic!("{cli:?}");
            };
            let error = start(&args).err().unwrap();
            assert!(error.to_string().contains("need the HCA"), "{error}");
        }
    }
}
