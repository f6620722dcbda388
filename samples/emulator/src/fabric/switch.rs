// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The switch that every port is cabled to.

mod tables;

use super::PortId;
use crate::hca::Payload;
use ferro_abi::{
    port::{description, is_for_agents},
    registers::{DEVICE_ABI_VERSION, DEVICE_ID},
};
use ferro_ib::{
    management::{
        self, directed, MadStatus, ManagedPort, Node, NodeInfo, NodeKind, OutgoingMad, PortCounter,
        Query, Trap,
    },
    wire::{
        is_multicast_lid,
        mad::{class, Mad, GSI_QPN, PERMISSIVE_LID},
        Packet,
    },
    Nanos,
};
use std::collections::VecDeque;
use tables::{Ports, Tables};

/// The external ports lead to the HCAs' ports in order: those of node 0, then of node 1, and so on.
#[derive(Debug)]
pub(super) struct Switch {
    guid: u64,
    ports_per_node: u8,
    /// Port 0 is the switch's own.
    pub ports: Vec<ManagedPort>,
    /// MADs that the switch has yet to send on or back.
    pub outbox: VecDeque<OutgoingMad>,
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
            outbox: VecDeque::new(),
            tables: Tables::new(external as u8),
        }
    }

    /// Routes `lid` to `port` without a subnet manager. For port 0 it becomes the switch's own LID.
    pub fn preassign(&mut self, port: u8, lid: u16) {
        self.tables.preassign(lid, port);
        let own = &mut self.ports[usize::from(port)];
        *own = own
            .clone()
            .preassigned(if port == 0 { lid } else { 0 }, &[]);
    }

    #[inline]
    pub fn port_to(&self, id: PortId) -> u8 {
        id.node as u8 * self.ports_per_node + id.port
    }

    /// What an external port is cabled to.
    #[inline]
    pub fn peer_of(&self, port: u8) -> PortId {
        PortId::at_switch_port(port, self.ports_per_node)
    }

    /// Sets the state of an external port's link, and queues a trap if that has changed.
    pub fn set_link(&mut self, port: u8, up: bool) {
        if self.ports[usize::from(port)].set_link(up) {
            self.tables.port_state_change = true;
            self.ports[0].raise(Trap::LinkChange);
        }
    }

    /// The ports that a packet which came in by `ingress` goes on to. Port 0 is the switch itself.
    #[inline]
    pub fn egress_ports(&self, ingress: u8, packet: &Packet) -> Ports {
        let lid = packet.route.destination_lid;
        let is_own =
            self.ports[0].has_lid(lid) || (lid == PERMISSIVE_LID && packet.is_subnet_management());
        let ports = if is_own {
            1
        } else {
            self.tables.ports_for(lid) & !1
        };
        ports & !(1 << ingress)
    }

    /// As [`Self::egress_ports`], and counts a unicast packet that has nowhere to go.
    #[inline]
    pub fn route(&mut self, ingress: u8, packet: &Packet) -> Ports {
        let ports = self.egress_ports(ingress, packet);
        if ports == 0 && !is_multicast_lid(packet.route.destination_lid) {
            self.ports[usize::from(ingress)]
                .counters
                .add(PortCounter::RelayErrors, packet.header.packets.into());
        }
        ports
    }

    /// Takes a packet for the switch itself. False if it is no MAD.
    pub fn receive(
        &mut self,
        ingress: u8,
        packet: &Packet,
        payload: Payload<'_>,
        now: Nanos,
    ) -> bool {
        if matches!(payload, Payload::Corrupt) {
            self.ports[usize::from(ingress)]
                .counters
                .add(PortCounter::ReceiveErrors, 1);
            return true;
        }
        let Some(mad) = payload.to_mad(packet) else {
            return false;
        };
        let outgoing = self.process_mad(ingress, packet, mad, now);
        self.outbox.extend(outgoing);
        true
    }

    /// Returns the MAD to send on, or the response.
    fn process_mad(
        &mut self,
        ingress: u8,
        packet: &Packet,
        mad: Mad,
        now: Nanos,
    ) -> Option<OutgoingMad> {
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
            device_id: DEVICE_ID + 1,
            revision: DEVICE_ABI_VERSION,
            ports: self.ports.len() as u8 - 1,
            description: description("Ferro switch"),
        }
    }

    fn managed_port(&mut self, number: u8) -> Option<&mut ManagedPort> {
        self.ports.get_mut(usize::from(number))
    }

    fn own_attribute(&mut self, query: Query, data: &mut [u8]) -> Result<(), MadStatus> {
        self.tables.answer(query, data)
    }
}
