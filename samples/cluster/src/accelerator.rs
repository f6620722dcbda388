// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Finds out whether KVM works. `/dev/kvm` may open and yet never run a guest, as in some nested
//! virtual machines, so the test is to boot the kernel.

use crate::{directory::Directory, machine, process::Process, saved, spawn::Priority, Accelerator};
use anyhow::{ensure, Context, Result};
use std::io::{BufRead, BufReader};
use std::{fs, sync::mpsc, thread, time::Duration};

/// How long `auto` gives KVM. Emulation is about as quick as a KVM that takes longer.
const BRIEF_TRIAL: Duration = Duration::from_secs(2);
/// How long KVM gets when the user has asked for it.
const FULL_TRIAL: Duration = Duration::from_secs(60);
/// The kernel prints its banner once it has unpacked itself and set up memory and interrupts.
const BANNER: &str = "Linux version";

/// Returns `Tcg` or `Kvm`. The directory must have the kernel.
pub fn choose(wanted: Accelerator, directory: &Directory) -> Result<Accelerator> {
    let can_open = || fs::File::options().read(true).write(true).open("/dev/kvm");
    match wanted {
        Accelerator::Tcg => Ok(wanted),
        Accelerator::Kvm => {
            can_open().context("--accel kvm: cannot open /dev/kvm")?;
            if remembered() != Some(Accelerator::Kvm) {
                try_kvm(directory, FULL_TRIAL)
                    .context("--accel kvm: KVM does not run a guest on this host")?;
                remember(wanted);
            }
            Ok(wanted)
        }
        Accelerator::Auto if can_open().is_err() => Ok(Accelerator::Tcg),
        Accelerator::Auto => Ok(remembered().unwrap_or_else(|| {
            let found =
                try_kvm(directory, BRIEF_TRIAL).map_or(Accelerator::Tcg, |()| Accelerator::Kvm);
            remember(found);
            found
        })),
    }
}

/// The answer holds until the host reboots.
fn record(accelerator: Accelerator) -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{accelerator:?} {boot}")
}

fn remembered() -> Option<Accelerator> {
    let text = fs::read_to_string(saved::directory().ok()?.join("accelerator")).ok()?;
    [Accelerator::Tcg, Accelerator::Kvm]
        .into_iter()
        .find(|&known| text == record(known))
}

fn remember(accelerator: Accelerator) {
    // Failing only means another trial.
    _ = saved::directory().map(|saved| fs::write(saved.join("accelerator"), record(accelerator)));
}

fn try_kvm(directory: &Directory, timeout: Duration) -> Result<()> {
    let mut command = machine::qemu(Accelerator::Kvm)?;
    command.args([
        "-machine",
        "q35",
        "-m",
        "512M",
        "-kernel",
        "vmlinuz",
        "-append",
        "console=ttyS0",
    ]);
    let log = directory.path().join("kvm.log");
    let (qemu, console) = Process::start("QEMU", command, Priority::Normal, log, false)?;
    let (sender, banner) = mpsc::channel();
    let mut lines = BufReader::new(console).split(b'\n').map_while(Result::ok);
    thread::spawn(move || {
        sender.send(lines.any(|line| String::from_utf8_lossy(&line).contains(BANNER)))
    });
    let started = banner.recv_timeout(timeout).ok();
    ensure!(
        started.with_context(|| format!("no kernel started within {timeout:?}"))?,
        qemu.exit_error()
    );
    Ok(())
}
