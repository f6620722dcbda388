// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What the abstraction's types forbid does not compile. `samples/tests/misuse` has the cases.

use crate::harness::Harness;
use crate::support::output_of;
use crate::support::root::{env_path, low_priority, script, SOURCE};
use anyhow::{ensure, Context, Result};
use std::path::{Path, PathBuf};
use std::process::Command;

const CASES: &str = concat!(
    include_str!("../../../misuse/misuse.rs"),
    include_str!("../../../misuse/driver.rs")
);

/// The kernel's tree, and the directory that has the abstraction's metadata for it.
struct Built(PathBuf, PathBuf);

pub fn cases(harness: &mut Harness) -> Result<()> {
    let mut built = None;
    for (name, error) in declared() {
        harness.case(name, |_| {
            let built = match &built {
                Some(built) => built,
                None => built.insert(build()?),
            };
            let refusal = output_of(rustc(built).arg(format!("--cfg=misuse=\"{name}\"")));
            let refusal = refusal.err().context("it compiles")?.to_string();
            let mut errors = refusal
                .lines()
                .filter(|line| line.contains(": error"))
                .peekable();
            ensure!(
                errors.peek().is_some() && errors.all(|line| line.contains(error)),
                "expected only {error}:\n{refusal}"
            );
            Ok(())
        });
    }
    Ok(())
}

/// The name and the error of each `#[cfg(misuse = "NAME")] // ERROR`.
fn declared() -> impl Iterator<Item = (&'static str, &'static str)> {
    CASES.lines().filter_map(|line| {
        line.trim()
            .strip_prefix("#[cfg(misuse = \"")?
            .split_once("\")] // ")
    })
}

fn build() -> Result<Built> {
    output_of(script("lint").arg("clippy-kernel"))?;
    let tree = output_of(script("setup/kernel").arg("stock"))?;
    let built = Built(
        tree.trim_end().into(),
        env_path("FERRO_OUT")?.join("lint-clippy"),
    );
    output_of(&mut rustc(&built)).context("the file must compile with no misuse")?;
    Ok(built)
}

/// Goes as far as code generation, since assertions in generic constants fail only there.
fn rustc(Built(tree, abstraction): &Built) -> Command {
    let mut rustc = low_priority("rustc");
    rustc
        .env("RUSTC_BOOTSTRAP", "1")
        .env("RUST_MODFILE", "misuse");
    rustc.args(
        "--edition=2021 --crate-type=rlib --sysroot=/dev/null --error-format=short".split(' '),
    );
    rustc.args(
        "-Cpanic=abort -Zunstable-options --emit=llvm-ir=/dev/null --out-dir=/tmp".split(' '),
    );
    rustc.args("--extern=kernel --extern=pin_init --extern=rdma".split(' '));
    rustc.arg("--target").arg(tree.join("scripts/target.json"));
    rustc
        .arg("-L")
        .arg(tree.join("rust"))
        .arg("-L")
        .arg(abstraction);
    rustc.arg(Path::new(SOURCE).join("samples/tests/misuse/misuse.rs"));
    rustc
}
