// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Zeroed, page-aligned memory for rings, from `mmap` or from a parent domain's callbacks.

use super::{object::UseRef, pages};
use crate::{
    error::{ensure, Result, EINVAL, ENOMEM},
    sys,
};
use ferro_abi::limits::PAGE_BYTES;
use std::{ffi::c_void, ptr::NonNull};

/// `IBV_ALLOCATOR_USE_DEFAULT`.
const USE_DEFAULT: usize = usize::MAX;

/// The `resource_type` that the callbacks get. Its upper half, the driver's id, is zero.
#[derive(Clone, Copy)]
pub enum Resource {
    Qp = 1,
    Cq = 2,
    Srq = 3,
}

/// The allocation callbacks of a parent domain, and its `pd_context`.
#[derive(Clone, Copy)]
pub struct Callbacks {
    pub context: *mut c_void,
    pub alloc:
        unsafe extern "C" fn(*mut sys::ibv_pd, *mut c_void, usize, usize, u64) -> *mut c_void,
    pub free: unsafe extern "C" fn(*mut sys::ibv_pd, *mut c_void, *mut c_void, u64),
}

/// Where a queue's memory comes from. The default is an anonymous mapping.
///
/// Invariant: `_parent` keeps alive the parent domain in `custom`, whose callbacks these are.
#[derive(Clone, Default)]
pub struct Allocator {
    custom: Option<(*mut sys::ibv_pd, Callbacks)>,
    _parent: Option<UseRef>,
}

impl Allocator {
    /// # Safety
    ///
    /// `parent` keeps `pd` alive, and until `pd` is freed `callbacks` behave as
    /// ibv_alloc_parent_domain(3) requires.
    pub unsafe fn new(pd: *mut sys::ibv_pd, parent: UseRef, callbacks: Option<Callbacks>) -> Self {
        Self {
            custom: callbacks.map(|callbacks| (pd, callbacks)),
            _parent: Some(parent),
        }
    }

    pub fn allocate(&self, resource: Resource, bytes: usize) -> Result<Buffer> {
        let buffer = |start, custom| Buffer {
            start,
            bytes,
            custom,
            allocator: self.clone(),
        };
        if let Some((pd, Callbacks { alloc, context, .. })) = self.custom {
            // SAFETY: By the invariant `pd` is alive, so its callback may still be called.
            let start = unsafe { alloc(pd, context, bytes, PAGE_BYTES, resource as u64) };
            if start.addr() != USE_DEFAULT {
                let buffer = buffer(NonNull::new(start).ok_or(ENOMEM)?, Some(resource));
                ensure(start.addr() % PAGE_BYTES == 0, EINVAL)?;
                // The callback should have zeroed it, but stale indices would be hard to diagnose.
                // SAFETY: Any other result of `alloc` is `bytes` writable bytes, for our use alone.
                unsafe { start.cast::<u8>().write_bytes(0, bytes) };
                return Ok(buffer);
            }
        }
        let start = pages::take(bytes)?;
        // SAFETY: The range is the pages just taken, so no other memory is hidden from a child.
        if unsafe { sys::ibv_dontfork_range(start.as_ptr(), bytes) } != 0 {
            // SAFETY: `start` is the only pointer to those pages, and is not used again.
            unsafe { pages::release(start, bytes) };
            return Err(ENOMEM);
        }
        Ok(buffer(start, None))
    }
}

/// Invariant: it owns `bytes` bytes at `start`. They came from the callbacks of `allocator` if
/// `custom` is set, and from `pages::take`, marked by `ibv_dontfork_range`, if not.
pub struct Buffer {
    start: NonNull<c_void>,
    bytes: usize,
    custom: Option<Resource>,
    allocator: Allocator,
}

impl Buffer {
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
        match self.custom.zip(self.allocator.custom) {
            // SAFETY: `start` came from the matching `alloc`, and `self.allocator` has kept `pd`.
            Some((resource, (pd, callbacks))) => unsafe {
                (callbacks.free)(pd, callbacks.context, start, resource as u64);
            },
            // SAFETY: By the invariant `self` owns these pages from `take`, which are marked once.
            None => unsafe {
                sys::ibv_dofork_range(start, self.bytes);
                pages::release(self.start, self.bytes);
            },
        }
    }
}
