// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What the launcher, the emulator and the guests say to each other.
//!
//! - [`agent`]: the launcher runs commands in a guest.
//! - [`Request`]: the launcher or a guest talks to the emulator's control socket.
//! - [`fault`]: fault specs and plans.
//! - [`args`]: the command-line options that several programs share.
//! - [`network`]: link layers and addresses.
//! - [`program`]: how the `ferro` commands report errors.

#![forbid(unsafe_code)]

pub mod agent;
pub mod args;
pub mod fault;
mod guest_port;
pub mod network;
pub mod program;
mod request;

pub use guest_port::GuestPort;
pub use request::{ask, serve, Request, READY_LINE, SYNC_LINE};

/// The most nodes in a cluster.
pub const MAX_NODES: usize = 16;
/// The most ports of an HCA.
pub const MAX_PORTS: u8 = 2;

/// What a cluster's fabric consists of.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub nodes: usize,
    /// Ports of each node's HCA.
    pub ports: u8,
    pub link: network::LinkLayer,
    /// The number by which users know the first node.
    pub first_node: usize,
}

impl Shape {
    /// An InfiniBand cluster.
    pub const fn new(nodes: usize, ports: u8) -> Self {
        Self {
            nodes,
            ports,
            link: network::LinkLayer::Ib,
            first_node: 0,
        }
    }

    pub fn is_roce(self) -> bool {
        self.link == network::LinkLayer::Roce
    }

    pub fn node_numbers(self) -> std::ops::Range<usize> {
        self.first_node..self.first_node + self.nodes
    }
}
