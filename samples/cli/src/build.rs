// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Brings the built parts up to date. The recipes, logs and locks are in `scripts/setup`.

use crate::options::{Hca, Kernel, Options};
use crate::paths::script;
use anyhow::{ensure, Result};
use std::process::Stdio;

/// Builds what a cluster with these options needs, unless they say not to.
pub fn for_cluster(options: &Options) -> Result<()> {
    match (options.build, options.hca) {
        (false, _) => Ok(()),
        (true, Hca::Absent) => programs(),
        (true, _) => everything(options.kernel),
    }
}

/// Builds the emulator, the provider and the guests' programs.
pub fn programs() -> Result<()> {
    side_by_side(&[&["programs"]])
}

/// Builds the programs, and the module for `kernel`.
pub fn everything(kernel: Kernel) -> Result<()> {
    side_by_side(&[&["programs"], &["module", kernel.name()]])
}

fn side_by_side(parts: &[&[&str]]) -> Result<()> {
    let start = |part: &&[&str]| {
        script("setup/build")
            .args(*part)
            .stdin(Stdio::null())
            .spawn()
    };
    let mut built = true;
    for mut child in parts.iter().map(start).collect::<Result<Vec<_>, _>>()? {
        built &= child.wait()?.success();
    }
    ensure!(built, "the build failed");
    Ok(())
}
