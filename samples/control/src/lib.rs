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
pub use request::{ask, serve, PictureFormat, Request, READY_LINE, SYNC_LINE};

use ferro_topology::{Node, Topology};
use std::sync::Arc;

/// The most nodes in a cluster.
pub const MAX_NODES: usize = 16;
/// The most ports of an HCA.
pub const MAX_PORTS: u8 = ferro_topology::MAX_GUEST_PORTS;

/// What a cluster's fabric consists of.
#[derive(Clone, Debug)]
pub struct Shape {
    pub topology: Arc<Topology>,
    pub link: network::LinkLayer,
    /// The number by which users know the first node.
    pub first_node: usize,
}

impl Shape {
    /// An InfiniBand cluster on one switch.
    pub fn new(nodes: usize, ports: u8) -> Self {
        Self::of(Topology::single_switch(nodes, ports, 0))
    }

    /// An InfiniBand cluster. The topology's guests have been placed.
    pub fn of(topology: Topology) -> Self {
        Self {
            topology: topology.into(),
            link: network::LinkLayer::Ib,
            first_node: 0,
        }
    }

    /// A RoCE cluster.
    pub fn roce(nodes: usize, ports: u8, first_node: usize) -> Self {
        Self {
            topology: Topology::single_switch(nodes, ports, first_node).into(),
            link: network::LinkLayer::Roce,
            first_node,
        }
    }

    /// The most ports that a node's HCA has.
    pub fn ports(&self) -> u8 {
        let guests = &self.topology.nodes[..self.topology.guests];
        guests.iter().map(Node::port_count).max().unwrap_or(1)
    }

    pub fn is_roce(&self) -> bool {
        self.link == network::LinkLayer::Roce
    }

    pub fn node_numbers(&self) -> std::ops::Range<usize> {
        self.first_node..self.first_node + self.topology.guests
    }
}
