// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The running jobs: their input, output and end.

use crate::start::{exit_status, failure, resize, start, Output};
use ferro_control::agent::{Message, Spawn, CHUNK, OUTPUT_WINDOW};
use ferro_control::program::FAILED;
use rustix::event::{poll, PollFd, PollFlags};
use rustix::process::{kill_process, kill_process_group, pidfd_open, Pid, PidfdFlags, Signal};
use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::{mpsc, Arc, Mutex};
use std::{path::Path, process::Child, thread};

/// Reads after a job has exited. They cover more than a pipe or a terminal can buffer.
const DRAIN_READS: usize = 64;

pub struct Jobs {
    port: Mutex<File>,
    running: Mutex<HashMap<u32, Job>>,
}

struct Job {
    session: Pid,
    input: mpsc::Sender<Vec<u8>>,
    /// Each item lets one frame of output go.
    credits: mpsc::Sender<()>,
    terminal: Option<File>,
}

/// A job's output on its way to the host.
struct Forwarder {
    id: u32,
    outputs: Vec<Output>,
    credits: mpsc::Receiver<()>,
}

impl Jobs {
    pub fn new(port: File) -> Arc<Self> {
        let (port, running) = (port.into(), Mutex::default());
        Arc::new(Self { port, running })
    }

    pub fn send(&self, job: u32, message: Message) {
        // If the host has gone, the main loop notices.
        let _ = message.write(job, &mut *self.port.lock().unwrap());
    }

    fn fail(&self, job: u32, status: u8, reason: String) {
        self.send(job, Message::Stderr(reason.into()));
        self.send(job, Message::Exit(status));
    }

    pub fn start(self: &Arc<Self>, id: u32, spawn: &Spawn) {
        let started = match start(spawn) {
            Ok(started) => started,
            Err(_) if !Path::new(&spawn.directory).is_dir() => {
                return self.fail(
                    id,
                    FAILED,
                    format!("ferro: the guest cannot enter {:?}\n", spawn.directory),
                );
            }
            Err(error) => {
                let (status, message) = failure(&spawn.argv[0], &error);
                return self.fail(id, status, message);
            }
        };
        let ((input, chunks), (give, credits)) = (mpsc::channel(), mpsc::channel());
        (0..OUTPUT_WINDOW).for_each(|_| _ = give.send(()));
        let job = Job {
            session: Pid::from_child(&started.child),
            input,
            credits: give,
            terminal: started.terminal,
        };
        self.running.lock().unwrap().insert(id, job);
        let jobs = self.clone();
        thread::spawn(move || jobs.write_input(id, started.input, chunks));
        let (jobs, outputs) = (self.clone(), started.outputs);
        thread::spawn(move || {
            if let Err(error) = jobs.wait(
                started.child,
                Forwarder {
                    id,
                    outputs,
                    credits,
                },
            ) {
                jobs.fail(id, FAILED, format!("ferro-agent: {error}\n"));
            }
        });
    }

    fn write_input(&self, id: u32, mut input: File, chunks: mpsc::Receiver<Vec<u8>>) {
        for chunk in chunks {
            if chunk.is_empty() || input.write_all(&chunk).is_err() {
                return;
            }
            self.send(id, Message::InputTaken);
        }
    }

    /// Forwards output until the process exits, even if its background children keep the pipes open.
    fn wait(&self, mut child: Child, mut forwarder: Forwarder) -> io::Result<()> {
        let process = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
        for _ in 0..DRAIN_READS {
            while !forwarder.forward(self, &process)? {}
        }
        self.running.lock().unwrap().remove(&forwarder.id);
        self.send(forwarder.id, Message::Exit(exit_status(child.wait()?)));
        // A server left in the background must neither block on its output nor die of SIGPIPE.
        for Output(mut file, _) in forwarder.outputs {
            thread::spawn(move || io::copy(&mut file, &mut io::sink()));
        }
        Ok(())
    }

    /// These fail only if the job is exiting, which the host learns anyway.
    pub fn control(&self, id: u32, message: Message) {
        let running = self.running.lock().unwrap();
        let Some(job) = running.get(&id) else { return };
        match (message, &job.terminal) {
            (Message::Input(chunk), _) => drop(job.input.send(chunk)),
            (Message::OutputTaken, _) => drop(job.credits.send(())),
            (Message::Kill, _) => kill_session(job.session),
            (Message::Resize(rows, columns), Some(terminal)) => {
                drop(resize(terminal, (rows, columns)))
            }
            _ => {}
        }
    }
}

impl Forwarder {
    /// Waits for output or the exit, forwards a chunk of each stream, and says if the process ended.
    fn forward(&mut self, jobs: &Jobs, process: &OwnedFd) -> io::Result<bool> {
        let mut watched = vec![PollFd::new(process, PollFlags::IN)];
        for Output(file, _) in &self.outputs {
            watched.push(PollFd::new(file, PollFlags::IN));
        }
        rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
        let ready: Vec<_> = watched.iter().map(|fd| !fd.revents().is_empty()).collect();
        let mut readable = ready[1..].iter();
        self.outputs.retain_mut(|Output(file, message)| {
            if readable.next() != Some(&true) {
                return true;
            }
            let mut chunk = vec![0; CHUNK];
            // A terminal reports its end as an error.
            let length = file.read(&mut chunk).unwrap_or(0);
            chunk.truncate(length);
            if length > 0 && self.credits.recv().is_ok() {
                jobs.send(self.id, message(chunk));
            }
            length > 0
        });
        Ok(ready[0])
    }
}

/// Programs such as `timeout`, `mpirun` and gdb put processes in groups of their own.
fn kill_session(session: Pid) {
    _ = kill_process_group(session, Signal::KILL);
    let mut killed = HashSet::new();
    // A process may fork between the listing and its death.
    loop {
        let known = killed.len();
        for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
            let pid = entry
                .file_name()
                .to_str()
                .and_then(|name| name.parse().ok());
            let is_member = |&pid: &Pid| session_of(pid) == Some(session);
            if let Some(pid) = pid.and_then(Pid::from_raw).filter(is_member) {
                _ = kill_process(pid, Signal::KILL);
                killed.insert(pid);
            }
        }
        if killed.len() == known {
            return;
        }
    }
}

/// rustix's `getsid` cannot return 0, which is the session of kernel threads.
fn session_of(pid: Pid) -> Option<Pid> {
    let stat = fs::read(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?;
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    let session = std::str::from_utf8(after_name)
        .ok()?
        .split_whitespace()
        .nth(3)?;
    Pid::from_raw(session.parse().ok().filter(|&session| session > 0)?)
}
