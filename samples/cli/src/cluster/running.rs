// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A command in a guest whose output is collected.

use super::node::COMMAND_LIMIT;
use super::{Job, Node};
use anyhow::{bail, ensure, Context, Result};
use ferro_control::agent::{Message, Spawn};
use std::ffi::{OsStr, OsString};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

/// How long each of two commands is listened to in turn.
const TURN: Duration = Duration::from_millis(10);

/// Dropping it kills the command.
pub struct Running<'a> {
    node: &'a Node,
    title: String,
    job: Job,
    messages: mpsc::Receiver<Message>,
    stdout: Vec<u8>,
    stderr: Vec<u8>,
    status: Option<u8>,
}

/// What a command left behind.
pub struct Output {
    title: String,
    status: u8,
    pub stdout: String,
    pub stderr: String,
}

impl<'a> Running<'a> {
    pub(super) fn start(node: &'a Node, argv: Vec<OsString>) -> Result<Self> {
        let title = format!(
            "`{}` on {}",
            argv.join(OsStr::new(" ")).to_string_lossy(),
            node.name
        );
        let (sender, messages) = mpsc::channel();
        let spawn = Spawn {
            directory: "/tmp".into(),
            argv,
            terminal: false,
        };
        let job = node.spawn(spawn, move |message| drop(sender.send(message)))?;
        Ok(Self {
            node,
            title,
            job,
            messages,
            stdout: Vec::new(),
            stderr: Vec::new(),
            status: None,
        })
    }

    fn ends_within(&mut self, limit: Duration) -> Result<bool> {
        let deadline = Instant::now() + limit;
        while self.status.is_none() {
            match self
                .messages
                .recv_timeout(deadline.saturating_duration_since(Instant::now()))
            {
                Ok(Message::Stdout(data)) => self.stdout.extend(data),
                Ok(Message::Stderr(data)) => self.stderr.extend(data),
                Ok(Message::Exit(status)) => self.status = Some(status),
                Ok(_) => {}
                Err(RecvTimeoutError::Timeout) => break,
                Err(RecvTimeoutError::Disconnected) => return Err(self.node.stopped()),
            }
        }
        Ok(self.status.is_some())
    }

    /// Waits up to `limit` for either command to exit, and says whether this one did.
    pub fn ends_before(&mut self, other: &mut Running, limit: Duration) -> Result<bool> {
        let deadline = Instant::now() + limit;
        while Instant::now() < deadline && !self.ends_within(TURN)? && !other.ends_within(TURN)? {}
        Ok(self.status.is_some())
    }

    fn texts(&self) -> [String; 2] {
        [&self.stdout, &self.stderr].map(|data| String::from_utf8_lossy(data).into_owned())
    }

    /// Fails, with its output, if the command has exited.
    pub fn alive(&mut self) -> Result<()> {
        self.ends_within(Duration::ZERO)?;
        self.status.map_or(Ok(()), |status| {
            let (title, output) = (&self.title, self.texts().concat());
            bail!("{title} exited early, with {status}\n{output}")
        })
    }

    /// Waits until the command's stdout holds `text`.
    pub fn await_output(&mut self, text: &str, limit: Duration) -> Result<()> {
        self.await_any(&[text], limit).map(drop)
    }

    /// Waits until it holds any of `texts`, and returns the first of those that it does.
    pub fn await_any<'t>(&mut self, texts: &[&'t str], limit: Duration) -> Result<&'t str> {
        let deadline = Instant::now() + limit;
        loop {
            let ended = self.ends_within(TURN)?;
            let [stdout, stderr] = self.texts();
            if let Some(text) = texts.iter().find(|text| stdout.contains(*text)) {
                return Ok(text);
            }
            ensure!(
                !ended && Instant::now() < deadline,
                "{} printed none of {texts:?}\n{stdout}{stderr}",
                self.title
            );
        }
    }

    /// Sends a line, whose answer must be taken before the next.
    pub fn tell(&self, line: &str) {
        self.job.send(Message::Input(format!("{line}\n").into()));
    }

    /// Takes the next line of the command's stdout.
    pub fn answer(&mut self) -> Result<String> {
        let deadline = Instant::now() + COMMAND_LIMIT;
        loop {
            if let Some(end) = self.stdout.iter().position(|&byte| byte == b'\n') {
                let line = Vec::from_iter(self.stdout.drain(..=end));
                return Ok(String::from_utf8_lossy(&line[..end]).into_owned());
            }
            let (title, output) = (&self.title, self.texts().concat());
            if let Some(status) = self.status {
                bail!("{title} exited with {status}\n{}", output.trim_end());
            }
            ensure!(
                Instant::now() < deadline,
                "{title} did not answer\n{output}"
            );
            self.ends_within(TURN)?;
        }
    }

    pub fn ask(&mut self, line: &str) -> Result<String> {
        self.tell(line);
        self.answer().with_context(|| format!("asking {line:?}"))
    }

    pub(super) fn end_input(&self) {
        self.job.send(Message::Input(Vec::new()));
    }

    /// Ends the command's input, upon which it must succeed.
    pub fn finish(self) -> Result<()> {
        self.end_input();
        self.wait(COMMAND_LIMIT)?.success().map(drop)
    }

    /// Kills the command, and waits until it has gone.
    pub fn kill(&mut self, limit: Duration) -> Result<()> {
        self.job.send(Message::Kill);
        ensure!(self.ends_within(limit)?, "{} would not die", self.title);
        Ok(())
    }

    /// Waits for the command to exit, with any status.
    pub fn wait(mut self, limit: Duration) -> Result<Output> {
        self.ends_within(limit)?;
        let [stdout, stderr] = self.texts();
        let Some(status) = self.status else {
            bail!(
                "{} did not end in time\n{stdout}{}",
                self.title,
                stderr.trim_end()
            );
        };
        Ok(Output {
            title: self.title.clone(),
            status,
            stdout,
            stderr,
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
        let Self {
            title,
            status,
            stdout,
            stderr,
        } = &self;
        ensure!(
            *status == 0,
            "{title} exited with {status}\n{stdout}{}",
            stderr.trim_end()
        );
        Ok(self)
    }
}
