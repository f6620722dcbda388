// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The user's terminal during `ferro shell`.

use anyhow::Result;
use ferro_cluster::Job;
use ferro_control::agent::Message;
use rustix::termios::{tcgetattr, tcgetwinsize, tcsetattr, OptionalActions, Termios};
use std::io;

/// Keeps the terminal in raw mode, so that every key reaches the guest.
pub struct RawTerminal {
    saved: Termios,
    size: (u16, u16),
}

impl RawTerminal {
    pub fn enter() -> Result<Self> {
        let saved = tcgetattr(io::stdin())?;
        let mut raw = saved.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        let size = (0, 0);
        Ok(Self { saved, size })
    }

    pub fn forward_size(&mut self, job: &Job) {
        let size = tcgetwinsize(io::stdin()).map_or(self.size, |size| (size.ws_row, size.ws_col));
        if std::mem::replace(&mut self.size, size) != size {
            job.send(Message::Resize(size.0, size.1));
        }
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        // A terminal that has gone needs no restoring.
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.saved);
    }
}
