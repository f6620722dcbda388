// SPDX-License-Identifier: GPL-2.0

//! Receive requests.

use super::{list::List, sges, Expected, Queue, Sge, WorkId};
use crate::{bindings, completion::Opcode};
use kernel::prelude::*;

/// A consumer's list of receive requests, used as [`SendRequests`](super::SendRequests) is.
pub struct ReceiveRequests<'a>(List<'a, bindings::ib_recv_wr>);

impl ReceiveRequests<'_> {
    /// Runs `post` over a list, and reports the outcome as `post_recv` does.
    ///
    /// # Safety
    ///
    /// `list` and `failed` are the arguments of `post_recv` or `post_srq_recv` for `queue`.
    pub(crate) unsafe fn post(
        list: *const bindings::ib_recv_wr,
        failed: *mut *const bindings::ib_recv_wr,
        queue: &Queue,
        post: impl FnOnce(&mut ReceiveRequests<'_>) -> Result,
    ) -> c_int {
        // SAFETY: The caller vouches for the list.
        let mut requests = ReceiveRequests(unsafe { List::new(list, queue) });
        let result = post(&mut requests);
        // SAFETY: The caller vouches for `failed`.
        unsafe { requests.0.outcome(result, failed) }
    }

    /// The buffers of the next request, or `EINVAL` if their count is negative.
    pub fn peek(&self) -> Option<Result<&[Sge]>> {
        let raw = self.0.peek()?;
        // SAFETY: The request is well formed while `self` is borrowed.
        Some(unsafe { sges((*raw).sg_list, (*raw).num_sge) })
    }

    /// Takes the next request, which the driver has put in its queue, unless it is malformed.
    pub fn accept(&mut self) -> Option<WorkId> {
        let expected = Expected::new(Opcode::Receive, self.peek()?.ok()?, true);
        self.0.accept(expected)
    }
}
