// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The switch that every port is cabled to.

mod tables;

use crate::{
    management::{
        self, directed, ManagedPort, Node, NodeInfo, NodeKind, Outgoing, Query, Refusal, Tally,
        Trap,
    },
    wire::{
        mad::{class, Mad, GSI_QPN, PERMISSIVE_LID},
        Packet,
    },
    Nanos,
};
use ferro_abi::port::{description, is_for_agents};
use tables::{Ports, Tables};

/// A port of an adapter, and so the port of the switch at the other end of its cable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    pub node: usize,
    pub port: u8,
}

/// Its external ports take the adapters' in order: each port of node 0, then of node 1, and so on.
#[derive(Debug)]
pub(super) struct Switch {
    guid: u64,
    ports_per_node: u8,
    /// Port 0 is the switch's own.
    pub ports: Vec<ManagedPort>,
    tables: Tables,
}

impl Switch {
    pub fn new(guid: u64, nodes: usize, ports_per_node: u8) -> Self {
        let external = nodes * usize::from(ports_per_node);
        let mut ports = vec![ManagedPort::external(); 1 + external];
        ports[0] = ManagedPort::addressed(guid).preassigned(0, &[]);
        ports[0].set_link(true);
        Self {
            guid,
            ports_per_node,
            ports,
            tables: Tables::new(external as u8),
        }
    }

    /// Does a manager's work in advance: `lid` is the switch's own at port 0, else the adapter's.
    pub fn preassign(&mut self, port: u8, lid: u16) {
        self.tables.preassign(lid, port);
        let own = &mut self.ports[usize::from(port)];
        *own = own
            .clone()
            .preassigned(if port == 0 { lid } else { 0 }, &[]);
    }

    #[inline]
    pub fn port_of(&self, link: Link) -> u8 {
        link.node as u8 * self.ports_per_node + link.port
    }

    /// What an external port is cabled to.
    #[inline]
    pub fn link_at(&self, port: u8) -> Link {
        Link {
            node: ((port - 1) / self.ports_per_node).into(),
            port: (port - 1) % self.ports_per_node + 1,
        }
    }

    /// Follows an external port's physical link, and tells the manager of a change.
    pub fn set_link(&mut self, port: u8, up: bool) {
        if self.ports[usize::from(port)].set_link(up) {
            self.tables.port_state_change = true;
            self.ports[0].raise(Trap::LinkChange);
        }
    }

    /// The ports that a packet which came in by `ingress` goes on to. Port 0 is the switch itself.
    #[inline]
    pub fn forward(&mut self, ingress: u8, packet: &Packet) -> Ports {
        let lid = packet.route.destination_lid;
        let is_own =
            self.ports[0].has_lid(lid) || (lid == PERMISSIVE_LID && packet.is_subnet_management());
        let ports = if is_own {
            1
        } else {
            self.tables.ports_for(lid) & !1
        } & !(1 << ingress);
        if ports == 0 && !crate::wire::is_multicast_lid(lid) {
            self.ports[usize::from(ingress)]
                .traffic
                .add(Tally::RelayErrors, packet.header.packets.into());
        }
        ports
    }

    /// Takes a datagram for the switch itself, and returns what it sends on or back.
    pub fn receive(
        &mut self,
        ingress: u8,
        packet: &Packet,
        mad: Mad,
        now: Nanos,
    ) -> Option<Outgoing> {
        if packet.is_subnet_management() && mad.class() == class::DIRECTED {
            match directed::step(mad, ingress, self.ports[0].lid()) {
                directed::Step::Forward(next) => return Some(*next),
                directed::Step::Discard => return None,
                directed::Step::Here => {}
            }
        }
        let admitted = packet.is_subnet_management()
            || (packet.header.destination_qpn == GSI_QPN
                && self.ports[0].partition_of(packet.route.pkey).is_some());
        (admitted && is_for_agents(&mad.0))
            .then(|| management::serve(self, ingress, packet, mad, now))?
    }
}

impl Node for Switch {
    fn info(&self) -> NodeInfo {
        NodeInfo {
            kind: NodeKind::Switch,
            guid: self.guid,
            ports: self.ports.len() as u8 - 1,
            description: description("Ferro switch"),
        }
    }

    fn port(&mut self, number: u8) -> Option<&mut ManagedPort> {
        self.ports.get_mut(usize::from(number))
    }

    fn own_attribute(&mut self, query: Query, data: &mut [u8]) -> Result<(), Refusal> {
        self.tables.answer(query, data)
    }
}
