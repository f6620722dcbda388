// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The entry points that libibverbs and its inline functions call.
//!
//! # The verbs contract
//!
//! Every `unsafe extern "C"` function here relies on what the verbs' man pages ask of a program:
//! a handle is a live object of its kind that this provider made, an object outlives those made
//! from it, other pointers are valid for the call, and nothing uses an object while it is being
//! destroyed. `SAFETY` comments call that "the verbs contract".

/// Calls a command of libibverbs whose last arguments are a request and a reply, with their sizes.
macro_rules! command {
    ($name:ident($($argument:expr),* $(,)?), $request:ident, $reply:ident $(,)?) => {
        sys::$name($($argument,)* $request.start(), $request.bytes(), $reply.start(), $reply.bytes())
    };
}

mod address;
mod context;
mod cq;
mod cq_ex;
mod device;
mod domain;
mod memory;
mod post;
mod qp;
mod qp_create;
mod srq;
mod wr;

use std::slice;

/// A uverbs request or reply, followed by its part of the driver-provider ABI.
#[repr(C)]
#[derive(Default)]
struct Message<Standard, Private = ()> {
    standard: Standard,
    private: Private,
}

impl<Standard: Default, Private> Message<Standard, Private> {
    fn new(private: Private) -> Self {
        Self {
            standard: Standard::default(),
            private,
        }
    }

    /// The start of the whole message, as the type that libibverbs takes.
    fn start(&mut self) -> *mut Standard {
        const { assert!(size_of::<Self>() == size_of::<Standard>() + size_of::<Private>()) };
        (&raw mut *self).cast()
    }

    fn bytes(&self) -> usize {
        size_of::<Self>()
    }
}

/// A message with no private part.
fn plain<Standard: Default>() -> Message<Standard> {
    Message::new(())
}

/// A C array, which may be null when it is empty.
///
/// # Safety
///
/// Unless `count` is zero, `start` points to that many items, which do not change during `'a`.
#[inline(always)]
unsafe fn array<'a, T>(start: *const T, count: usize) -> &'a [T] {
    match count {
        0 => &[],
        // SAFETY: The caller's promise.
        _ => unsafe { slice::from_raw_parts(start, count) },
    }
}

/// Whether `flags` has no bit outside `known`.
fn is_within(flags: impl Into<u64>, known: u32) -> bool {
    flags.into() & !u64::from(known) == 0
}
