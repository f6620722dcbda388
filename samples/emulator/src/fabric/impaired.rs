// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The medium that gives each packet the fate that the rules choose.

use super::{Damage, Frame, Medium, Source};
use crate::{
    faults::{Action, Occasion, PacketAction, Party, SharedInjector, Site},
    wire::{mad::GSI_QPN, Psn, Service},
    Nanos,
};
use std::collections::{BTreeMap, HashMap};

/// Past this many waiting packets, the earliest go on before their time.
const MAX_WAITING: usize = 1 << 16;

/// When a frame is due, and its place among those that are due together.
type Slot = (Nanos, u64);

pub(super) struct Impaired {
    injector: SharedInjector,
    waiting: BTreeMap<Slot, Frame>,
    /// Each sender's packet that waits to be overtaken.
    yielding: HashMap<Party, Slot>,
    serial: u64,
}

impl Impaired {
    pub fn new(injector: SharedInjector) -> Self {
        Self {
            injector,
            waiting: BTreeMap::new(),
            yielding: HashMap::new(),
            serial: 0,
        }
    }

    fn occasion(&self, frame: &Frame) -> Occasion {
        let (header, qp) = (
            &frame.packet.header,
            frame.sender.map(|sender| sender.facts),
        );
        let (node, port) = node_and_port(frame).unzip();
        let is_response = header.body.is_response();
        let first = frame
            .sender
            .map_or(Psn::default(), |sender| sender.first_psn);
        let psn = Psn::new(header.psn.since(first).into());
        let is_mad = header.service == Service::Ud && header.destination_qpn <= GSI_QPN;
        let site = Site::Packet {
            place: (self.injector.borrow_mut()).place(party_of(frame), is_response, psn),
            is_response,
            has_payload: !frame.payload.is_empty(),
            class: frame.payload.get(1).copied().filter(|_| is_mad),
        };
        Occasion {
            site,
            node,
            port,
            qp,
            operation: Some(crate::faults::body_operation(header.body)),
        }
    }

    fn hold(&mut self, frame: Frame, until: Nanos) -> Slot {
        self.serial += 1;
        self.waiting.insert((until, self.serial), frame);
        (until, self.serial)
    }
}

fn node_and_port(frame: &Frame) -> Option<(usize, u8)> {
    match frame.from {
        Source::Adapter(link) => Some((link.node, link.port)),
        Source::Switch { .. } => None,
    }
}

fn party_of(frame: &Frame) -> Party {
    let (node, _) = node_and_port(frame).unzip();
    (node, frame.sender.map(|sender| sender.facts.qpn))
}

impl Medium for Impaired {
    fn accept(&mut self, mut frame: Frame, now: Nanos) {
        if self.injector.borrow().is_idle() {
            self.hold(frame, now);
            return;
        }
        let occasion = self.occasion(&frame);
        let (mut due, mut patience, mut copies) = (now, None, 0);
        for (action, draw) in self.injector.borrow_mut().decide(&occasion) {
            match action {
                Action::Packet(PacketAction::Drop) => frame.damage = Damage::Lost,
                Action::Packet(PacketAction::Duplicate) => copies += 1,
                Action::Packet(PacketAction::Delay(time)) => due += time,
                Action::Packet(PacketAction::Reorder(time)) => patience = Some(time),
                Action::Packet(PacketAction::Corrupt) if frame.damage != Damage::Lost => {
                    frame.damage = Damage::Flipped(draw);
                }
                Action::Packet(PacketAction::CorruptSilently) => {
                    let byte = (draw / 8) as usize % frame.payload.len();
                    frame.payload[byte] ^= 1 << (draw % 8);
                }
                _ => {}
            }
        }
        // What is lost is not there to be repeated, held up or overtaken.
        if frame.damage == Damage::Lost {
            self.hold(frame, now);
            return;
        }
        let party = party_of(&frame);
        let overtaken = (self.yielding.remove(&party)).and_then(|slot| self.waiting.remove(&slot));
        // A packet that overtakes does not wait for another, or the two would keep their order.
        let patience = patience.filter(|_| overtaken.is_none());
        due += patience.unwrap_or(0);
        for _ in 0..copies {
            self.hold(frame.clone(), due);
        }
        let slot = self.hold(frame, due);
        if let Some(overtaken) = overtaken {
            self.hold(overtaken, due);
        } else if patience.is_some() {
            self.yielding.insert(party, slot);
        }
    }

    fn release(&mut self, now: Nanos) -> Option<Frame> {
        let is_full = self.waiting.len() > MAX_WAITING;
        let due = (self.waiting.first_entry()).filter(|entry| is_full || entry.key().0 <= now)?;
        let (slot, frame) = due.remove_entry();
        // Its QP may never send again.
        if self.yielding.get(&party_of(&frame)) == Some(&slot) {
            self.yielding.remove(&party_of(&frame));
        }
        Some(frame)
    }

    fn next_release(&self) -> Option<Nanos> {
        self.waiting.keys().next().map(|slot| slot.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        faults::{Fault, Shape},
        wire::{
            mad::{class, Mad},
            Route,
        },
    };

    #[test]
    fn a_packet_that_nothing_overtakes_leaves_no_trace() {
        let injector = SharedInjector::default();
        let rule = Fault::parse("reorder class=any", Shape { nodes: 1, ports: 1 });
        injector.borrow_mut().add(rule.unwrap());
        let mad = Mad::request(class::LID_ROUTED, 1, 0);
        let frame = Frame {
            from: Source::Switch { port: 1 },
            packet: mad.packet(Route::of_smp(2, 1), 0),
            payload: mad.0.into(),
            sender: None,
            damage: Damage::None,
        };

        let mut medium = Impaired::new(injector);
        medium.accept(frame, 0);
        assert!(medium.release(0).is_none() && medium.yielding.len() == 1);
        assert!(medium.release(medium.next_release().unwrap()).is_some());
        assert!(medium.waiting.is_empty() && medium.yielding.is_empty());
    }
}
