// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Waits for the command on all nodes, and enforces `--timeout`, `--keep-going` and `--server`.

use super::streams::{log, show_some_log, Event, Streams};
use super::terminal::RawTerminal;
use crate::args::CommandArgs;
use anyhow::{bail, Result};
use ferro_cluster::{remote::Remote, Job};
use ferro_control::agent::{Message, Spawn};
use ferro_control::Request;
use std::time::{Duration, Instant};
use std::{collections::BTreeMap, io::ErrorKind, ops::Range};

pub const TIMED_OUT: u8 = 124;
/// What a shell reports for a process that died of SIGPIPE.
const BROKEN_PIPE: u8 = 141;
/// Likewise for SIGKILL.
const KILLED: u8 = 137;
/// How often the deadlines, the terminal's size and the cluster's processes are checked.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long the other nodes have to finish once the command has failed on one.
const GRACE_PERIOD: Duration = Duration::from_secs(5);
/// How long to wait for a killed command to exit.
const KILL_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Outcome {
    pub status: u8,
    pub all_exited: bool,
}

/// The command's first failure.
struct Failure {
    node: usize,
    status: u8,
    others: Phase,
}

/// What is happening to the other nodes' commands.
enum Phase {
    Grace { kill_at: Instant },
    Killed { give_up_at: Instant },
}

type Jobs = BTreeMap<usize, Job>;

pub fn supervise(
    remote: &Remote,
    nodes: Range<usize>,
    spawn: &Spawn,
    args: &CommandArgs,
) -> Result<Outcome> {
    let is_raw = spawn.terminal.stdin;
    let mut terminal = is_raw
        .then(|| RawTerminal::enter(spawn.terminal.size))
        .transpose()?;
    let newline = if is_raw { "\r\n" } else { "\n" };
    let ((streams, events), first) = (Streams::new(nodes.len() > 1), nodes.start);
    let start = |node| Ok((node, streams.start(remote, node, spawn, node == first)?));
    let mut running = nodes.map(start).collect::<Result<Jobs>>()?;

    let started = Instant::now();
    let (mut failure, mut servers_killed) = (None::<Failure>, false);
    let status = loop {
        if let Some((terminal, job)) = terminal.as_mut().zip(running.get(&first)) {
            terminal.forward_size(job);
        }
        let may_have_more = show_some_log(remote, newline);
        match events.recv_timeout(if may_have_more {
            Duration::ZERO
        } else {
            POLL_INTERVAL
        }) {
            Ok(Event::Exit(node, status)) => {
                running.remove(&node);
                let has_failed = status != 0 && !(servers_killed && status == KILLED);
                let others = Phase::Grace {
                    kill_at: Instant::now() + GRACE_PERIOD,
                };
                failure = failure.or(has_failed.then_some(Failure {
                    node,
                    status,
                    others,
                }));
                if running.keys().all(|node| args.servers.contains(node)) {
                    running.values().for_each(|job| job.send(Message::Kill));
                    servers_killed = true;
                }
            }
            Ok(Event::WriteError(e)) if e.kind() == ErrorKind::BrokenPipe => break BROKEN_PIPE,
            Ok(Event::WriteError(error)) => bail!("cannot write the output: {error}"),
            Err(_) => remote.check_running()?,
        }
        if running.is_empty() {
            break 0;
        }
        if let Some(timeout) = args.timeout.filter(|&timeout| started.elapsed() > timeout) {
            let (seconds, names) = (timeout.as_secs_f64(), names(&running));
            // If the emulator does not reply, the final report says so.
            let stalled = remote.ask(Request::StalledQps);
            let line = format!("timed out after {seconds} s; still running on {names}");
            log([line], newline);
            log(stalled.unwrap_or_default().lines(), newline);
            break TIMED_OUT;
        }
        if let Some(failure) = failure.as_mut().filter(|_| !args.keep_going) {
            if !failure.keep_waiting(&running, &streams) {
                break failure.status;
            }
        }
    };
    Ok(Outcome {
        status: failure.map_or(status, |failure| failure.status),
        all_exited: running.is_empty(),
    })
}

impl Failure {
    /// Kills the other commands after the grace period. False if they then fail to exit.
    fn keep_waiting(&mut self, running: &Jobs, streams: &Streams) -> bool {
        let (now, node, status) = (Instant::now(), self.node, self.status);
        match self.others {
            Phase::Grace { kill_at } if now <= kill_at => return true,
            Phase::Grace { .. } => {
                let line = format!(
                    "the command failed on node{node} with status {status}, so it is killed on \
                     {}; --keep-going would wait",
                    names(running)
                );
                log([line], "\n");
                running.values().for_each(|job| job.send(Message::Kill));
            }
            // A command's exit arrives after its output, which a slow reader is holding up.
            Phase::Killed { .. } if streams.is_writing() => {}
            Phase::Killed { give_up_at } => return now <= give_up_at,
        }
        let give_up_at = Instant::now() + KILL_TIMEOUT;
        self.others = Phase::Killed { give_up_at };
        true
    }
}

fn names(running: &Jobs) -> String {
    Vec::from_iter(running.keys().map(|node| format!("node{node}"))).join(", ")
}
