// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The data path: giving QPs their turns to send, and handing them the packets that arrive.

use super::{
    port::Port,
    qp::{Qp, Turn},
    qp_host::QpHost,
    work::SendRules,
    Casualty, Hca, Payload,
};
use crate::{
    transport::{Arrival, Endpoint, Step},
    wire::{is_multicast_lid, Body, Packet, MULTICAST_QPN},
    Nanos,
};
use ferro_abi::{
    counters::Counter,
    memory::Extent,
    qp::{Path, QpFlags},
    registers::KERNEL_CONTEXT,
};

/// The half of a QP that is asked for a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Responder,
    Requester,
}

/// What came of asking a QP for a packet.
#[derive(Debug)]
pub enum Transmission {
    /// A packet leaves this port. It must be dealt with before the QP is asked again.
    Packet(u8, Packet),
    /// Nothing leaves, but there may be more to do.
    Worked,
    Idle,
}

impl Hca {
    /// The QPs that have come to want a turn. Each must get one, from `begin_turn` to `end_turn`.
    pub fn take_woken(&mut self) -> impl Iterator<Item = u32> + '_ {
        self.woken.drain(..)
    }

    pub fn next_alarm(&self) -> Option<Nanos> {
        self.alarms.first().map(|alarm| alarm.0)
    }

    /// Wakes the QPs whose time has come.
    pub fn ring_alarms(&mut self) {
        while let Some(&(at, qpn)) = self.alarms.first().filter(|a| a.0 <= self.shared.now) {
            self.alarms.remove(&(at, qpn));
            if let Some(qp) = self.qps.get_mut(qpn) {
                qp.alarm = None;
            }
            self.wake(qpn);
        }
    }

    pub(super) fn wake(&mut self, qpn: u32) {
        let Some(qp) = self.qps.get_mut(qpn) else {
            return;
        };
        match qp.turn {
            Turn::Idle => {
                qp.turn = Turn::Waiting;
                self.woken.push(qpn);
            }
            Turn::Running => qp.turn = Turn::RunningAgain,
            Turn::Waiting | Turn::RunningAgain => {}
        }
    }

    pub fn begin_turn(&mut self, qpn: u32) {
        if let Some(qp) = self.qps.get_mut(qpn) {
            qp.turn = Turn::Running;
        }
    }

    /// `unfinished` says that the turn was cut short.
    pub fn end_turn(&mut self, qpn: u32, unfinished: bool) {
        let Some(qp) = self.qps.get_mut(qpn) else {
            return;
        };
        // An alarm that is early is left alone, so that steady traffic does not touch the timers.
        if let Some(deadline) = qp.endpoint.deadline() {
            if qp.alarm.is_none_or(|alarm| deadline < alarm) {
                if let Some(alarm) = qp.alarm.replace(deadline) {
                    self.alarms.remove(&(alarm, qpn));
                }
                self.alarms.insert((deadline, qpn));
            }
        }
        if std::mem::replace(&mut qp.turn, Turn::Idle) == Turn::RunningAgain || unfinished {
            self.wake(qpn);
        }
    }

    /// Asks a QP for a packet of at most `burst` bytes, whose payload is put in `extents`.
    pub fn transmit(
        &mut self,
        qpn: u32,
        role: Role,
        burst: u32,
        extents: &mut Vec<Extent>,
    ) -> Transmission {
        extents.clear();
        let Some((endpoint, mut host)) = self.open(qpn) else {
            return Transmission::Idle;
        };
        host.outgoing = Some(extents);
        let step = match role {
            Role::Responder => endpoint.respond(&mut host, burst),
            Role::Requester => endpoint.request(&mut host, burst),
        };
        let attributes = &endpoint.settings().attributes;
        let (number, pkey_index) = (attributes.port, attributes.pkey_index);
        self.bury_casualties();
        match (step, self.shared.port_mut(number)) {
            (Step::Idle, _) => Transmission::Idle,
            (Step::Sent(header, path), Some(port)) if port.is_active() => {
                port.add(Counter::TxPackets, header.packets);
                port.add(Counter::TxBytes, header.bytes);
                let route = port.route(&path, pkey_index);
                Transmission::Packet(number, Packet { route, header })
            }
            (Step::Sent(header, _), Some(port)) => {
                port.add(Counter::DroppedLinkDown, header.packets);
                Transmission::Worked
            }
            _ => Transmission::Worked,
        }
    }

    /// Whether a packet to this LID turns back inside the port.
    pub fn port_has_lid(&self, port: u8, lid: u16) -> bool {
        self.shared.port(port).is_some_and(|port| port.has_lid(lid))
    }

    pub fn link_is_up(&self, port: u8) -> bool {
        self.shared.port(port).is_some_and(Port::is_active)
    }

    /// Counts something that became of a port's packet in the fabric.
    pub fn count(&mut self, port: u8, counter: Counter) {
        self.shared.count(port, counter);
    }

    /// Takes a packet that has arrived at a port.
    pub fn receive(&mut self, number: u8, packet: &Packet, payload: Payload<'_>) {
        let Packet { route, header } = packet;
        let Some(port) = self.shared.port_mut(number).filter(|p| p.is_active()) else {
            return;
        };
        port.add(Counter::RxPackets, header.packets);
        port.add(Counter::RxBytes, header.bytes);
        if !port.is_destination(route) {
            return port.add(Counter::DroppedWrongAddress, header.packets);
        }
        if !is_multicast_lid(route.destination_lid) {
            return self.deliver(number, header.destination_qpn, packet, payload);
        }
        let (Some(grh), MULTICAST_QPN, Body::Datagram { source_qpn, .. }) =
            (route.grh, header.destination_qpn, header.body)
        else {
            return port.add(Counter::DroppedWrongAddress, header.packets);
        };
        let sender = port.has_lid(route.source_lid).then_some(source_qpn);
        let mut qpn = 0;
        while let Some(member) = self.groups.member_after(&grh.destination, qpn) {
            qpn = member;
            let listens = |qp: &Qp| {
                let flags = qp.queues.created.flags;
                qp.endpoint.settings().attributes.port == number
                    && !(sender == Some(qpn) && flags.contains(QpFlags::BLOCK_MULTICAST_LOOPBACK))
            };
            if self.qps.get(qpn).is_some_and(listens) {
                self.deliver(number, qpn, packet, payload);
            }
        }
    }

    fn deliver(&mut self, number: u8, qpn: u32, packet: &Packet, payload: Payload<'_>) {
        let admitted = match (self.qps.get(qpn), self.shared.port(number)) {
            (Some(qp), Some(port)) => admit(&qp.endpoint, number, port, packet),
            _ => Err(Counter::DroppedUnknownQp),
        };
        match (admitted, self.open(qpn)) {
            (Ok(arrival), Some((endpoint, mut host))) => {
                host.port = number;
                host.incoming = Some((packet, payload));
                endpoint.receive(&mut host, &packet.header, arrival);
                self.wake(qpn);
                self.bury_casualties();
            }
            (Err(counter), _) => self.shared.count(number, counter),
            (Ok(_), None) => {}
        }
    }

    /// A QP's endpoint, and the host to run it against.
    pub(super) fn open(&mut self, qpn: u32) -> Option<(&mut Endpoint, QpHost<'_>)> {
        let qp = self.qps.get_mut(qpn)?;
        let settings = qp.endpoint.settings();
        let host = QpHost {
            qpn,
            rules: SendRules {
                qp_type: settings.qp_type,
                privileged: qp.queues.created.context == KERNEL_CONTEXT,
                tables: self.shared.tables(),
            },
            port: settings.attributes.port,
            pkey_index: settings.attributes.pkey_index,
            selected: None,
            incoming: None,
            outgoing: None,
            shared: &mut self.shared,
            queues: &mut qp.queues,
        };
        Some((&mut qp.endpoint, host))
    }

    /// Fails the QPs that can no longer report their completions.
    #[inline]
    pub(super) fn bury_casualties(&mut self) {
        while let Some(casualty) = self.shared.casualties.pop() {
            match casualty {
                Casualty::Qp(qpn) => {
                    if let Some((endpoint, mut host)) = self.open(qpn) {
                        endpoint.abort(&mut host);
                    }
                    self.wake(qpn);
                }
                Casualty::UsersOf(cq) => {
                    let users = self.qps.iter().filter(|(_, qp)| {
                        qp.queues.created.send_cq == cq || qp.queues.created.receive_cq == cq
                    });
                    (self.shared.casualties).extend(users.map(|(qpn, _)| Casualty::Qp(qpn)));
                }
            }
        }
    }
}

/// Checks a packet's addresses and keys against a QP. An error is the counter of its drop.
fn admit(
    endpoint: &Endpoint,
    number: u8,
    port: &Port,
    packet: &Packet,
) -> Result<Arrival, Counter> {
    if !endpoint.is_receiving() {
        return Err(Counter::DroppedQpState);
    }
    let (own, route) = (&endpoint.settings().attributes, &packet.route);
    let in_partition = |index| port.shares_partition(index, route.pkey);
    let comes_by = |path: &Path| path.port == number && path.destination_lid == route.source_lid;
    let arrival = Arrival {
        by_primary: comes_by(&own.path) && in_partition(own.pkey_index),
        by_alternate: comes_by(&own.alternate_path) && in_partition(own.alternate_pkey_index),
    };
    if !arrival.by_alternate && !in_partition(own.pkey_index) {
        return Err(Counter::DroppedPkey);
    }
    match packet.header.body {
        Body::Datagram { .. } if own.port != number => Err(Counter::DroppedWrongPath),
        Body::Datagram { qkey, .. } if qkey != own.qkey => Err(Counter::DroppedQkey),
        _ => Ok(arrival),
    }
}
