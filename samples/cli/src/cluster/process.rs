// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A host process that must keep running for as long as its cluster does.

use anyhow::{anyhow, ensure, Context, Error, Result};
use rustix::event::{poll, PollFd, PollFlags, Timespec};
use rustix::io::retry_on_intr;
use rustix::process::{kill_process, pidfd_open, Pid, PidfdFlags, Signal};
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Mutex;

const LOG_LINES_SHOWN: usize = 30;
/// After this long, a process that was asked to end is killed.
const TERMINATION_LIMIT: Timespec = Timespec {
    tv_sec: 30,
    tv_nsec: 0,
};

pub struct Process {
    name: String,
    child: Mutex<Child>,
    log: PathBuf,
}

impl Process {
    /// Starts `command` with its stderr in `log`, or if `verbose`, on the caller's.
    pub fn start(
        name: String,
        mut command: Command,
        log: PathBuf,
        verbose: bool,
    ) -> Result<(Self, ChildStdout)> {
        if !verbose {
            command.stderr(File::create(&log)?);
        }
        // In a group of its own, it does not take the terminal's Ctrl-C for a reason to complain.
        command
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::piped());
        let mut child = command
            .spawn()
            .with_context(|| format!("cannot start {name}"))?;
        let stdout = child.stdout.take().expect("stdout is piped");
        Ok((
            Self {
                name,
                child: Mutex::new(child),
                log,
            },
            stdout,
        ))
    }

    pub fn id(&self) -> u32 {
        self.child.lock().unwrap().id()
    }

    pub fn alive(&self) -> Result<()> {
        let ended = self.child.lock().unwrap().try_wait()?;
        ended.map_or(Ok(()), |_| Err(self.failure()))
    }

    /// Kills the process, and waits until it has gone.
    pub fn end(&self) {
        if let Ok(mut child) = self.child.lock() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    /// Asks a living process to end, as `kill` does, and waits until it has ended well.
    pub fn terminate(&self) -> Result<()> {
        self.alive()?;
        let mut child = self.child.lock().unwrap();
        kill_process(Pid::from_child(&child), Signal::TERM)?;
        let process = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
        let mut exit = [PollFd::new(&process, PollFlags::IN)];
        if retry_on_intr(|| poll(&mut exit, Some(&TERMINATION_LIMIT)))? == 0 {
            child.kill()?;
        }
        let status = child.wait()?;
        ensure!(status.success(), "{} ended ({status})", self.name);
        Ok(())
    }

    /// Waits for a process that is known to be ending, and says how it ended.
    pub fn failure(&self) -> Error {
        let status = match self.child.lock().unwrap().wait() {
            Ok(status) => status,
            Err(error) => return error.into(),
        };
        let log = fs::read(&self.log).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let skipped = log.lines().count().saturating_sub(LOG_LINES_SHOWN);
        let tail: String = log
            .lines()
            .skip(skipped)
            .flat_map(|line| ["\n  ", line])
            .collect();
        anyhow!("{} ended ({status}){tail}", self.name)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end();
    }
}
