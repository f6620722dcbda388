// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The link layers, and the addresses that the launcher and the emulator agree on.

use clap::ValueEnum;
use std::fmt;

/// Node numbers are below this, so that each has a host address in a /24 and a few remain.
pub const NODE_NUMBERS: usize = 250;
/// The first three bytes of the management network's addresses. Node `n` is host `n + 1`.
pub const MANAGEMENT_NETWORK: [u8; 3] = [192, 0, 2];

/// The link layer of the HCAs' ports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum LinkLayer {
    /// InfiniBand
    #[default]
    Ib,
    /// RoCEv2: Ethernet, with a network interface for each port
    Roce,
}

/// The permanent, locally administered address of a RoCE port's network interface.
pub fn port_mac(node: usize, port: u8) -> [u8; 6] {
    [0x02, 0xfe, 0x22, 0, node as u8, port]
}

pub fn format_mac(mac: [u8; 6]) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}

/// What follows the path of an HCA's socket in that of a port's network interface.
pub fn netdev_socket_suffix(port: u8) -> String {
    format!(".eth{port}")
}

/// The line that the emulator prints when a RoCE port's cable is pulled or plugged in. Only QEMU
/// can tell the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Carrier {
    pub node: usize,
    pub port: u8,
    pub is_on: bool,
}

impl Carrier {
    pub fn parse(line: &str) -> Option<Self> {
        let (state, rest) = line.strip_prefix("carrier ")?.split_once(": node")?;
        let (node, port) = rest.split_once(" port ")?;
        Some(Self {
            node: node.parse().ok()?,
            port: port.parse().ok()?,
            is_on: state == "on",
        })
    }
}

impl fmt::Display for Carrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.is_on { "on" } else { "off" };
        write!(f, "carrier {state}: node{} port {}", self.node, self.port)
    }
}
