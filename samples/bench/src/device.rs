// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The RDMA devices that are compared, as a guest sees them.

use crate::results::FERRO;
use anyhow::{Context, Result};
use ferro_cluster::{runtime, Counters, Node};

/// From the address block for benchmarks (RFC 2544). Each is on a dummy interface of its own.
const RXE_ADDRESS: &str = "198.18.0.1";
const SIW_ADDRESS: &str = "198.18.1.1";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Device {
    Ferro,
    Rxe,
    Siw,
}

impl Device {
    pub const ALL: [Self; 3] = [Self::Ferro, Self::Rxe, Self::Siw];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ferro => FERRO,
            Self::Rxe => "rxe",
            Self::Siw => "siw",
        }
    }

    pub fn verbs_name(self) -> String {
        format!("{}0", self.name())
    }

    /// Where a client finds a server on the first node.
    pub fn server(self) -> &'static str {
        match self {
            Self::Ferro => "node0",
            Self::Rxe => RXE_ADDRESS,
            Self::Siw => SIW_ADDRESS,
        }
    }

    pub fn set_up(self, node: &Node) -> Result<()> {
        let load = match self {
            Self::Ferro => return Ok(()),
            Self::Rxe => "modprobe rdma_rxe",
            Self::Siw => {
                node.write_file("/tmp/siw.ko", &std::fs::read(runtime::file("siw/siw.ko")?)?)?;
                "modprobe rdma_ucm; insmod /tmp/siw.ko"
            }
        };
        let (name, address) = (self.name(), self.server());
        node.shell(&format!(
            "{load}
             ip link add {name}-net mtu 9000 type dummy
             ip address add {address}/24 dev {name}-net
             ip link set {name}-net up
             rdma link add {name}0 type {name} netdev {name}-net"
        ))
        .map(drop)
    }

    /// The bytes that the device has received. Those of the peers include headers.
    pub fn received(self, node: &Node) -> Result<u64> {
        let text = node.shell(match self {
            Self::Ferro => return Ok(Counters::read(node)?.rx_bytes),
            Self::Rxe => {
                "cd /sys/class/infiniband/rxe0/ports/1/hw_counters; echo 0 >lifespan
                 read n <rcvd_bytes; echo $n"
            }
            // siw has no counters. Its TCP connections to a local address take this interface.
            Self::Siw => "read n </sys/class/net/lo/statistics/rx_bytes; echo $n",
        })?;
        let bytes = text.trim().parse();
        bytes.with_context(|| format!("unreadable counter of {}: {text:?}", self.name()))
    }
}
