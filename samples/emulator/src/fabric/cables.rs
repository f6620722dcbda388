// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Carrying packets over the links and through the switch, and keeping each link's ends in step.

use super::{Damage, Fabric, Frame, Link, Source};
use crate::{
    hca::Payload,
    management::{due_trap, Outgoing, Tally},
    wire::{is_multicast_lid, Packet},
    Nanos,
};
use ferro_abi::counters::Counter;

impl Fabric {
    /// Takes a packet from where it is sent to wherever it is going.
    pub(super) fn carry(&mut self, from: Source, packet: &Packet, payload: Payload<'_>) {
        match from {
            Source::Adapter(link) => self.leave_adapter(link, packet, payload),
            Source::Switch { port: 0 } => _ = self.relay(0, packet, payload),
            Source::Switch { port } => _ = self.leave_switch(port, packet, payload),
        }
    }

    fn leave_adapter(&mut self, link: Link, packet: &Packet, payload: Payload<'_>) {
        let lid = packet.route.destination_lid;
        let is_own = self.hcas[link.node].managed(link.port).has_lid(lid);
        if is_own || is_multicast_lid(lid) {
            self.arrive(link, packet, payload);
        }
        if is_own {
            return;
        }
        self.hcas[link.node].managed(link.port).traffic.sent(packet);
        let ingress = self.switch.port_of(link);
        let port = &mut self.switch.ports[usize::from(ingress)];
        let taken = port.can_receive(packet);
        if taken {
            port.traffic.received(packet);
        }
        let went_on = taken && self.relay(ingress, packet, payload);
        if !went_on && !is_multicast_lid(lid) {
            self.hcas[link.node].count(link.port, Counter::DroppedNoRoute, packet);
        }
    }

    /// Forwards a packet by its LID, and says whether it went anywhere.
    fn relay(&mut self, ingress: u8, packet: &Packet, payload: Payload<'_>) -> bool {
        let (mut ports, mut went) = (self.switch.forward(ingress, packet), false);
        while ports != 0 {
            went |= match ports.trailing_zeros() as u8 {
                0 => self.enter_switch(ingress, packet, payload),
                egress => self.leave_switch(egress, packet, payload),
            };
            ports &= ports - 1;
        }
        went
    }

    fn enter_switch(&mut self, ingress: u8, packet: &Packet, payload: Payload<'_>) -> bool {
        if matches!(payload, Payload::Corrupt) {
            let port = &mut self.switch.ports[usize::from(ingress)];
            port.traffic.add(Tally::ReceiveErrors, 1);
            return true;
        }
        let Some(mad) = payload.to_mad(packet) else {
            return false;
        };
        let next = self.switch.receive(ingress, packet, mad, self.now);
        self.switch_outbox.extend(next);
        true
    }

    fn leave_switch(&mut self, egress: u8, packet: &Packet, payload: Payload<'_>) -> bool {
        let Some(port) = self.switch.ports.get_mut(usize::from(egress)) else {
            return false;
        };
        if !port.can_send(packet) || !port.fits_mtu(packet) {
            port.traffic
                .add(Tally::Discards, packet.header.packets.into());
            return false;
        }
        port.traffic.sent(packet);
        let link = self.switch.link_at(egress);
        self.hcas[link.node]
            .managed(link.port)
            .traffic
            .received(packet);
        self.arrive(link, packet, payload);
        true
    }

    fn arrive(&mut self, at: Link, packet: &Packet, payload: Payload<'_>) {
        let members = self.hcas[at.node].receive(at.port, packet, payload);
        self.multicast_copies = self.multicast_copies.saturating_add(members);
        self.enqueue_woken(at.node);
    }

    /// Sends what the agents have to say, and lets the links and software follow what they did.
    /// A response leaves before the link that its request disabled goes down.
    pub(super) fn manage(&mut self) {
        loop {
            while let Some((from, Outgoing { packet, mad, .. })) = self.next_datagram() {
                match &mut self.medium {
                    None => self.carry(from, &packet, Payload::Bytes(&mad.0)),
                    Some(medium) => medium.accept(
                        Frame {
                            from,
                            packet,
                            payload: mad.0.to_vec(),
                            sender: None,
                            damage: Damage::None,
                        },
                        self.now,
                    ),
                }
                self.release_frames();
            }
            if !self.train_links() {
                return;
            }
        }
    }

    fn next_datagram(&mut self) -> Option<(Source, Outgoing)> {
        let own = self.switch_outbox.pop_front();
        if let Some(outgoing) = own.or_else(|| due_trap(&mut self.switch, 0, self.now)) {
            return Some((
                Source::Switch {
                    port: outgoing.port,
                },
                outgoing,
            ));
        }
        self.hcas.iter_mut().enumerate().find_map(|(node, hca)| {
            let outgoing = hca.next_datagram()?;
            Some((
                Source::Adapter(Link {
                    node,
                    port: outgoing.port,
                }),
                outgoing,
            ))
        })
    }

    /// A link is up while both of its ends want it. Says whether any link changed.
    fn train_links(&mut self) -> bool {
        let mut changed = false;
        for number in 1..self.switch.ports.len() as u8 {
            let link = self.switch.link_at(number);
            let (hca, far) = (
                &mut self.hcas[link.node],
                &mut self.switch.ports[usize::from(number)],
            );
            let can_train = hca.is_running() && self.lab.cut & (1 << number) == 0;
            let near = hca.managed(link.port);
            let retraining = near.take_retraining() | far.take_retraining();
            let up = can_train && near.is_enabled() && far.is_enabled() && !retraining;
            changed |= near.set_link(up) || retraining;
            self.switch.set_link(number, up);
            hca.report_changes(link.port);
        }
        changed
    }

    /// When an agent next repeats a trap.
    pub(super) fn next_trap(&self) -> Option<Nanos> {
        let adapters = self.hcas.iter().filter_map(|hca| hca.next_trap());
        adapters.chain(self.switch.ports[0].traps.next_due()).min()
    }
}
