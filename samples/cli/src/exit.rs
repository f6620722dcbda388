// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Leaves at once, from any thread. The kernel then kills the cluster's processes.

use crate::session::terminal;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

static PARTIAL_FILE: OnceLock<PathBuf> = OnceLock::new();

/// Names a file that is of no use if the program is interrupted.
pub fn remove_first(file: &Path) {
    _ = PARTIAL_FILE.set(file.into());
}

pub fn now(status: u8) -> ! {
    terminal::restore();
    _ = PARTIAL_FILE.get().map(std::fs::remove_file);
    ferro_cluster::directory::remove_all_own();
    std::process::exit(status.into())
}

/// Leaves on SIGINT or SIGTERM, with the status that a shell would report.
pub fn on_signals() -> std::io::Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    std::thread::spawn(move || {
        signals
            .forever()
            .next()
            .map(|signal| now(128 + signal as u8))
    });
    Ok(())
}
