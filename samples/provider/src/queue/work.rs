// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The producer's side of a work queue, and receive entries.

use crate::{
    error::{Result, EINVAL, ENOMEM},
    raw::ring::SharedRing,
};
use ferro_abi::{
    ring::{Ring, Word},
    work::{ReceiveHeader, Sge},
    Layout,
};
use std::sync::atomic::{fence, Ordering};
use zerocopy::IntoBytes;

pub struct WorkQueue {
    ring: SharedRing,
    /// Entries written, whether or not the device has been told.
    written: u32,
    published: u32,
    /// The device's index when last read. Its cache line is fetched only when the ring looks full.
    released: u32,
}

impl WorkQueue {
    pub fn new(ring: SharedRing) -> Self {
        Self {
            ring,
            written: 0,
            published: 0,
            released: 0,
        }
    }

    #[inline(always)]
    pub fn geometry(&self) -> Ring {
        self.ring.geometry()
    }

    /// Makes sure that the next entry is free.
    #[inline(always)]
    pub fn reserve(&mut self) -> Result {
        if self.geometry().has_room(self.written, self.released) {
            return Ok(());
        }
        // Acquire: the device has read an entry before we overwrite it.
        self.released = self
            .ring
            .words
            .get(Word::DeviceIndex)
            .load(Ordering::Acquire);
        require!(
            self.geometry().has_room(self.written, self.released),
            ENOMEM,
            "the queue is full, with {} requests that have not completed",
            self.geometry().depth()
        );
        Ok(())
    }

    /// The part of the reserved entry that follows a `Header`.
    #[inline(always)]
    pub fn body<Header>(&mut self) -> &mut [u8] {
        let entry = self.ring.entry(self.written);
        entry.get_mut(size_of::<Header>()..).unwrap_or_default()
    }

    /// Puts SGEs after the `Header` of the reserved entry, and returns their count.
    #[inline(always)]
    pub fn write_sges<Header>(&mut self, sges: &[Sge], limit: u32) -> Result<u16> {
        let body = self.body::<Header>();
        let fits = match sges {
            // A copy of fixed size needs no call.
            [only] => only.write_to_prefix(body).is_ok(),
            _ => sges.len() <= limit as usize && sges.write_to_prefix(body).is_ok(),
        };
        require!(
            fits,
            EINVAL,
            "num_sge is {}, but the queue was created for {limit}",
            sges.len()
        );
        Ok(sges.len() as u16)
    }

    /// Finishes the reserved entry.
    #[inline(always)]
    pub fn push(&mut self, header: &impl Layout) -> Result {
        let entry = self.ring.entry(self.written);
        header.write_to_prefix(entry).map_err(|_| EINVAL)?;
        self.written = self.written.wrapping_add(1);
        Ok(())
    }

    #[inline(always)]
    pub fn push_receive(&mut self, id: u64, sges: &[Sge]) -> Result {
        self.reserve()?;
        let sges = self.write_sges::<ReceiveHeader>(sges, self.geometry().receive_sges())?;
        self.push(&ReceiveHeader {
            id,
            sges,
            ..Default::default()
        })
    }

    /// Hands the new entries to the device, and says whether there were any.
    #[inline(always)]
    pub fn publish(&mut self) -> bool {
        if self.written == self.published {
            return false;
        }
        self.published = self.written;
        // Release: the entries before the index.
        let index = self.ring.words.get(Word::SoftwareIndex);
        index.store(self.written, Ordering::Release);
        true
    }

    /// Publishes, and calls `ring` unless the device is sure to look anyway.
    #[inline(always)]
    pub fn submit(&mut self, ring: impl FnOnce()) {
        if !self.publish() {
            return;
        }
        // The index before the device's word: either it sees the one or we see the other cleared.
        fence(Ordering::SeqCst);
        if self
            .ring
            .words
            .get(Word::DoorbellOff)
            .load(Ordering::Relaxed)
            == 0
        {
            ring();
        }
    }

    /// Forgets the entries that have not been published.
    pub fn discard(&mut self) {
        self.written = self.published;
    }

    /// Starts over, after the device has done so.
    pub fn reset(&mut self) {
        (self.written, self.published, self.released) = (0, 0, 0);
        let index = self.ring.words.get(Word::SoftwareIndex);
        index.store(0, Ordering::Release);
    }

    /// Follows the device to a ring into which it has copied this one.
    pub fn move_to(&mut self, ring: SharedRing) {
        self.ring = ring;
        // A stale value could be further behind than a smaller ring is deep.
        self.released = self
            .ring
            .words
            .get(Word::DeviceIndex)
            .load(Ordering::Acquire);
    }
}
