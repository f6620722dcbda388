// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Where things are inside the root, as `scripts/setup/enter` arranged them.

use anyhow::{bail, Context, Result};
use std::ffi::OsStr;
use std::os::{fd::AsRawFd, unix::net::UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;

/// The clone.
pub const SOURCE: &str = "/ferro/src";
/// The host's `/`.
pub const HOST: &str = "/host";

/// What a share must not hide from a guest.
const GUEST_NEEDS: [&str; 10] = [
    "/dev/pts",
    "/dev/infiniband",
    "/etc",
    "/opt/ferro/ferro.ko",
    "/proc",
    "/sys",
    "/usr/bin",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/local/sbin",
    "/usr/sbin",
];

/// A path that the bootstrap passes in the environment.
pub fn from_bootstrap(variable: &str) -> Result<PathBuf> {
    let value = std::env::var_os(variable);
    Ok(value
        .with_context(|| format!("{variable} is not set: start this through scripts/ferro"))?
        .into())
}

/// One of the clone's scripts.
pub fn script(name: &str) -> Command {
    below_emulator(Path::new(SOURCE).join("scripts").join(name))
}

/// A program that gives way to the emulator. Guests spin while they wait for the emulator, and
/// with equal weights the scheduler lets them finish their slices first.
pub fn below_emulator(program: impl AsRef<OsStr>) -> Command {
    nice("5", program)
}

/// The same command, for whatever time the processors have left.
pub fn last_in_line(command: &Command) -> Command {
    let mut last = nice("19", command.get_program());
    last.args(command.get_args());
    last
}

fn nice(niceness: &str, program: impl AsRef<OsStr>) -> Command {
    let mut nice = Command::new("nice");
    nice.args(["-n", niceness]).arg(program);
    nice
}

/// Where the host's absolute `path` appears inside the root.
pub fn on_host(path: &Path) -> PathBuf {
    Path::new(HOST).join(path.strip_prefix("/").unwrap_or(path))
}

/// Where a file that the caller named appears inside the root.
pub fn of_caller(file: &Path) -> Result<PathBuf> {
    let absolute = from_bootstrap("FERRO_CWD")?.join(file);
    Ok(on_host(&resolve(&absolute, "--physical")?))
}

/// Connects to a socket whose path may be too long for an address.
pub fn connect(socket: &Path) -> Result<UnixStream> {
    let directory = std::fs::File::open(socket.parent().unwrap_or(socket))?;
    let short = PathBuf::from(format!("/proc/self/fd/{}", directory.as_raw_fd()));
    Ok(UnixStream::connect(
        short.join(socket.file_name().unwrap_or_default()),
    )?)
}

/// A host directory that the guests see at the same path.
#[derive(Clone, Debug)]
pub struct Share {
    /// The absolute path as the caller named it.
    pub guest: PathBuf,
    /// The same without symbolic links.
    pub host: PathBuf,
}

impl Share {
    /// Checks `directory`, which may be relative to the caller's.
    pub fn new(directory: &Path) -> Result<Self> {
        let absolute = from_bootstrap("FERRO_CWD")?.join(directory);
        let (guest, host) = (
            resolve(&absolute, "--no-symlinks")?,
            resolve(&absolute, "--physical")?,
        );
        if !on_host(&host).is_dir() {
            bail!("cannot share {guest:?}: not a directory");
        }
        if GUEST_NEEDS
            .iter()
            .any(|needed| Path::new(needed).starts_with(&guest))
        {
            bail!("cannot share {guest:?}: it would hide the guest's own; use another directory");
        }
        Ok(Self { guest, host })
    }
}

/// Links lead to the right place only when they are followed from the host's `/`.
fn resolve(path: &Path, links: &str) -> Result<PathBuf> {
    use std::os::unix::ffi::OsStringExt;
    let mut realpath = Command::new("chroot");
    realpath
        .args([HOST, "realpath", "--canonicalize-missing", "--zero", links])
        .arg(path);
    let mut output = realpath.output().context("cannot run chroot")?;
    if output.stdout.pop() != Some(0) {
        bail!(
            "cannot find {path:?}: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        );
    }
    Ok(std::ffi::OsString::from_vec(output.stdout).into())
}
