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
    management::{Tally, Violation},
    transport::{Arrival, Endpoint, Step},
    wire::{
        is_multicast_lid,
        mad::{GSI_QPN, SMI_QPN},
        Body, Packet, Service, MULTICAST_QPN,
    },
    Nanos,
};
use ferro_abi::{
    counters::Counter,
    memory::Extent,
    qp::{Path, QpFlags, QpType},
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
    #[inline]
    pub fn take_woken(&mut self, visit: impl FnMut(u32)) {
        self.woken.iter().copied().for_each(visit);
        self.woken.clear();
    }

    pub fn next_alarm(&self) -> Option<Nanos> {
        let alarm = self.alarms.first().map(|alarm| alarm.0);
        [alarm, self.shared.late.due(), self.command_resumes()]
            .into_iter()
            .flatten()
            .min()
    }

    /// Wakes the QPs whose time has come.
    pub fn ring_alarms(&mut self) {
        self.land_due_writes();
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
        let is_explaining = self.shared.watch.incidents.is_some();
        let stalls = is_explaining.then(|| self.explain_stall(qpn)).flatten();
        let Some(qp) = self.qps.get_mut(qpn) else {
            return;
        };
        // An alarm that is early is left alone, so that steady traffic does not touch the timers.
        if let Some(deadline) = qp.endpoint.deadline().into_iter().chain(stalls).min() {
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
        if role == Role::Responder && self.shared.late.holds_up(qpn) {
            return Transmission::Idle;
        }
        let Some((endpoint, mut host)) = self.open(qpn) else {
            return Transmission::Idle;
        };
        host.outgoing = Some(extents);
        let step = match role {
            Role::Responder => endpoint.respond(&mut host, burst),
            Role::Requester => endpoint.request(&mut host, burst),
        };
        let (number, pkey_index) = (endpoint.settings().attributes.port, host.pkey_index);
        let is_smi = endpoint.settings().qp_type == QpType::Smi;
        self.bury_casualties();
        let (header, path, port) = match (step, self.shared.port_mut(number)) {
            (Step::Idle, _) => return Transmission::Idle,
            (Step::Sent(header, path), Some(port)) => (header, path, port),
            _ => return Transmission::Worked,
        };
        let route = if is_smi {
            port.smp_route(&path)
        } else {
            port.route(&path, pkey_index)
        };
        let packet = Packet { route, header };
        // QP 0 talks only to QP 0, so no program's QP can pose as the manager.
        if packet.is_subnet_management() != is_smi {
            port.add(Counter::DroppedRefused, header.packets);
            return Transmission::Worked;
        }
        match self.count_departure(number, &packet) {
            true => Transmission::Packet(number, packet),
            false => {
                self.explain_discard(qpn, number, &packet);
                Transmission::Worked
            }
        }
    }

    /// Counts a packet as sent, or as dropped if the port's state or MTU holds it back.
    #[inline]
    pub(super) fn count_departure(&mut self, number: u8, packet: &Packet) -> bool {
        let Some(port) = self.shared.port_mut(number) else {
            return false;
        };
        let dropped = if !port.managed.can_send(packet) {
            Counter::DroppedLinkDown
        } else if !port.managed.fits_mtu(packet) {
            Counter::DroppedTooLong
        } else {
            port.add(Counter::TxPackets, packet.header.packets);
            port.add(Counter::TxBytes, packet.header.bytes);
            return true;
        };
        port.add(dropped, packet.header.packets);
        (port.managed.traffic).add(Tally::Discards, packet.header.packets.into());
        false
    }

    /// Counts a port's packet, or all of a burst, as dropped in the fabric.
    pub fn count(&mut self, port: u8, counter: Counter, packet: &Packet) {
        self.shared.add(port, counter, packet.header.packets);
    }

    /// Takes a packet that has arrived at a port. Returns how many QPs got it as group members.
    pub fn receive(&mut self, number: u8, packet: &Packet, payload: Payload<'_>) -> u32 {
        let Packet { route, header } = packet;
        let Some(port) = self
            .shared
            .port_mut(number)
            .filter(|p| p.managed.can_receive(packet))
        else {
            return 0;
        };
        if matches!(payload, Payload::Corrupt) {
            port.add(Counter::DroppedBadCrc, header.packets);
            (port.managed.traffic).add(Tally::ReceiveErrors, header.packets.into());
            return 0;
        }
        port.add(Counter::RxPackets, header.packets);
        port.add(Counter::RxBytes, header.bytes);
        if !port.is_destination(packet) {
            port.add(Counter::DroppedWrongAddress, header.packets);
            return 0;
        }
        if !is_multicast_lid(route.destination_lid) {
            match header.destination_qpn {
                SMI_QPN | GSI_QPN if header.service == Service::Ud => {
                    if let Err(counter) = self.receive_mad(number, packet, payload) {
                        self.count(number, counter, packet);
                    }
                }
                qpn => self.deliver(number, qpn, packet, payload),
            }
            return 0;
        }
        let (Some(grh), MULTICAST_QPN, Body::Datagram { source_qpn, .. }) =
            (route.grh, header.destination_qpn, header.body)
        else {
            port.add(Counter::DroppedWrongAddress, header.packets);
            return 0;
        };
        let sender = port.managed.has_lid(route.source_lid).then_some(source_qpn);
        let (mut qpn, mut members) = (0, 0);
        while let Some(member) = self.groups.member_after(&grh.destination, qpn) {
            qpn = member;
            let listens = |qp: &Qp| {
                let flags = qp.queues.created.flags;
                qp.endpoint.settings().attributes.port == number
                    && !(sender == Some(qpn) && flags.contains(QpFlags::BLOCK_MULTICAST_LOOPBACK))
            };
            if self.qps.get(qpn).is_some_and(listens) {
                self.deliver(number, qpn, packet, payload);
                members += 1;
            }
        }
        members
    }

    fn deliver(&mut self, number: u8, qpn: u32, packet: &Packet, payload: Payload<'_>) {
        let admitted = match (self.qps.get(qpn), self.shared.port(number)) {
            (Some(qp), Some(port)) => admit(&qp.endpoint, number, port, packet),
            _ => Err(Counter::DroppedUnknownQp),
        };
        let counter = match admitted {
            Ok(arrival) => return self.hand_over(number, qpn, packet, payload, arrival, None),
            Err(Counter::DroppedPkey) => self.refuse(number, Violation::PKey, packet),
            Err(Counter::DroppedQkey) => self.refuse(number, Violation::QKey, packet),
            Err(counter) => counter,
        };
        self.count(number, counter, packet);
    }

    /// Gives a QP a packet that it may have. `pkey_index` is the one that matched, if not its own.
    pub(super) fn hand_over(
        &mut self,
        number: u8,
        qpn: u32,
        packet: &Packet,
        payload: Payload<'_>,
        arrival: Arrival,
        pkey_index: Option<u16>,
    ) {
        if let Some((endpoint, mut host)) = self.open(qpn) {
            let overtakes = matches!(packet.header.body, Body::Write(..) | Body::Acknowledge(_));
            if !overtakes {
                host.shared.late.land(&host.shared.memory);
            }
            host.port = number;
            host.pkey_index = pkey_index.unwrap_or(host.pkey_index);
            host.incoming = Some((packet, payload));
            endpoint.receive(&mut host, &packet.header, arrival);
            self.wake(qpn);
            self.bury_casualties();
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
                    self.explain_cq_failure(cq);
                    let users = self.qps.iter().filter(|(_, qp)| qp.queues.completes_to(cq));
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
    // The wire knows a management QP only as 0 or 1.
    if endpoint.settings().qp_type.is_management() {
        return Err(Counter::DroppedUnknownQp);
    }
    if !endpoint.is_receiving() {
        return Err(Counter::DroppedQpState);
    }
    let (own, route) = (&endpoint.settings().attributes, &packet.route);
    let in_partition = |index| port.managed.shares_partition(index, route.pkey);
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
