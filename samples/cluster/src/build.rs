// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Builds what a cluster runs, unless it is up to date. The recipes are in `scripts/setup`.

use crate::{root, Config, Kernel};
use anyhow::{ensure, Result};
use std::process::Stdio;

/// Something that can be built.
#[derive(Clone, Copy, Debug)]
pub enum Part {
    /// The emulator, the provider and the guests' programs.
    Programs,
    /// The same without the guest programs that test and measure.
    DemoPrograms,
    /// The driver, and the kernel that it is for.
    Module(Kernel),
    /// The siw module, which Debian's kernel lacks. Guests find it in `/opt/ferro`.
    Siw,
}

/// Builds what a cluster with this configuration needs.
pub fn for_config(config: &Config) -> Result<()> {
    match config.no_hca {
        true => parts(&[Part::Programs]),
        false => parts(&[Part::Programs, Part::Module(config.kernel)]),
    }
}

/// Builds these parts in parallel. Progress and errors go to stderr.
pub fn parts(parts: &[Part]) -> Result<()> {
    root::env_path("FERRO_OUT")?;
    let start = |part: &Part| {
        let mut build = root::script("setup/build");
        match part {
            Part::Programs => build.arg("programs"),
            Part::DemoPrograms => build.arg("demo-programs"),
            Part::Module(kernel) => build.arg("module").arg(kernel.to_string()),
            Part::Siw => build.arg("siw"),
        };
        build.stdin(Stdio::null()).spawn()
    };
    let mut succeeded = true;
    for mut child in parts.iter().map(start).collect::<Result<Vec<_>, _>>()? {
        succeeded &= child.wait()?.success();
    }
    ensure!(succeeded, "the build failed");
    Ok(())
}
