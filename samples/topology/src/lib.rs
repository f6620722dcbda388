// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A fabric's switches, adapters and cables.
//!
//! - [`Topology::parse`] reads `ibnetdiscover`'s output and ibsim's net files, and `Display` writes
//!   the former.
//! - [`FatTree`] and [`Topology::single_switch`] generate topologies.
//! - [`Topology::place_guests`] chooses the adapters that have guests.
//! - [`picture`] draws one.

#![forbid(unsafe_code)]

mod generate;
mod guests;
mod names;
mod parse;
pub mod picture;
mod write;

pub use ferro_ib::management::{LinkMode, NodeKind};
pub use generate::FatTree;
pub use guests::MAX_GUEST_PORTS;

/// With these, every port has a LID of its own.
pub const MAX_ADAPTERS: usize = 40_000;
pub const MAX_SWITCHES: usize = 4096;
/// Of all nodes together, with or without a cable.
pub const MAX_PORTS: usize = 1 << 18;
/// A forwarding table cannot name this port, so only directed routes use its cable.
pub const UNROUTABLE_PORT: u8 = 255;

/// A port of a node. Port 0 is a switch's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortId {
    pub node: usize,
    pub port: u8,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Topology {
    /// The adapters that have guests come first, in the guests' order.
    pub nodes: Vec<Node>,
    pub cables: Vec<Cable>,
    pub guests: usize,
    /// The ports whose cables lead to a node that the file lacks. They have none here.
    pub loose_ends: usize,
}

/// A switch, an adapter or a router.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub kind: NodeKind,
    /// What the file's port lines call it.
    pub id: String,
    pub description: String,
    /// What messages call it.
    pub label: String,
    pub guid: u64,
    pub system_guid: u64,
    pub vendor_id: u32,
    /// `None` stands for Ferro's own.
    pub device_id: Option<u16>,
    pub has_enhanced_port_0: bool,
    /// By number, so an adapter's first is unused.
    pub ports: Vec<Port>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Port {
    /// Zero for a switch's external port.
    pub guid: u64,
    /// An index of [`Topology::cables`].
    pub cable: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cable {
    pub ends: [PortId; 2],
    pub mode: LinkMode,
}

impl Node {
    /// Named as `ibnetdiscover` would, with port GUIDs that follow its own.
    fn new(kind: NodeKind, guid: u64, ports: u8, description: String) -> Self {
        let port = |number: u8| Port {
            guid: match (kind, number) {
                (NodeKind::Switch, 0) => guid,
                (NodeKind::Switch, _) | (_, 0) => 0,
                _ => guid.wrapping_add(number.into()),
            },
            cable: None,
        };
        Self {
            kind,
            id: names::discovered_id(kind, guid),
            description,
            label: String::new(),
            guid,
            system_guid: guid,
            // The GUID's OUI.
            vendor_id: (guid >> 40) as u32,
            device_id: None,
            has_enhanced_port_0: false,
            ports: (0..=ports).map(port).collect(),
        }
    }

    pub fn is_switch(&self) -> bool {
        self.kind == NodeKind::Switch
    }

    /// Port 0 does not count.
    pub fn port_count(&self) -> u8 {
        (self.ports.len() - 1) as u8
    }

    /// The ports that have cables, and those cables.
    pub fn cabled_ports(&self) -> impl Iterator<Item = (u8, usize)> + '_ {
        (0..=u8::MAX)
            .zip(&self.ports)
            .filter_map(|(number, port)| Some((number, port.cable?)))
    }
}

impl Topology {
    pub fn cable_at(&self, id: PortId) -> Option<usize> {
        self.nodes[id.node].ports.get(usize::from(id.port))?.cable
    }

    /// The port at the other end of this one's cable.
    pub fn peer(&self, id: PortId) -> Option<PortId> {
        let [first, second] = self.cables[self.cable_at(id)?].ends;
        Some(if first == id { second } else { first })
    }

    /// A node's ports that forwarding tables can use, each with its peer.
    pub fn neighbours(&self, node: usize) -> impl Iterator<Item = (u8, PortId)> + '_ {
        self.nodes[node]
            .cabled_ports()
            .filter_map(move |(port, _)| {
                let peer = self.peer(PortId { node, port })?;
                (port.max(peer.port) != UNROUTABLE_PORT).then_some((port, peer))
            })
    }

    /// By node, the number of cables to the nearest of `sources`. Only switches pass packets on.
    pub fn distances(&self, sources: impl IntoIterator<Item = usize>) -> Vec<Option<usize>> {
        let mut distances = vec![None; self.nodes.len()];
        let mut queue = std::collections::VecDeque::from_iter(sources);
        queue.iter().for_each(|&node| distances[node] = Some(0));
        while let Some(node) = queue.pop_front() {
            for (_, peer) in self.neighbours(node) {
                if distances[peer.node].is_none() {
                    distances[peer.node] = distances[node].map(|distance| distance + 1);
                    queue.extend(self.nodes[peer.node].is_switch().then_some(peer.node));
                }
            }
        }
        distances
    }

    fn add(&mut self, node: Node) -> usize {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    fn connect(&mut self, ends: [PortId; 2], mode: LinkMode) {
        for end in ends {
            self.nodes[end.node].ports[usize::from(end.port)].cable = Some(self.cables.len());
        }
        self.cables.push(Cable { ends, mode });
    }
}

/// Counts a topology's nodes and ports against the limits, as it grows.
#[derive(Default)]
struct Census {
    adapters: usize,
    switches: usize,
    ports: usize,
}

impl Census {
    fn add(&mut self, kind: NodeKind, ports: u8) -> anyhow::Result<()> {
        self.switches += usize::from(kind == NodeKind::Switch);
        self.adapters += usize::from(kind != NodeKind::Switch);
        self.ports += usize::from(ports);
        for (count, limit, what) in [
            (self.adapters, MAX_ADAPTERS, "adapters"),
            (self.switches, MAX_SWITCHES, "switches"),
            (self.ports, MAX_PORTS, "ports"),
        ] {
            anyhow::ensure!(count <= limit, "a topology has at most {limit} {what}");
        }
        Ok(())
    }
}
