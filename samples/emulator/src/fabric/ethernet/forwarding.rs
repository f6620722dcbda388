// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A frame's way through the Ethernet switch.
//!
//! A RoCE packet for a GID that an HCA holds goes to that HCA, and all else to the netdev. Between
//! two HCAs it is never encoded, so a transfer is one copy, as on InfiniBand.

use super::{egress::Origin, links::Direction, ports_in, UPLINK};
use crate::{
    fabric::{transit::Transit, PortId, Source, Subnet},
    hca::Payload,
    hooks::Hooks,
};
use ferro_abi::counters::Counter;
use ferro_ib::{
    management::PortCounter,
    wire::{
        ethernet::{is_group_mac, EthernetFrame, Mac},
        roce::RoceFrame,
        DecodeError, Route,
    },
};

impl Subnet {
    /// Forwards a frame that has come from a netdev or from the uplink.
    pub(super) fn switch_frame(&mut self, ingress: u8, bytes: &[u8], hooks: &mut dyn Hooks) {
        let Some(frame) = EthernetFrame::parse(bytes).filter(|frame| self.admits(ingress, frame))
        else {
            return;
        };
        hooks.frame_received(bytes, self.now);
        self.ethernet.learn(ingress, frame.source);
        let mut ports = self.egress_ports(frame.destination) & !(1 << ingress);
        if ports & (1 << UPLINK) != 0 && self.ethernet.is_private(&frame) {
            ports &= !(1 << UPLINK);
        }
        if let Some(roce) = RoceFrame::recognize(&frame) {
            let of_hcas = self.taken_by_hcas(ports, &roce.route);
            ports &= !of_hcas;
            if of_hcas != 0 {
                self.decode(ingress, &roce, of_hcas, hooks);
            }
        }
        let origin = match ingress {
            UPLINK => Origin::Uplink,
            _ => Origin::Local,
        };
        if origin == Origin::Local || self.ethernet.police(frame.destination, ports, self.now) {
            for port in ports_in(ports) {
                if !self.is_frame_queued(port, Direction::FromSwitch, bytes) {
                    self.ethernet.queues[usize::from(port)].push_frame(origin, bytes);
                }
            }
        }
    }

    /// Offers a port's frames to `write`, each after its length, until that takes no more bytes.
    pub fn drain_frames(&mut self, port: u8, write: impl FnMut(&[u8]) -> usize) {
        self.ethernet.queues[usize::from(port)].drain(self.now, write);
        self.resume_senders();
    }

    /// The port of the switch that a guest's MAC is at.
    #[inline]
    pub fn port_with_mac(&self, mac: Mac) -> Option<PortId> {
        let learned = || Some(self.hca_port_at(*self.ethernet.learned.get(&mac)?));
        self.hca_port_with_mac(mac).or_else(learned)
    }

    /// Wakes the QPs that wait for a port which no longer pauses them.
    pub(in crate::fabric) fn resume_senders(&mut self) {
        for port in ports_in(self.ethernet.paused) {
            if !self.ethernet.queues[usize::from(port)].pauses_senders(self.now) {
                self.ethernet.paused &= !(1 << port);
                self.hcas.iter_mut().for_each(|hca| hca.qps.unblock());
            }
        }
    }

    /// Forwards a packet that an HCA has sent.
    pub(super) fn forward_roce(
        &mut self,
        from: PortId,
        transit: &mut Transit<'_>,
        hooks: &mut dyn Hooks,
    ) {
        let (ingress, packet) = (self.switch_port_to(from), transit.packet);
        let Some(ethernet) = packet.route.ethernet else {
            return;
        };
        let packets = packet.header.packets;
        let mut ports = self.egress_ports(ethernet.destination);
        if ethernet.destination == ethernet.source {
            // A local address may be that of the HCA's other port.
            let own = self.ports().filter(|id| id.node == from.node);
            let mut own = own.map(|id| 1 << self.switch_port_to(id));
            ports = own
                .find(|&port| self.taken_by_hcas(port, &packet.route) != 0)
                .unwrap_or(ports);
        } else if self.is_unplugged(from) {
            return self.hcas[from.node].resources.add(
                from.port,
                Counter::DroppedLinkDown,
                packets,
            );
        } else if ports != 1 << ingress {
            self.port_mut(from).counters.sent(transit.traffic);
        }
        let of_hcas = self.taken_by_hcas(ports, &packet.route);
        self.deliver(ingress, of_hcas, transit, hooks);
        let (mut is_forwarded, mut queued_at) = (of_hcas != 0, 0);
        for port in ports_in(ports & !of_hcas & !(1 << ingress)) {
            is_forwarded |= self.is_queued_for(port, ingress, transit, hooks)
                || self.leave_emulator(port, transit);
            queued_at |= u64::from(self.ethernet.queues[usize::from(port)].is_attached) << port;
        }
        if let Some(qpn) = transit.qpn {
            self.hcas[from.node].qps.set_egress_ports(qpn, queued_at);
        }
        if !is_forwarded {
            self.hcas[from.node]
                .resources
                .add(from.port, Counter::DroppedNoRoute, packets);
        }
    }

    /// Encodes a packet for a netdev or the uplink. False if any of it is dropped.
    pub(super) fn leave_emulator(&mut self, port: u8, transit: &Transit<'_>) -> bool {
        let queue = &mut self.ethernet.queues[usize::from(port)];
        let is_queued = queue.push_packet(transit.packet, transit.payload);
        self.ethernet.paused |= u64::from(queue.pauses_senders(self.now)) << port;
        is_queued
    }

    /// Forwards a packet that [`Self::switch_frame`] has decoded.
    pub(in crate::fabric) fn forward_decoded(
        &mut self,
        ingress: u8,
        transit: &mut Transit<'_>,
        hooks: &mut dyn Hooks,
    ) {
        let route = &transit.packet.route;
        let destination = route.ethernet.map(|ethernet| ethernet.destination);
        let ports = destination.map_or(0, |mac| self.egress_ports(mac)) & !(1 << ingress);
        self.deliver(ingress, self.taken_by_hcas(ports, route), transit, hooks);
    }

    fn admits(&mut self, ingress: u8, frame: &EthernetFrame<'_>) -> bool {
        if ingress == UPLINK && self.hca_port_with_mac(frame.source).is_some() {
            self.ethernet.duplicate_mac = Some(frame.source);
            return false;
        }
        let has_bad_source = is_group_mac(frame.source) || frame.source == frame.destination;
        let is_private = ingress == UPLINK && self.ethernet.is_private(frame);
        self.is_plugged(ingress) && !has_bad_source && !is_private
    }

    fn decode(&mut self, ingress: u8, roce: &RoceFrame<'_>, ports: u64, hooks: &mut dyn Hooks) {
        let (counter, detail) = match roce.decode() {
            Ok((packet, payload)) => {
                let from = Source::Ethernet { port: ingress };
                return self.send(from, None, &packet, Payload::Bytes(payload), hooks);
            }
            Err(DecodeError::BadIcrc) => (Counter::DroppedBadCrc, PortCounter::LocalPhysicalErrors),
            Err(_) => (Counter::DroppedMalformed, PortCounter::MalformedPackets),
        };
        for port in ports_in(ports) {
            let PortId { node, port } = self.hca_port_at(port);
            self.hcas[node].resources.add(port, counter, 1);
            self.hcas[node].port_mut(port).counters.add(detail, 1);
        }
    }

    #[inline]
    fn deliver(
        &mut self,
        ingress: u8,
        ports: u64,
        transit: &mut Transit<'_>,
        hooks: &mut dyn Hooks,
    ) {
        for port in ports_in(ports) {
            let id = self.hca_port_at(port);
            if port == ingress {
                self.receive(id, transit, hooks);
            } else if !self.is_queued_for(port, ingress, transit, hooks) {
                self.reach_hca(id, transit, hooks);
            }
        }
    }

    #[inline]
    pub(super) fn reach_hca(&mut self, id: PortId, transit: &Transit<'_>, hooks: &mut dyn Hooks) {
        self.port_mut(id).counters.received(transit.traffic);
        self.receive(id, transit, hooks);
    }

    #[inline]
    fn hca_port_with_mac(&self, mac: Mac) -> Option<PortId> {
        self.hcas.iter().enumerate().find_map(|(node, hca)| {
            let ports = (1..).map_while(|port| Some((port, hca.ethernet_port(port)?)));
            let mut owners = ports.filter(|(_, own)| own.has_mac(mac));
            owners.next().map(|(port, _)| PortId { node, port })
        })
    }

    /// The ports that a frame for this MAC goes to, a bit each.
    #[inline]
    pub(super) fn egress_ports(&self, mac: Mac) -> u64 {
        let if_plugged = |port: u8| u64::from(self.is_plugged(port)) << port;
        if is_group_mac(mac) {
            return (0..=self.cables.len() as u8).map(if_plugged).sum();
        }
        if_plugged(
            self.port_with_mac(mac)
                .map_or(UPLINK, |id| self.switch_port_to(id)),
        )
    }

    /// Those of the ports where the HCA takes the packet.
    #[inline]
    pub(super) fn taken_by_hcas(&self, ports: u64, route: &Route) -> u64 {
        let takes = |&port: &u8| {
            let PortId { node, port } = self.hca_port_at(port);
            (self.hcas[node].ethernet_port(port)).is_some_and(|own| own.entry_for(route).is_some())
        };
        ports_in(ports & !(1 << UPLINK))
            .filter(takes)
            .map(|port| 1 << port)
            .sum()
    }
}
