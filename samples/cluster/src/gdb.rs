// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `--gdb`: the symbols of node0's kernel and modules, for QEMU's debugger stub.

use crate::{directory::Directory, runtime, Kernel, Node};
use anyhow::{ensure, Result};
use std::io::Write;
use std::path::{self, Path, PathBuf};
use std::process::Stdio;

/// Prints `NAME:ADDRESS` for each section of the driver, and then every function's address.
const ADDRESSES: &str = "! cd /sys/module/ferro/sections 2>/dev/null || grep -H '' .[!.]*
    LC_ALL=C grep ' [tT] ' /proc/kallsyms";

/// Returns the name by which QEMU is to listen.
pub fn prepare(socket: &Path, directory: &Directory) -> Result<PathBuf> {
    runtime::needs_checkout("--gdb")?;
    // gdb has no quoting for these in `target remote`.
    let is_plain = |path: &str| !path.contains(|c: char| c.is_control() || c == ':');
    ensure!(
        path::absolute(socket)?.to_str().is_some_and(is_plain),
        "--gdb {socket:?}: gdb cannot use a path with a colon or a control character"
    );
    directory.public_socket("gdb", socket)
}

/// Writes `SOCKET.gdb`, which loads the symbols and connects.
pub fn write_script(socket: &Path, node: &Node, kernel: &Kernel) -> Result<()> {
    let addresses = node.shell(ADDRESSES)?;
    let mut script = runtime::script("setup/symbols")?;
    script.arg(path::absolute(socket)?).arg(kernel.name());
    let mut child = script.stdin(Stdio::piped()).spawn()?;
    let written = (child.stdin.take().expect("stdin is piped")).write_all(addresses.as_bytes());
    ensure!(
        child.wait()?.success(),
        "cannot write the symbols for --gdb"
    );
    Ok(written?)
}
