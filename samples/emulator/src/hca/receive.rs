// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The receiving side of the data path: checking a packet's addresses, and passing it to its QP.

use super::{Hca, Payload, Port, Qp};
use crate::hooks::Hooks;
use ferro_abi::{
    counters::Counter,
    port::is_for_agents,
    qp::{Path, QpFlags},
};
use ferro_ib::{
    management::{self, PortCounter, Violation},
    transport::PathMatch,
    wire::{mad::GSI_QKEY, Body, Packet, MULTICAST_QPN},
};

/// A packet that has arrived at a port.
#[derive(Clone, Copy)]
struct Incoming<'a> {
    port: u8,
    packet: &'a Packet,
    payload: Payload<'a>,
}

impl Hca {
    /// Takes a packet that has arrived at a port. Returns how many multicast members got it.
    pub fn receive(
        &mut self,
        port: u8,
        packet: &Packet,
        payload: Payload<'_>,
        hooks: &mut dyn Hooks,
    ) -> u32 {
        let own = self.resources.port_mut(port);
        if !own.is_some_and(|own| own.admit_incoming(packet, matches!(payload, Payload::Corrupt))) {
            return 0;
        }
        let incoming = Incoming {
            port,
            packet,
            payload,
        };
        let header = &packet.header;
        if packet.route.is_multicast() {
            return self.receive_multicast(incoming, hooks);
        }
        let outcome = match packet.is_mad() {
            true => self.receive_mad(incoming, hooks),
            false => self.receive_on(header.destination_qpn, incoming, hooks),
        };
        self.count_drop(incoming, outcome);
        0
    }

    fn receive_multicast(&mut self, incoming: Incoming<'_>, hooks: &mut dyn Hooks) -> u32 {
        let Packet { route, header } = incoming.packet;
        let (Some(grh), MULTICAST_QPN, Body::Datagram { source_qpn, .. }) =
            (route.grh, header.destination_qpn, header.body)
        else {
            self.count_drop(incoming, Err(Counter::DroppedWrongAddress));
            return 0;
        };
        let is_loopback = match self.ethernet_port(incoming.port).zip(route.ethernet) {
            Some((own, ethernet)) => own.has_mac(ethernet.source),
            None => self.port(incoming.port).has_lid(route.source_lid),
        };
        let (mut qpn, mut members) = (0, 0);
        while let Some(member) = self.groups.member_after(&grh.destination, qpn) {
            qpn = member;
            let listens = |Qp { context, .. }: &Qp| {
                let blocks_own =
                    (context.created.flags).contains(QpFlags::BLOCK_MULTICAST_LOOPBACK);
                context.attributes.port == incoming.port
                    && !(blocks_own && is_loopback && source_qpn == qpn)
            };
            if self.qps.get(qpn).is_some_and(listens) {
                let outcome = self.receive_on(qpn, incoming, hooks);
                self.count_drop(incoming, outcome);
                members += 1;
            }
        }
        members
    }

    /// Takes a packet for an ordinary QP. Here and below, an error is the counter of its drop.
    fn receive_on(
        &mut self,
        qpn: u32,
        incoming: Incoming<'_>,
        hooks: &mut dyn Hooks,
    ) -> Result<(), Counter> {
        let (Some(qp), Some(port)) = (self.qps.get(qpn), self.resources.port(incoming.port)) else {
            return Err(Counter::DroppedUnknownQp);
        };
        let (path, packet) = (check_addresses(qp, port, incoming)?, incoming.packet);
        if port.ethernet.is_some() {
            let is_from_peer = path.primary || qp.context.qp_type.is_datagram();
            if packet.header.body == Body::Cnp {
                let taken = is_from_peer.then(|| self.take_cnp(incoming.port, qpn));
                return taken.ok_or(Counter::DroppedWrongPath);
            }
            if is_from_peer && packet.route.grh.is_some_and(|grh| grh.is_ecn_marked()) {
                self.answer_ecn_mark(incoming.port, qpn, packet);
            }
        }
        self.run_transport(qpn, incoming, path, None, hooks);
        Ok(())
    }

    /// Takes a packet for QP 0 or QP 1. The device's agents answer what they can.
    fn receive_mad(
        &mut self,
        incoming: Incoming<'_>,
        hooks: &mut dyn Hooks,
    ) -> Result<(), Counter> {
        let Incoming {
            port,
            packet,
            payload,
        } = incoming;
        let Body::Datagram { qkey, .. } = packet.header.body else {
            return Err(Counter::DroppedWrongService);
        };
        let is_smp = packet.is_subnet_management();
        // QP 1 belongs to every partition of its port.
        let pkey_index = match self.port(port).partition_of(packet.route.pkey) {
            _ if is_smp => 0,
            None => return Err(Counter::DroppedPkey),
            Some(_) if qkey != GSI_QKEY => return Err(Counter::DroppedQkey),
            Some(index) => index,
        };
        let mad = payload.to_mad(packet).ok_or(Counter::DroppedRefused)?;
        if packet.route.ethernet.is_none() && is_for_agents(&mad.0) {
            let response = management::serve(self, port, packet, mad, self.resources.now);
            self.agent_responses.extend(response);
            return Ok(());
        }
        let own = self.resources.port(port);
        let qpn = own.and_then(|own| own.management_qps[packet.header.destination_qpn as usize]);
        let qp = qpn.and_then(|qpn| self.qps.get(qpn));
        let Some(qpn) = qpn.filter(|_| qp.is_some_and(|qp| qp.endpoint.is_receiving())) else {
            let counter = match is_smp {
                true => PortCounter::Vl15Dropped,
                false => PortCounter::Qp1Dropped,
            };
            self.port_mut(port).counters.add(counter, 1);
            return Err(Counter::DroppedUnknownQp);
        };
        let incoming = Incoming {
            payload: Payload::Bytes(&mad.0),
            ..incoming
        };
        let path = PathMatch {
            primary: true,
            alternate: false,
        };
        self.run_transport(qpn, incoming, path, Some(pkey_index), hooks);
        Ok(())
    }

    /// Counts a dropped packet. A wrong key is also reported to the subnet manager.
    #[inline]
    fn count_drop(
        &mut self,
        Incoming { port, packet, .. }: Incoming<'_>,
        outcome: Result<(), Counter>,
    ) {
        let Err(counter) = outcome else { return };
        match counter {
            Counter::DroppedPkey => self
                .port_mut(port)
                .record_violation(Violation::PKey, packet),
            Counter::DroppedQkey => self
                .port_mut(port)
                .record_violation(Violation::QKey, packet),
            _ => {}
        }
        self.resources.add(port, counter, packet.header.packets);
    }

    /// `pkey_index` is the entry that matched the packet, if that may differ from the QP's own.
    fn run_transport(
        &mut self,
        qpn: u32,
        incoming: Incoming<'_>,
        path: PathMatch,
        pkey_index: Option<u16>,
        hooks: &mut dyn Hooks,
    ) {
        let header = &incoming.packet.header;
        if !matches!(header.body, Body::Write(..) | Body::Acknowledge(_)) {
            self.resources.flush_deferred_writes();
        }
        if let Some((endpoint, mut host)) = self.open(qpn, hooks) {
            host.port = incoming.port;
            host.pkey_index = pkey_index.unwrap_or(host.pkey_index);
            host.incoming = Some((incoming.packet, incoming.payload));
            let counters = [Counter::RxPackets, Counter::RxBytes];
            host.resources
                .add_packet_to_set(host.context.counter_set, counters, header);
            endpoint.receive(&mut host, header, path);
            self.qps.wake(qpn);
            self.apply_pending_failures(hooks);
        }
    }
}

/// Checks a packet's addresses and keys against a QP.
fn check_addresses(qp: &Qp, port: &Port, incoming: Incoming<'_>) -> Result<PathMatch, Counter> {
    // On the wire a management QP is only ever 0 or 1.
    if qp.context.qp_type.is_management() {
        return Err(Counter::DroppedUnknownQp);
    }
    if !qp.endpoint.is_receiving() {
        return Err(Counter::DroppedQpState);
    }
    let (own, Packet { route, header }) = (&qp.context.attributes, incoming.packet);
    let in_partition = |index| port.managed.shares_partition(index, route.pkey);
    let comes_by = |path: &Path| {
        path.port == incoming.port
            && match &port.ethernet {
                None => path.destination_lid == route.source_lid,
                Some(ethernet) => {
                    let entry = ethernet.gid(path.source_gid_index);
                    entry.is_some_and(|entry| entry.is_destination_of(route))
                        && route
                            .grh
                            .is_some_and(|grh| grh.source == path.destination_gid)
                }
            }
    };
    let path = PathMatch {
        primary: comes_by(&own.path) && in_partition(own.pkey_index),
        alternate: comes_by(&own.alternate_path) && in_partition(own.alternate_pkey_index),
    };
    if !path.alternate && !in_partition(own.pkey_index) {
        return Err(Counter::DroppedPkey);
    }
    match header.body {
        Body::Datagram { .. } if own.port != incoming.port => Err(Counter::DroppedWrongPath),
        Body::Datagram { qkey, .. } if qkey != own.qkey => Err(Counter::DroppedQkey),
        _ => Ok(path),
    }
}
