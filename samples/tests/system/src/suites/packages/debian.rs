// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A disposable copy of a plain Debian system, and a guest that boots it as the manual says.

use crate::support::output_of;
use crate::support::root::{script, SOURCE};
use anyhow::{ensure, Context, Result};
use ferro_cluster::{default_kernel_args, runtime, LinkLayer};
use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const MESSAGES: u64 = 100;
const SIZE: u64 = 4096;

/// The example of `installing.rst` that starts with this text.
pub fn from_manual(start: &str) -> Result<String> {
    let manual = fs::read_to_string(Path::new(SOURCE).join("Documentation/installing.rst"))?;
    let mut examples = manual.split("\n\n").filter_map(|p| p.strip_prefix("    "));
    let found = examples.find(|example| example.starts_with(start));
    Ok(found
        .with_context(|| format!("the manual has no example that starts with {start:?}"))?
        .into())
}

pub struct System {
    pub root: PathBuf,
}

impl System {
    pub fn new() -> Result<Self> {
        let original = runtime::file("trial")
            .context("the plain Debian root is missing; `scripts/ferro test packages` makes it")?;
        let root = output_of(Command::new("mktemp").arg("--directory"))?;
        let system = Self {
            root: root.trim_end().into(),
        };
        // Not `--archive`: an ACL there names a group that a plain user's namespace lacks.
        let mut copy = Command::new("cp");
        copy.args(["-RT", "--no-dereference", "--preserve=timestamps"]);
        output_of(copy.args([&original, &system.root]))?;
        Ok(system)
    }

    fn command(&self, text: &str) -> Command {
        let mut enter = Command::new(Path::new(SOURCE).join("scripts/package/trial/enter"));
        enter.arg(&self.root).arg(text);
        enter
    }

    /// Runs a script in the system's `/root`, which must succeed, and returns its stdout.
    pub fn shell(&self, text: &str) -> Result<String> {
        output_of(&mut self.command(text))
    }

    /// Every path except the package tools' own records.
    pub fn files(&self) -> Result<BTreeSet<String>> {
        let found = self.shell(
            "find / -xdev -regextype egrep -regex '/var/(log|cache|lib/apt)|/var/lib/dpkg/[^/]*-old' \
             -prune -o -print",
        )?;
        Ok(found.lines().map(Into::into).collect())
    }

    /// Boots `kernel` on the system, with the system's own emulator. Once `load` has got the driver
    /// loaded, stock pingpong must pass, and the device must have counted its traffic.
    pub fn pingpong(&self, kernel: &Path, load: &str, link: LinkLayer) -> Result<()> {
        let mut serve = format!("exec {}", from_manual("ferro-emulator ")?);
        let mut start = from_manual("nice qemu-system")?;
        let mut pingpong = format!("ibv_rc_pingpong -c -n {MESSAGES} -s {SIZE}");
        if link == LinkLayer::Roce {
            serve = serve.replace("--sm static", "--link roce");
            start = format!("{start} {}", from_manual("-netdev ")?);
            pingpong += " -g 0";
        }
        let check = format!(
            "[ ! -e /sys/module/ferro ]
             {load}
             cd /sys/class/infiniband/*
             until grep -q ACTIVE ports/1/state; do sleep 0.1; done
             {pingpong} -p {port} & server=$!
             until grep -q ':{port:04X} 0*:0000 0A' /proc/net/tcp*; do kill -0 $server; sleep 0.1; done
             {pingpong} -p {port} 127.0.0.1
             wait $server
             cd ports/1/hw_counters; echo 0 >lifespan; echo counted $(cat tx_bytes rx_bytes)",
            port = 18515
        );
        fs::write(self.root.join("root/check"), check)?;
        output_of(script("package/trial/initramfs").arg(&self.root))?;

        let mut emulator = self.command(&serve).stdout(Stdio::piped()).spawn()?;
        let mut lines = BufReader::new(emulator.stdout.take().expect("stdout is piped")).lines();
        let console = match lines.next() {
            Some(Ok(line)) if line == ferro_control::READY_LINE => self.boot(&start, kernel),
            other => Err(anyhow::anyhow!("the emulator said {other:?}")),
        };
        emulator.kill()?;
        emulator.wait()?;
        self.shell("rm -f hca*.sock* check /boot/initramfs")?;

        let console = console?;
        let bytes = 2 * MESSAGES * SIZE;
        for expected in [&format!("counted {bytes} {bytes}"), "check ended with 0"] {
            let seen = console.lines().any(|line| line.trim_end() == expected);
            ensure!(seen, "the console lacks {expected:?}:\n{console}");
        }
        ensure!(!console.contains("invalid data"), "{console}");
        Ok(())
    }

    /// The image of a kernel that the system has from Debian.
    pub fn kernel(&self, release: &str) -> PathBuf {
        (self.root).join(format!("usr/lib/modules/{release}/vmlinuz.unsigned"))
    }

    /// The manual leaves the guest's disk, kernel and console to its reader, as `"$@"`.
    fn boot(&self, start: &str, kernel: &Path) -> Result<String> {
        let parameters = &(default_kernel_args().join(" ") + " panic_on_warn=1");
        let mut qemu = Command::new("timeout");
        qemu.current_dir(self.root.join("root"))
            .args(["600", "sh", "-c", start, "sh"])
            .args(["-nodefaults", "-no-reboot", "-display", "none"])
            .args(["-serial", "stdio", "-append", parameters])
            .arg("-kernel")
            .arg(kernel)
            .arg("-initrd")
            .arg(self.root.join("boot/initramfs"));
        output_of(&mut qemu)
    }
}

impl Drop for System {
    fn drop(&mut self) {
        // What is left goes with the mount namespace.
        let _ = fs::remove_dir_all(&self.root);
    }
}
