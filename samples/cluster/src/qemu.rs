// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One guest's QEMU and kernel command lines.

use crate::{clock::TSC_KHZ, cluster::Resources, config::name_of, ethernet, root, Config, Kernel};
use anyhow::Result;
use ferro_control::GuestPort;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::{ffi::OsString, path::Path, process::Command};

/// Kernel parameters; `--kernel-arg` replaces the one of the same name.
const KERNEL_DEFAULTS: [&str; 13] = [
    "console=ttyS0",
    // Warnings and worse, which is what the console is scanned for.
    "loglevel=5",
    "printk.devkmsg=on",
    // After an oops a guest may hang on a lock, so make it exit at once.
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

/// The debug kernel's checkers make allocation slow. These skip most of its boot's allocations.
const DEBUG_KERNEL_DEFAULTS: [&str; 3] = ["pci=noacpi", "pnpacpi=off", "pty.legacy_count=0"];

/// The 9p tag of the share with this index.
pub fn share_tag(index: usize) -> String {
    format!("share{index}")
}

pub fn command(node: usize, resources: &Resources) -> Result<Command> {
    let config = &resources.config;
    let cpus = config.cpus.unwrap_or(if config.nodes == 1 { 2 } else { 1 });
    let is_debug = config.kernel == Kernel::Debug;
    let memory = config
        .memory_mib
        .unwrap_or(if is_debug { 2048 } else { 1024 });
    let iommu = config.iommu_nodes.contains(&node);
    let irqchip = if iommu { ",kernel-irqchip=split" } else { "" };
    // With room for one CPU only, TCG drops the atomics and fences that the HCA relies on.
    let max_cpus = cpus.max(2);
    let (accelerator, mac) = (name_of(&config.accelerator), ethernet::mac_address(node));
    let socket = |extension| resources.node_file(node, extension).display().to_string();
    let [hca, agent, network] = ["hca", "agent", "ethernet"].map(socket);

    let mut qemu = root::low_priority("qemu-system-x86_64");
    let mut add = |words: &str| _ = qemu.args(words.split_whitespace());
    // A fifth level of page tables (la57) would only slow each emulated TLB miss.
    add(&format!(
        "-nodefaults -no-user-config -no-reboot -display none -serial stdio
         -machine q35,memory-backend=ram,sata=off,smbus=off,i8042=off{irqchip}
         -accel {accelerator} -cpu max,la57=off -smp {cpus},maxcpus={max_cpus}
         -m {memory}M -object memory-backend-memfd,id=ram,size={memory}M,share=on"
    ));
    if iommu {
        // vfio-user needs caching mode, and the IOMMU must precede the devices behind it.
        add("-device intel-iommu,intremap=on,caching-mode=on");
    }
    if !config.no_hca {
        // QEMU gives the device up after a reply later than x-msg-timeout (ms), and a busy host
        // can exceed the default.
        add(&format!(
            r#"-device pcie-root-port,id=root-port,chassis=1
               -device {{"driver":"vfio-user-pci","bus":"root-port","x-msg-timeout":60000,"socket":{{"type":"unix","path":"{hca}"}}}}"#
        ));
    }
    add(&format!(
        "-device virtio-serial-pci,max_ports=3
         -chardev socket,id=agent,path={agent} -device virtserialport,chardev=agent,nr=1
         -netdev stream,id=net,server=off,addr.type=unix,addr.path={network}
         -device virtio-net-pci,netdev=net,romfile=,mac={mac}"
    ));
    if !config.no_hca {
        add(&format!(
            "-chardev socket,id=control,path={} -device virtserialport,chardev=control,nr=2,name={}",
            resources.file("control").display(),
            GuestPort::NAME
        ));
    }
    qemu.arg("-kernel").arg(resources.file("vmlinuz"));
    qemu.arg("-initrd").arg(resources.file("initramfs"));
    qemu.arg("-append").arg(kernel_command_line(node, config));
    qemu.args(export("debian", &root::env_path("FERRO_ROOT")?, "on"));
    qemu.args(export("files", &resources.file("files"), "on"));
    for (index, share) in config.shares.iter().enumerate() {
        qemu.args(export(&share_tag(index), &share.source, "off"));
    }
    Ok(qemu)
}

fn export(tag: &str, path: &Path, read_only: &str) -> [OsString; 2] {
    let options = format!("mount_tag={tag},security_model=none,multidevs=remap");
    let mut value = format!("local,{options},readonly={read_only},path=").into_bytes();
    for &byte in path.as_os_str().as_bytes() {
        // QEMU escapes a comma by doubling it.
        value.extend([byte].repeat(if byte == b',' { 2 } else { 1 }));
    }
    ["-virtfs".into(), OsString::from_vec(value)]
}

/// The kernel parameters that every guest gets. They suit a guest in your own QEMU too.
pub fn default_kernel_args() -> Vec<String> {
    let mut args = vec![format!("tsc_early_khz={}", *TSC_KHZ)];
    args.extend(KERNEL_DEFAULTS.map(Into::into));
    args
}

fn kernel_command_line(node: usize, config: &Config) -> String {
    let mut args = default_kernel_args();
    if config.kernel == Kernel::Debug {
        args.extend(DEBUG_KERNEL_DEFAULTS.map(Into::into));
    }
    if config.iommu_nodes.contains(&node) {
        args.extend(["intel_iommu=on", "iommu.strict=1"].map(Into::into));
    }
    let same_name = |a: &str, b: &str| a.split('=').next() == b.split('=').next();
    args.retain(|default| !config.kernel_args.iter().any(|arg| same_name(arg, default)));
    args.extend(config.kernel_args.clone());
    let (nodes, sm) = (config.nodes, name_of(&config.subnet_manager));
    let explain = if config.explain {
        " FERRO_EXPLAIN=1"
    } else {
        ""
    };
    let args = args.join(" ");
    format!("FERRO_NODE={node} FERRO_NODES={nodes} FERRO_SM={sm}{explain} {args}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_given_parameter_replaces_the_default() {
        let config = Config {
            kernel_args: vec!["kmemleak=on".into()],
            ..Config::default()
        };
        let line = kernel_command_line(0, &config);
        assert!(line.ends_with(" kunit.enable=0 kmemleak=on") && !line.contains("kmemleak=off"));
    }
}
