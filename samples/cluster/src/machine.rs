// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The virtual machine that a guest boots in, before its HCA and its shares are plugged in.
//!
//! Nothing in it depends on the node, so one saved guest serves every node of a machine.

use crate::{build, clock::TSC_KHZ, config::name_of, directory::Directory, kernel_args};
use crate::{runtime, Accelerator, Config, Kernel};
use anyhow::Result;
use ferro_control::GuestPort;
use std::fs::{self, File};
use std::{io::Read, path::PathBuf, process::Command};

/// The bus of the HCA.
pub const ROOT_PORT: &str = "root-port";
/// The bus of the shared directories' devices.
pub const SHARE_BRIDGE: &str = "shares";
/// An EROFS image starts with its superblock, which has a UUID.
const SUPERBLOCK_END: usize = 1024 + 128;

/// The files that a cluster's guests boot from, by their names in its directory.
pub struct BootFiles {
    /// The layers of the root file system, from the bottom up.
    disks: Vec<String>,
    /// Changes whenever one of the files does.
    identity: String,
}

impl BootFiles {
    /// Links the files into `directory`, so that a build meanwhile changes nothing.
    pub fn link(config: &Config, directory: &Directory) -> Result<Self> {
        let boot = runtime::file(format!("boot-{}", config.kernel.name()))?;
        let tests = config
            .test_programs
            .then(|| runtime::file("test-programs/disk"));
        let disks = [
            Some(runtime::file("image/disk")?),
            build::layer(&config.packages)?.map(|layer| layer.join("disk")),
            Some(boot.join("disk")).filter(|modules| modules.exists()),
            Some(runtime::file("programs/disk")?),
            tests.transpose()?,
        ];
        let mut files = Self {
            disks: Vec::new(),
            identity: String::new(),
        };
        let mut add = |name: &str, path: PathBuf, length: u64| {
            let mut start = Vec::new();
            File::open(&path)?.take(length).read_to_end(&mut start)?;
            let (size, sum) = (path.metadata()?.len(), crc32fast::hash(&start));
            files.identity += &format!("{name} {size} {sum:08x}\n");
            directory.link(name, &path)
        };
        for name in ["vmlinuz", "initramfs"] {
            add(name, boot.join(name), u64::MAX)?;
        }
        for (index, disk) in disks.into_iter().flatten().enumerate() {
            let name = format!("disk{index}");
            add(&name, disk, SUPERBLOCK_END as u64)?;
            files.disks.push(name);
        }
        Ok(files)
    }
}

/// QEMU with the options that every use of it needs.
pub fn qemu(accelerator: Accelerator) -> Result<Command> {
    let mut qemu = runtime::program("debian/usr/bin/qemu-system-x86_64")?;
    for firmware in ["qemu", "seabios"] {
        qemu.arg("-L")
            .arg(runtime::file(format!("debian/usr/share/{firmware}"))?);
    }
    qemu.args("-nodefaults -no-user-config -no-reboot -display none -serial stdio".split(' '));
    // A fifth level of page tables (la57) would only slow each emulated TLB miss.
    qemu.args(["-accel", &name_of(&accelerator), "-cpu", "max,la57=off"]);
    qemu.stdin(std::process::Stdio::null());
    Ok(qemu)
}

pub struct Machine {
    pub accelerator: Accelerator,
    pub memory_mib: u64,
    /// QEMU's options. They refer to the memory `ram`, the netdev `net`, and the chardevs `agent`
    /// and `control`.
    options: Vec<String>,
    kernel_args: Vec<String>,
    files: String,
}

impl Machine {
    /// `least_mib` raises the default memory.
    pub fn new(config: &Config, files: &BootFiles, least_mib: u64, has_iommu: bool) -> Self {
        let cpus = config.cpus.unwrap_or(if config.nodes == 1 { 2 } else { 1 });
        let memory_mib = config.memory_mib.unwrap_or_else(|| {
            let for_kernel = 1024 * u64::from(config.kernel == Kernel::Debug);
            for_kernel + least_mib.next_multiple_of(1024).max(1024)
        });
        let irqchip = if has_iommu {
            ",kernel-irqchip=split"
        } else {
            ""
        };
        // With room for one CPU only, TCG drops the atomics and fences that the HCA relies on.
        let max_cpus = cpus.max(2);

        let mut options = Vec::new();
        let mut add = |words: &str| options.extend(words.split_whitespace().map(String::from));
        add(&format!(
            "-machine q35,memory-backend=ram,sata=off,smbus=off,i8042=off{irqchip}
             -smp {cpus},maxcpus={max_cpus} -m {memory_mib}M -kernel vmlinuz -initrd initramfs"
        ));
        // A saved guest is then a sparse file, and restoring it touches only the pages in use.
        add("-global migration.mapped-ram=on");
        if has_iommu {
            // vfio-user needs caching mode, and the IOMMU must precede the devices behind it.
            add("-device intel-iommu,intremap=on,caching-mode=on");
        }
        // An empty port gets too small a window for the HCA's doorbells, unless it asks.
        add(&format!(
            "-device pcie-root-port,id={ROOT_PORT},chassis=1,mem-reserve=16M
             -device pci-bridge,id={SHARE_BRIDGE},chassis_nr=2,shpc=off
             -device virtio-serial-pci,max_ports=3 -device virtserialport,chardev=agent,nr=1
             -device virtio-net-pci,netdev=net,romfile="
        ));
        if !config.no_hca {
            add(&format!(
                "-device virtserialport,chardev=control,nr=2,name={}",
                GuestPort::NAME
            ));
        }
        for disk in &files.disks {
            add(&format!(
                "-drive id={disk},file={disk},format=raw,readonly=on,if=none,file.locking=off
                 -device virtio-blk-pci,drive={disk},num-queues=1"
            ));
        }
        Self {
            accelerator: config.accelerator,
            memory_mib,
            options,
            kernel_args: kernel_args::for_guest(config, has_iommu),
            files: files.identity.clone(),
        }
    }

    pub fn command(&self) -> Result<Command> {
        let mut command = qemu(self.accelerator)?;
        command
            .args(&self.options)
            .arg("-append")
            .arg(self.kernel_args.join(" "));
        Ok(command)
    }

    /// Everything that a saved guest depends on. QEMU itself comes with the first disk.
    pub fn identity(&self) -> String {
        // Each measurement of the TSC's rate differs a little, so that goes in rounded.
        let measured = format!("{}{}", kernel_args::TSC_RATE, *TSC_KHZ);
        let args = Vec::from_iter(self.kernel_args.iter().filter(|arg| **arg != measured));
        let (options, mhz) = (self.options.join(" "), (*TSC_KHZ + 500) / 1000);
        let host = match self.accelerator {
            Accelerator::Kvm => host_identity(),
            _ => String::new(),
        };
        format!(
            "{:?} {options}\n{args:?}\nTSC {mhz} MHz\n{}{host}",
            self.accelerator, self.files
        )
    }
}

/// What decides the CPU that KVM shows to a guest.
fn host_identity() -> String {
    let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let first = cpus.lines().take_while(|line| !line.is_empty());
    let fields = ["model", "stepping", "microcode", "flags"];
    let cpu = first.filter(|line| fields.iter().any(|field| line.starts_with(field)));
    format!(
        "{:?} {}\n",
        rustix::system::uname().release(),
        Vec::from_iter(cpu).join("\n")
    )
}
