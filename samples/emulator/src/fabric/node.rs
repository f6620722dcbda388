// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A node without a guest: a switch, or an adapter that has only its management agents.

mod tables;

pub(super) use tables::{PortSet, Tables};

use crate::hca::Port;
use ferro_abi::{
    port::{description, is_for_agents},
    registers::{DEVICE_ABI_VERSION, DEVICE_ID},
};
use ferro_ib::{
    management::{
        self, directed, LinkMode, MadStatus, ManagedPort, Node, NodeInfo, OutgoingMad, Query, Trap,
    },
    wire::{
        is_multicast_lid,
        mad::{class, method, Mad, GSI_QPN, PERMISSIVE_LID},
        Packet,
    },
    Nanos,
};
use ferro_topology::Topology;

/// IsPKeySwitchExternalPortTrapSupported.
const SWITCH_CAPABILITIES: u32 = 1 << 12;

/// What a node of the topology says of itself.
pub(super) fn node_info(topology: &Topology, index: usize) -> NodeInfo {
    let node = &topology.nodes[index];
    NodeInfo {
        kind: node.kind,
        guid: node.guid,
        system_guid: node.system_guid,
        vendor_id: node.vendor_id,
        device_id: (node.device_id).unwrap_or(DEVICE_ID + u16::from(node.is_switch())),
        revision: DEVICE_ABI_VERSION,
        ports: node.port_count(),
        description: description(&node.description),
    }
}

/// A node's ports as they are at power-on, from port 0 at a switch and else from port 1. One without
/// a cable can do what the others can.
pub(super) fn cold_ports(topology: &Topology, index: usize) -> Vec<ManagedPort> {
    let node = &topology.nodes[index];
    let mode = |cable: usize| topology.cables[cable].mode;
    let modes = node.cabled_ports().map(|(_, cable)| mode(cable));
    let best = modes.reduce(LinkMode::max).unwrap_or(LinkMode::DEFAULT);
    let ports = node.ports.iter().enumerate();
    let ports = ports
        .skip((!node.is_switch()).into())
        .map(|(number, port)| {
            match (
                port.cable.map_or(best, mode),
                node.is_switch() && number != 0,
            ) {
                (best, true) => ManagedPort::external(best),
                (best, false) => ManagedPort::addressed(port.guid, best),
            }
        });
    ports.collect()
}

/// Where a node passes a packet.
pub(super) enum Egress {
    /// To its own agents.
    Own,
    Port(u8),
    Group(PortSet),
    Unknown,
}

#[derive(Debug)]
pub(super) struct ManagedNode {
    info: NodeInfo,
    /// From port 0 at a switch, and else from port 1.
    ports: Vec<ManagedPort>,
    /// At a switch.
    pub tables: Option<Box<Tables>>,
    pub has_power: bool,
}

impl ManagedNode {
    pub fn new(topology: &Topology, index: usize) -> Self {
        let (node, mut ports) = (&topology.nodes[index], cold_ports(topology, index));
        if node.is_switch() {
            ports[0].preassign(0, &[]);
            ports[0].set_capabilities(SWITCH_CAPABILITIES);
            ports[0].set_link(true);
        } else {
            (ports.iter_mut()).for_each(|port| port.set_capabilities(Port::CAPABILITIES));
        }
        let tables = || Tables::new(node.port_count(), node.has_enhanced_port_0).into();
        Self {
            info: node_info(topology, index),
            ports,
            tables: node.is_switch().then(tables),
            has_power: true,
        }
    }

    #[inline]
    fn first_port(&self) -> u8 {
        self.tables.is_none().into()
    }

    /// Panics unless the node has this port, as does [`Self::port_mut`].
    #[inline]
    pub fn port(&self, number: u8) -> &ManagedPort {
        &self.ports[usize::from(number - self.first_port())]
    }

    #[inline]
    pub fn port_mut(&mut self, number: u8) -> &mut ManagedPort {
        let index = usize::from(number - self.first_port());
        &mut self.ports[index]
    }

    /// The port that has the LID and the keys for this one.
    pub fn management_port(&self, number: u8) -> u8 {
        number * self.first_port()
    }

    /// The ports that have LIDs.
    pub fn end_ports(&self) -> std::ops::RangeInclusive<u8> {
        self.first_port()..=self.management_port(self.info.ports)
    }

    /// Sets the state of a port's link. A switch tells its manager of a change.
    pub fn set_link(&mut self, port: u8, up: bool) {
        if let (true, Some(tables)) = (self.port_mut(port).set_link(up), &mut self.tables) {
            tables.port_state_change = true;
            self.ports[0].raise(Trap::LinkChange);
        }
    }

    #[inline]
    pub fn egress(&self, packet: &Packet) -> Egress {
        let lid = packet.route.destination_lid;
        let Some(tables) = &self.tables else {
            return Egress::Own;
        };
        if self.ports[0].has_lid(lid) || (lid == PERMISSIVE_LID && packet.is_subnet_management()) {
            Egress::Own
        } else if is_multicast_lid(lid) {
            Egress::Group(tables.group(lid))
        } else {
            tables.port_for(lid).map_or(Egress::Unknown, Egress::Port)
        }
    }

    /// Returns the MAD to send on, or the response.
    pub fn process_mad(
        &mut self,
        ingress: u8,
        packet: &Packet,
        mad: Mad,
        now: Nanos,
    ) -> Option<OutgoingMad> {
        let (own, is_smp) = (
            self.port(self.management_port(ingress)),
            packet.is_subnet_management(),
        );
        if self.tables.is_some() && is_smp && mad.class() == class::DIRECTED {
            match directed::step(mad, ingress, own.lid()) {
                directed::Step::Forward(next) => {
                    return (next.port <= self.info.ports).then_some(*next)
                }
                directed::Step::Discard => return None,
                directed::Step::Here => {}
            }
        }
        let lid = packet.route.destination_lid;
        let is_admitted = match is_smp {
            true => own.has_lid(lid) || lid == PERMISSIVE_LID,
            false => {
                own.has_lid(lid)
                    && packet.header.destination_qpn == GSI_QPN
                    && own.partition_of(packet.route.pkey).is_some()
            }
        };
        // Like Linux, it answers a request that no agent takes.
        let is_request = is_for_agents(&mad.0) || matches!(mad.method(), method::GET | method::SET);
        (is_admitted && is_request).then(|| management::serve(self, ingress, packet, mad, now))?
    }
}

impl Node for ManagedNode {
    fn info(&self) -> NodeInfo {
        self.info
    }

    fn managed_port(&mut self, number: u8) -> Option<&mut ManagedPort> {
        let index = number.checked_sub(self.first_port())?;
        self.ports.get_mut(usize::from(index))
    }

    fn own_attribute(&mut self, query: Query, data: &mut [u8]) -> Result<(), MadStatus> {
        let tables = self.tables.as_mut().ok_or(MadStatus::Unsupported)?;
        tables.answer(query, data)
    }
}
