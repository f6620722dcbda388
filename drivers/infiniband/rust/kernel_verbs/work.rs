// SPDX-License-Identifier: GPL-2.0

//! What send and receive requests have in common.

use crate::bindings;
use kernel::prelude::*;

/// The right to complete one work request, once.
///
/// Consumers keep pointers in the ids of their requests, so a driver cannot see or forge one. It
/// keeps this until it [pushes](super::Completions::push) the completion, or drops it if there is
/// none.
pub struct WorkId(pub(super) u64);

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
pub(super) unsafe fn sges<'a>(list: *const bindings::ib_sge, count: c_int) -> Result<&'a [Sge]> {
    Ok(match usize::try_from(count)? {
        0 => &[],
        // SAFETY: The caller vouches for the entries, and `Sge` has their layout.
        count => unsafe { core::slice::from_raw_parts(list.cast(), count) },
    })
}
