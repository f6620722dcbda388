// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ferro run` and `ferro shell`: joins the caller's streams to a command in the guests.

mod streams;
mod terminal;

use crate::cluster::{Cluster, Job, Node};
use crate::options::Options;
use crate::paths::Share;
use crate::{build, FAILED};
use anyhow::{bail, Result};
use ferro_control::agent::{Message, Spawn};
use ferro_control::Request;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{process, thread};
use streams::{emit, End};
use terminal::RawTerminal;

const TIMED_OUT: u8 = 124;
/// What a shell reports for a process that died of SIGPIPE.
const BROKEN_PIPE: u8 = 141;
/// How often the deadlines, the terminal's size and the cluster's processes are looked at.
const TICK: Duration = Duration::from_millis(100);
/// How long the other nodes have to finish once the command has failed on one.
const GRACE: Duration = Duration::from_secs(5);
/// How long a killed command has to die, and a run that has timed out to say what it knows.
const LAST_WORDS: Duration = Duration::from_secs(60);

/// Runs `argv` on every node, and returns the first non-zero status.
pub fn run(options: &Options, argv: Vec<OsString>) -> Result<u8> {
    session(options, argv, false)
}

/// Runs a shell on node0.
pub fn shell(options: &Options) -> Result<u8> {
    let mut term = OsString::from("TERM=");
    term.push(std::env::var_os("TERM").unwrap_or_default());
    session(options, vec!["env".into(), term, "bash".into()], true)
}

fn session(options: &Options, argv: Vec<OsString>, is_shell: bool) -> Result<u8> {
    let nodes = if is_shell { 1 } else { options.nodes };
    let here = Share::new(Path::new("."))?;
    let spawn = Spawn {
        directory: here.guest.clone().into(),
        argv,
        terminal: is_shell && io::stdin().is_terminal(),
    };
    let mut shares = vec![here];
    for directory in &options.shares {
        shares.push(Share::new(directory)?);
    }
    build::for_cluster(options)?;
    let cluster = Cluster::start(options, shares)?;
    let watchdog = options.timeout.map(start_watchdog);
    let outcome = attend(&cluster, &cluster.nodes[..nodes], &spawn, options);
    let is_whole = outcome.as_ref().is_ok_and(|outcome| outcome.is_whole);
    let _watchdog = watchdog.filter(|_| !is_whole);
    let reported = report(&cluster, is_whole && !is_shell);
    let checked = match is_whole {
        // The error has the kernel's last words.
        _ if outcome.is_err() => Ok(()),
        true => cluster.check(),
        // The command may still be running, and the guest in no state to answer.
        false => cluster.nodes.iter().try_for_each(Node::check_console),
    };
    let captured = cluster.finish_capture().map(|notes| show(notes, "\n"));
    let status = outcome?.status;
    let results = [checked, reported, captured];
    let errors = Vec::from_iter(results.into_iter().filter_map(Result::err));
    show(errors.iter().map(|error| format!("{error:#}")), "\n");
    Ok(if status == 0 && !errors.is_empty() {
        FAILED
    } else {
        status
    })
}

/// Ends a run whose timeout is held up, as by a reader of its stderr, unless the result is dropped.
fn start_watchdog(timeout: Duration) -> mpsc::Sender<()> {
    let (guard, dropped) = mpsc::channel();
    thread::spawn(move || {
        let limit = timeout.saturating_add(LAST_WORDS);
        if dropped.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
            process::exit(TIMED_OUT.into());
        }
    });
    guard
}

/// Prints the last notes, and what each fault has done.
fn report(cluster: &Cluster, needs_faults_to_fire: bool) -> Result<()> {
    let Some(emulator) = &cluster.emulator else {
        return Ok(());
    };
    let (notes, capture) = cluster.notes();
    show(notes, "\n");
    let report = emulator.ask(&Request::Report)?;
    // The notes had the seed.
    let faults = report
        .lines()
        .filter(|line| !line.starts_with("fault seed "));
    show(faults, "\n");
    capture?;
    if needs_faults_to_fire {
        emulator.ask(&Request::CheckFired)?;
    }
    Ok(())
}

fn show(notes: impl IntoIterator<Item = impl std::fmt::Display>, newline: &str) {
    for note in notes {
        // The command's own output reports a stream that has closed.
        let _ = emit(io::stderr(), format!("ferro: {note}{newline}").as_bytes());
    }
}

struct Outcome {
    status: u8,
    /// Whether the command has ended on every node.
    is_whole: bool,
}

/// The command's first failure.
struct Failure {
    node: usize,
    status: u8,
    /// When the others are killed, and after that, when they are given up on.
    deadline: Instant,
    others_killed: bool,
}

fn attend(cluster: &Cluster, nodes: &[Node], spawn: &Spawn, options: &Options) -> Result<Outcome> {
    let mut terminal = spawn.terminal.then(RawTerminal::enter).transpose()?;
    let newline = if spawn.terminal { "\r\n" } else { "\n" };
    let (ended, ends) = mpsc::channel();
    let mut running = BTreeMap::new();
    for node in nodes {
        let prefix = (nodes.len() > 1).then(|| format!("{}: ", node.name));
        let job = streams::start(node, spawn, prefix, node.index == 0, ended.clone())?;
        running.insert(node.index, job);
    }

    let started = Instant::now();
    let mut failure: Option<Failure> = None;
    let unless_failed = loop {
        if let Some((terminal, job)) = terminal.as_mut().zip(running.get(&0)) {
            terminal.pass_size(job);
        }
        show(cluster.notes_so_far(), newline);
        match ends.recv_timeout(TICK) {
            Ok(End::Exit { node, status }) => {
                running.remove(&node);
                failure = failure.or((status != 0).then(|| Failure {
                    node,
                    status,
                    deadline: Instant::now() + GRACE,
                    others_killed: false,
                }));
            }
            Ok(End::CannotWrite(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
                return Ok(Outcome {
                    status: failure.map_or(BROKEN_PIPE, |failure| failure.status),
                    is_whole: false,
                });
            }
            Ok(End::CannotWrite(error)) => bail!("cannot write the output: {error}"),
            Err(_) => cluster.alive()?,
        }
        if running.is_empty() {
            break 0;
        }
        if let Some(limit) = options.timeout.filter(|&limit| started.elapsed() > limit) {
            let (seconds, names) = (limit.as_secs_f64(), names(&running));
            let line = format!("timed out after {seconds} s; still running on {names}");
            show([line], newline);
            show(stalled_qps(cluster).lines(), newline);
            break TIMED_OUT;
        }
        if let Some(failure) = failure.as_mut().filter(|_| !options.keep_going) {
            if !failure.end_others(&running) {
                break failure.status;
            }
        }
    };
    Ok(Outcome {
        status: failure.map_or(unless_failed, |failure| failure.status),
        is_whole: running.is_empty(),
    })
}

impl Failure {
    /// Kills the other nodes' commands after the grace. False once they have had time to die.
    fn end_others(&mut self, running: &BTreeMap<usize, Job>) -> bool {
        let now = Instant::now();
        let kills = now > self.deadline && !std::mem::replace(&mut self.others_killed, true);
        if kills {
            let (node, status, names) = (self.node, self.status, names(running));
            let line = format!(
                "the command failed on node{node} with status {status}, so it is killed on \
                 {names}; --keep-going would wait"
            );
            show([line], "\n");
            running.values().for_each(|job| job.send(Message::Kill));
        }
        // A command's exit comes after its output, which a slow reader may be holding up.
        if kills || (self.others_killed && streams::is_writing()) {
            self.deadline = now + LAST_WORDS;
        }
        now <= self.deadline
    }
}

fn names(running: &BTreeMap<usize, Job>) -> String {
    Vec::from_iter(running.keys().map(|node| format!("node{node}"))).join(", ")
}

fn stalled_qps(cluster: &Cluster) -> String {
    let answer = cluster
        .emulator()
        .and_then(|emulator| emulator.ask(&Request::StalledQps));
    // The final report says so if the emulator does not answer.
    answer.unwrap_or_default()
}
