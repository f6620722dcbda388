// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Turning a missing page into a page fault.

use super::QpHost;
use crate::{
    hca::{
        keys::{MissingPage, Obstacle},
        page_faults::{FaultState, Stage},
        Resources,
    },
    hooks::{Override, QpEvent, QpStep},
};
use ferro_abi::{cause::Cause, counters::Counter};
use ferro_ib::transport::AccessError;

impl QpHost<'_> {
    /// What the transport is told of an access that has stopped.
    #[cold]
    pub(super) fn access_error(&mut self, stage: Stage, obstacle: Obstacle) -> AccessError<Cause> {
        let page = match obstacle {
            Obstacle::Denied(cause) => return cause.into(),
            Obstacle::Missing(page) => page,
        };
        let waiter = (self.qpn, stage);
        while !self.resources.page_faults.is_pending(waiter) {
            if self.resources.page_faults.collect_failure(waiter, &page) {
                return Cause::PageFault.into();
            }
            self.start_page_fault(stage, &page);
        }
        self.report(QpEvent::PageMissing {
            key: page.key,
            address: page.address,
        });
        AccessError::PageFault {
            accessible: page.accessible,
        }
    }

    fn start_page_fault(&mut self, stage: Stage, page: &MissingPage) {
        self.add_counter(Counter::PageFaults, 1);
        let state = match self.intercept(QpStep::PageFault) {
            Some(Override::Defer(time)) => FaultState::Delayed(self.resources.now + time),
            Some(Override::FailPageFault) => FaultState::Failed(None),
            _ => FaultState::Reported,
        };
        let Resources {
            page_faults,
            events,
            now,
            ..
        } = &mut *self.resources;
        page_faults.start((self.qpn, stage), page, state, *now, events);
    }
}
