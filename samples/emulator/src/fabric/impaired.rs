// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The medium that gives each packet the fate that the rules choose.

use super::{Damage, Frame, Medium, Source};
use crate::{
    faults::{Action, Fate, Occasion, SharedInjector, Site},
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
    /// By node and QP, the packet that waits to be overtaken.
    yielding: HashMap<(Option<usize>, Option<u32>), Slot>,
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
        let (node, port) = match frame.from {
            Source::Adapter(link) => (Some(link.node), Some(link.port)),
            Source::Switch { .. } => (None, None),
        };
        let is_response = header.body.is_response();
        let first = frame
            .sender
            .map_or(Psn::default(), |sender| sender.first_psn);
        let psn = Psn::new(header.psn.since(first).into());
        let is_mad = header.service == Service::Ud && header.destination_qpn <= GSI_QPN;
        let site = Site::Packet {
            place: (self.injector.borrow_mut()).place(
                (node, qp.map(|qp| qp.qpn)),
                is_response,
                psn,
            ),
            is_response,
            has_payload: !frame.payload.is_empty(),
            class: frame.payload.get(1).copied().filter(|_| is_mad),
        };
        Occasion {
            site,
            node,
            port,
            qp,
            operation: Some(header.body.into()),
        }
    }

    fn hold(&mut self, frame: Frame, until: Nanos) -> Slot {
        self.serial += 1;
        self.waiting.insert((until, self.serial), frame);
        (until, self.serial)
    }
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
                Action::Packet(Fate::Drop) => frame.damage = Damage::Lost,
                Action::Packet(Fate::Duplicate) => copies += 1,
                Action::Packet(Fate::Delay(time)) => due += time,
                Action::Packet(Fate::Reorder(time)) => patience = Some(time),
                Action::Packet(Fate::Corrupt) if frame.damage != Damage::Lost => {
                    frame.damage = Damage::Flipped(draw);
                }
                Action::Packet(Fate::CorruptSilently) => {
                    let byte = (draw / 8) as usize % frame.payload.len();
                    frame.payload[byte] ^= 1 << (draw % 8);
                }
                _ => {}
            }
        }
        let party = (occasion.node, occasion.qp.map(|qp| qp.qpn));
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
        Some(due.remove())
    }

    fn next_release(&self) -> Option<Nanos> {
        self.waiting.keys().next().map(|slot| slot.0)
    }
}
