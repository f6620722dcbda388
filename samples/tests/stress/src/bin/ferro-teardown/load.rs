// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Keeps a stream and the disk busy, and answers each line of its input with one line.
//!
//! - `open`: makes a stream, and answers with its address.
//! - `connect ADDRESS`: connects it to the peer's.
//! - `start`: starts it. Both ends must be connected.
//! - `stream`, `disk`: waits until that has checked some more data.
//! - `lose-peer`: waits for the stream to fail while the device lives, and destroys it.
//! - `lose-device`: waits for `DEVICE_FATAL` and a failed poll, and goes on using the rings.
//! - `bury`: uses them once more, checks that nothing was written since, and destroys them.

use crate::disk::Disk;
use crate::stream::{Remains, Stream};
use crate::until;
use anyhow::{bail, ensure, Context as _, Result};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{io, thread};

const PACE: Duration = Duration::from_millis(20);
/// The first may have begun before the question.
const ROUNDS: u64 = 3;

struct Load {
    disk: Disk,
    stream: Option<Stream>,
    is_started: bool,
    remains: Option<Remains>,
}

impl Load {
    fn stream(&mut self) -> Result<&mut Stream> {
        self.stream.as_mut().context("no stream is open")
    }

    fn step(&mut self) -> Result<()> {
        match &mut self.stream {
            Some(stream) if self.is_started => stream.step(),
            _ => Ok(()),
        }
    }

    /// Keeps the stream going until `is_so`.
    fn until(&mut self, what: &str, is_so: impl Fn(&mut Self) -> Result<bool>) -> Result<()> {
        until(what, || {
            thread::sleep(PACE);
            self.step()?;
            Ok(is_so(self)?.then_some(()))
        })
    }

    fn obey(&mut self, line: &str) -> Result<String> {
        match line.split_once(' ').unwrap_or((line, "")) {
            ("open", "") => {
                self.is_started = false;
                return self.stream.insert(Stream::open()?).address();
            }
            ("connect", address) => self.stream()?.connect(address)?,
            ("start", "") => self.is_started = true,
            ("stream", "") => {
                let before = (self.stream()?.rounds, self.stream()?.received);
                self.until("the stream", |load| {
                    let now = load.stream()?;
                    ensure!(
                        now.failure.is_none(),
                        "the stream failed: {:?}",
                        now.failure
                    );
                    Ok(now.rounds >= before.0 + ROUNDS && now.received >= before.1 + ROUNDS)
                })?;
            }
            ("disk", "") => {
                let before = self.disk.rounds()?;
                self.until("the disk", |load| {
                    let mut rounds = load.disk.rounds()?.into_iter().zip(before);
                    Ok(rounds.all(|(now, before)| now >= before + ROUNDS))
                })?;
            }
            ("lose-peer", "") => {
                self.until("a failure", |load| Ok(load.stream()?.failure.is_some()))?;
                ensure!(!self.stream()?.has_died()?, "the device died with its peer");
                self.stream = None;
            }
            ("lose-device", "") => {
                self.until("DEVICE_FATAL", |load| load.stream()?.has_died())?;
                self.until("polling's end", |load| Ok(load.stream()?.has_dead_cq))?;
                self.remains = self.stream.take().map(Remains::of).transpose()?;
            }
            ("bury", "") => self.remains.take().context("nothing has died")?.bury()?,
            _ => bail!("there is no such order"),
        }
        Ok("done".into())
    }
}

pub fn serve() -> Result<()> {
    let (sender, orders) = mpsc::channel();
    thread::spawn(move || io::stdin().lines().try_for_each(|line| sender.send(line)));
    let mut load = Load {
        disk: Disk::start(),
        stream: None,
        is_started: false,
        remains: None,
    };
    loop {
        match orders.recv_timeout(PACE) {
            Ok(line) => {
                let line = line?;
                println!("{}", load.obey(&line).with_context(|| format!("{line:?}"))?);
            }
            Err(RecvTimeoutError::Timeout) => load.step()?,
            Err(RecvTimeoutError::Disconnected) => return load.disk.stop(),
        }
    }
}
