// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The HCA as a managed node: its ports, and what its management agents send.

use super::{convert, EthernetPort, Hca};
use ferro_ib::{
    management::{self, ManagedPort, Node, NodeInfo, OutgoingMad},
    Nanos,
};

impl Node for Hca {
    fn info(&self) -> NodeInfo {
        NodeInfo {
            description: self.description,
            ..self.identity.info
        }
    }

    fn managed_port(&mut self, number: u8) -> Option<&mut ManagedPort> {
        self.resources
            .port_mut(number)
            .map(|port| &mut port.managed)
    }
}

impl Hca {
    /// Panics unless the HCA has this port, as does [`Self::port_mut`].
    #[inline]
    pub fn port(&self, number: u8) -> &ManagedPort {
        &self.resources.ports[usize::from(number) - 1].managed
    }

    #[inline]
    pub fn port_mut(&mut self, number: u8) -> &mut ManagedPort {
        &mut self.resources.ports[usize::from(number) - 1].managed
    }

    /// `None` on InfiniBand.
    #[inline]
    pub fn ethernet_port(&self, number: u8) -> Option<&EthernetPort> {
        self.resources.port(number)?.ethernet.as_ref()
    }

    /// Raises asynchronous events for the changes to the ports.
    #[inline]
    pub fn raise_port_events(&mut self) {
        for (port, number) in self.resources.ports.iter_mut().zip(1..) {
            while let Some(event) = port.managed.take_event() {
                (self.resources.events).raise_for_port(number, convert::port_event(event));
            }
        }
    }

    /// The next response or trap that the agents can send.
    pub fn next_agent_mad(&mut self) -> Option<OutgoingMad> {
        loop {
            let (now, mut ports) = (self.resources.now, 1..=self.resources.ports.len() as u8);
            let response = self.agent_responses.pop_front();
            let outgoing = response
                .or_else(|| ports.find_map(|port| management::due_trap(self, port, now)))?;
            let port = self.resources.port_mut(outgoing.port);
            if port.is_some_and(|port| port.admit_outgoing(&outgoing.packet)) {
                return Some(outgoing);
            }
        }
    }

    /// When a trap is next due.
    pub fn next_trap(&self) -> Option<Nanos> {
        let ports = self.resources.ports.iter();
        ports.filter_map(|port| port.managed.traps.next_due()).min()
    }
}
