// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A host process that must keep running for as long as its cluster does.

use crate::spawn::{self, Priority};
use anyhow::{anyhow, ensure, Context, Error, Result};
use rustix::event::{poll, PollFd, PollFlags, Timespec};
use rustix::process::{kill_process, pidfd_open, Pid, PidfdFlags, Signal};
use std::io::{BufRead, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::{
    fs, io, os::unix::process::CommandExt, path::PathBuf, sync::Mutex, thread, time::Duration,
};

/// How many lines from the end of a log go into an error message.
pub const TAIL_LINES: usize = 30;
/// How long after SIGTERM a process gets SIGKILL.
const TERMINATION_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a process may take from closing its sockets to its exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// Dropping it kills the process.
pub struct Process {
    name: String,
    child: Mutex<Child>,
    log: PathBuf,
}

impl Process {
    /// Starts `command` in the directory of `log`, with an empty environment. Its
    /// stderr goes to `log`, or if `verbose`, to our own.
    pub fn start(
        name: &str,
        mut command: Command,
        priority: Priority,
        log: PathBuf,
        verbose: bool,
    ) -> Result<(Self, ChildStdout)> {
        match verbose {
            // Through a pipe, so that it follows when our stderr is redirected.
            true => command.stderr(Stdio::piped()),
            false => command.stderr(fs::File::create(&log)?),
        };
        command
            .current_dir(log.parent().unwrap_or(&log))
            .env_clear();
        // Its own process group keeps the terminal's Ctrl-C from it, which it would log.
        command.process_group(0).stdout(Stdio::piped());
        let child = spawn::tied(command, priority);
        let mut child = child.with_context(|| format!("cannot start {name}"))?;
        if let Some(stderr) = child.stderr.take() {
            let mut lines = io::BufReader::new(stderr)
                .split(b'\n')
                .map_while(Result::ok);
            thread::spawn(move || {
                lines.try_for_each(|line| io::stderr().write_all(&[&line, &b"\n"[..]].concat()))
            });
        }
        let stdout = child.stdout.take().expect("stdout is piped");
        let (name, child) = (name.into(), child.into());
        Ok((Self { name, child, log }, stdout))
    }

    pub fn id(&self) -> u32 {
        self.child.lock().unwrap().id()
    }

    pub fn check_running(&self) -> Result<()> {
        let status = self.child.lock().unwrap().try_wait()?;
        status.map_or(Ok(()), |_| Err(self.exit_error()))
    }

    /// Like [`Self::check_running`], for a process that may be in the middle of exiting.
    pub fn check_stays_running(&self) -> Result<()> {
        self.check_running()?;
        // It fails if another thread has just seen the exit.
        _ = exits_within(&self.child.lock().unwrap(), EXIT_TIMEOUT);
        self.check_running()
    }

    /// Kills the process, and waits until it has gone.
    pub fn kill(&self) {
        if let Ok(mut child) = self.child.lock() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }

    /// Sends SIGTERM to a running process, which must then exit with status 0.
    pub fn terminate(&self) -> Result<()> {
        self.check_running()?;
        let mut child = self.child.lock().unwrap();
        kill_process(Pid::from_child(&child), Signal::TERM)?;
        if !exits_within(&child, TERMINATION_TIMEOUT)? {
            child.kill()?;
        }
        let status = child.wait()?;
        ensure!(status.success(), "{} ended ({status})", self.name);
        Ok(())
    }

    /// Waits for a process that is exiting, and returns its status and the end of its log.
    pub fn exit_error(&self) -> Error {
        let status = self.child.lock().unwrap().wait();
        let log = fs::read(&self.log).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let skipped = log.lines().count().saturating_sub(TAIL_LINES);
        let tail = String::from_iter(log.lines().skip(skipped).flat_map(|line| ["\n  ", line]));
        status.map_or_else(Into::into, |s| anyhow!("{} ended ({s}){tail}", self.name))
    }
}

fn exits_within(child: &Child, timeout: Duration) -> Result<bool> {
    let pidfd = pidfd_open(Pid::from_child(child), PidfdFlags::empty())?;
    let (mut exit, timeout) = (
        [PollFd::new(&pidfd, PollFlags::IN)],
        Timespec::try_from(timeout)?,
    );
    Ok(rustix::io::retry_on_intr(|| poll(&mut exit, Some(&timeout)))? == 1)
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
