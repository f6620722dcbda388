// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The user's terminal, while a command in a guest has it.

use anyhow::Result;
use ferro_cluster::Job;
use ferro_control::agent::{Message, Terminal};
use rustix::termios::{tcgetattr, tcgetwinsize, tcsetattr, OptionalActions, Termios};
use std::io::{self, IsTerminal};
use std::sync::Mutex;

/// The terminal's modes, while it is raw.
static SAVED: Mutex<Option<Termios>> = Mutex::new(None);

/// Which of the command's streams are to be a terminal. Its input is one only if it can have the
/// keyboard to itself: on one node, in the foreground, and not at the head of a pipeline.
pub fn streams(nodes: usize) -> Terminal {
    let stdout = io::stdout().is_terminal();

    Terminal {
        stdin: stdout && nodes == 1 && io::stdin().is_terminal() && is_foreground(),
        stdout,
        stderr: stdout && io::stderr().is_terminal(),
        size: size().unwrap_or_default(),
    }
}

/// In a container, this process's group may have the number 0, which rustix cannot return.
fn is_foreground() -> bool {
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap_or_default();
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    match Vec::from_iter(after_name.split_whitespace())[..] {
        // With no controlling terminal, there is no background either.
        [_, _, group, _, _, foreground, ..] => foreground == group || foreground == "-1",
        _ => false,
    }
}

fn size() -> Option<(u16, u16)> {
    let size = tcgetwinsize(io::stdout()).ok()?;
    Some((size.ws_row, size.ws_col))
}

pub fn restore() {
    // A terminal that has gone needs no restoring.
    let saved = SAVED.lock().unwrap().take();
    _ = saved.map(|saved| tcsetattr(io::stdin(), OptionalActions::Now, &saved));
}

/// Keeps the terminal in raw mode, so that every key reaches the guest.
pub struct RawTerminal {
    size: (u16, u16),
}

impl RawTerminal {
    pub fn enter(size: (u16, u16)) -> Result<Self> {
        let mut saved = SAVED.lock().unwrap();
        let mut raw = saved.insert(tcgetattr(io::stdin())?).clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self { size })
    }

    pub fn forward_size(&mut self, job: &Job) {
        let size = size().unwrap_or(self.size);
        if std::mem::replace(&mut self.size, size) != size {
            job.send(Message::Resize(size.0, size.1));
        }
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        restore();
    }
}
