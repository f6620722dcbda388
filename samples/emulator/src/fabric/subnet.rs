// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The HCAs, the other nodes of the topology, and the cables between them.

use super::{
    forwarding::Hop,
    node::{cold_ports, node_info, ManagedNode},
    queueing::Links,
    static_routes::STATIC_PKEYS,
    training::Cable,
    EthernetSwitch, HoldQueue, PortId, Timing,
};
use crate::hca::{Hca, Identity, Port};
use ferro_ib::{
    management::{ManagedPort, OutgoingMad},
    wire::ethernet::Mac,
    Nanos,
};
use ferro_topology::Topology;
use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
};

/// Directed routes reach no further, so no manager's routes are longer.
const MAX_MANAGED_HOPS: usize = 64;

/// How the ports get their LIDs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lids {
    /// Every port has a LID and a route, and no subnet manager is needed.
    Static,
    /// No port has a LID and the switches forward nothing, until a subnet manager has run.
    Unassigned,
}

/// The link layer, and how its ports are addressed.
#[derive(Clone, Copy, Debug)]
pub enum Addresses {
    Infiniband(Lids),
    /// The topology must be [`Topology::single_switch`].
    Roce {
        first_node: usize,
        /// The MAC of a port, given its node's number and its own.
        mac: fn(usize, u8) -> Mac,
    },
}

pub struct Subnet {
    pub topology: Arc<Topology>,
    /// The topology's first nodes, which have guests.
    pub hcas: Vec<Hca>,
    /// Its other nodes.
    nodes: Vec<ManagedNode>,
    pub is_roce: bool,
    pub(super) is_static: bool,
    /// The number by which users know the first node. Everything else counts from 0.
    pub first_node: usize,
    pub ethernet: EthernetSwitch,
    /// In the topology's order.
    pub(super) cables: Vec<Cable>,
    pub(super) links: Links,
    /// That of the fastest cables, whose data rate is `fastest`.
    pub(super) timing: Timing,
    pub(super) fastest: u64,
    pub held: HoldQueue,
    /// Whether the hooks last wanted to see every packet.
    pub(super) is_watched: bool,
    /// The copies of a multicast packet that have yet to be followed.
    pub(super) branches: Vec<Hop>,
    /// A packet that has passed more switches is in a loop.
    pub(super) max_switches: usize,
    /// MADs that the nodes without guests have yet to send on or back.
    pub(super) outbox: VecDeque<(usize, OutgoingMad)>,
    /// Those of them that may have traps to send.
    pub(super) trapping: BTreeSet<usize>,
    /// The cables whose links may have to change. The HCAs' cables are always looked at.
    pub(super) stale_cables: Vec<usize>,
    pub(super) hca_cables: Vec<usize>,
    /// Deliveries to multicast members that the sender has not yet been charged for.
    pub(super) multicast_copies: u32,
    pub(super) now: Nanos,
}

impl Subnet {
    pub(super) fn new(topology: Arc<Topology>, addresses: Addresses, timing: Timing) -> Self {
        let (first_node, is_roce) = match addresses {
            Addresses::Infiniband(_) => (0, false),
            Addresses::Roce { first_node, .. } => (first_node, true),
        };
        let hca = |node: usize| {
            let identity = Identity {
                node,
                info: node_info(&topology, node),
                // Equal QP numbers on both ends would hide a program that mixes them up.
                first_qpn: ((first_node + node) as u32 + 1) << 8,
            };
            let ports = cold_ports(&topology, node).into_iter().zip(1..);
            let ports = ports.map(|(mut managed, port)| match addresses {
                Addresses::Infiniband(Lids::Static) => {
                    managed.preassign(Topology::guest_lid(PortId { node, port }), &STATIC_PKEYS);
                    Port::new(managed, None)
                }
                Addresses::Infiniband(Lids::Unassigned) => Port::new(managed, None),
                Addresses::Roce { mac, .. } => {
                    managed.preassign(0, &[]);
                    Port::new(managed, Some(mac(first_node + node, port)))
                }
            });
            Hca::new(identity, ports)
        };
        let (guests, cables) = (topology.guests, topology.cables.len());
        let of_hcas = topology.nodes[..guests]
            .iter()
            .flat_map(|it| it.cabled_ports());
        let hca_cables = Vec::from_iter(of_hcas.map(|(_, cable)| cable));
        let switches = topology.nodes.iter().filter(|it| it.is_switch()).count();
        let rates = topology.cables.iter().map(|cable| cable.mode.data_rate());
        let others = guests..topology.nodes.len();
        let mut subnet = Self {
            hcas: (0..guests).map(hca).collect(),
            nodes: others
                .map(|node| ManagedNode::new(&topology, node))
                .collect(),
            is_roce,
            is_static: matches!(addresses, Addresses::Infiniband(Lids::Static)),
            first_node,
            ethernet: EthernetSwitch::new(1 + hca_cables.len()),
            cables: vec![Cable::INTACT; cables],
            links: Links::new(&topology),
            timing,
            fastest: rates.max().unwrap_or(1),
            held: HoldQueue::default(),
            is_watched: false,
            branches: Vec::new(),
            max_switches: switches.min(MAX_MANAGED_HOPS),
            outbox: VecDeque::new(),
            trapping: BTreeSet::new(),
            stale_cables: (0..cables).collect(),
            hca_cables,
            multicast_copies: 0,
            now: 0,
            topology,
        };
        (0..cables).for_each(|cable| subnet.set_rate(cable, subnet.topology.cables[cable].mode));
        if subnet.is_static {
            subnet.route_statically();
        }
        subnet
    }

    pub fn now(&self) -> Nanos {
        self.now
    }

    /// Every port of every HCA.
    pub fn ports(&self) -> impl Iterator<Item = PortId> + '_ {
        (0..self.hcas.len()).flat_map(|node| {
            (1..=self.topology.nodes[node].port_count()).map(move |port| PortId { node, port })
        })
    }

    /// Panics unless the topology has this port, as does [`Self::port_mut`].
    #[inline]
    pub fn port(&self, id: PortId) -> &ManagedPort {
        match self.hcas.get(id.node) {
            Some(hca) => hca.port(id.port),
            None => self.node(id.node).port(id.port),
        }
    }

    #[inline]
    pub fn port_mut(&mut self, id: PortId) -> &mut ManagedPort {
        match id.node < self.hcas.len() {
            true => self.hcas[id.node].port_mut(id.port),
            false => self.node_mut(id.node).port_mut(id.port),
        }
    }

    /// Panics for a node that has a guest, as does [`Self::node_mut`].
    #[inline]
    pub(super) fn node(&self, node: usize) -> &ManagedNode {
        &self.nodes[node - self.hcas.len()]
    }

    #[inline]
    pub(super) fn node_mut(&mut self, node: usize) -> &mut ManagedNode {
        &mut self.nodes[node - self.hcas.len()]
    }

    /// The HCA's port that has this LID.
    pub fn port_with_lid(&self, lid: u16) -> Option<PortId> {
        self.ports().find(|&id| self.port(id).has_lid(lid))
    }

    /// The node without a guest that has this LID.
    pub fn other_node_with_lid(&self, lid: u16) -> Option<usize> {
        let has_lid = |it: &ManagedNode| it.end_ports().any(|port| it.port(port).has_lid(lid));
        Some(self.hcas.len() + self.nodes.iter().position(has_lid)?)
    }

    /// The link that leaves a port.
    #[inline]
    pub(super) fn link_from(&self, id: PortId) -> Option<usize> {
        let first = 2 * self.topology.cable_at(id)?;
        Some(first + usize::from(self.links.all[first].ends[0] != id))
    }

    /// The MTU of a port's link: the lesser of those at its ends.
    pub fn mtu(&self, id: PortId) -> u32 {
        let peer = self.topology.peer(id).filter(|_| !self.is_roce);
        (self.port(id).mtu()).min(peer.map_or(u32::MAX, |peer| self.port(peer).mtu()))
    }
}
