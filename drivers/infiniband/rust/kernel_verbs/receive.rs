// SPDX-License-Identifier: GPL-2.0

//! Receive requests.

use super::{list::List, work::sges, Sge, WorkId};
use crate::bindings;
use kernel::prelude::*;

/// A consumer's list of receive requests, used as [`SendRequests`](super::SendRequests) is.
pub struct ReceiveRequests<'a>(pub(super) List<'a, bindings::ib_recv_wr>);

impl ReceiveRequests<'_> {
    /// The buffers of the next request, or `EINVAL` if their count is negative.
    pub fn peek(&self) -> Option<Result<&[Sge]>> {
        let raw = self.0.peek()?;
        // SAFETY: The request is well formed while `self` is borrowed.
        Some(unsafe { sges((*raw).sg_list, (*raw).num_sge) })
    }

    /// Takes the next request, which the driver has put in its queue.
    pub fn accept(&mut self) -> Option<WorkId> {
        self.0.accept()
    }
}
