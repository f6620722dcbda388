// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ferro fault`: changes the faults of a run that is under way.

use crate::paths;
use anyhow::{Context, Result};
use ferro_cli::control::{self, Order};
use std::path::Path;

pub fn fault(socket: &Path, orders: &[Order]) -> Result<()> {
    let request = control::request(orders, paths::of_caller)?;
    let stream = paths::connect(&paths::of_caller(socket)?)
        .with_context(|| format!("no run listens on {socket:?}; start one with --control"))?;
    print!("{}", control::ask(stream, &request)?);
    Ok(())
}
