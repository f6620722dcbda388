// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What a cluster consists of. The doc comments are also the help of `ferro run`.

use crate::{Package, Share};
use anyhow::{ensure, Result};
use clap::builder::{
    BoolValueParser, PathBufValueParser, TypedValueParser, ValueParser, ValueParserFactory,
};
use clap::{ArgAction, Parser, ValueEnum};
use ferro_control::args::{FabricArgs, LinkArgs};
use ferro_control::{network::LinkLayer, Shape, MAX_NODES, MAX_PORTS};
use std::{fmt, ops::Range, os::unix::ffi::OsStrExt, path::PathBuf};

/// The debug kernel's `NR_CPUS`.
const MAX_CPUS: usize = 8;
const MIN_MEMORY_MIB: u64 = 512;

/// The configuration of a cluster. Its defaults are those of `ferro run`.
#[derive(Clone, Debug, Parser, PartialEq)]
#[command(about = None, long_about = None)]
pub struct Config {
    /// Number of guests, 1 to 16
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = up_to(MAX_NODES))]
    pub nodes: usize,
    /// Ports of each HCA, 1 or 2
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = up_to(MAX_PORTS.into()).map(|ports| ports as u8))]
    pub ports: u8,
    /// CPUs of each guest, 1 to 8 [default: 2 for one node, else 1]
    #[arg(long, value_name = "N", value_parser = up_to(MAX_CPUS))]
    pub cpus: Option<usize>,
    /// Memory of each guest, at least 512M [default: 1G, 2G with the debug kernel, or what OpenSM needs]
    #[arg(long = "memory", value_name = "SIZE", value_parser = size(MIN_MEMORY_MIB))]
    pub memory_mib: Option<u64>,
    /// Debian's kernel, the same with KASAN and lockdep, or your own build
    #[arg(long, value_name = "stock|debug|DIR", default_value = "stock")]
    pub kernel: Kernel,
    /// Add to the kernel command line, replacing a default of the same name; repeatable
    #[arg(long = "kernel-arg", value_name = "PARAM", allow_hyphen_values = true)]
    pub kernel_args: Vec<String>,
    /// The link layer, and on RoCE the way out.
    #[command(flatten)]
    pub link: LinkArgs,
    /// The topology, and its links' rate and delay.
    #[command(flatten)]
    pub fabric: FabricArgs,
    /// InfiniBand: what assigns LIDs and activates the ports
    #[arg(long = "sm", value_name = "MODE", default_value = "opensm")]
    pub subnet_manager: SubnetManager,
    /// Share a directory with the guests, read-write at the same path; repeatable
    #[arg(long = "share", value_name = "DIR")]
    #[arg(value_parser = PathBufValueParser::new().try_map(Share::new))]
    pub shares: Vec<Share>,
    /// Add a Debian package to the guests; repeatable
    #[arg(long = "package", value_name = "NAME")]
    pub packages: Vec<Package>,
    /// QEMU's accelerator
    #[arg(long = "accel", value_name = "NAME", default_value = "auto")]
    pub accelerator: Accelerator,
    /// Let gdb debug node0's kernel on this socket; `gdb -x SOCKET.gdb` connects
    #[arg(long, value_name = "SOCKET")]
    pub gdb: Option<PathBuf>,
    /// Put the nodes' HCAs behind a virtual IOMMU, so that DMA after an unmap faults
    #[arg(long = "iommu", action = ArgAction::SetTrue)]
    #[arg(value_parser = BoolValueParser::new().map(|all| if all { 0..MAX_NODES } else { 0..0 }))]
    pub iommu_nodes: Range<usize>,
    /// Leave the driver unloaded; `modprobe ferro` loads it
    #[arg(long)]
    pub no_driver: bool,
    /// Boot without the HCA, for instance to compare with rxe
    #[arg(long)]
    pub no_hca: bool,
    /// Show the kernel consoles, QEMU's messages and the emulator's log
    #[arg(long)]
    pub verbose: bool,
    /// Listen on this socket for `ferro fault`; guests always have `ferro-fault`
    #[arg(long, value_name = "SOCKET")]
    pub control: Option<PathBuf>,
    /// Say why each verb was refused, and why each completion failed
    #[arg(long)]
    pub explain: bool,
    /// Write every packet to a pcap file, for Wireshark
    #[arg(long, value_name = "FILE")]
    pub capture: Option<PathBuf>,
    /// End the capture at this size [default: 1G]
    #[arg(long = "capture-limit", value_name = "SIZE", value_parser = size(1))]
    pub capture_limit_mib: Option<u64>,
    /// Also install the guest programs of Ferro's own tests and benchmark.
    #[arg(skip)]
    pub test_programs: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self::parse_from(["ferro"])
    }
}

impl Config {
    /// Reads the topology, and checks that the options go together.
    pub fn shape(&self) -> Result<Shape> {
        ensure!(
            !(self.no_hca && self.is_roce()),
            "--link roce needs the HCA that --no-hca leaves out; for rxe, use --no-driver"
        );
        ensure!(
            !self.no_hca || self.fabric == FabricArgs::default(),
            "--topology, --rate and --delay need the HCA that --no-hca leaves out"
        );
        let shape = self.fabric.shape(&self.link, self.nodes, self.ports)?;
        if self.subnet_manager == SubnetManager::OpenSm && !self.is_roce() {
            crate::opensm::check(self, &shape.topology)?;
        }
        Ok(shape)
    }

    /// Whether the ports are Ethernet.
    pub fn is_roce(&self) -> bool {
        self.link.layer == LinkLayer::Roce
    }

    pub(crate) fn loads_driver(&self) -> bool {
        !self.no_hca && !self.no_driver
    }
}

/// The kernel that the guests boot.
#[derive(Clone, Debug, PartialEq)]
pub enum Kernel {
    /// Debian's kernel, unmodified.
    Stock,
    /// The same source with KUnit, KASAN, lockdep and kmemleak.
    Debug,
    /// The user's build, in this directory.
    Own(PathBuf),
}

impl Kernel {
    /// Reads `stock`, `debug` or the directory of a build.
    pub fn new(text: impl Into<PathBuf>) -> Result<Self> {
        let path = text.into();
        match path.to_str() {
            Some("stock") => return Ok(Self::Stock),
            Some("debug") => return Ok(Self::Debug),
            _ => ensure!(
                path.is_dir(),
                "expected stock, debug or a kernel's build directory"
            ),
        }
        Ok(Self::Own(path.canonicalize()?))
    }

    /// What the runtime calls it.
    pub(crate) fn name(&self) -> String {
        match self {
            Self::Own(tree) => format!("own-{:08x}", crc32fast::hash(tree.as_os_str().as_bytes())),
            named => named.to_string(),
        }
    }
}

impl ValueParserFactory for Kernel {
    type Parser = ValueParser;

    fn value_parser() -> ValueParser {
        ValueParser::new(PathBufValueParser::new().try_map(Self::new))
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Stock => formatter.write_str("stock"),
            Self::Debug => formatter.write_str("debug"),
            Self::Own(tree) => write!(formatter, "{tree:?}"),
        }
    }
}

/// What assigns LIDs and activates the ports.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum SubnetManager {
    /// OpenSM on node0, and IPoIB as node0-rdma, node1-rdma, ...
    #[value(name = "opensm")]
    OpenSm,
    /// Active ports with preassigned LIDs and no manager, which starts sooner
    Static,
    /// Unconfigured ports, for your own manager
    None,
}

/// How QEMU runs the guests' code.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Accelerator {
    /// KVM if it runs a guest on this host, and else emulation
    Auto,
    /// Software emulation
    Tcg,
    /// Hardware virtualization
    Kvm,
}

/// How the command line spells `value`.
pub(crate) fn name_of(value: &impl ValueEnum) -> String {
    let value = value.to_possible_value().expect("no variant is skipped");
    value.get_name().into()
}

fn up_to(max: usize) -> impl TypedValueParser<Value = usize> {
    move |text: &str| {
        let count = text.parse().ok().filter(|count| (1..=max).contains(count));
        count.ok_or(format!("expected a number from 1 to {max}"))
    }
}

fn size(min_mib: u64) -> impl TypedValueParser<Value = u64> {
    move |text: &str| {
        let size = mebibytes(text).filter(|&size| size >= min_mib);
        size.ok_or(format!(
            "expected a size of at least {min_mib}M, such as 4G"
        ))
    }
}

/// A bare number is in MiB, as for QEMU.
fn mebibytes(text: &str) -> Option<u64> {
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = match text[number.len()..].to_ascii_lowercase().as_str() {
        "" | "m" | "mb" | "mib" => 1.0,
        "g" | "gb" | "gib" => 1024.0,
        _ => return None,
    };
    Some((number.trim().parse::<f64>().ok()? * unit).ceil() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_type_them() {
        for (text, size) in [("512", 512), ("512M", 512), ("2g", 2048), ("1.5GiB", 1536)] {
            assert_eq!(mebibytes(text).unwrap(), size);
        }
    }

    #[test]
    fn the_iommu_option_covers_every_node() {
        assert!(Config::default().iommu_nodes.is_empty());
        let config = Config::parse_from(["ferro", "--iommu"]);
        assert_eq!(config.iommu_nodes, 0..MAX_NODES);
    }
}
