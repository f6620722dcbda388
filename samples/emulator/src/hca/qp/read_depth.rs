// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The reads, atomics and flushes that have finished, but whose CQEs software has not yet polled.
//!
//! On a link without delay, each finishes before the next is posted, where a real link would have
//! both outstanding. So it counts against the responder's `max_dest_rd_atomic` for every request
//! that software posted before it could have seen the completion.

use crate::hca::cq::Cq;
use ferro_abi::limits::MAX_OUTSTANDING_READS;
use std::collections::VecDeque;

#[derive(Clone, Copy, Debug)]
struct FinishedRead {
    /// The send queue's producer index when the response arrived.
    posted: u32,
    /// The CQ's producer index after the first CQE that covers this request.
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

    /// Records a send completion, which also covers the unsignaled requests before it.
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

    /// How many would still have been outstanding when the WQE at `index` was posted.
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
