// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ferro native`: becomes a command in the guests' Debian, on the host's CPU.

use crate::args::NativeArgs;
use anyhow::{Context, Result};
use ferro_cluster::build::{self, Part};
use ferro_cluster::{runtime, Share};
use std::{convert::Infallible, os::unix::process::CommandExt};

pub fn native(mut args: NativeArgs) -> Result<Infallible> {
    let here = Share::new(".")?;
    build::parts(&[Part::Packages(&args.packages)])?;
    let mut native = runtime::script("setup/native")?;
    if let Some(layer) = build::layer(&args.packages)? {
        native.arg("--layer").arg(layer.join("files"));
    }
    // Outer directories must be mounted first, or they would cover the inner ones.
    args.shares.push(here);
    args.shares.sort();
    for share in &args.shares {
        native.arg("--share").arg(share.path());
    }
    native.arg("--").args(args.env.variables());
    // env would take a program whose name has `=` for one more variable.
    native
        .args(["/usr/bin/nice", "-n0", "--"])
        .args(args.program.command);
    Err(native.exec()).context("cannot start scripts/setup/native")
}
