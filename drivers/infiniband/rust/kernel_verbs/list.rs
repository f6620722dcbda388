// SPDX-License-Identifier: GPL-2.0

//! Walking a consumer's list of requests, of either kind.

use super::WorkId;
use crate::bindings::{ib_recv_wr, ib_send_wr};
use core::{marker::PhantomData, mem::offset_of};
use kernel::prelude::*;

/// What both kinds of request start with.
#[repr(C)]
struct Head<W> {
    next: *const W,
    id: u64,
}

static_assert!(offset_of!(ib_send_wr, next) == 0 && offset_of!(ib_recv_wr, next) == 0);
static_assert!(offset_of!(ib_send_wr, __bindgen_anon_1) == offset_of!(Head<()>, id));
static_assert!(offset_of!(ib_recv_wr, __bindgen_anon_1) == offset_of!(Head<()>, id));

/// The requests that the driver has not accepted yet.
///
/// # Invariants
///
/// `W` is `ib_send_wr` or `ib_recv_wr`. `next` is null or a well-formed list during `'a`.
pub(super) struct List<'a, W> {
    next: *const W,
    _requests: PhantomData<&'a W>,
}

impl<W> List<'_, W> {
    /// # Safety
    ///
    /// `first` is the list of a post that lasts for as long as the result is used. By the contract
    /// of [`KernelVerbs`](super::KernelVerbs), no completion makes the consumer free it sooner.
    pub(super) unsafe fn new(first: *const W) -> Self {
        // INVARIANT: The caller vouches for the list.
        Self {
            next: first,
            _requests: PhantomData,
        }
    }

    /// The next request, which is well formed until `self` changes.
    pub(super) fn peek(&self) -> Option<*const W> {
        (!self.next.is_null()).then_some(self.next)
    }

    pub(super) fn accept(&mut self) -> Option<WorkId> {
        // SAFETY: By the invariant the request is valid, and as asserted it starts with a `Head`.
        let head = unsafe { self.peek()?.cast::<Head<W>>().read() };
        self.next = head.next;
        Some(WorkId(head.id))
    }

    /// A post succeeds exactly if every request was accepted, whatever the driver says: the
    /// consumer frees those that it is told have failed.
    ///
    /// # Safety
    ///
    /// `failed` is valid for a write.
    pub(super) unsafe fn outcome(self, result: Result, failed: *mut *const W) -> c_int {
        let Some(next) = self.peek() else {
            return 0;
        };
        // SAFETY: The caller vouches for the pointer.
        unsafe { failed.write(next) };
        result.err().unwrap_or(EINVAL).to_errno()
    }
}
