// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The checks of `scripts/lint`.

use crate::harness::Harness;
use crate::support::output_of;
use crate::support::root::script;
use anyhow::Result;

const CHECKS: [&str; 11] = [
    "rustfmt",
    "shellcheck",
    "spdx",
    "rst",
    "help",
    "layers",
    "clippy",
    "rustdoc",
    "clippy-kernel",
    "rustdoc-kernel",
    "clippy-kunit",
];

pub fn cases(harness: &mut Harness) -> Result<()> {
    for check in CHECKS {
        harness.case(check, |_| output_of(script("lint").arg(check)).map(drop));
    }
    Ok(())
}
