// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The caller's terminal, while a shell in a guest has it.

use crate::cluster::Job;
use anyhow::Result;
use ferro_control::agent::Message;
use rustix::termios::{tcgetattr, tcgetwinsize, tcsetattr, OptionalActions, Termios};
use std::io;

/// The caller's terminal, passing every key to the guest until this is dropped.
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
        Ok(Self {
            saved,
            size: (0, 0),
        })
    }

    pub fn pass_size(&mut self, job: &Job) {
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
