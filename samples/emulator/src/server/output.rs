// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The emulator's standard output and error. Writing to them never blocks.

use crate::spool::Spool;
use std::{
    io,
    sync::{
        atomic::{AtomicU64, Ordering::Relaxed},
        LazyLock,
    },
};

const BACKLOG: usize = 16 << 20;

static STDOUT: LazyLock<Spool> = LazyLock::new(|| Spool::new(BACKLOG, || Ok(io::stdout())));
static STDERR: LazyLock<Spool> = LazyLock::new(|| Spool::new(BACKLOG, || Ok(io::stderr())));
/// How many lines were dropped because the backlog was full, since the last warning.
static LOST: AtomicU64 = AtomicU64::new(0);

/// Prints lines for the user.
pub(super) fn print(lines: Vec<String>) {
    for line in lines {
        let lost = LOST.swap(0, Relaxed);
        let text = match lost {
            0 => line + "\n",
            _ => format!("warning: {lost} lines were not read in time\n{line}\n"),
        };
        if STDOUT.write(text.as_bytes()).is_err() {
            LOST.store(lost + 1, Relaxed);
        }
    }
}

pub(super) fn log(message: std::fmt::Arguments<'_>) {
    _ = STDERR.write(format!("ferro-emulator: {message}\n").as_bytes());
}

/// Waits briefly for the readers to take what is left.
pub(super) fn drain() {
    STDOUT.drain();
    STDERR.drain();
}
