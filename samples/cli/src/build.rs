// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Brings the built parts up to date. The recipes, logs and locks are in `scripts/setup`.

use crate::options::{Hca, Kernel, Options};
use crate::paths::{last_in_line, script};
use anyhow::{ensure, Result};
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::thread;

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

/// As [`everything`], without the programs that only test and measure.
pub fn for_demo() -> Result<()> {
    let programs = [
        "programs",
        "--exclude=ferro-conformance",
        "--exclude=ferro-measure",
        "--exclude=ferro-stress",
    ];
    side_by_side(&[&programs, &["module", Kernel::Stock.name()]])
}

/// Builds the stock kernel's missing siw module, which guests then find in `/opt/ferro`.
pub fn siw() -> Result<()> {
    side_by_side(&[&["siw"]])
}

/// Starts the longest step early. Whoever needs its result waits for its lock, or sees it fail again.
pub fn debug_kernel_in_background() -> Result<()> {
    // Through a pipe, progress comes as whole lines, which can mix with other output.
    let mut build = last_in_line(script("setup/kernel").arg("debug"))
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    let progress = BufReader::new(build.stderr.take().expect("stderr is piped"));
    thread::spawn(move || {
        progress
            .lines()
            .map_while(Result::ok)
            .for_each(|line| eprintln!("{line}"));
        build.wait()
    });
    Ok(())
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
