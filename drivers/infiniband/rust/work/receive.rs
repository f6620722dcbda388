// SPDX-License-Identifier: GPL-2.0

//! Receive requests.

use super::{outcome, sges, QueueId, Sge, WorkId};
use crate::bindings;
use core::marker::PhantomData;
use kernel::prelude::*;

/// A consumer's list of receive requests, used as [`SendRequests`](super::SendRequests) is.
///
/// # Invariants
///
/// `next` is null or a well-formed list during `'a`.
pub struct ReceiveRequests<'a> {
    next: *const bindings::ib_recv_wr,
    queue: QueueId,
    _list: PhantomData<&'a ()>,
}

impl ReceiveRequests<'_> {
    /// Runs `post` over a list, and reports the outcome as `post_recv` does.
    ///
    /// # Safety
    ///
    /// `list` and `failed` are the arguments of `post_recv` or `post_srq_recv` for `queue`.
    pub(crate) unsafe fn post(
        list: *const bindings::ib_recv_wr,
        failed: *mut *const bindings::ib_recv_wr,
        queue: QueueId,
        post: impl FnOnce(&mut ReceiveRequests<'_>) -> Result,
    ) -> c_int {
        // INVARIANT: The caller vouches for the list.
        let mut requests = ReceiveRequests {
            next: list,
            queue,
            _list: PhantomData,
        };
        let result = post(&mut requests);
        // SAFETY: The caller vouches for `failed`.
        unsafe { outcome(result, requests.next, failed) }
    }

    /// The buffers of the next request, or `EINVAL` if their count is negative.
    pub fn peek(&self) -> Option<Result<&[Sge]>> {
        // SAFETY: By the invariant the request is null or well formed.
        unsafe {
            self.next
                .as_ref()
                .map(|request| sges(request.sg_list, request.num_sge))
        }
    }

    /// Takes the next request, which the driver has put in its queue.
    pub fn accept(&mut self) -> Option<WorkId> {
        // SAFETY: By the invariant the request is null or valid.
        let request = unsafe { self.next.as_ref() }?;
        self.next = request.next;
        // SAFETY: Either member of the union is 64 bits that the consumer set.
        let value = unsafe { request.__bindgen_anon_1.wr_id };
        Some(WorkId {
            value,
            queue: self.queue,
        })
    }
}
