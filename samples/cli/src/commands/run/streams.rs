// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Joins a node's command to the caller's standard streams.

use crate::cluster::{Job, Node};
use anyhow::Result;
use ferro_control::agent::{Message, Spawn, CHUNK};
use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread;

static WRITERS: AtomicUsize = AtomicUsize::new(0);

/// Why the caller's wait for one node is over.
pub enum End {
    Exit { node: usize, status: u8 },
    CannotWrite(io::Error),
}

pub fn start(
    node: &Node,
    spawn: &Spawn,
    prefix: Option<String>,
    gets_input: bool,
    ended: mpsc::Sender<End>,
) -> Result<Job> {
    let index = node.index;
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
            (_, Message::Exit(status)) => drop(ended.send(End::Exit {
                node: index,
                status,
            })),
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

pub fn emit(mut stream: impl Write, data: &[u8]) -> io::Result<()> {
    WRITERS.fetch_add(1, Relaxed);
    let written = stream.write_all(data).and_then(|()| stream.flush());
    WRITERS.fetch_sub(1, Relaxed);
    written
}

/// Whether some output is waiting for the caller to take it.
pub fn is_writing() -> bool {
    WRITERS.load(Relaxed) > 0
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
