// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A packet's way: over its sender's link, through the switch, and over the receiver's link.
//!
//! Where a link is immediate, the packet passes straight on with its payload still in the sender's
//! memory, so that a transfer is one copy. Otherwise it waits in the link's queue. Nothing is lost
//! to congestion: a full link holds up the links that feed it, and those hold up their QPs.

use super::{Frame, PortId, Source, Subnet};
use crate::{hca::Payload, hooks::Hooks};
use ferro_abi::counters::Counter;
use ferro_ib::{
    management::PortCounter,
    wire::{is_multicast_lid, Packet},
    Nanos,
};

impl Subnet {
    /// Whether a QP's link has room for another of its packets.
    #[inline]
    pub(super) fn can_transmit(&self, node: usize, qpn: u32) -> bool {
        let (qps, paused) = (&self.hcas[node].qps, self.ethernet.paused);
        qps.flow_controlled_port(qpn).is_none_or(|port| {
            self.cables[self.cable_of(PortId { node, port })]
                .to_switch
                .has_room()
                && (paused == 0 || qps.egress_ports(qpn).unwrap_or(0) & paused == 0)
        })
    }

    /// Hands a packet to its sender's link.
    #[inline]
    pub(super) fn send(
        &mut self,
        from: Source,
        qpn: Option<u32>,
        packet: &Packet,
        payload: Payload<'_>,
        hooks: &mut dyn Hooks,
    ) {
        let (cable, node) = match from {
            Source::Hca(id) => (self.cable_of(id), Some(id.node)),
            Source::Switch { .. } => (0, None),
            Source::Ethernet { port } => (port.into(), None),
        };
        let (is_hooked, is_blocked) = (hooks.wants_frames(), self.is_blocked(cable, packet));
        let link = &mut self.cables[cable].to_switch;
        if !is_hooked && !is_blocked && link.is_immediate(self.now) {
            return self.leave_link(from, qpn, packet, payload, hooks);
        }
        match Frame::new(from, qpn, *packet, payload) {
            Some(frame) if is_hooked => {
                hooks.enqueue(frame, node.map(|node| &mut self.hcas[node]), link, self.now)
            }
            Some(frame) => _ = link.push(frame, self.now, 0),
            None => {}
        }
        if let (Source::Hca(id), discards @ 1..) = (from, std::mem::take(&mut link.discards)) {
            let port = self.hcas[id.node].port_mut(id.port);
            port.counters.add(PortCounter::Discards, discards.into());
        }
        self.drain_to_switch(cable, hooks);
    }

    /// Moves on every queued frame that is due.
    pub(super) fn drain_links(&mut self, hooks: &mut dyn Hooks) {
        if self.are_links_empty() {
            return;
        }
        (1..self.cables.len()).for_each(|cable| self.drain_from_switch(cable, hooks));
        (0..self.cables.len()).for_each(|cable| self.drain_to_switch(cable, hooks));
    }

    /// When a queued frame can next move.
    pub(super) fn next_arrival(&self) -> Option<Nanos> {
        if self.are_links_empty() {
            return None;
        }
        let fronts = self.cables.iter().enumerate().flat_map(|(index, cable)| {
            let inbound = cable.to_switch.front();
            [
                inbound.filter(|(_, frame)| !self.is_blocked(index, &frame.packet)),
                cable.from_switch.front(),
            ]
        });
        fronts.flatten().map(|(ticket, _)| ticket.arrival).min()
    }

    #[inline]
    fn are_links_empty(&self) -> bool {
        (self.cables.iter()).all(|cable| cable.to_switch.is_empty() && cable.from_switch.is_empty())
    }

    /// Whether a packet from this cable must wait, because a link that it goes on to is full.
    #[inline]
    fn is_blocked(&self, cable: usize, packet: &Packet) -> bool {
        self.congested != 0
            && cable != 0
            && !packet.is_subnet_management()
            && self.switch.egress_ports(cable as u8, packet) & self.congested != 0
    }

    fn drain_to_switch(&mut self, cable: usize, hooks: &mut dyn Hooks) {
        let was_full = !self.cables[cable].to_switch.has_room();
        loop {
            let due = self.cables[cable].to_switch.due(self.now);
            let ticket = due
                .filter(|(_, frame)| !self.is_blocked(cable, &frame.packet))
                .map(|due| due.0);
            let Some(frame) = ticket.and_then(|ticket| self.cables[cable].to_switch.remove(ticket))
            else {
                break;
            };
            hooks.dequeued(&frame, self.now);
            self.leave_link(frame.from, frame.qpn, &frame.packet, frame.payload(), hooks);
        }
        if was_full && cable != 0 && self.cables[cable].to_switch.has_room() {
            self.hcas[self.switch.peer_of(cable as u8).node]
                .qps
                .unblock();
        }
    }

    fn drain_from_switch(&mut self, cable: usize, hooks: &mut dyn Hooks) {
        loop {
            let link = &mut self.cables[cable].from_switch;
            let ticket = link.due(self.now).map(|due| due.0);
            let Some(frame) = ticket.and_then(|ticket| link.remove(ticket)) else {
                return;
            };
            self.congested &= !(u64::from(link.has_room()) << cable);
            self.reach_hca(cable as u8, &frame.packet, frame.payload(), hooks);
        }
    }

    /// Takes a packet from the far end of its sender's link.
    fn leave_link(
        &mut self,
        from: Source,
        qpn: Option<u32>,
        packet: &Packet,
        payload: Payload<'_>,
        hooks: &mut dyn Hooks,
    ) {
        match from {
            Source::Hca(id) if self.is_roce => self.forward_roce(id, qpn, packet, payload, hooks),
            Source::Ethernet { port } => self.forward_decoded(port, packet, payload, hooks),
            Source::Hca(id) => self.enter_from_hca(id, packet, payload, hooks),
            Source::Switch { port: 0 } => _ = self.forward(0, packet, payload, hooks),
            Source::Switch { port } => _ = self.leave_switch(port, packet, payload, hooks),
        }
    }

    fn enter_from_hca(
        &mut self,
        id: PortId,
        packet: &Packet,
        payload: Payload<'_>,
        hooks: &mut dyn Hooks,
    ) {
        // Loopback passes the link's queue too, so that the hooks see it like other traffic.
        let lid = packet.route.destination_lid;
        let is_loopback = self.port(id).has_lid(lid);
        if is_loopback || is_multicast_lid(lid) {
            self.receive(id, packet, payload, hooks);
        }
        if is_loopback {
            return;
        }
        self.hcas[id.node].port_mut(id.port).counters.sent(packet);
        let ingress = self.switch.port_to(id);
        let port = &mut self.switch.ports[usize::from(ingress)];
        let is_admitted = port.can_receive(packet);
        if is_admitted {
            port.counters.received(packet);
        }
        let is_forwarded = is_admitted && self.forward(ingress, packet, payload, hooks);
        if !is_forwarded && !is_multicast_lid(lid) {
            self.hcas[id.node].resources.add(
                id.port,
                Counter::DroppedNoRoute,
                packet.header.packets,
            );
        }
    }

    /// Forwards a packet by its LID, and says whether it went anywhere.
    fn forward(
        &mut self,
        ingress: u8,
        packet: &Packet,
        payload: Payload<'_>,
        hooks: &mut dyn Hooks,
    ) -> bool {
        let (mut ports, mut is_forwarded) = (self.switch.route(ingress, packet), false);
        while ports != 0 {
            is_forwarded |= match ports.trailing_zeros() as u8 {
                0 => self.switch.receive(ingress, packet, payload, self.now),
                egress => self.leave_switch(egress, packet, payload, hooks),
            };
            ports &= ports - 1;
        }
        is_forwarded
    }

    fn leave_switch(
        &mut self,
        egress: u8,
        packet: &Packet,
        payload: Payload<'_>,
        hooks: &mut dyn Hooks,
    ) -> bool {
        let Some(port) = self.switch.ports.get_mut(usize::from(egress)) else {
            return false;
        };
        let link = &mut self.cables[usize::from(egress)].from_switch;
        let is_immediate = link.is_immediate(self.now);
        let mut enqueue = || {
            let frame = Frame::new(Source::Switch { port: egress }, None, *packet, payload)?;
            let ticket = link.push(frame, self.now, 0);
            self.congested |= u64::from(!link.has_room()) << egress;
            ticket
        };
        if !port.can_send(packet)
            || !port.fits_mtu(packet)
            || !(is_immediate || enqueue().is_some())
        {
            port.counters
                .add(PortCounter::Discards, packet.header.packets.into());
            return false;
        }
        port.counters.sent(packet);
        if is_immediate {
            self.reach_hca(egress, packet, payload, hooks);
        }
        true
    }

    #[inline]
    pub(super) fn reach_hca(
        &mut self,
        egress: u8,
        packet: &Packet,
        payload: Payload<'_>,
        hooks: &mut dyn Hooks,
    ) {
        let id = self.switch.peer_of(egress);
        self.hcas[id.node]
            .port_mut(id.port)
            .counters
            .received(packet);
        self.receive(id, packet, payload, hooks);
    }

    pub(super) fn receive(
        &mut self,
        id: PortId,
        packet: &Packet,
        payload: Payload<'_>,
        hooks: &mut dyn Hooks,
    ) {
        let members = self.hcas[id.node].receive(id.port, packet, payload, hooks);
        self.multicast_copies = self.multicast_copies.saturating_add(members);
    }
}
