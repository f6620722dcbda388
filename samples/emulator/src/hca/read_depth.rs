// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The reads, atomics and flushes of a QP that software has yet to see the end of.
//!
//! Such a request is answered here long before the next is posted, where a real link would have
//! both in flight. So it counts against the responder's depth for as long as software, when it
//! posted the next, could not have known that it was over.

use super::cq::Cq;
use ferro_abi::limits::MAX_OUTSTANDING_READS;
use std::collections::VecDeque;

#[derive(Clone, Copy, Debug)]
struct Answered {
    /// Software's index in the send queue when the answer came.
    posted: u32,
    /// The CQ's index after the first completion that tells of it.
    reported: Option<u32>,
}

/// The oldest first.
#[derive(Debug, Default)]
pub(super) struct UnseenAnswers(VecDeque<Answered>);

impl UnseenAnswers {
    pub fn add(&mut self, posted: u32) {
        if self.0.len() == usize::from(MAX_OUTSTANDING_READS) {
            self.0.pop_front();
        }
        self.0.push_back(Answered {
            posted,
            reported: None,
        });
    }

    /// Notes a send completion, which tells of the unsignalled requests before it too.
    #[inline]
    pub fn report(&mut self, cq: impl Fn() -> Option<u32>) {
        let unreported = self.0.iter_mut().rev();
        for answered in unreported.take_while(|answered| answered.reported.is_none()) {
            answered.reported = cq();
        }
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// How many may have been in flight when the request at `index` was posted.
    pub fn count(&mut self, index: u32, cq: &Cq) -> usize {
        let was_seen = |answered: &Answered| {
            index.wrapping_sub(answered.posted) as i32 >= 0
                && answered.reported.is_some_and(|end| cq.is_polled_to(end))
        };
        while self.0.front().is_some_and(was_seen) {
            self.0.pop_front();
        }
        self.0.len()
    }
}
