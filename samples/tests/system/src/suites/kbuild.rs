// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Building the module by hand, against a kernel tree without Rust support.

use crate::harness::Harness;
use crate::support::output_of;
use crate::support::root::{script, SOURCE};
use anyhow::{bail, ensure, Result};
use std::process::Command;

pub fn cases(harness: &mut Harness) -> Result<()> {
    harness.case("tree-without-rust", |_| {
        let tree = output_of(script("setup/kernel").arg("no-rust"))?;
        let mut make = Command::new("make");
        make.args([
            "-C",
            tree.trim_end(),
            &format!("M={SOURCE}"),
            "MO=/tmp/no-rust",
            "modules",
        ]);
        let Err(refusal) = output_of(&mut make) else {
            bail!("the build succeeded")
        };
        ensure!(
            refusal.to_string().contains("CONFIG_RUST"),
            "the cause is not named:\n{refusal}"
        );
        Ok(())
    });
    Ok(())
}
