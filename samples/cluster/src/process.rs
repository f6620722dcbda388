// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A host process that must keep running for as long as its cluster does.

use anyhow::{anyhow, ensure, Context, Error, Result};
use rustix::event::{poll, PollFd, PollFlags, Timespec};
use rustix::process::{kill_process, pidfd_open, Pid, PidfdFlags, Signal};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::{fs, os::unix::process::CommandExt, path::PathBuf, sync::Mutex, time::Duration};

/// How many lines from the end of a log go into an error message.
pub const TAIL_LINES: usize = 30;
/// How long after SIGTERM a process gets SIGKILL.
const TERMINATION_TIMEOUT: Duration = Duration::from_secs(30);

/// Dropping it kills the process.
pub struct Process {
    name: String,
    child: Mutex<Child>,
    log: PathBuf,
}

impl Process {
    /// Starts `command` with its stderr in `log`, or if `verbose`, on our own stderr.
    pub fn start(
        name: &str,
        mut command: Command,
        log: PathBuf,
        verbose: bool,
    ) -> Result<(Self, ChildStdout)> {
        if !verbose {
            command.stderr(fs::File::create(&log)?);
        }
        // Its own process group keeps the terminal's Ctrl-C from it, which it would log.
        command.process_group(0).stdin(Stdio::null());
        let child = command.stdout(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot start {name}"))?;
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
        let pidfd = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
        let mut exit = [PollFd::new(&pidfd, PollFlags::IN)];
        let timeout = Timespec::try_from(TERMINATION_TIMEOUT)?;
        if rustix::io::retry_on_intr(|| poll(&mut exit, Some(&timeout)))? == 0 {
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

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
