// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Paths and programs in the Debian root, as `scripts/setup/enter` arranges them.

use anyhow::{ensure, Context, Result};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Where Ferro's source is mounted.
pub const SOURCE: &str = "/ferro/src";
/// Where the host's `/` is mounted.
pub const HOST: &str = "/host";

/// A path that `scripts/ferro` passes in the environment.
pub fn env_path(variable: &str) -> Result<PathBuf> {
    std::env::var_os(variable).map(Into::into).with_context(|| {
        format!(
            "this program must run in Ferro's Debian root ({variable} is not set): start it with \
             `scripts/ferro enter PROGRAM`, or make `scripts/ferro enter` cargo's runner"
        )
    })
}

/// A file that [`crate::build`] has made.
pub fn built(file: &str) -> Result<PathBuf> {
    Ok(env_path("FERRO_OUT")?.join("built").join(file))
}

/// The release of the stock kernel.
pub fn stock_release() -> Result<String> {
    let text = std::fs::read_to_string("/usr/share/ferro/release")?;
    Ok(text.trim().into())
}

/// A script in `scripts/`, at low priority.
pub fn script(name: &str) -> Command {
    low_priority(Path::new(SOURCE).join("scripts").join(name))
}

/// A program that yields to the emulator. Guests spin while they wait for the emulator, and at
/// equal priority the scheduler would let them finish their time slices first.
pub fn low_priority(program: impl AsRef<OsStr>) -> Command {
    let mut nice = Command::new("nice");
    nice.args(["-n", "5"]).arg(program);
    nice
}

/// Where an absolute path of the host, with no symbolic links in it, appears in the root.
pub fn under_host(path: &Path) -> PathBuf {
    Path::new(HOST).join(path.strip_prefix("/").unwrap_or(path))
}

/// Where any path of the host appears in the root. It may be relative to the user's directory.
pub fn host_path(path: &Path) -> Result<PathBuf> {
    Ok(under_host(&realpath(path, "--physical")?))
}

/// Resolves `path` in the host's tree, where absolute symbolic links lead to the right place.
pub(crate) fn realpath(path: &Path, mode: &str) -> Result<PathBuf> {
    let path = env_path("FERRO_CWD")?.join(path);
    let mut realpath = Command::new("chroot");
    realpath.args([HOST, "realpath", "--canonicalize-missing", "--zero", mode]);
    let mut output = realpath.arg(&path).output().context("cannot run chroot")?;
    let (found, error) = (output.stdout.pop(), String::from_utf8_lossy(&output.stderr));
    ensure!(found == Some(0), "cannot find {path:?}: {}", error.trim());
    Ok(OsString::from_vec(output.stdout).into())
}
