// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Guest memory mapped into this process. Every raw access to it starts in this file.
//!
//! The guest changes this memory at any moment, so no reference to its bytes is ever made: they
//! are copied, or reached through atomics, and any value is acceptable.

#![allow(unsafe_code)]

use super::copy::{copy, Order};
use rustix::{
    fs::{fcntl_add_seals, fcntl_get_seals, memfd_create, MemfdFlags, SealFlags},
    mm::{mmap, munmap, MapFlags, ProtFlags},
};
use std::{
    fs::File,
    io,
    marker::PhantomData,
    ptr,
    sync::atomic::{AtomicU32, AtomicU64},
};

/// A whole file, mapped shared and writable.
#[derive(Debug)]
pub struct Mapping {
    base: *mut u8,
    bytes: usize,
}

impl Mapping {
    /// Refuses a file that could shrink, since an access past its end would kill the process.
    pub fn new(file: &File) -> io::Result<Self> {
        if !fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            return Err(io::Error::other(
                "it is not sealed against shrinking; use QEMU's memory-backend-memfd",
            ));
        }
        let bytes = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: The kernel chooses the address, so no existing memory is replaced.
        let base = unsafe {
            mmap(
                ptr::null_mut(),
                bytes,
                protection,
                MapFlags::SHARED,
                file,
                0,
            )
        }?;
        Ok(Self {
            base: base.cast(),
            bytes,
        })
    }

    /// Zeroed memory that no other process has.
    pub(super) fn private(bytes: u64) -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(memfd_create("device-memory", flags)?);
        file.set_len(bytes)?;
        fcntl_add_seals(&file, SealFlags::SHRINK)?;
        Self::new(&file)
    }

    /// These bytes of the file, if it has them all.
    #[inline]
    pub(super) fn span(&self, offset: u64, bytes: u64) -> Option<Span<'_>> {
        (offset.checked_add(bytes)? <= self.bytes as u64).then(|| Span {
            start: self.base.wrapping_add(offset as usize),
            bytes: bytes as usize,
            memory: PhantomData,
        })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: This is the mapping that `new` made, and every span of it borrowed `self`.
        _ = unsafe { munmap(self.base.cast(), self.bytes) };
    }
}

/// Bytes of a [`Mapping`].
///
/// # Invariants
///
/// `bytes` bytes at `start` are mapped, readable and writable for `'a`.
#[derive(Clone, Copy)]
pub(super) struct Span<'a> {
    start: *mut u8,
    bytes: usize,
    memory: PhantomData<&'a Mapping>,
}

impl<'a> Span<'a> {
    pub fn len(self) -> usize {
        self.bytes
    }

    /// No more than the first `bytes`.
    #[inline]
    pub fn first(self, bytes: usize) -> Self {
        Self {
            bytes: bytes.min(self.bytes),
            ..self
        }
    }

    /// What is left after the first `bytes`.
    #[inline]
    pub fn after(self, bytes: usize) -> Self {
        let bytes = bytes.min(self.bytes);
        Self {
            start: self.start.wrapping_add(bytes),
            bytes: self.bytes - bytes,
            ..self
        }
    }

    /// Copies as many bytes as both sides have, as do [`Self::write`] and [`Self::copy_from`].
    #[inline]
    pub fn read(self, to: &mut [u8]) {
        // Volatile, so that the compiler cannot fetch a field again after it has been checked.
        let bytes = self.bytes.min(to.len());
        let whole = if self.starts_with_word(8) {
            bytes / 8 * 8
        } else {
            0
        };
        let (words, rest) = to[..bytes].split_at_mut(whole);
        for (index, word) in words.chunks_exact_mut(8).enumerate() {
            // SAFETY: `words` is empty unless the span starts 8-byte aligned, and it is no longer
            // than the span, which is mapped by the type's invariant.
            let value = unsafe { self.start.cast::<u64>().add(index).read_volatile() };
            word.copy_from_slice(&value.to_ne_bytes());
        }
        for (offset, byte) in (whole..).zip(rest) {
            // SAFETY: The offset is below `bytes`, and so within the span, which is mapped.
            *byte = unsafe { self.start.add(offset).read_volatile() };
        }
    }

    #[inline]
    pub fn write(self, from: &[u8], order: Order) {
        let (bytes, from) = (self.bytes.min(from.len()), from.as_ptr());
        // SAFETY: The count exceeds neither the slice nor the span, which is mapped writable by the
        // type's invariant.
        unsafe { copy(from, self.start, bytes, order, [from, self.start]) }
    }

    /// Meanwhile it prefetches the start of both spans in `next`.
    #[inline(always)]
    pub fn copy_from(self, from: Span<'_>, order: Order, next: [Span<'_>; 2]) {
        let next = next.map(|span| span.start.cast_const());
        // SAFETY: The count exceeds neither span, and both are mapped readable and writable by the
        // type's invariant. `copy` allows them to overlap.
        unsafe {
            copy(
                from.start,
                self.start,
                self.bytes.min(from.bytes),
                order,
                next,
            )
        }
    }

    /// The first word, if it is whole and aligned.
    #[inline]
    pub fn word32(self) -> Option<&'a AtomicU32> {
        // SAFETY: `starts_with_word` has checked that 4 aligned bytes are in the span, which is
        // mapped for `'a`. A `Mapping` is not `Sync`, so no other thread here accesses them.
        (self.starts_with_word(4)).then(|| unsafe { AtomicU32::from_ptr(self.start.cast()) })
    }

    pub fn word64(self) -> Option<&'a AtomicU64> {
        // SAFETY: `starts_with_word` has checked that 8 aligned bytes are in the span, which is
        // mapped for `'a`. A `Mapping` is not `Sync`, so no other thread here accesses them.
        (self.starts_with_word(8)).then(|| unsafe { AtomicU64::from_ptr(self.start.cast()) })
    }

    fn starts_with_word(self, bytes: usize) -> bool {
        self.bytes >= bytes && self.start.addr() % bytes == 0
    }
}
