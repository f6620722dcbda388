// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The adapter's side of management: its agents answer for it, and the rest goes to QP 0 and QP 1.

use super::{Hca, Payload};
use crate::{
    management::{self, ManagedPort, Node, NodeInfo, NodeKind, Origin, Outgoing, Tally, Violation},
    transport::Arrival,
    wire::{
        mad::{Mad, GSI_QKEY},
        Body, Packet,
    },
    Nanos,
};
use ferro_abi::{
    command::{Done, MadReply, ProcessMad, SetDescription, Status},
    counters::Counter,
    port::is_for_agents,
    registers::DeviceState,
};

impl Node for Hca {
    fn info(&self) -> NodeInfo {
        NodeInfo {
            kind: NodeKind::Adapter,
            guid: self.identity.node_guid,
            ports: self.shared.ports.len() as u8,
            description: self.description,
        }
    }

    fn port(&mut self, number: u8) -> Option<&mut ManagedPort> {
        self.shared.port_mut(number).map(|port| &mut port.managed)
    }
}

impl Hca {
    /// One of the ports that the adapter was made with.
    #[inline]
    pub fn managed(&mut self, port: u8) -> &mut ManagedPort {
        &mut self.shared.ports[usize::from(port) - 1].managed
    }

    /// Links are up only while a driver has the adapter running.
    pub fn is_running(&self) -> bool {
        self.state == DeviceState::Running
    }

    /// Raises the events for what has happened to a port.
    pub fn report_changes(&mut self, port: u8) {
        for change in self.managed(port).take_changes() {
            self.shared.events.raise_for_port(port, change);
        }
    }

    /// The next response or trap that the agents can send.
    pub fn next_datagram(&mut self) -> Option<Outgoing> {
        loop {
            let (now, mut ports) = (self.shared.now, 1..=self.shared.ports.len() as u8);
            let response = self.outbox.pop_front();
            let outgoing = response
                .or_else(|| ports.find_map(|port| management::due_trap(self, port, now)))?;
            if self.count_departure(outgoing.port, &outgoing.packet) {
                return Some(outgoing);
            }
        }
    }

    pub fn next_trap(&self) -> Option<Nanos> {
        self.shared
            .ports
            .iter()
            .filter_map(|port| port.managed.traps.next_due())
            .min()
    }

    /// Takes a packet for QP 0 or QP 1. An error is the counter of its drop.
    pub(super) fn receive_mad(
        &mut self,
        number: u8,
        packet: &Packet,
        payload: Payload<'_>,
    ) -> Result<(), Counter> {
        let Body::Datagram { qkey, .. } = packet.header.body else {
            return Err(Counter::DroppedWrongService);
        };
        let port = self.managed(number);
        // QP 1 belongs to every partition of its port.
        let pkey_index = match (
            packet.is_subnet_management(),
            port.partition_of(packet.route.pkey),
        ) {
            (true, _) => 0,
            (false, None) => return Err(self.refuse(number, Violation::PKey, packet)),
            (false, _) if qkey != GSI_QKEY => {
                return Err(self.refuse(number, Violation::QKey, packet))
            }
            (false, Some(index)) => index,
        };
        let mad = payload.to_mad(packet).ok_or(Counter::DroppedRefused)?;
        if is_for_agents(&mad.0) {
            let response = management::serve(self, number, packet, mad, self.shared.now);
            self.outbox.extend(response);
            return Ok(());
        }
        let own = self
            .shared
            .port(number)
            .and_then(|port| port.management_qps[packet.header.destination_qpn as usize]);
        let Some(qpn) = own.filter(|&qpn| {
            self.qps
                .get(qpn)
                .is_some_and(|qp| qp.endpoint.is_receiving())
        }) else {
            self.managed(number)
                .traffic
                .add(Tally::Vl15Dropped, packet.is_subnet_management().into());
            return Err(Counter::DroppedUnknownQp);
        };
        let arrival = Arrival {
            by_primary: true,
            by_alternate: false,
        };
        self.hand_over(
            number,
            qpn,
            packet,
            Payload::Bytes(&mad.0),
            arrival,
            Some(pkey_index),
        );
        Ok(())
    }

    /// Notes a packet's wrong key, and returns the counter of its drop.
    pub(super) fn refuse(&mut self, port: u8, violation: Violation, packet: &Packet) -> Counter {
        self.managed(port).note_violation(violation, packet);
        match violation {
            Violation::PKey => Counter::DroppedPkey,
            Violation::QKey => Counter::DroppedQkey,
        }
    }

    pub(super) fn process_mad(&mut self, request: &ProcessMad) -> Result<MadReply, Status> {
        let mad = Mad(request.mad);
        if self.port(request.port).is_none() || !is_for_agents(&mad.0) {
            return Err(Status::Invalid);
        }
        let origin = Origin {
            port: request.port,
            source_lid: self.managed(request.port).lid(),
            check_m_key: request.ignore_m_key == 0,
            now: self.shared.now,
        };
        let response = management::answer(self, origin, mad);
        Ok(response.map_or_else(MadReply::default, |mad| MadReply {
            mad: mad.0,
            answered: 1,
            ..MadReply::default()
        }))
    }

    pub(super) fn set_description(&mut self, request: &SetDescription) -> Result<Done, Status> {
        if std::mem::replace(&mut self.description, request.text) != request.text {
            self.shared
                .ports
                .iter_mut()
                .for_each(|port| port.managed.note_local_change(true));
        }
        Ok(Done::default())
    }
}
