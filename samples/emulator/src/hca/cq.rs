// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Completion queues.

use super::{
    events::Events,
    ring::{BadRing, DeviceRing},
};
use ferro_abi::{
    command::{CqFlags, CreateCq, Status},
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

    /// Adds a CQE to a CQ that has not failed. An overrun fails the CQ permanently.
    pub fn push(
        &mut self,
        mut entry: Completion,
        solicited: bool,
        now: Nanos,
        events: &mut Events,
    ) {
        if self.timestamps {
            entry.timestamp = now;
        }
        let urgent = solicited || entry.status != CompletionStatus::Success as u8;
        if self.publish(&entry, urgent, events).is_err() {
            self.fail(events);
        }
    }

    fn publish(
        &mut self,
        entry: &Completion,
        urgent: bool,
        events: &mut Events,
    ) -> Result<(), BadRing> {
        if !self.ring.produce(entry)? {
            return Err(BadRing);
        }
        // Pairs with software's barrier: either its poll after arming sees the CQE, or these loads
        // see the arming.
        fence(Ordering::SeqCst);
        let words = (
            self.ring.load(Word::ArmAny)?,
            self.ring.load(Word::ArmSolicited)?,
        );
        if words.0 != self.disarmed.0 || (urgent && words.1 != self.disarmed.1) {
            self.disarmed = words;
            events.raise_completion(self.event_queue, self.cookie);
        }
        Ok(())
    }
}
