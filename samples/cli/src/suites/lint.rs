// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The checks of `scripts/lint`.

use super::output_of;
use crate::commands::test::Harness;
use crate::paths::script;
use anyhow::Result;

const CHECKS: [&str; 9] = [
    "rustfmt",
    "shellcheck",
    "spdx",
    "rst",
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
