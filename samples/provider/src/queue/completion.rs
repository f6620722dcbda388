// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The consumer side of a CQ.

use crate::{
    error::{Result, EIO},
    raw::ring::{ControlWords, SharedRing},
};
use ferro_abi::{
    completion::{Completion, CompletionStatus},
    ring::Word,
};
use std::sync::atomic::{fence, Ordering};
use zerocopy::{FromBytes, IntoBytes};

pub struct CompletionQueue {
    ring: SharedRing,
    /// The consumer index. The device's index is the producer index.
    consumer: u32,
}

impl CompletionQueue {
    pub fn new(ring: SharedRing) -> Self {
        Self { ring, consumer: 0 }
    }

    /// Passes up to `limit` CQEs to `deliver`, each with its position, and returns how many.
    #[inline(always)]
    pub fn poll(&mut self, limit: u32, mut deliver: impl FnMut(usize, &Completion)) -> Result<u32> {
        let count = self.available()?.min(limit);
        if count > 0 {
            for position in 0..count {
                deliver(position as usize, &self.read(position));
            }
            self.advance(count);
        } else if self.ring.word(Word::Failed).load(Ordering::Acquire) != 0 {
            return self.after_failure();
        }
        Ok(count)
    }

    /// Fails only if the CQ is still empty: the device may have written a last CQE since we looked.
    #[cold]
    fn after_failure(&self) -> Result<u32> {
        let failed = format_args!("the device has failed or has been removed");
        match self.available()? {
            0 => Err(EIO.because(failed)),
            _ => Ok(0),
        }
    }

    /// Removes the CQEs of a QP or SRQ that was reset or destroyed, keeping the others in order.
    /// Returns how many of the removed CQEs were successful.
    pub fn purge(&mut self, is_stale: impl Fn(&Completion) -> bool) -> u32 {
        // The device may be appending, so compact towards the producer index.
        let (mut removed, mut successes) = (0, 0);
        for position in (0..self.available().unwrap_or(0)).rev() {
            let cqe = self.read(position);
            if is_stale(&cqe) {
                removed += 1;
                successes += u32::from(cqe.status == CompletionStatus::Success as u8);
            } else if removed > 0 {
                let place = self
                    .ring
                    .entry(self.consumer.wrapping_add(position + removed));
                // This cannot fail: a slot is the size of a CQE.
                let _ = cqe.write_to_prefix(place);
            }
        }
        self.advance(removed);
        successes
    }

    /// Stores an impossible producer index in the ring for a resize. The returned closure tells
    /// whether the device has switched to that ring, which overwrites the mark.
    pub fn mark_for_resize(&self, new: &SharedRing) -> impl Fn(&SharedRing) -> bool {
        let mark = self.consumer.wrapping_sub(1);
        (new.word(Word::DeviceIndex)).store(mark, Ordering::Relaxed);
        move |new| new.word(Word::DeviceIndex).load(Ordering::Acquire) != mark
    }

    /// Switches to the ring into which the device has copied this one's CQEs.
    pub fn switch_ring(&mut self, ring: SharedRing) {
        self.ring = ring;
    }

    #[inline(always)]
    fn available(&self) -> Result<u32> {
        // Acquire: read the producer index before the CQEs that it covers.
        let producer = self.ring.word(Word::DeviceIndex).load(Ordering::Acquire);
        self.ring
            .geometry()
            .used(producer, self.consumer)
            .ok_or(EIO)
    }

    #[inline(always)]
    fn read(&mut self, position: u32) -> Completion {
        let entry = self.ring.entry(self.consumer.wrapping_add(position));
        Completion::read_from_prefix(entry).map_or_else(|_| Completion::default(), |read| read.0)
    }

    #[inline(always)]
    fn advance(&mut self, count: u32) {
        self.consumer = self.consumer.wrapping_add(count);
        // Release: finish reading the CQEs before the device may reuse their slots.
        let index = self.ring.word(Word::SoftwareIndex);
        index.store(self.consumer, Ordering::Release);
    }
}

/// Arms the CQ. The caller's lock, shown by `&mut`, makes the increment atomic.
#[inline(always)]
pub fn arm(words: &mut ControlWords, solicited_only: bool) {
    let word = words.get(match solicited_only {
        true => Word::ArmSolicited,
        false => Word::ArmAny,
    });
    word.store(
        word.load(Ordering::Relaxed).wrapping_add(1),
        Ordering::Relaxed,
    );
    // Order arming before the next poll, so that a new CQE either raises an event or is polled.
    fence(Ordering::SeqCst);
}
