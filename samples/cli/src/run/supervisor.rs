// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Waits for the command on all nodes, and enforces `--timeout` and `--keep-going`.

use super::streams::{log, Event, Streams};
use super::terminal::RawTerminal;
use crate::args::RunArgs;
use anyhow::{bail, Result};
use ferro_cluster::{Cluster, Job, Node};
use ferro_control::agent::{Message, Spawn};
use ferro_control::Request;
use std::time::{Duration, Instant};
use std::{collections::BTreeMap, io::ErrorKind};

pub const TIMED_OUT: u8 = 124;
/// What a shell reports for a process that died of SIGPIPE.
const BROKEN_PIPE: u8 = 141;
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
    cluster: &Cluster,
    nodes: &[Node],
    spawn: &Spawn,
    args: &RunArgs,
) -> Result<Outcome> {
    let mut terminal = spawn.terminal.then(RawTerminal::enter).transpose()?;
    let newline = if spawn.terminal { "\r\n" } else { "\n" };
    let (streams, events) = Streams::new(nodes.len() > 1);
    let start = |node: &Node| Ok((node.index, streams.start(node, spawn)?));
    let mut running = nodes.iter().map(start).collect::<Result<Jobs>>()?;

    let started = Instant::now();
    let mut failure: Option<Failure> = None;
    let status = loop {
        if let Some((terminal, job)) = terminal.as_mut().zip(running.get(&0)) {
            terminal.forward_size(job);
        }
        log(cluster.take_log(), newline);
        match events.recv_timeout(POLL_INTERVAL) {
            Ok(Event::Exit(node, status)) => {
                running.remove(&node);
                let kill_at = Instant::now() + GRACE_PERIOD;
                let others = Phase::Grace { kill_at };
                failure = failure.or((status != 0).then_some(Failure {
                    node,
                    status,
                    others,
                }));
            }
            Ok(Event::WriteError(e)) if e.kind() == ErrorKind::BrokenPipe => break BROKEN_PIPE,
            Ok(Event::WriteError(error)) => bail!("cannot write the output: {error}"),
            Err(_) => cluster.check_running()?,
        }
        if running.is_empty() {
            break 0;
        }
        if let Some(timeout) = args.timeout.filter(|&timeout| started.elapsed() > timeout) {
            let (seconds, names) = (timeout.as_secs_f64(), names(&running));
            // If the emulator does not reply, the final report says so.
            let stalled = cluster.emulator().and_then(|e| e.ask(&Request::StalledQps));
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
