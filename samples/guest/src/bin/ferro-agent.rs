// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ferro-agent PORT`: runs in a guest, and starts the jobs that arrive on a virtio-serial port.

use anyhow::{bail, Context, Result};
use ferro_control::agent::{Message, Spawn, CHUNK};
use rustix::event::{poll, PollFd, PollFlags};
use rustix::process::{kill_process_group, pidfd_open, Pid, PidfdFlags, Signal};
use rustix::pty::{ioctl_tiocgptpeer, openpt, unlockpt, OpenptFlags};
use rustix::termios::{tcgetwinsize, tcsetwinsize};
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::{mpsc, Arc, Mutex};
use std::thread;

/// Reads after a job has exited. They cover more than a pipe or a terminal can buffer.
const DRAIN_READS: usize = 64;

struct Agent {
    port: Mutex<File>,
    jobs: Mutex<HashMap<u32, Job>>,
}

struct Job {
    group: Pid,
    input: mpsc::Sender<Vec<u8>>,
    terminal: Option<OwnedFd>,
}

/// One of a job's output streams, and the message that carries it.
struct Output(File, fn(Vec<u8>) -> Message);

struct Started {
    child: Child,
    input: File,
    outputs: Vec<Output>,
    terminal: Option<OwnedFd>,
}

fn start_with_pipes(spawn: &Spawn) -> io::Result<Started> {
    let mut child = Command::new(&spawn.argv[0])
        .args(&spawn.argv[1..])
        .current_dir(&spawn.directory)
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    fn file(pipe: Option<impl Into<OwnedFd>>) -> File {
        pipe.expect("the stream is piped").into().into()
    }
    Ok(Started {
        input: file(child.stdin.take()),
        outputs: vec![
            Output(file(child.stdout.take()), Message::Stdout),
            Output(file(child.stderr.take()), Message::Stderr),
        ],
        terminal: None,
        child,
    })
}

fn start_with_terminal(spawn: &Spawn) -> io::Result<Started> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags)?;
    unlockpt(&master)?;
    let peer = ioctl_tiocgptpeer(&master, flags)?;
    let child = Command::new("setsid")
        .arg("--ctty")
        .args(&spawn.argv)
        .current_dir(&spawn.directory)
        .stdin(peer.try_clone()?)
        .stdout(peer.try_clone()?)
        .stderr(peer)
        .spawn()?;
    Ok(Started {
        child,
        input: master.try_clone()?.into(),
        outputs: vec![Output(master.try_clone()?.into(), Message::Stdout)],
        terminal: Some(master),
    })
}

impl Agent {
    fn send(&self, job: u32, message: Message) {
        // If the host has gone, the main loop notices.
        let _ = message.write(job, &mut *self.port.lock().unwrap());
    }

    fn fail(&self, job: u32, status: u8, reason: String) {
        self.send(job, Message::Stderr(reason.into()));
        self.send(job, Message::Exit(status));
    }

    fn start(self: &Arc<Self>, id: u32, spawn: &Spawn) {
        let started = match spawn.terminal {
            true => start_with_terminal(spawn),
            false => start_with_pipes(spawn),
        };
        let started = match started {
            Ok(started) => started,
            Err(error) => {
                let (status, reason) = match error.kind() {
                    io::ErrorKind::NotFound => (127, "command not found in the guest".into()),
                    _ => (126, error.to_string()),
                };
                let program = spawn.argv[0].to_string_lossy();
                return self.fail(id, status, format!("ferro: {program}: {reason}\n"));
            }
        };
        let (sender, chunks) = mpsc::channel();
        let job = Job {
            group: Pid::from_child(&started.child),
            input: sender,
            terminal: started.terminal,
        };
        self.jobs.lock().unwrap().insert(id, job);
        let agent = self.clone();
        thread::spawn(move || agent.write_input(id, started.input, chunks));
        let agent = self.clone();
        thread::spawn(move || {
            if let Err(error) = agent.wait(id, started.child, started.outputs) {
                agent.fail(id, 125, format!("ferro-agent: {error}\n"));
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
    fn wait(&self, id: u32, mut child: Child, mut outputs: Vec<Output>) -> io::Result<()> {
        let process = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
        for _ in 0..DRAIN_READS {
            while !self.forward(id, &mut outputs, &process)? {}
        }
        self.jobs.lock().unwrap().remove(&id);
        let status = child.wait()?;
        let status = status.code().or(status.signal().map(|signal| 128 + signal));
        self.send(id, Message::Exit(status.unwrap_or(125) as u8));
        // A server left in the background must neither block on its output nor die of SIGPIPE.
        for Output(mut file, _) in outputs {
            thread::spawn(move || io::copy(&mut file, &mut io::sink()));
        }
        Ok(())
    }

    /// Waits for output or the exit, forwards a chunk of each stream, and says if the process ended.
    fn forward(&self, id: u32, outputs: &mut Vec<Output>, process: &OwnedFd) -> io::Result<bool> {
        let mut watched = vec![PollFd::new(process, PollFlags::IN)];
        for Output(file, _) in outputs.iter() {
            watched.push(PollFd::new(file, PollFlags::IN));
        }
        rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
        let ready: Vec<_> = watched.iter().map(|fd| !fd.revents().is_empty()).collect();
        let mut readable = ready[1..].iter();
        outputs.retain_mut(|Output(file, message)| {
            if readable.next() != Some(&true) {
                return true;
            }
            let mut chunk = vec![0; CHUNK];
            // A terminal reports its end as an error.
            let length = file.read(&mut chunk).unwrap_or(0);
            chunk.truncate(length);
            if length > 0 {
                self.send(id, message(chunk));
            }
            length > 0
        });
        Ok(ready[0])
    }

    /// Input and kill fail only if the job is exiting, which the host learns anyway.
    fn control(&self, id: u32, message: Message) -> Result<()> {
        let jobs = self.jobs.lock().unwrap();
        let Some(job) = jobs.get(&id) else {
            return Ok(());
        };
        match message {
            Message::Input(chunk) => drop(job.input.send(chunk)),
            Message::Kill => drop(kill_process_group(job.group, Signal::KILL)),
            Message::Resize(rows, columns) => {
                let terminal = job.terminal.as_ref().context("the job has no terminal")?;
                let mut size = tcgetwinsize(terminal)?;
                (size.ws_row, size.ws_col) = (rows, columns);
                tcsetwinsize(terminal, size)?;
            }
            other => bail!("unexpected message {other:?}"),
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let path = std::env::args_os()
        .nth(1)
        .context("usage: ferro-agent PORT")?;
    let port = File::options().read(true).write(true).open(path)?;
    let mut requests = BufReader::new(port.try_clone()?);
    let agent = Arc::new(Agent {
        port: Mutex::new(port),
        jobs: Mutex::default(),
    });
    agent.send(0, Message::Ready);
    loop {
        match Message::read(&mut requests)? {
            (id, Message::Spawn(spawn)) => agent.start(id, &spawn),
            (id, message) => agent.control(id, message)?,
        }
    }
}
