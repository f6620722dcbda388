// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A ring of WQEs or CQEs in memory that is shared with the device.

use super::buffer::{Allocator, Buffer, Resource};
use crate::error::{ensure, Result, EINVAL};
use ferro_abi::{
    limits::PAGE_BYTES,
    ring::{Ring, Word},
    user::RingRequest,
};
use std::{ptr::NonNull, slice, sync::atomic::AtomicU32};

/// A ring's control words: its indices and flags.
///
/// Invariant: it points to the first control word of a page-aligned ring whose buffer is alive.
pub struct ControlWords(NonNull<u8>);

impl ControlWords {
    #[inline(always)]
    pub fn get(&self, word: Word) -> &AtomicU32 {
        // SAFETY: A `Word` is an aligned offset from the first control word, so by the invariant
        // it lies in live memory. The provider and the device both access it as a whole word.
        unsafe { self.0.add(word as usize).cast().as_ref() }
    }
}

/// Invariant: `entries` starts `geometry.bytes()` live bytes that no other ring overlaps.
pub struct SharedRing {
    entries: NonNull<u8>,
    words: ControlWords,
    geometry: Ring,
    _buffer: Option<Buffer>,
}

impl SharedRing {
    /// A ring that owns its buffer, and the request that describes it to the driver.
    pub fn allocate(
        from: &Allocator,
        user: Resource,
        geometry: Ring,
    ) -> Result<(Self, RingRequest)> {
        let buffer = from.allocate(user, geometry.bytes())?;
        let request = RingRequest {
            address: buffer.address(),
            ring: geometry.shape(),
            ..Default::default()
        };
        // SAFETY: The buffer is new, and moves into the ring on the next line.
        let mut ring = unsafe { Self::within(&buffer, 0, geometry) }?;
        ring._buffer = Some(buffer);
        Ok((ring, request))
    }

    /// The ring that starts `offset` bytes into `buffer`.
    ///
    /// # Safety
    ///
    /// No other ring overlaps it, and it is not used after `buffer` drops.
    pub unsafe fn within(buffer: &Buffer, offset: usize, geometry: Ring) -> Result<Self> {
        let fits = offset + geometry.bytes() <= buffer.bytes();
        ensure(fits && offset % PAGE_BYTES == 0, EINVAL)?;
        let words = offset + geometry.word_offset(Word::SoftwareIndex);
        // SAFETY: Both offsets are inside the ring, which was just checked to fit in the buffer.
        let [entries, words] = [offset, words].map(|at| unsafe { buffer.start().add(at) });
        Ok(Self {
            entries,
            words: ControlWords(words),
            geometry,
            _buffer: None,
        })
    }

    #[inline(always)]
    pub fn geometry(&self) -> Ring {
        self.geometry
    }

    #[inline(always)]
    pub fn word(&self, word: Word) -> &AtomicU32 {
        self.words.get(word)
    }

    /// The control words, for use under a different lock from the ring's.
    ///
    /// # Safety
    ///
    /// The result is not used after `self` drops.
    pub unsafe fn control_words(&self) -> ControlWords {
        ControlWords(self.words.0)
    }

    /// The entry with this free-running index. The queues ask only for entries that software owns
    /// according to the producer and consumer indices.
    #[inline(always)]
    pub fn entry(&mut self, index: u32) -> &mut [u8] {
        let (offset, bytes) = (
            self.geometry.entry_offset(index),
            self.geometry.entry_bytes(),
        );
        // SAFETY: `entry_offset` masks the index, so the entry is inside the ring. The invariant
        // and `&mut self` exclude other references. The device leaves software's entries alone.
        unsafe { slice::from_raw_parts_mut(self.entries.add(offset).as_ptr(), bytes) }
    }
}
