// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Runs the user's command in a cluster, and reports what happened. `run`, `exec` and `shell` all
//! do that here.

mod streams;
mod supervisor;
pub mod terminal;

use crate::args::{CommandArgs, Nodes};
use anyhow::{ensure, Result};
use ferro_cluster::{remote::Remote, Share};
use ferro_control::{agent::Spawn, program::FAILED, Request};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::{env, ffi::OsString, ops::Range, time::Duration};
pub use streams::{log, show_log};
use supervisor::TIMED_OUT;

/// How long a command that has timed out may take to print its report.
const REPORT_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Session<'a> {
    args: &'a CommandArgs,
    argv: Vec<OsString>,
    nodes: Range<usize>,
}

impl<'a> Session<'a> {
    /// Checks the nodes that the user has named against those of the `cluster`.
    pub fn new(
        args: &'a CommandArgs,
        argv: Vec<OsString>,
        nodes: Nodes,
        cluster: Range<usize>,
    ) -> Result<Self> {
        let nodes = match nodes {
            Nodes::All => cluster,
            Nodes::First => cluster.start..cluster.start + 1,
            Nodes::One(node) => {
                let (first, last) = (cluster.start, cluster.end - 1);
                ensure!(
                    node >= first,
                    "there is no node{node}; the first is node{first}"
                );
                ensure!(
                    node <= last,
                    "there is no node{node}; the last is node{last}"
                );
                node..node + 1
            }
        };
        for server in &args.servers {
            ensure!(
                nodes.contains(server),
                "--server {server}: the command does not run on node{server}"
            );
        }
        ensure!(
            nodes.clone().any(|node| !args.servers.contains(&node)),
            "--server leaves no node to wait for; run the command on several"
        );
        Ok(Self { args, argv, nodes })
    }

    /// Runs the command in a cluster that stays up.
    pub fn run_and_leave(&self, remote: &Remote) -> Result<u8> {
        let watchdog = self.args.timeout.map(start_watchdog);
        remote.share(&Share::new(".")?)?;
        drop(watchdog);
        // A capture that has failed is for `down` to report.
        self.run(remote, |all_exited| {
            _ = remote.sync_log();
            vec![remote.check_kernels(all_exited)]
        })
    }

    /// Returns the command's status, or if that is 0, whether the checks of `finish` passed. That
    /// is told whether the command has exited everywhere; if not, its guest may not respond.
    pub fn run(&self, remote: &Remote, finish: impl FnOnce(bool) -> Vec<Result<()>>) -> Result<u8> {
        let terminal = terminal::streams(self.nodes.len());
        let term = env::var_os("TERM").filter(|_| terminal.stdout);
        let term = term.map(|term| OsString::from_iter(["TERM=".into(), term]));
        let spawn = Spawn {
            directory: env::current_dir()?.into(),
            argv: self.argv.clone(),
            env: [
                Vec::from_iter(term),
                remote.description.env.clone(),
                self.args.env.variables(),
            ]
            .concat(),
            terminal,
            dumps_core: self.args.core,
        };
        let watchdog = self.args.timeout.map(start_watchdog);
        let outcome = supervisor::supervise(remote, self.nodes.clone(), &spawn, self.args);
        let all_exited = outcome.as_ref().is_ok_and(|outcome| outcome.all_exited);
        let _watchdog = watchdog.filter(|_| !all_exited);
        let results = finish(all_exited);
        show_log(remote, "\n");
        // After a crash, the checks would only repeat its cause.
        let status = outcome?.status;
        let verdict = report(results);
        Ok(if status == 0 { verdict } else { status })
    }
}

/// Prints the errors, and returns the status that they give.
pub fn report(results: Vec<Result<()>>) -> u8 {
    let errors = Vec::from_iter(results.into_iter().filter_map(Result::err));
    log(errors.iter().map(|error| format!("{error:#}")), "\n");
    if errors.is_empty() {
        0
    } else {
        FAILED
    }
}

/// The last checks of a cluster, which then stops. `guests_respond` is as for [`Session::run`].
pub fn finish_cluster(
    remote: &Remote,
    faults_must_fire: bool,
    guests_respond: bool,
) -> Vec<Result<()>> {
    vec![
        report_faults(remote, faults_must_fire),
        remote.check_kernels(guests_respond),
        remote.stop(),
    ]
}

/// Prints the rest of the log, and how often each fault has fired.
fn report_faults(remote: &Remote, must_have_fired: bool) -> Result<()> {
    if !remote.description.has_hca {
        return Ok(());
    }
    let capture = remote.sync_log();
    show_log(remote, "\n");
    let report = remote.ask(Request::Report)?;
    // The log has already given the seed.
    let is_new = |line: &&str| !line.starts_with("fault seed ");
    log(report.lines().filter(is_new), "\n");
    capture?;
    if must_have_fired {
        remote.ask(Request::CheckFired)?;
    }
    Ok(())
}

/// Enforces `--timeout` even if the run is blocked, as by a full stderr. Drop the result to cancel.
fn start_watchdog(timeout: Duration) -> mpsc::Sender<()> {
    let (guard, dropped) = mpsc::channel();
    std::thread::spawn(move || {
        let timeout = timeout.saturating_add(REPORT_TIMEOUT);
        if dropped.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout) {
            crate::exit::now(TIMED_OUT);
        }
    });
    guard
}
