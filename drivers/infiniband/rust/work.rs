// SPDX-License-Identifier: GPL-2.0

//! Work requests from consumers in the kernel.

mod receive;
mod send;

pub use receive::ReceiveRequests;
pub use send::{
    Destination, Extra, FastRegistration, Operation, Remote, SendFlags, SendRequest, SendRequests,
};

use crate::bindings;
use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};

/// Tells a work queue from every other that has ever existed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct QueueId(u64);

impl QueueId {
    pub(crate) fn new() -> Self {
        static NEXT: Atomic<u64> = Atomic::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

/// The right to complete one work request, once.
///
/// Consumers keep pointers in the ids of their requests, so a driver cannot see or forge one. It
/// keeps this until it [pushes](crate::completion::Completions::push) the completion, or drops it
/// if there is none.
pub struct WorkId {
    pub(crate) value: u64,
    pub(crate) queue: QueueId,
}

/// A piece of local memory.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Sge {
    /// Its address within the region.
    pub address: u64,
    /// Its length.
    pub bytes: u32,
    /// The region's local key.
    pub key: u32,
}

static_assert!(size_of::<Sge>() == size_of::<bindings::ib_sge>());
static_assert!(core::mem::offset_of!(Sge, key) == core::mem::offset_of!(bindings::ib_sge, lkey));

/// # Safety
///
/// `list` has `count` entries during `'a`, if `count` is positive.
unsafe fn sges<'a>(list: *const bindings::ib_sge, count: c_int) -> Result<&'a [Sge]> {
    Ok(match usize::try_from(count)? {
        0 => &[],
        // SAFETY: The caller vouches for the entries, and `Sge` has their layout.
        count => unsafe { core::slice::from_raw_parts(list.cast(), count) },
    })
}

/// A post succeeds exactly if every request was accepted, whatever the driver says: the consumer
/// frees those that it is told have failed.
///
/// # Safety
///
/// `failed` is valid for a write.
unsafe fn outcome<W>(result: Result, next: *const W, failed: *mut *const W) -> c_int {
    if next.is_null() {
        return 0;
    }
    // SAFETY: The caller vouches for the pointer.
    unsafe { failed.write(next) };
    result.err().unwrap_or(EINVAL).to_errno()
}
