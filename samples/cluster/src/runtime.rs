// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The runtime: the directory with everything that a cluster needs, and how to start its programs.
//!
//! In a checkout it consists of links into the cache, which [`crate::build`] makes. A bundle has
//! the files themselves. Nothing here needs privilege, namespaces or the host's libraries.

use anyhow::{ensure, Context, Result};
use rustix::fs::{open, Mode, OFlags};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{env, process::Command, sync::OnceLock};

/// A path that `scripts/ferro`, or a bundle's `ferro`, passes in the environment.
pub fn env_path(variable: &str) -> Result<PathBuf> {
    env::var_os(variable).map(Into::into).with_context(|| {
        format!(
            "Ferro must start this program ({variable} is not set): run \
             `scripts/ferro enter PROGRAM`, or make `scripts/ferro enter` cargo's runner"
        )
    })
}

/// Whether this is a bundle, which can build nothing.
pub fn is_bundle() -> bool {
    env_path("FERRO_RUNTIME").is_ok_and(|runtime| runtime.join("packages.txt").exists())
}

/// Fails in a bundle, saying that it cannot do `what`.
pub fn needs_checkout(what: &str) -> Result<()> {
    ensure!(
        !is_bundle(),
        "a bundle cannot do {what}; use scripts/ferro in a checkout of Ferro"
    );
    Ok(())
}

/// A file of the runtime. A later build does not change what the result names.
pub fn file(name: impl AsRef<Path>) -> Result<PathBuf> {
    let name = name.as_ref();
    let path = env_path("FERRO_RUNTIME")?.join(name).canonicalize();
    path.with_context(|| format!("{} has not been built yet", name.display()))
}

/// The release of the stock kernel.
pub fn stock_release() -> Result<String> {
    let text = std::fs::read_to_string(file("debian/usr/share/ferro/release")?)?;
    Ok(text.trim().into())
}

/// A script in `scripts/` of the checkout.
pub fn script(name: &str) -> Result<Command> {
    Ok(Command::new(env_path("FERRO_SCRIPTS")?.join(name)))
}

/// A program of the runtime, started by Debian's loader with Debian's libraries.
pub fn program(name: &str) -> Result<Command> {
    // A search path cannot hold every name, such as one with a colon. Children inherit this.
    static LIBRARIES: OnceLock<OwnedFd> = OnceLock::new();
    let libraries = file("debian/usr/lib/x86_64-linux-gnu")?;
    if LIBRARIES.get().is_none() {
        _ = LIBRARIES.set(open(&libraries, OFlags::PATH, Mode::empty())?);
    }
    let descriptor = LIBRARIES.get().expect("it has been set").as_raw_fd();
    let path = file(name)?;
    // The loader has a link for each program, so that `ps` shows the program's name.
    let mut command = Command::new(file("loader")?.join(path.file_name().unwrap_or_default()));
    command.args(["--inhibit-cache", "--library-path"]);
    command.arg(format!("/proc/self/fd/{descriptor}")).arg(path);
    Ok(command)
}
