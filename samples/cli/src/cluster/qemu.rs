// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One guest's QEMU and kernel command lines.

use super::{clock, ethernet, Directory};
use crate::options::{Hca, Kernel, Options};
use crate::paths::{self, Share};
use anyhow::Result;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::Command;

/// Kernel parameters; `--kernel-arg` replaces the one of the same name.
const KERNEL_DEFAULTS: [&str; 13] = [
    "console=ttyS0",
    // Warnings and worse, which is what the console is scanned for.
    "loglevel=5",
    "printk.devkmsg=on",
    // A guest that has oopsed may hang on a lock, so it ends at once.
    "oops=panic",
    "panic=-1",
    // A busy host stalls a guest's CPUs at any moment.
    "no_timer_check",
    "tsc=reliable",
    "watchdog_thresh=60",
    "mitigations=off",
    "hugepages=16",
    // Fewer page faults for the emulated CPU, and longer runs of memory for the HCA to copy.
    "thp_anon=64K:always;2M:inherit",
    // Each would slow every run on the debug kernel.
    "kmemleak=off",
    "kunit.enable=0",
];

/// The checkers make each allocation slow, and these spare the debug kernel's boot most of its own.
const DEBUG_KERNEL_DEFAULTS: [&str; 3] = ["pci=noacpi", "pnpacpi=off", "pty.legacy_count=0"];

/// The 9p tag of the share with this index.
pub fn share_tag(index: usize) -> String {
    format!("share{index}")
}

pub fn command(
    node: usize,
    options: &Options,
    shares: &[Share],
    directory: &Directory,
) -> Result<Command> {
    let socket = |purpose| directory.file(node, purpose).display().to_string();
    let mut qemu = paths::below_emulator("qemu-system-x86_64");
    let mut add = |option: &str, value: &str| {
        qemu.args([option, value]);
    };

    let (cpus, memory) = (options.cpus(), options.memory_mib());
    let iommu = options.iommu_nodes.contains(&node);
    let irqchip = if iommu { ",kernel-irqchip=split" } else { "" };
    add(
        "-machine",
        &format!("q35,memory-backend=ram,sata=off,smbus=off,i8042=off{irqchip}"),
    );
    add("-accel", options.accelerator);
    // A fifth level of page tables would only slow each emulated TLB miss.
    add("-cpu", "max,la57=off");
    // With room for one CPU only, TCG drops the atomics and fences that the HCA relies on.
    add("-smp", &format!("{cpus},maxcpus={}", cpus.max(2)));
    add("-m", &format!("{memory}M"));
    add(
        "-object",
        &format!("memory-backend-memfd,id=ram,size={memory}M,share=on"),
    );
    add("-display", "none");
    add("-serial", "stdio");
    add("-append", &kernel_command_line(node, options));

    if iommu {
        // vfio-user needs caching mode, and the IOMMU must precede the devices behind it.
        add("-device", "intel-iommu,intremap=on,caching-mode=on");
    }
    if options.hca != Hca::Absent {
        add("-device", "pcie-root-port,id=root-port,chassis=1");
        // A reply later than x-msg-timeout (ms) kills the link, and a busy host can be that slow.
        let device = format!(
            r#"{{"driver":"vfio-user-pci","bus":"root-port","x-msg-timeout":60000,"socket":{{"type":"unix","path":"{}"}}}}"#,
            socket("hca")
        );
        add("-device", &device);
    }
    add(
        "-chardev",
        &format!("socket,id=agent,path={}", socket("agent")),
    );
    add("-device", "virtio-serial-pci,max_ports=3");
    add("-device", "virtserialport,chardev=agent,nr=1");
    if options.hca != Hca::Absent {
        let control = directory.control();
        add(
            "-chardev",
            &format!("socket,id=faults,path={}", control.display()),
        );
        add(
            "-device",
            "virtserialport,chardev=faults,nr=2,name=ferro.faults",
        );
    }
    add(
        "-netdev",
        &format!(
            "stream,id=net,server=off,addr.type=unix,addr.path={}",
            socket("ethernet")
        ),
    );
    add(
        "-device",
        &format!(
            "virtio-net-pci,netdev=net,romfile=,mac={}",
            ethernet::address(node)
        ),
    );

    qemu.args(["-nodefaults", "-no-user-config", "-no-reboot"]);
    qemu.arg("-kernel").arg(directory.0.join("vmlinuz"));
    qemu.arg("-initrd").arg(directory.0.join("initramfs"));
    qemu.args(export(
        "debian",
        &paths::from_bootstrap("FERRO_ROOT")?,
        "on",
    ));
    qemu.args(export("files", &directory.0.join("files"), "on"));
    for (index, share) in shares.iter().enumerate() {
        qemu.args(export(
            &share_tag(index),
            &paths::on_host(&share.host),
            "off",
        ));
    }
    Ok(qemu)
}

fn export(tag: &str, path: &Path, read_only: &str) -> [OsString; 2] {
    let mut value = format!(
        "local,mount_tag={tag},security_model=none,multidevs=remap,readonly={read_only},path="
    )
    .into_bytes();
    for &byte in path.as_os_str().as_bytes() {
        value.push(byte);
        // A single comma would start another option.
        if byte == b',' {
            value.push(byte);
        }
    }
    ["-virtfs".into(), OsString::from_vec(value)]
}

/// The kernel parameters that suit any guest.
pub fn kernel_defaults() -> impl Iterator<Item = String> {
    [clock::parameter()]
        .into_iter()
        .chain(KERNEL_DEFAULTS.map(Into::into))
}

fn kernel_command_line(node: usize, options: &Options) -> String {
    let name = |parameter: &str| parameter.split('=').next().map(str::to_owned);
    let replaced = |default: &str| {
        options
            .kernel_args
            .iter()
            .any(|given| name(given) == name(default))
    };
    let mut line = format!(
        "FERRO_NODE={node} FERRO_NODES={} FERRO_SM={}",
        options.nodes,
        options.subnet_manager.name()
    );
    line.extend(options.explain.then_some(" FERRO_EXPLAIN=1"));
    let iommu = options
        .iommu_nodes
        .contains(&node)
        .then_some(["intel_iommu=on", "iommu.strict=1"]);
    let debug = (options.kernel == Kernel::Debug).then_some(DEBUG_KERNEL_DEFAULTS);
    let common = Vec::from_iter(kernel_defaults());
    let defaults = common
        .iter()
        .map(String::as_str)
        .chain(debug.into_iter().flatten())
        .chain(iommu.into_iter().flatten());
    let given = options.kernel_args.iter().map(String::as_str);
    for parameter in defaults.filter(|default| !replaced(default)).chain(given) {
        line.extend([" ", parameter]);
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_given_parameter_replaces_the_default() {
        let options = Options {
            kernel_args: vec!["kmemleak=on".into()],
            ..Options::default()
        };
        let line = kernel_command_line(0, &options);
        assert!(line.ends_with(" kunit.enable=0 kmemleak=on") && !line.contains("kmemleak=off"));
    }
}
