// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The entry points that libibverbs and its inline functions call.
//!
//! # Safety
//!
//! In the contracts here, a *live* context, PD, CQ and so on is a handle that this provider made
//! and that nobody destroys during the call. libibverbs finds each entry point through the object
//! that the verb is called on, so that one is always ours. The program must pass only our objects
//! in other arguments, and must not use an object after closing its context. Pointers to attributes
//! stay valid, and untouched by other threads, during the call.

/// Calls an `ibv_cmd_*` function whose last arguments are one or two [`Message`]s, each passed as
/// a pointer and its own size. The caller's `unsafe` block must justify the other arguments.
macro_rules! command {
    ($name:ident($($argument:expr),*), $only:expr) => {{
        let only = &mut $only;
        check(sys::$name($($argument,)* only.as_mut_ptr(), only.size()))
    }};
    ($name:ident($($argument:expr),*), $request:expr, $reply:expr) => {{
        let request = &mut $request;
        command!($name($($argument,)* request.as_mut_ptr(), request.size()), $reply)
    }};
}

mod ah;
mod context;
mod cq;
mod cq_ex;
mod device;
mod dm;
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
    fn as_mut_ptr(&mut self) -> *mut Standard {
        const { assert!(size_of::<Self>() == size_of::<Standard>() + size_of::<Private>()) };
        (&raw mut *self).cast()
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }
}

/// A message with no driver-specific part.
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
        // SAFETY: `count` is not zero, so the caller guarantees that many unchanging items.
        _ => unsafe { slice::from_raw_parts(start, count) },
    }
}

/// Whether `flags` has no bit outside `known`.
fn is_within(flags: impl Into<u64>, known: u32) -> bool {
    flags.into() & !u64::from(known) == 0
}
