// SPDX-License-Identifier: GPL-2.0 OR MIT

//! An InfiniBand packet's way from its sender, over links and through switches, to its receivers.
//!
//! Where a link is immediate, the packet passes straight on with its payload still in the sender's
//! memory, so that a transfer is one copy. Otherwise it waits in the link's queue.

use super::{
    link::LaneId,
    node::Egress,
    transit::{Loss, LostPacket, Transit},
    Frame, PortId, Source, Subnet,
};
use crate::{
    hca::{Payload, Role},
    hooks::Hooks,
};
use ferro_abi::counters::Counter;
use ferro_ib::{
    management::{PortCounter, Trap},
    wire::{is_multicast_lid, Packet, MANAGEMENT_VL},
};

/// A packet's next step: out of a port.
#[derive(Clone, Copy, Debug)]
pub(super) struct Hop {
    pub egress: PortId,
    /// At a switch, the port and the VL that the packet came in by.
    pub ingress: u8,
    pub credited: Option<LaneId>,
    /// How many switches it has passed.
    pub switches: usize,
}

impl Hop {
    pub fn first(egress: PortId) -> Self {
        Self {
            egress,
            ingress: 0,
            credited: None,
            switches: 0,
        }
    }
}

impl Subnet {
    /// Whether a QP's link has room for another of its packets.
    #[inline]
    pub(super) fn can_transmit(&self, node: usize, qpn: u32, role: Role) -> bool {
        let (qps, paused) = (&self.hcas[node].qps, self.ethernet.paused);
        let is_full = |(port, service_level)| {
            let id = PortId { node, port };
            let lane = match self.is_roce {
                true => Some(0),
                false => self.port(id).data_lane(0, service_level),
            };
            (self.link_from(id).zip(lane))
                .is_some_and(|(link, lane)| self.is_full(LaneId { link, lane }))
                || qps.egress_ports(qpn).unwrap_or(0) & paused != 0
        };
        !(self.links.has_full_lanes() || paused != 0)
            || !qps.flow_control(qpn, role).is_some_and(is_full)
    }

    /// Takes a packet from its sender.
    #[inline]
    pub(super) fn send(
        &mut self,
        from: Source,
        qpn: Option<u32>,
        packet: &Packet,
        payload: Payload<'_>,
        hooks: &mut dyn Hooks,
    ) {
        self.is_watched = hooks.wants_frames();
        if !self.is_watched && !self.held.has_due(self.now) {
            return self.enter(&mut Transit::new(from, qpn, packet, payload), hooks);
        }
        let Some(mut frame) = Frame::new(from, qpn, *packet, payload) else {
            return;
        };
        if let (Source::Hca(id) | Source::Agent(id), false) = (from, self.is_roce) {
            let lane = self.port(id).lane_of(0, packet);
            frame.packet.route.virtual_lane = lane.unwrap_or(0) % MANAGEMENT_VL;
        }
        let sender = match from {
            Source::Hca(id) => Some(&mut self.hcas[id.node]),
            _ => None,
        };
        hooks.enqueue(frame, sender, &mut self.held, self.now);
        self.release_held(hooks);
    }

    /// Lets the frames that the hooks held enter the fabric, as far as they are due.
    #[inline]
    pub(super) fn release_held(&mut self, hooks: &mut dyn Hooks) {
        while let Some(frame) = self.held.take_due(self.now) {
            hooks.dequeued(&frame, self.now);
            let (from, payload) = (frame.from, frame.payload());
            self.enter(
                &mut Transit::new(from, frame.qpn, &frame.packet, payload),
                hooks,
            );
        }
    }

    fn enter(&mut self, transit: &mut Transit<'_>, hooks: &mut dyn Hooks) {
        let first = match transit.from {
            Source::Hca(id) if self.is_roce => return self.send_roce(id, transit, hooks),
            Source::Ethernet { port } => return self.forward_decoded(port, transit, hooks),
            Source::Hca(id) => {
                let lid = transit.packet.route.destination_lid;
                let is_loopback = self.port(id).has_lid(lid);
                if is_loopback || is_multicast_lid(lid) {
                    self.receive(id, transit, hooks);
                }
                (!is_loopback).then(|| Hop::first(id))
            }
            Source::Agent(id) if id.port == 0 => self.switch(id, None, 0, transit, hooks),
            Source::Agent(id) => Some(Hop::first(id)),
        };
        self.forward(first, transit, hooks);
    }

    /// Follows a packet, and any copies of it, until each has arrived, waits or is lost.
    #[inline]
    pub(super) fn forward(
        &mut self,
        mut next: Option<Hop>,
        transit: &mut Transit<'_>,
        hooks: &mut dyn Hooks,
    ) {
        while let Some(hop) = next.or_else(|| self.branches.pop()) {
            next = match self.leave(hop, transit) {
                Ok(Some(lane)) => {
                    let ends = self.links.all[lane.link].ends;
                    self.arrive(ends, Some(lane), hop.switches, transit, hooks)
                }
                Ok(None) => None,
                Err(loss) => self.lose(hop.egress, loss, transit, hooks),
            };
        }
    }

    /// Sends a packet out of a port. Returns its VL if it arrives at once.
    #[inline]
    fn leave(&mut self, hop: Hop, transit: &mut Transit<'_>) -> Result<Option<LaneId>, Loss> {
        let link = self.link_from(hop.egress).ok_or(Loss::NotSending)?;
        let (port, packet) = (self.port(hop.egress), transit.packet);
        let require = |holds: bool, loss| holds.then_some(()).ok_or(loss);
        require(port.can_send(packet), Loss::NotSending)?;
        require(port.fits_mtu(packet), Loss::TooLong)?;
        require(port.admits_outbound(packet), Loss::OutboundPartition)?;
        let lane = port.lane_of(hop.ingress, packet).ok_or(Loss::NoLane)?;
        // SMPs take no time, so that a manager brings up a slow fabric as quickly as a fast one.
        if lane == MANAGEMENT_VL || self.links.all[link].is_immediate(lane) {
            self.port_mut(hop.egress).counters.sent(transit.traffic);
            return Ok(Some(LaneId { link, lane }));
        }
        (self.queue_packet(LaneId { link, lane }, hop, transit)).map(|()| None)
    }

    /// Takes a packet that has crossed the link between `ends`, and returns its next step.
    #[inline]
    pub(super) fn arrive(
        &mut self,
        ends @ [_, at]: [PortId; 2],
        lane: Option<LaneId>,
        switches: usize,
        transit: &mut Transit<'_>,
        hooks: &mut dyn Hooks,
    ) -> Option<Hop> {
        let packet = transit.packet;
        if self.is_watched && !hooks.survives_link(ends, packet, transit.payload) {
            return self.lose(at, Loss::BadCable, transit, hooks);
        }
        let port = self.port_mut(at);
        if !port.can_receive(packet) {
            return self.lose(at, Loss::NotReceiving, transit, hooks);
        }
        port.counters.received(transit.traffic);
        if !port.admits_inbound(packet) {
            return self.lose(at, Loss::InboundPartition, transit, hooks);
        }
        if at.node < self.hcas.len() {
            self.receive(at, transit, hooks);
            return None;
        }
        self.switch(at, lane, switches + 1, transit, hooks)
    }

    /// Looks up where a packet goes from a node without a guest.
    #[inline]
    fn switch(
        &mut self,
        at: PortId,
        credited: Option<LaneId>,
        switches: usize,
        transit: &mut Transit<'_>,
        hooks: &mut dyn Hooks,
    ) -> Option<Hop> {
        let hop = |port| Hop {
            egress: PortId { port, ..at },
            ingress: at.port,
            credited,
            switches,
        };
        let loss = match self.node(at.node).egress(transit.packet) {
            Egress::Own if at.port != 0 => return self.reach_agents(at, transit, hooks),
            Egress::Port(port) if port != at.port && switches <= self.max_switches => {
                return Some(hop(port))
            }
            Egress::Group(ports) => {
                // A count of hops would let the copies multiply in a loop until it ran out.
                let visited = transit.visited.get_or_insert_default();
                if visited.borrow_mut().insert(at.node) {
                    let others = ports.iter().filter(|&port| port != at.port);
                    self.branches.extend(others.rev().map(hop));
                    return None;
                }
                Loss::Loop
            }
            Egress::Own | Egress::Port(_) => Loss::Loop,
            Egress::Unknown => Loss::NoRoute,
        };
        self.lose(at, loss, transit, hooks)
    }

    pub(super) fn receive(&mut self, id: PortId, transit: &Transit<'_>, hooks: &mut dyn Hooks) {
        let members = self.hcas[id.node].receive(id.port, transit.packet, transit.payload, hooks);
        self.multicast_copies = self.multicast_copies.saturating_add(members);
    }

    /// Counts a packet that a port has discarded. It has no next step.
    #[cold]
    pub(super) fn lose(
        &mut self,
        at: PortId,
        loss: Loss,
        &Transit {
            from, qpn, packet, ..
        }: &Transit<'_>,
        hooks: &mut dyn Hooks,
    ) -> Option<Hop> {
        let packets = packet.header.packets;
        let counters = &mut self.port_mut(at).counters;
        (loss.counter().into_iter()).for_each(|counter| counters.add(counter, packets.into()));
        match loss {
            Loss::BadCable => counters.add(PortCounter::SymbolErrors, packets.into()),
            Loss::InboundPartition | Loss::OutboundPartition => {
                self.raise_trap(at, Trap::SwitchBadPKey(at.port, *packet))
            }
            _ => {}
        }
        let counter = match loss {
            Loss::BadCable => Counter::DroppedByFault,
            _ => Counter::DroppedNoRoute,
        };
        if let (Source::Hca(id), false) = (from, packet.route.is_multicast()) {
            self.hcas[id.node].resources.add(id.port, counter, packets);
        }
        let lost = LostPacket {
            from,
            qpn,
            packet,
            at,
            loss,
        };
        hooks.packet_lost(self, &lost);
        None
    }
}
