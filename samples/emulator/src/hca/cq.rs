// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Completion queues.

use super::{
    events::Events,
    ring::{BadRing, DeviceRing},
};
use ferro_abi::{
    command::{CqFlags, CreateCq, ModerateCq, Status},
    completion::{Completion, CompletionStatus},
    event::EventKind,
    ring::Word,
};
use ferro_ib::Nanos;
use std::sync::atomic::{fence, Ordering};

#[derive(Debug)]
pub(super) struct Cq {
    pub cookie: u64,
    ring: DeviceRing,
    event_queue: u32,
    timestamps: bool,
    /// The two arming words at the last completion event. Software arms the CQ by changing one.
    disarmed: (u32, u32),
    failed: bool,
    /// The count and the period of its moderation.
    moderation: (u16, Nanos),
    held: Option<HeldEvent>,
}

/// A completion event that moderation holds back.
#[derive(Clone, Copy, Debug)]
struct HeldEvent {
    until: Nanos,
    entries: u32,
}

impl Cq {
    pub fn new(request: &CreateCq, ring: DeviceRing) -> Self {
        Self {
            cookie: request.cookie,
            ring,
            event_queue: request.event_queue,
            timestamps: request.flags.contains(CqFlags::TIMESTAMPS),
            disarmed: (0, 0),
            failed: false,
            moderation: (0, 0),
            held: None,
        }
    }

    pub fn has_failed(&self) -> bool {
        self.failed
    }

    /// The index of the next entry.
    pub fn index(&self) -> u32 {
        self.ring.index()
    }

    /// Whether software has polled every CQE before `end`.
    pub fn is_consumed_to(&self, end: u32) -> bool {
        (self.ring.unconsumed())
            .is_ok_and(|unconsumed| unconsumed <= self.index().wrapping_sub(end))
    }

    pub fn fail(&mut self, events: &mut Events) {
        if !std::mem::replace(&mut self.failed, true) {
            events.raise(self.cookie, EventKind::CqError);
        }
    }

    pub fn depth(&self) -> u32 {
        self.ring.geometry().depth()
    }

    pub fn resize(&mut self, ring: DeviceRing) -> Result<(), Status> {
        match self.failed {
            true => Err(Status::WrongState),
            false => self.ring.move_produced(ring),
        }
    }

    /// An event that is held back goes out at once, since its period may have become shorter.
    pub fn moderate(&mut self, request: &ModerateCq, events: &mut Events) {
        self.moderation = (request.count, Nanos::from(request.period) * 1000);
        self.expire(Nanos::MAX, events);
    }

    /// Raises the event that is held back, if its period has ended.
    pub fn expire(&mut self, now: Nanos, events: &mut Events) {
        if self.held.is_some_and(|held| held.until <= now) {
            // A ring that cannot be reached fails the CQ at its next CQE.
            self.notify(self.arming().unwrap_or(self.disarmed), events);
        }
    }

    /// Adds a CQE to a CQ that has not failed. An overrun fails the CQ permanently.
    ///
    /// If this begins a period of moderation, returns when [`Self::expire`] must be called.
    pub fn push(
        &mut self,
        mut entry: Completion,
        solicited: bool,
        now: Nanos,
        events: &mut Events,
    ) -> Option<Nanos> {
        if self.timestamps {
            entry.timestamp = now;
        }
        let Ok(words) = self.publish(&entry) else {
            self.fail(events);
            return None;
        };
        let is_error = entry.status != CompletionStatus::Success as u8;
        let is_armed =
            words.0 != self.disarmed.0 || ((solicited || is_error) && words.1 != self.disarmed.1);
        if !is_armed && self.held.is_none() {
            return None;
        }
        let (count, period) = self.moderation;
        let held = self.held.get_or_insert(HeldEvent {
            until: now + period,
            entries: 0,
        });
        held.entries += 1;
        if is_error || held.until <= now || held.entries == u32::from(count) {
            self.notify(words, events);
            return None;
        }
        (held.entries == 1).then_some(held.until)
    }

    /// Writes a CQE, and returns the arming words.
    fn publish(&mut self, entry: &Completion) -> Result<(u32, u32), BadRing> {
        if !self.ring.produce(entry)? {
            return Err(BadRing);
        }
        // Pairs with software's barrier: either its poll after arming sees the CQE, or these loads
        // see the arming.
        fence(Ordering::SeqCst);
        self.arming()
    }

    fn arming(&self) -> Result<(u32, u32), BadRing> {
        Ok((
            self.ring.load(Word::ArmAny)?,
            self.ring.load(Word::ArmSolicited)?,
        ))
    }

    fn notify(&mut self, words: (u32, u32), events: &mut Events) {
        (self.disarmed, self.held) = (words, None);
        events.raise_completion(self.event_queue, self.cookie);
    }
}
