// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The producer side of an SQ, RQ or SRQ, and receive WQEs.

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
    /// The producer index, including WQEs that the device cannot see yet.
    producer: u32,
    /// The producer index as last stored in the ring.
    published: u32,
    /// A copy of the device's consumer index, refreshed only when the ring looks full.
    consumer: u32,
}

impl WorkQueue {
    pub fn new(ring: SharedRing) -> Self {
        Self {
            ring,
            producer: 0,
            published: 0,
            consumer: 0,
        }
    }

    #[inline(always)]
    pub fn geometry(&self) -> Ring {
        self.ring.geometry()
    }

    /// Checks that the ring has room for another WQE.
    #[inline(always)]
    pub fn reserve(&mut self) -> Result {
        if self.geometry().has_room(self.producer, self.consumer) {
            return Ok(());
        }
        // Acquire: the device has finished reading a WQE before we overwrite it.
        self.consumer = self.ring.word(Word::DeviceIndex).load(Ordering::Acquire);
        require!(
            self.geometry().has_room(self.producer, self.consumer),
            ENOMEM,
            "the queue is full, with {} requests that have not completed",
            self.geometry().depth()
        );
        Ok(())
    }

    /// The part of the reserved WQE that follows its `Header`.
    #[inline(always)]
    pub fn body<Header>(&mut self) -> &mut [u8] {
        let entry = self.ring.entry(self.producer);
        entry.get_mut(size_of::<Header>()..).unwrap_or_default()
    }

    /// Writes SGEs after the `Header` of the reserved WQE, and returns their count.
    #[inline(always)]
    pub fn write_sges<Header>(&mut self, sges: &[Sge], limit: u32) -> Result<u16> {
        let body = self.body::<Header>();
        let fits = match sges {
            // The common case, with a fixed size that avoids a call to `memcpy`.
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

    /// Writes the header of the reserved WQE and advances the producer index.
    #[inline(always)]
    pub fn push(&mut self, header: &impl Layout) -> Result {
        let entry = self.ring.entry(self.producer);
        header.write_to_prefix(entry).map_err(|_| EINVAL)?;
        self.producer = self.producer.wrapping_add(1);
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

    /// Makes the new WQEs visible to the device, and returns whether there were any.
    #[inline(always)]
    pub fn publish(&mut self) -> bool {
        if self.producer == self.published {
            return false;
        }
        self.published = self.producer;
        // Release: write the WQEs before the producer index.
        let index = self.ring.word(Word::SoftwareIndex);
        index.store(self.producer, Ordering::Release);
        true
    }

    /// Publishes the new WQEs, and rings the doorbell unless the device has turned it off.
    #[inline(always)]
    pub fn submit(&mut self, ring_doorbell: impl FnOnce()) {
        if !self.publish() {
            return;
        }
        // Order the index store before the flag load: either the device sees the new index, or we
        // see that it has turned the doorbell back on.
        fence(Ordering::SeqCst);
        if self.ring.word(Word::DoorbellOff).load(Ordering::Relaxed) == 0 {
            ring_doorbell();
        }
    }

    /// Discards the WQEs that have not been published.
    pub fn discard(&mut self) {
        self.producer = self.published;
    }

    /// Zeroes the indices, as the device has done on the QP's transition to RESET.
    pub fn reset(&mut self) {
        (self.producer, self.published, self.consumer) = (0, 0, 0);
        let index = self.ring.word(Word::SoftwareIndex);
        index.store(0, Ordering::Release);
    }

    /// Switches to the ring into which the device has copied this one's WQEs.
    pub fn switch_ring(&mut self, ring: SharedRing) {
        self.ring = ring;
        // A stale consumer index could lag by more than the depth of a smaller ring.
        self.consumer = self.ring.word(Word::DeviceIndex).load(Ordering::Acquire);
    }
}
