// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Connects the nodes' commands to the user's standard streams.

use anyhow::Result;
use ferro_cluster::{remote::Remote, Job};
use ferro_control::agent::{Message, Spawn, CHUNK};
use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{mpsc, Arc};

pub enum Event {
    /// A node's index, and the status of its command.
    Exit(usize, u8),
    WriteError(io::Error),
}

/// The standard streams of one run.
#[derive(Clone)]
pub struct Streams {
    with_prefixes: bool,
    events: mpsc::Sender<Event>,
    /// How many nodes are in the middle of a write.
    writers: Arc<AtomicUsize>,
}

impl Streams {
    pub fn new(with_prefixes: bool) -> (Self, mpsc::Receiver<Event>) {
        let ((events, receiver), writers) = (mpsc::channel(), Arc::default());
        (
            Self {
                with_prefixes,
                events,
                writers,
            },
            receiver,
        )
    }

    /// Starts the command on a node. Only one node can have the user's input.
    pub fn start(
        &self,
        remote: &Remote,
        index: usize,
        spawn: &Spawn,
        has_input: bool,
    ) -> Result<Job> {
        let streams = self.clone();
        let prefix = self.with_prefixes.then(|| format!("node{index}: "));
        let (mut stdout, mut stderr) = (Lines::new(prefix.clone()), Lines::new(prefix));
        let (input_taken, acks) = mpsc::channel();
        // Sending fails only once the run is over.
        let job = remote.spawn(index, spawn.clone(), move |message| match message {
            Message::Stdout(data) => streams.write(io::stdout(), &stdout.push(&data)),
            Message::Stderr(data) => streams.write(io::stderr(), &stderr.push(&data)),
            Message::InputTaken => _ = input_taken.send(()),
            Message::Exit(status) => {
                streams.write(io::stdout(), &stdout.finish());
                streams.write(io::stderr(), &stderr.finish());
                _ = streams.events.send(Event::Exit(index, status));
            }
            _ => {}
        })?;
        let input = job.clone();
        match has_input {
            true => _ = std::thread::spawn(move || forward_stdin(&input, &acks)),
            false => input.send(Message::Input(Vec::new())),
        }
        Ok(job)
    }

    fn write(&self, mut stream: impl Write, data: &[u8]) {
        self.writers.fetch_add(1, Relaxed);
        if let Err(error) = stream.write_all(data).and_then(|()| stream.flush()) {
            _ = self.events.send(Event::WriteError(error));
        }
        self.writers.fetch_sub(1, Relaxed);
    }

    /// Whether some output is waiting for its reader.
    pub fn is_writing(&self) -> bool {
        self.writers.load(Relaxed) > 0
    }
}

/// Prints Ferro's own messages. Unlike `eprintln!`, it does not panic if stderr has closed.
pub fn log(lines: impl IntoIterator<Item = impl std::fmt::Display>, newline: &str) {
    for line in lines {
        _ = io::stderr().write_all(format!("ferro: {line}{newline}").as_bytes());
    }
}

/// Prints what the cluster has logged.
pub fn show_log(remote: &Remote, newline: &str) {
    while show_some_log(remote, newline) {}
}

/// Prints a part of that, so that a flood cannot hold the caller. False if there was nothing.
pub fn show_some_log(remote: &Remote, newline: &str) -> bool {
    let lines = remote.take_log();
    for line in &lines {
        _ = io::stderr().write_all(format!("{line}{newline}").as_bytes());
    }
    !lines.is_empty()
}

fn forward_stdin(job: &Job, acks: &mpsc::Receiver<()>) {
    let mut chunk = vec![0; CHUNK];
    loop {
        let length = io::stdin().read(&mut chunk).unwrap_or(0);
        job.send(Message::Input(chunk[..length].to_vec()));
        if length == 0 || acks.recv().is_err() {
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
    const MAX_LENGTH: usize = 1 << 20;

    fn new(prefix: Option<String>) -> Self {
        let partial = Vec::new();
        Self { prefix, partial }
    }

    fn push(&mut self, data: &[u8]) -> Vec<u8> {
        if self.prefix.is_none() {
            return data.to_vec();
        }
        let mut lines = Vec::new();
        for piece in data.split_inclusive(|&byte| byte == b'\n') {
            self.partial.extend(piece);
            if piece.ends_with(b"\n") || self.partial.len() >= Self::MAX_LENGTH {
                lines.extend(self.finish());
            }
        }
        lines
    }

    fn finish(&mut self) -> Vec<u8> {
        let line = std::mem::take(&mut self.partial);
        let text = line.strip_suffix(b"\n").unwrap_or(&line);
        match &self.prefix {
            Some(prefix) if !line.is_empty() => [prefix.as_bytes(), text, b"\n"].concat(),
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
