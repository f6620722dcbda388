// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ferro fault`: changes the faults of a run that is under way.

use crate::paths;
use anyhow::{Context, Result};
use ferro_control::args::FaultCommandArgs;
use std::path::Path;

pub fn fault(socket: &Path, args: &FaultCommandArgs) -> Result<()> {
    let requests = args.requests(paths::of_caller)?;
    let stream = paths::connect(&paths::of_caller(socket)?)
        .with_context(|| format!("no run listens on {socket:?}; start one with --control"))?;
    for request in &requests {
        print!("{}", ferro_control::ask(&stream, request)?);
    }
    Ok(())
}
