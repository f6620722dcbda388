// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Keeps a stream and the disk busy, and answers each line of its input with one line.
//!
//! - `open`: makes a stream, and answers with its address.
//! - `connect ADDRESS`: connects it to the peer's.
//! - `start`: starts it. Both ends must be connected.
//! - `stream`, `disk`: waits until that has checked some more data.
//! - `lose-peer`: waits for the stream to fail while the device lives, and destroys it.
//! - `lose-device`: waits for `DEVICE_FATAL` and a failed poll, and goes on using the rings.
//! - `free-rings`: uses the rings once more, checks that the dead device wrote nothing, and frees them.

use crate::disk::Disk;
use crate::stream::{DeadStream, Stream};
use crate::wait_for;
use anyhow::{bail, ensure, Context as _, Result};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{io, thread};

const STEP_INTERVAL: Duration = Duration::from_millis(20);
/// The rounds to wait for. The first may have begun before the command arrived.
const ROUNDS: u64 = 3;

struct Load {
    disk: Disk,
    stream: Option<Stream>,
    is_started: bool,
    dead_stream: Option<DeadStream>,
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

    /// Keeps the stream going until `condition` holds.
    fn wait_for(
        &mut self,
        what: &str,
        condition: impl Fn(&mut Self) -> Result<bool>,
    ) -> Result<()> {
        wait_for(what, || {
            thread::sleep(STEP_INTERVAL);
            self.step()?;
            Ok(condition(self)?.then_some(()))
        })
    }

    fn execute(&mut self, line: &str) -> Result<String> {
        match line.split_once(' ').unwrap_or((line, "")) {
            ("open", "") => {
                self.is_started = false;
                return self.stream.insert(Stream::open()?).address();
            }
            ("connect", address) => self.stream()?.connect(address)?,
            ("start", "") => self.is_started = true,
            ("stream", "") => {
                let before = (self.stream()?.rounds, self.stream()?.received);
                self.wait_for("the stream", |load| {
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
                self.wait_for("the disk", |load| {
                    let mut rounds = load.disk.rounds()?.into_iter().zip(before);
                    Ok(rounds.all(|(now, before)| now >= before + ROUNDS))
                })?;
            }
            ("lose-peer", "") => {
                self.wait_for("a failure", |load| Ok(load.stream()?.failure.is_some()))?;
                ensure!(
                    !self.stream()?.got_device_fatal()?,
                    "the device died with its peer"
                );
                self.stream = None;
            }
            ("lose-device", "") => {
                self.wait_for("DEVICE_FATAL", |load| load.stream()?.got_device_fatal())?;
                self.wait_for("polling's end", |load| Ok(load.stream()?.has_dead_cq))?;
                self.dead_stream = self.stream.take().map(DeadStream::of).transpose()?;
            }
            ("free-rings", "") => self
                .dead_stream
                .take()
                .context("nothing has died")?
                .check_and_destroy()?,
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
        dead_stream: None,
    };
    loop {
        match orders.recv_timeout(STEP_INTERVAL) {
            Ok(line) => {
                let line = line?;
                println!(
                    "{}",
                    load.execute(&line).with_context(|| format!("{line:?}"))?
                );
            }
            Err(RecvTimeoutError::Timeout) => load.step()?,
            Err(RecvTimeoutError::Disconnected) => return load.disk.stop(),
        }
    }
}
