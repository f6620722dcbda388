// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Zeroed, page-aligned memory for rings.

use crate::{
    error::{ensure, Errno, Result, EINVAL, ENOMEM},
    sys,
};
use ferro_abi::limits::PAGE_BYTES;
use std::{
    ffi::c_void,
    ptr::{self, NonNull},
};

/// `IBV_ALLOCATOR_USE_DEFAULT`.
const USE_DEFAULT: usize = usize::MAX;

/// What a custom allocator is told a buffer is for. The upper half, the driver's id, is zero.
#[derive(Clone, Copy)]
pub enum Resource {
    Qp = 1,
    Cq = 2,
    Srq = 3,
}

/// The callbacks of a parent domain, with their first two arguments.
#[derive(Clone, Copy)]
pub struct Allocator {
    pub pd: *mut sys::ibv_pd,
    pub context: *mut c_void,
    pub alloc:
        unsafe extern "C" fn(*mut sys::ibv_pd, *mut c_void, usize, usize, u64) -> *mut c_void,
    pub free: unsafe extern "C" fn(*mut sys::ibv_pd, *mut c_void, *mut c_void, u64),
}

pub struct Buffer {
    start: NonNull<c_void>,
    bytes: usize,
    /// Where the memory goes back to, if it is not a mapping of our own.
    custom: Option<(Allocator, Resource)>,
}

impl Buffer {
    pub fn map(bytes: usize) -> Result<Self> {
        let start = map(bytes, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0)?;
        // SAFETY: The range is a mapping of our own, to which nothing refers yet.
        unsafe {
            if sys::ibv_dontfork_range(start.as_ptr(), bytes) != 0 {
                libc::munmap(start.as_ptr(), bytes);
                return Err(ENOMEM);
            }
        }
        Ok(Self {
            start,
            bytes,
            custom: None,
        })
    }

    /// # Safety
    ///
    /// The callbacks follow ibv_alloc_parent_domain(3), and may be called until the buffer drops.
    pub unsafe fn custom(allocator: Allocator, resource: Resource, bytes: usize) -> Result<Self> {
        let Allocator { pd, context, .. } = allocator;
        // SAFETY: The caller's promise.
        let start = unsafe { (allocator.alloc)(pd, context, bytes, PAGE_BYTES, resource as u64) };
        if start.addr() == USE_DEFAULT {
            return Self::map(bytes);
        }
        let buffer = Self {
            start: NonNull::new(start).ok_or(ENOMEM)?,
            bytes,
            custom: Some((allocator, resource)),
        };
        ensure(start.addr() % PAGE_BYTES == 0, EINVAL)?;
        // The callback should have done this, but stale indices would be hard to diagnose.
        // SAFETY: The callback gave us this many bytes.
        unsafe { start.cast::<u8>().write_bytes(0, bytes) };
        Ok(buffer)
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start.cast()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The address for the driver to pin.
    pub fn address(&self) -> u64 {
        self.start.as_ptr().expose_provenance() as u64
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let start = self.start.as_ptr();
        match self.custom {
            // SAFETY: The memory came from this allocator; see `Self::custom`.
            Some((from, resource)) => unsafe {
                (from.free)(from.pd, from.context, start, resource as u64);
            },
            // SAFETY: The range is a mapping of our own.
            None => unsafe {
                sys::ibv_dofork_range(start, self.bytes);
                libc::munmap(start, self.bytes);
            },
        }
    }
}

/// Makes a readable and writable mapping wherever there is room.
pub(super) fn map(bytes: usize, flags: i32, fd: i32, offset: u64) -> Result<NonNull<c_void>> {
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    let flags = flags & !libc::MAP_FIXED;
    // SAFETY: Without `MAP_FIXED` no existing mapping changes.
    let start = unsafe { libc::mmap(ptr::null_mut(), bytes, protection, flags, fd, offset as _) };
    NonNull::new(start)
        .filter(|_| start != libc::MAP_FAILED)
        .ok_or_else(Errno::last)
}
