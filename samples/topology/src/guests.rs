// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Which adapters have guests.

use crate::{Node, NodeKind, PortId, Topology};
use anyhow::{ensure, Result};

/// The most ports of an adapter that has a guest.
pub const MAX_GUEST_PORTS: u8 = 2;

impl Node {
    /// A switch's aggregation node looks like an adapter, but is in no host.
    pub(crate) fn can_have_guest(&self) -> bool {
        self.kind == NodeKind::Hca
            && self.cabled_ports().next().is_some()
            && !self.description.to_lowercase().contains("aggregation node")
    }
}

impl Topology {
    /// Gives `guests` guests the adapters that are named, and then the first others in the file.
    pub fn place_guests(mut self, guests: usize, names: &[String]) -> Result<Self> {
        ensure!(
            names.len() <= guests,
            "{0} adapters are named, which needs --nodes {0}",
            names.len()
        );
        let mut order = Vec::new();
        for name in names {
            let node = self.find(false, name)?;
            let label = &self.nodes[node].label;
            ensure!(!order.contains(&node), "{label} is named twice");
            order.push(node);
        }
        let others = (0..self.nodes.len())
            .filter(|node| self.nodes[*node].can_have_guest() && !order.contains(node));
        order.extend(Vec::from_iter(others.take(guests - order.len())));
        ensure!(
            order.len() == guests,
            "--nodes {guests} needs an adapter with a cable for each, and the topology has {}",
            order.len()
        );
        self.move_to_front(order);
        self.guests = guests;
        for (guest, ports) in self.guest_ports().iter().enumerate() {
            let (node, first) = (&self.nodes[guest], &self.nodes[0].label);
            let label = &node.label;
            ensure!(node.kind == NodeKind::Hca, "{label} cannot have a guest");
            ensure!(
                node.port_count() <= MAX_GUEST_PORTS,
                "{label} has {} ports, and one with a guest has at most {MAX_GUEST_PORTS}; name \
                 another with --adapter",
                node.port_count()
            );
            ensure!(
                node.cabled_ports().next().is_some(),
                "{label} has no cable, so it cannot have a guest"
            );
            ensure!(
                !ports.is_empty(),
                "no route leads from {first} to {label}, so they cannot both have guests; name \
                 others with --adapter"
            );
        }
        self.label_guests(0);
        Ok(self)
    }

    /// By guest, its ports in the subnet that the first guest's first cable leads into.
    pub fn guest_ports(&self) -> Vec<Vec<u8>> {
        let Some((first, entry)) = self.neighbours(0).next() else {
            return vec![Vec::new(); self.guests];
        };
        let is_switch = |node: usize| self.nodes[node].is_switch();
        let distances = self.distances(is_switch(entry.node).then_some(entry.node));
        let of_guest = |node| {
            let reached = self.neighbours(node).filter(|&(port, peer)| {
                let is_first_cable = [PortId { node, port }, peer].contains(&PortId {
                    node: 0,
                    port: first,
                });
                is_first_cable || (is_switch(peer.node) && distances[peer.node].is_some())
            });
            reached.map(|(port, _)| port).collect()
        };
        (0..self.guests).map(of_guest).collect()
    }

    /// The LID of a guest's port, with or without a subnet manager.
    pub fn guest_lid(id: PortId) -> u16 {
        (u16::from(id.port - 1) << 8) + id.node as u16 + 1
    }

    pub(crate) fn label_guests(&mut self, first_number: usize) {
        for (number, node) in (first_number..).zip(&mut self.nodes[..self.guests]) {
            node.label = format!("node{number}");
        }
    }

    fn move_to_front(&mut self, mut order: Vec<usize>) {
        let rest = (0..self.nodes.len()).filter(|node| !order.contains(node));
        order.extend(Vec::from_iter(rest));
        let mut places = vec![0; order.len()];
        for (place, &node) in order.iter().enumerate() {
            places[node] = place;
        }
        for end in self.cables.iter_mut().flat_map(|cable| &mut cable.ends) {
            end.node = places[end.node];
        }
        let mut nodes = Vec::from_iter(places.into_iter().zip(self.nodes.drain(..)));
        nodes.sort_by_key(|(place, _)| *place);
        self.nodes.extend(nodes.into_iter().map(|(_, node)| node));
    }
}
