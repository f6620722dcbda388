// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A command in a guest whose output is collected.

use crate::{Job, Node, COMMAND_TIMEOUT};
use anyhow::{anyhow, bail, ensure, Context, Error, Result};
use ferro_control::agent::{Message, Spawn, CHUNK};
use std::ffi::{OsStr, OsString};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A command that was started in a guest. Dropping it kills the command.
pub struct Running<'a> {
    node: &'a Node,
    title: String,
    job: Job,
    messages: mpsc::Receiver<Message>,
    stdout: Vec<u8>,
    stderr: Vec<u8>,
    status: Option<u8>,
}

/// The result of a command that has exited.
pub struct Output {
    title: String,
    /// The exit status, or 128 plus the signal that ended it.
    pub status: u8,
    /// Its standard output, with invalid UTF-8 replaced.
    pub stdout: String,
    /// Its standard error, likewise.
    pub stderr: String,
}

impl<'a> Running<'a> {
    pub(crate) fn start(node: &'a Node, argv: Vec<OsString>) -> Result<Self> {
        let line = argv.join(OsStr::new(" "));
        let (sender, messages) = mpsc::channel();
        let spawn = Spawn {
            directory: "/tmp".into(),
            argv,
            ..Spawn::default()
        };
        Ok(Self {
            node,
            title: format!("`{}` on {}", line.to_string_lossy(), node.name),
            job: node.spawn(spawn, move |message| drop(sender.send(message)))?,
            messages,
            stdout: Vec::new(),
            stderr: Vec::new(),
            status: None,
        })
    }

    /// Collects output until `find` returns something, the command exits or the time is up.
    fn collect<T>(
        &mut self,
        timeout: Duration,
        find: impl Fn(&Self) -> Option<T>,
    ) -> Result<Option<T>> {
        let deadline = Instant::now() + timeout;
        while self.status.is_none() && find(self).is_none() {
            let left = deadline.saturating_duration_since(Instant::now());
            match self.messages.recv_timeout(left) {
                Ok(Message::Stdout(data)) => self.stdout.extend(data),
                Ok(Message::Stderr(data)) => self.stderr.extend(data),
                Ok(Message::Exit(status)) => self.status = Some(status),
                Ok(_) => {}
                Err(RecvTimeoutError::Timeout) => break,
                Err(RecvTimeoutError::Disconnected) => return Err(self.node.stop_error()),
            }
        }
        Ok(find(self))
    }

    fn exits_within(&mut self, timeout: Duration) -> Result<bool> {
        Ok(self.collect(timeout, |this| this.status)?.is_some())
    }

    /// An error with the command's output so far.
    fn error(&self, problem: &str) -> Error {
        let status = self
            .status
            .map(|status| format!(", and exited with {status}"));
        let output = text(&self.stdout) + text(&self.stderr).trim_end();
        anyhow!(
            "{} {problem}{}\n{output}",
            self.title,
            status.unwrap_or_default()
        )
    }

    /// Waits until this command or `other` exits, and returns whether this one has.
    pub(crate) fn exits_before(&mut self, other: &mut Running, timeout: Duration) -> Result<bool> {
        let deadline = Instant::now() + timeout;
        while Instant::now() < deadline
            && !self.exits_within(POLL_INTERVAL)?
            && !other.exits_within(POLL_INTERVAL)?
        {}
        Ok(self.status.is_some())
    }

    /// Fails if the command has exited.
    pub fn check_running(&mut self) -> Result<()> {
        ensure!(
            !self.exits_within(Duration::ZERO)?,
            self.error("ended early")
        );
        Ok(())
    }

    /// Waits until stdout contains any of `texts`, and returns the index of the first that it does.
    pub fn wait_for_output(&mut self, texts: &[&str], timeout: Duration) -> Result<usize> {
        let find = |this: &Self| texts.iter().position(|t| text(&this.stdout).contains(t));
        let found = self.collect(timeout, find)?;
        found.ok_or_else(|| self.error(&format!("printed none of {texts:?}")))
    }

    pub(crate) fn write(&self, data: &[u8]) {
        for chunk in data.chunks(CHUNK) {
            self.job.send(Message::Input(chunk.into()));
        }
    }

    /// Writes a line to the command's stdin. Read its reply before writing the next.
    pub fn write_line(&self, line: &str) {
        self.job.send(Message::Input(format!("{line}\n").into()));
    }

    /// Takes the next line of the command's stdout.
    pub fn read_line(&mut self) -> Result<String> {
        let newline = |this: &Self| this.stdout.iter().position(|&byte| byte == b'\n');
        let Some(end) = self.collect(COMMAND_TIMEOUT, newline)? else {
            bail!(self.error("did not reply"));
        };
        Ok(text(&Vec::from_iter(self.stdout.drain(..=end))[..end]))
    }

    /// Writes a line, and reads one in reply.
    pub fn request(&mut self, line: &str) -> Result<String> {
        self.write_line(line);
        self.read_line().with_context(|| format!("after {line:?}"))
    }

    pub(crate) fn close_stdin(&self) {
        self.job.send(Message::Input(Vec::new()));
    }

    /// Closes the command's stdin, after which it must exit with status 0.
    pub fn finish(self) -> Result<()> {
        self.close_stdin();
        self.wait(COMMAND_TIMEOUT)?.success().map(drop)
    }

    /// Kills the command's session, and waits until the command has exited.
    pub fn kill(&mut self) -> Result<()> {
        self.job.send(Message::Kill);
        ensure!(
            self.exits_within(COMMAND_TIMEOUT)?,
            self.error("survived SIGKILL")
        );
        Ok(())
    }

    /// Waits for the command to exit, with any status.
    pub fn wait(mut self, timeout: Duration) -> Result<Output> {
        let status = self.collect(timeout, |this| this.status)?;
        Ok(Output {
            status: status.ok_or_else(|| self.error("did not end in time"))?,
            title: self.title.clone(),
            stdout: text(&self.stdout),
            stderr: text(&self.stderr),
        })
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.job.send(Message::Kill);
    }
}

impl Output {
    /// Turns a non-zero status into an error that shows the output.
    pub fn success(self) -> Result<Self> {
        let (title, status) = (&self.title, self.status);
        let (stdout, stderr) = (&self.stdout, self.stderr.trim_end());
        ensure!(
            status == 0,
            "{title} exited with {status}\n{stdout}{stderr}"
        );
        Ok(self)
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}
