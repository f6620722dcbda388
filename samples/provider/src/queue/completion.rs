// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The consumer's side of a completion queue.

use crate::{
    error::{Result, EIO},
    raw::ring::{SharedRing, Words},
};
use ferro_abi::{
    completion::{Completion, CompletionStatus},
    ring::Word,
};
use std::sync::atomic::{fence, Ordering};
use zerocopy::{FromBytes, IntoBytes};

pub struct CompletionQueue {
    ring: SharedRing,
    taken: u32,
}

impl CompletionQueue {
    pub fn new(ring: SharedRing) -> Self {
        Self { ring, taken: 0 }
    }

    /// Passes up to `limit` completions to `deliver`, with their positions, and returns how many.
    #[inline(always)]
    pub fn take(&mut self, limit: u32, mut deliver: impl FnMut(usize, &Completion)) -> Result<u32> {
        let count = self.waiting()?.min(limit);
        if count > 0 {
            for position in 0..count {
                deliver(position as usize, &self.read(position));
            }
            self.advance(count);
        } else if self.ring.words.get(Word::Failed).load(Ordering::Acquire) != 0 {
            return self.after_failure();
        }
        Ok(count)
    }

    /// A dead device's last completion may have been written since the first look, and comes first.
    #[cold]
    fn after_failure(&self) -> Result<u32> {
        let failed = format_args!("the device has failed or has been removed");
        match self.waiting()? {
            0 => Err(EIO.because(failed)),
            _ => Ok(0),
        }
    }

    /// Removes the completions of an object that can have no more. The others keep their order.
    /// Returns how many of those removed had succeeded.
    pub fn purge(&mut self, is_stale: impl Fn(&Completion) -> bool) -> u32 {
        // The device may be adding entries, so the survivors close up towards the newest.
        let (mut removed, mut successes) = (0, 0);
        for position in (0..self.waiting().unwrap_or(0)).rev() {
            let completion = self.read(position);
            if is_stale(&completion) {
                removed += 1;
                successes += u32::from(completion.status == CompletionStatus::Success as u8);
            } else if removed > 0 {
                let place = self.ring.entry(self.taken.wrapping_add(position + removed));
                // Every slot of a completion ring holds a completion.
                let _ = completion.write_to_prefix(place);
            }
        }
        self.advance(removed);
        successes
    }

    /// Marks a new ring with an index that this queue cannot have. Returns a test of whether the
    /// device has since moved there, which overwrites the mark.
    pub fn watch_move(&self, new: &SharedRing) -> impl Fn(&SharedRing) -> bool {
        let mark = self.taken.wrapping_sub(1);
        (new.words.get(Word::DeviceIndex)).store(mark, Ordering::Relaxed);
        move |new| new.words.get(Word::DeviceIndex).load(Ordering::Acquire) != mark
    }

    /// Follows the device to a ring into which it has copied this one.
    pub fn move_to(&mut self, ring: SharedRing) {
        self.ring = ring;
    }

    #[inline(always)]
    fn waiting(&self) -> Result<u32> {
        // Acquire: the index before the entries that it announces.
        let written = self
            .ring
            .words
            .get(Word::DeviceIndex)
            .load(Ordering::Acquire);
        self.ring.geometry().used(written, self.taken).ok_or(EIO)
    }

    #[inline(always)]
    fn read(&mut self, position: u32) -> Completion {
        let entry = self.ring.entry(self.taken.wrapping_add(position));
        Completion::read_from_prefix(entry).map_or_else(|_| Completion::default(), |read| read.0)
    }

    #[inline(always)]
    fn advance(&mut self, count: u32) {
        self.taken = self.taken.wrapping_add(count);
        // Release: we have read the entries before the device may overwrite them.
        let index = self.ring.words.get(Word::SoftwareIndex);
        index.store(self.taken, Ordering::Release);
    }
}

/// Asks for an event. The exclusive borrow stands for a lock that makes the increment atomic.
#[inline(always)]
pub fn arm(words: &mut Words, solicited_only: bool) {
    let word = words.get(match solicited_only {
        true => Word::ArmSolicited,
        false => Word::ArmAny,
    });
    word.store(
        word.load(Ordering::Relaxed).wrapping_add(1),
        Ordering::Relaxed,
    );
    // The request before the next poll: either the device sees the one or the poll sees its entry.
    fence(Ordering::SeqCst);
}
