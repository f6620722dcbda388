// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ferro run` and `ferro shell`: joins the caller's streams to a command in the guests.

use crate::cluster::{Cluster, Emulator, Job, Node};
use crate::options::Options;
use crate::paths::Share;
use crate::{build, FAILED};
use anyhow::Result;
use ferro_cli::{Message, Spawn, CHUNK};
use rustix::termios::{tcgetattr, tcgetwinsize, tcsetattr, OptionalActions, Termios};
use std::ffi::OsString;
use std::io::{self, IsTerminal, Read, Write};
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

const TIMED_OUT: u8 = 124;
/// What a shell reports for a process that died of SIGPIPE.
const BROKEN_PIPE: u8 = 141;
/// How often the deadline, the terminal's size and the cluster's processes are looked at.
const TICK: Duration = Duration::from_millis(100);

/// Runs `argv` on every node, and returns the first non-zero status.
pub fn run(options: &Options, argv: Vec<OsString>) -> Result<u8> {
    session(options, argv, options.nodes, false)
}

/// Runs a shell on node0.
pub fn shell(options: &Options) -> Result<u8> {
    let mut term = OsString::from("TERM=");
    term.push(std::env::var_os("TERM").unwrap_or_default());
    session(
        options,
        vec!["env".into(), term, "bash".into()],
        1,
        io::stdin().is_terminal(),
    )
}

fn session(options: &Options, argv: Vec<OsString>, nodes: usize, terminal: bool) -> Result<u8> {
    let here = Share::new(Path::new("."))?;
    let spawn = Spawn {
        directory: here.guest.clone().into(),
        argv,
        terminal,
    };
    let mut shares = vec![here];
    for directory in &options.shares {
        shares.push(Share::new(directory)?);
    }
    build::for_cluster(options)?;
    let cluster = Cluster::start(options, shares)?;
    let status = attend(&cluster, &cluster.nodes[..nodes], &spawn, options.timeout);
    let reported = cluster.emulator.as_ref().map_or(Ok(()), report);
    let status = status?;
    if matches!(status, TIMED_OUT | BROKEN_PIPE) {
        // The command may still be running, and the guest in no state to answer.
        return Ok(status);
    }
    if let Err(error) = cluster.check().and(reported) {
        eprintln!("ferro: {error:#}");
        return Ok(if status == 0 { FAILED } else { status });
    }
    Ok(status)
}

/// Prints the last notes, and what each fault has done.
fn report(emulator: &Emulator) -> Result<()> {
    let (notes, capture) = emulator.notes();
    show(notes, "\n");
    show(emulator.ask(&["report"])?.lines(), "\n");
    capture
}

fn show(notes: impl IntoIterator<Item = impl std::fmt::Display>, newline: &str) {
    for note in notes {
        // The command's own output reports a stream that has closed.
        let _ = emit(io::stderr(), format!("ferro: {note}{newline}").as_bytes());
    }
}

/// Why the caller's wait for one node is over.
enum End {
    Exit(u8),
    CannotWrite(io::Error),
}

fn attend(cluster: &Cluster, nodes: &[Node], spawn: &Spawn, limit: Option<Duration>) -> Result<u8> {
    let mut terminal = spawn.terminal.then(RawTerminal::enter).transpose()?;
    let (ended, ends) = mpsc::channel();
    let mut jobs = Vec::new();
    for node in nodes {
        let prefix = (nodes.len() > 1).then(|| format!("{}: ", node.name));
        jobs.push(start(node, spawn, prefix, jobs.is_empty(), ended.clone())?);
    }

    let started = Instant::now();
    let (mut status, mut running) = (0, nodes.len());
    while running > 0 {
        if let Some(terminal) = &mut terminal {
            terminal.pass_size(&jobs[0]);
        }
        if let Some(emulator) = &cluster.emulator {
            show(
                emulator.notes_so_far(),
                if spawn.terminal { "\r\n" } else { "\n" },
            );
        }
        match ends.recv_timeout(TICK) {
            Ok(End::Exit(code)) => {
                status = if status == 0 { code } else { status };
                running -= 1;
            }
            Ok(End::CannotWrite(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
                return Ok(BROKEN_PIPE);
            }
            Ok(End::CannotWrite(error)) => anyhow::bail!("cannot write the output: {error}"),
            Err(_) => cluster.alive()?,
        }
        if let Some(limit) = limit.filter(|&limit| running > 0 && started.elapsed() > limit) {
            drop(terminal);
            eprintln!("ferro: timed out after {} s", limit.as_secs_f64());
            return Ok(TIMED_OUT);
        }
    }
    Ok(status)
}

fn start(
    node: &Node,
    spawn: &Spawn,
    prefix: Option<String>,
    gets_input: bool,
    ended: mpsc::Sender<End>,
) -> Result<Job> {
    let (took, taken) = mpsc::channel();
    let (mut stdout, mut stderr) = (Lines::new(prefix.clone()), Lines::new(prefix));
    let job = node.spawn(spawn.clone(), move |message| {
        let written = match &message {
            Message::Stdout(data) => emit(io::stdout(), &stdout.push(data)),
            Message::Stderr(data) => emit(io::stderr(), &stderr.push(data)),
            Message::Exit(_) => {
                emit(io::stdout(), &stdout.finish()).and(emit(io::stderr(), &stderr.finish()))
            }
            _ => Ok(()),
        };
        // Nobody listens once the run is over.
        match (written, message) {
            (Err(error), _) => drop(ended.send(End::CannotWrite(error))),
            (_, Message::Exit(status)) => drop(ended.send(End::Exit(status))),
            (_, Message::InputTaken) => drop(took.send(())),
            _ => {}
        }
    })?;
    if gets_input {
        let job = job.clone();
        thread::spawn(move || feed(&job, &taken));
    } else {
        job.send(Message::Input(Vec::new()));
    }
    Ok(job)
}

fn emit(mut stream: impl Write, data: &[u8]) -> io::Result<()> {
    stream.write_all(data)?;
    stream.flush()
}

fn feed(job: &Job, taken: &mpsc::Receiver<()>) {
    let mut chunk = vec![0; CHUNK];
    loop {
        let length = io::stdin().read(&mut chunk).unwrap_or(0);
        job.send(Message::Input(chunk[..length].to_vec()));
        if length == 0 || taken.recv().is_err() {
            return;
        }
    }
}

/// With a prefix, turns a stream into whole prefixed lines. Without one, changes nothing.
struct Lines {
    prefix: Option<String>,
    partial: Vec<u8>,
}

impl Lines {
    /// Longer lines are broken, so that output with no newline cannot pile up.
    const LONGEST: usize = 1 << 20;

    fn new(prefix: Option<String>) -> Self {
        Self {
            prefix,
            partial: Vec::new(),
        }
    }

    fn push(&mut self, data: &[u8]) -> Vec<u8> {
        if self.prefix.is_none() {
            return data.to_vec();
        }
        let mut lines = Vec::new();
        for piece in data.split_inclusive(|&byte| byte == b'\n') {
            self.partial.extend(piece);
            if piece.ends_with(b"\n") || self.partial.len() >= Self::LONGEST {
                lines.extend(self.finish());
            }
        }
        lines
    }

    fn finish(&mut self) -> Vec<u8> {
        let line = std::mem::take(&mut self.partial);
        match &self.prefix {
            Some(prefix) if !line.is_empty() => [
                prefix.as_bytes(),
                line.strip_suffix(b"\n").unwrap_or(&line),
                b"\n",
            ]
            .concat(),
            _ => line,
        }
    }
}

/// The caller's terminal, passing every key to the guest until this is dropped.
struct RawTerminal {
    saved: Termios,
    size: (u16, u16),
}

impl RawTerminal {
    fn enter() -> Result<Self> {
        let saved = tcgetattr(io::stdin())?;
        let mut raw = saved.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self {
            saved,
            size: (0, 0),
        })
    }

    fn pass_size(&mut self, job: &Job) {
        let size = tcgetwinsize(io::stdin()).map_or(self.size, |size| (size.ws_row, size.ws_col));
        if std::mem::replace(&mut self.size, size) != size {
            job.send(Message::Resize(size.0, size.1));
        }
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        // A terminal that has gone needs no restoring.
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.saved);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefixes_do_not_depend_on_chunking() {
        for size in 1..12 {
            let mut lines = Lines::new(Some("n: ".into()));
            let mut text: Vec<u8> = b"one\n\ntwo\nx"
                .chunks(size)
                .flat_map(|c| lines.push(c))
                .collect();
            text.extend(lines.finish());
            assert_eq!(text, b"n: one\nn: \nn: two\nn: x\n");
        }
    }
}
