// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The Debian root, in which the tests run, as `scripts/setup/enter` arranges it.

pub use ferro_cluster::runtime::{env_path, stock_release};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Where Ferro's source is mounted.
pub const SOURCE: &str = "/ferro/src";
/// Where the host's `/` is mounted.
pub const HOST: &str = "/host";

/// A script in `scripts/`, at low priority.
pub fn script(name: &str) -> Command {
    low_priority(Path::new(SOURCE).join("scripts").join(name))
}

/// A program that yields to the emulator, as the guests do.
pub fn low_priority(program: impl AsRef<OsStr>) -> Command {
    let mut nice = Command::new("nice");
    nice.args(["-n", "5"]).arg(program);
    nice
}

/// Where an absolute path of the host, with no symbolic links in it, appears in the root.
pub fn under_host(path: &Path) -> PathBuf {
    Path::new(HOST).join(path.strip_prefix("/").unwrap_or(path))
}
