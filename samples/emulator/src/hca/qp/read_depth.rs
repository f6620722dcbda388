// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The reads, atomics and flushes of a QP that software has yet to see the end of.
//!
//! Such a request is read here long before the next is posted, where a real link would have
//! both in flight. So it counts against the responder's depth for as long as software, when it
//! posted the next, could not have known that it was over.

use crate::hca::cq::Cq;
use ferro_abi::limits::MAX_OUTSTANDING_READS;
use std::collections::VecDeque;

#[derive(Clone, Copy, Debug)]
struct FinishedRead {
    /// Software's index in the send queue when the answer came.
    posted: u32,
    /// The CQ's index after the first completion that tells of it.
    reported: Option<u32>,
}

/// The oldest first.
#[derive(Debug, Default)]
pub(super) struct UnreapedReads(VecDeque<FinishedRead>);

impl UnreapedReads {
    pub fn add(&mut self, posted: u32) {
        if self.0.len() == usize::from(MAX_OUTSTANDING_READS) {
            self.0.pop_front();
        }
        self.0.push_back(FinishedRead {
            posted,
            reported: None,
        });
    }

    /// Notes a send completion, which tells of the unsignalled requests before it too.
    #[inline]
    pub fn report(&mut self, cq: impl Fn() -> Option<u32>) {
        let unreported = self.0.iter_mut().rev();
        for read in unreported.take_while(|read| read.reported.is_none()) {
            read.reported = cq();
        }
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// How many may have been in flight when the request at `index` was posted.
    pub fn count(&mut self, index: u32, cq: &Cq) -> usize {
        let was_seen = |read: &FinishedRead| {
            index.wrapping_sub(read.posted) as i32 >= 0
                && read.reported.is_some_and(|end| cq.is_consumed_to(end))
        };
        while self.0.front().is_some_and(was_seen) {
            self.0.pop_front();
        }
        self.0.len()
    }
}
