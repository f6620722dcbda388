// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The HCAs, the switch, and the cables between them.

use super::{switch::Switch, EthernetSwitch, Link, PortId, Source};
use crate::{
    hca::{Hca, Identity, Payload, Port},
    hooks::Hooks,
};
use ferro_ib::{
    management::{due_trap, ManagedPort, OutgoingMad},
    wire::ethernet::Mac,
    Nanos,
};

/// The default partition, two more with full membership, and a limited membership of 0x8001.
const STATIC_PKEYS: [u16; 4] = [0xffff, 0x8001, 0x8002, 0x0001];
/// A locally administered EUI-64.
const GUID_BASE: u64 = 0x02fe_2200_0000_0000;
const SWITCH_GUID: u64 = GUID_BASE + 0xff00;
const STATIC_SWITCH_LID: u16 = 1024;

/// How the ports get their LIDs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lids {
    /// Port 1 of node `n` has LID `n + 1`, port 2 has 256 more, and no subnet manager is needed.
    Static,
    /// No port has a LID and the switch forwards nothing, until a subnet manager has run.
    Unassigned,
}

/// The link layer, and how its ports are addressed.
#[derive(Clone, Copy, Debug)]
pub enum Addresses {
    Infiniband(Lids),
    Roce {
        first_node: usize,
        /// The MAC of a port, given its node's number and its own.
        mac: fn(usize, u8) -> Mac,
    },
}

/// A link in each direction, between a port and the switch.
#[derive(Debug, Default)]
pub struct Cable {
    pub to_switch: Link,
    pub from_switch: Link,
    /// The ports follow a change at the next [`Subnet::run_management`].
    pub is_unplugged: bool,
}

pub struct Subnet {
    pub hcas: Vec<Hca>,
    pub is_roce: bool,
    /// The number by which users know the first node. Everything else counts from 0.
    pub first_node: usize,
    /// It numbers the ports on either link layer, and forwards on InfiniBand.
    pub(super) switch: Switch,
    pub ethernet: EthernetSwitch,
    /// By switch port. That of port 0 connects the switch's own management agents, or the uplink.
    pub cables: Vec<Cable>,
    /// The switch ports whose outgoing links have no room, a bit each.
    pub(super) congested: u64,
    /// Deliveries to multicast members that the sender has not yet been charged for.
    pub(super) multicast_copies: u32,
    pub(super) now: Nanos,
}

impl Subnet {
    pub(super) fn new(nodes: usize, ports: u8, addresses: Addresses) -> Self {
        let first_node = match addresses {
            Addresses::Infiniband(_) => 0,
            Addresses::Roce { first_node, .. } => first_node,
        };
        let static_lid = |id: PortId| (u16::from(id.port - 1) << 8) + id.node as u16 + 1;
        let hca = |node: usize| {
            let ordinal = (first_node + node) as u16 + 1;
            let identity = Identity {
                node,
                node_guid: GUID_BASE + (u64::from(ordinal) << 8),
                // Equal QP numbers on both ends would hide a program that mixes them up.
                first_qpn: u32::from(ordinal) << 8,
            };
            let ports = (1..=ports).map(|port| {
                let managed = ManagedPort::addressed(identity.node_guid + u64::from(port));
                match addresses {
                    Addresses::Infiniband(Lids::Static) => {
                        let lid = static_lid(PortId { node, port });
                        Port::new(managed.preassigned(lid, &STATIC_PKEYS), None)
                    }
                    Addresses::Infiniband(Lids::Unassigned) => Port::new(managed, None),
                    Addresses::Roce { mac, .. } => Port::new(
                        managed.preassigned(0, &[]),
                        Some(mac(first_node + node, port)),
                    ),
                }
            });
            Hca::new(identity, ports)
        };
        let mut switch = Switch::new(SWITCH_GUID, nodes, ports);
        if matches!(addresses, Addresses::Infiniband(Lids::Static)) {
            switch.preassign(0, STATIC_SWITCH_LID);
            for port in 1..=nodes as u8 * ports {
                switch.preassign(port, static_lid(switch.peer_of(port)));
            }
        }
        Self {
            hcas: (0..nodes).map(hca).collect(),
            cables: switch.ports.iter().map(|_| Cable::default()).collect(),
            ethernet: EthernetSwitch::new(switch.ports.len()),
            is_roce: matches!(addresses, Addresses::Roce { .. }),
            first_node,
            switch,
            congested: 0,
            multicast_copies: 0,
            now: 0,
        }
    }

    pub fn now(&self) -> Nanos {
        self.now
    }

    /// Every port of every HCA.
    pub fn ports(&self) -> impl Iterator<Item = PortId> + '_ {
        (1..self.switch.ports.len() as u8).map(|port| self.switch.peer_of(port))
    }

    pub fn port(&self, id: PortId) -> &ManagedPort {
        self.hcas[id.node].port(id.port)
    }

    pub fn port_with_lid(&self, lid: u16) -> Option<PortId> {
        self.ports().find(|&id| self.port(id).has_lid(lid))
    }

    /// The index of a port's cable in [`Self::cables`].
    #[inline]
    pub fn cable_of(&self, id: PortId) -> usize {
        self.switch.port_to(id).into()
    }

    /// The port at a cable's end. Panics for cable 0, which leads to none.
    pub fn port_at(&self, cable: u8) -> PortId {
        self.switch.peer_of(cable)
    }

    /// The MTU of a port's link: the lesser of those at its ends.
    pub fn mtu(&self, id: PortId) -> u32 {
        let far = self.switch.ports[self.cable_of(id)].mtu();
        self.port(id)
            .mtu()
            .min(if self.is_roce { u32::MAX } else { far })
    }

    /// Sends the agents' MADs and the CNPs, and brings link states and port events up to date.
    ///
    /// A response leaves before the link that its request disabled goes down.
    pub fn run_management(&mut self, hooks: &mut dyn Hooks) {
        for node in 0..self.hcas.len() {
            while let Some((port, cnp)) = self.hcas[node].next_cnp() {
                let from = Source::Hca(PortId { node, port });
                self.send(from, None, &cnp, Payload::Bytes(&[]), hooks);
            }
        }
        loop {
            while let Some((from, OutgoingMad { packet, mad, .. })) = self.next_agent_mad() {
                self.send(from, None, &packet, Payload::Bytes(&mad.0), hooks);
            }
            if !self.train_links() {
                return;
            }
        }
    }

    /// When an agent next repeats a trap.
    pub(super) fn next_trap(&self) -> Option<Nanos> {
        let of_hcas = self.hcas.iter().filter_map(Hca::next_trap);
        of_hcas.chain(self.switch.ports[0].traps.next_due()).min()
    }

    fn next_agent_mad(&mut self) -> Option<(Source, OutgoingMad)> {
        let queued = self.switch.outbox.pop_front();
        if let Some(mad) = queued.or_else(|| due_trap(&mut self.switch, 0, self.now)) {
            return Some((Source::Switch { port: mad.port }, mad));
        }
        self.hcas.iter_mut().enumerate().find_map(|(node, hca)| {
            let mad = hca.next_agent_mad()?;
            Some((
                Source::Hca(PortId {
                    node,
                    port: mad.port,
                }),
                mad,
            ))
        })
    }

    /// A link is up while it is plugged in and both ends are enabled. On RoCE the guest's netdev
    /// tells of the cable. Says whether any link has changed.
    fn train_links(&mut self) -> bool {
        let mut changed = false;
        for (number, cable) in (0..).zip(&self.cables).skip(1) {
            let id = self.switch.peer_of(number);
            let (hca, far) = (
                &mut self.hcas[id.node],
                &mut self.switch.ports[usize::from(number)],
            );
            let netdev = hca.ethernet_port(id.port).map(|port| port.is_netdev_up);
            let can_train = hca.is_running() && netdev.unwrap_or(!cable.is_unplugged);
            let near = hca.port_mut(id.port);
            let retraining = near.take_retraining() | far.take_retraining();
            let up = can_train && near.is_enabled() && far.is_enabled() && !retraining;
            changed |= near.set_link(up) || retraining;
            self.switch.set_link(number, up);
            hca.raise_port_events(id.port);
        }
        changed
    }
}
