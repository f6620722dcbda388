// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Access to a ring that the device shares.

use super::buffer::Buffer;
use crate::error::{ensure, Result, EINVAL};
use ferro_abi::ring::{Ring, Word};
use std::{ptr::NonNull, slice, sync::atomic::AtomicU32};

/// A ring's control words.
#[derive(Clone, Copy)]
pub struct Words(NonNull<u8>);

impl Words {
    #[inline(always)]
    pub fn get(&self, word: Word) -> &AtomicU32 {
        // SAFETY: The word is aligned and within the buffer, which is alive by the contract of
        // `SharedRing::new`. Both sides access it whole.
        unsafe { self.0.add(word as usize).cast().as_ref() }
    }
}

/// A ring's entries and control words.
pub struct SharedRing {
    entries: NonNull<u8>,
    pub words: Words,
    geometry: Ring,
}

impl SharedRing {
    /// The ring that starts `offset` bytes, a whole number of pages, into `buffer`.
    ///
    /// # Safety
    ///
    /// No other ring overlaps it. Neither it nor a copy of its words is used after `buffer` drops.
    pub unsafe fn new(buffer: &Buffer, offset: usize, geometry: Ring) -> Result<Self> {
        ensure(offset + geometry.bytes() <= buffer.bytes(), EINVAL)?;
        // SAFETY: The whole ring lies within the buffer.
        let (entries, words) = unsafe {
            let entries = buffer.start().add(offset);
            (
                entries,
                entries.add(geometry.word_offset(Word::SoftwareIndex)),
            )
        };
        Ok(Self {
            entries,
            words: Words(words),
            geometry,
        })
    }

    #[inline(always)]
    pub fn geometry(&self) -> Ring {
        self.geometry
    }

    /// The entry with this free-running index, which the indices must show to be software's.
    #[inline(always)]
    pub fn entry(&mut self, index: u32) -> &mut [u8] {
        let offset = self.geometry.entry_offset(index);
        // SAFETY: The index is masked, so the entry is within the ring, which nothing else in this
        // process refers to. The device keeps off entries that are software's.
        unsafe {
            slice::from_raw_parts_mut(
                self.entries.add(offset).as_ptr(),
                self.geometry.entry_bytes(),
            )
        }
    }
}
