// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The sending side of the data path: asking a QP for packets during its turn.

use super::{Hca, TurnEnd};
use crate::hooks::{Hooks, QpEvent};
use ferro_abi::{counters::Counter, memory::Extent, qp::QpType};
use ferro_ib::{
    transport::Step,
    wire::{ethernet::udp_source_port, Packet},
};

/// The half of a QP that is asked for a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Responder,
    Requester,
}

/// The result of asking a QP for a packet.
#[derive(Debug)]
pub enum Transmission {
    /// A packet leaves this port. Its payload must be used before the QP is asked again.
    Packet(u8, Packet),
    /// No packet leaves, but there may be more to do.
    Worked,
    Idle,
}

impl Hca {
    /// Asks a QP for a packet of at most `burst` bytes. `extents` gets the payload's location.
    pub fn transmit(
        &mut self,
        qpn: u32,
        role: Role,
        burst: u32,
        extents: &mut Vec<Extent>,
        hooks: &mut dyn Hooks,
    ) -> Transmission {
        extents.clear();
        if role == Role::Responder && self.resources.deferred.delays_responder(qpn) {
            return Transmission::Idle;
        }
        let Some(burst) = self.admit_burst(qpn, role, burst) else {
            return Transmission::Idle;
        };
        let Some((endpoint, mut host)) = self.open(qpn, hooks) else {
            return Transmission::Idle;
        };
        host.outgoing = Some(extents);
        let step = match role {
            Role::Responder => endpoint.respond(&mut host, burst),
            Role::Requester => endpoint.request(&mut host, burst),
        };
        let (number, pkey_index) = (host.port, host.pkey_index);
        let own = &host.context.attributes;
        let (path, next_hop) = host
            .datagram_path
            .unwrap_or((own.path, own.destination_mac));
        let is_datagram = host.datagram_path.is_some();
        let is_smi = host.context.qp_type == QpType::Smi;
        let counter_set = host.context.counter_set;
        self.apply_pending_failures(hooks);

        let (header, port) = match (step, self.resources.port_mut(number)) {
            (Step::Idle, _) => {
                self.pause_pacing(qpn, role);
                return Transmission::Idle;
            }
            (Step::Sent(header), Some(port)) => (header, port),
            _ => return Transmission::Worked,
        };
        let mut route = if is_smi {
            port.smp_route(&path)
        } else {
            port.route(&path, pkey_index, next_hop)
        };
        if let Some(ethernet) = &mut route.ethernet {
            ethernet.udp_source_port =
                udp_source_port(path.flow_label, [qpn, header.destination_qpn]);
        }
        let packet = Packet { route, header };
        // QP 0 talks only to QP 0, so that no program can pose as the subnet manager.
        if packet.is_subnet_management() != is_smi {
            port.add(Counter::DroppedRefused, header.packets);
        } else if port.admit_outgoing(&packet) {
            let counters = [Counter::TxPackets, Counter::TxBytes];
            self.resources
                .add_packet_to_set(counter_set, counters, &header);
            self.pace(qpn, role, (number, path.static_rate), &packet);
            if is_datagram {
                self.qps.set_datagram_service_level(qpn, path.service_level);
            }
            return Transmission::Packet(number, packet);
        } else {
            self.report(qpn, QpEvent::PacketDiscarded(&packet), hooks);
        }
        Transmission::Worked
    }

    pub fn end_turn(&mut self, qpn: u32, end: TurnEnd, hooks: &mut dyn Hooks) {
        if let Some(qp) = self.qps.get(qpn) {
            self.report(qpn, QpEvent::TurnEnded(&qp.endpoint), hooks);
        }
        self.qps.end_turn(qpn, end);
    }

    /// Wakes the QPs whose send queues have new WQEs that no doorbell will announce.
    pub fn poll_send_queues(&mut self) {
        self.resources.polled.poll(&mut self.qps);
    }

    /// Goes back to relying on doorbells.
    pub fn stop_polling(&mut self) {
        self.resources.polled.stop(&mut self.qps);
    }
}
