// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The page faults that QPs wait for.

use super::{dma::Direction, events::Events, keys::MissingPage};
use ferro_abi::{
    event::{Event, EventKind, PageFaultEvent},
    limits::{MAX_FAULT_PAGES, PAGE_BYTES},
    memory::FaultError,
};
use ferro_ib::Nanos;
use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
};

const PAGE: u64 = PAGE_BYTES as u64;

/// The parts of a QP that access memory. Each has at most one page fault at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// The requester reads a WQE's buffers.
    Gather,
    /// The requester writes a response to a WQE's buffers.
    Scatter,
    /// The responder executes a request.
    Execute,
    /// The responder reads the data of a response.
    Respond,
}

/// A QP's number, and its stage.
pub(super) type Waiter = (u32, Stage);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultState {
    /// A hook keeps the event from the driver until then.
    Delayed(Nanos),
    Reported,
    /// The next try fails. `None` if a hook has chosen that.
    Failed(Option<FaultError>),
}

#[derive(Clone, Copy, Debug)]
pub struct PageFault {
    pub key: u32,
    /// Of the first missing byte, in the page table.
    pub address: u64,
    pub is_write: bool,
    pub since: Nanos,
    pub state: FaultState,
    event: PageFaultEvent,
}

#[derive(Debug, Default)]
pub struct PageFaults {
    faults: BTreeMap<Waiter, PageFault>,
    /// The faults that have not failed, by key, page and token.
    pending: BTreeMap<(u32, u64, u32), Waiter>,
    delayed: BTreeSet<(Nanos, Waiter)>,
    next_token: u32,
    /// The last fault that failed an access, as a real HCA keeps it in an error register.
    failure: Cell<Option<PageFault>>,
}

impl PageFaults {
    /// The oldest fault that a QP waits for.
    pub fn pending_on(&self, qpn: u32) -> Option<&PageFault> {
        let own = self.faults.range(stages_of(qpn)).map(|(_, fault)| fault);
        own.filter(|fault| !fault.has_failed())
            .min_by_key(|fault| fault.since)
    }

    /// Reads and clears the last fault that failed an access.
    pub fn take_failure(&self) -> Option<PageFault> {
        self.failure.take()
    }

    pub(super) fn count(&self) -> usize {
        self.faults.len()
    }

    pub(super) fn is_pending(&self, waiter: Waiter) -> bool {
        self.faults
            .get(&waiter)
            .is_some_and(|fault| !fault.has_failed())
    }

    /// Ends a waiter's fault if that has failed, and says whether it was on this page.
    pub(super) fn collect_failure(&mut self, waiter: Waiter, page: &MissingPage) -> bool {
        let Some(&fault) = self.faults.get(&waiter).filter(|fault| fault.has_failed()) else {
            return false;
        };
        self.faults.remove(&waiter);
        let is_same = (fault.key, fault.address / PAGE) == (page.key, page.address / PAGE);
        self.failure.set(is_same.then_some(fault));
        is_same
    }

    /// Starts a fault for a waiter that has none.
    pub(super) fn start(
        &mut self,
        waiter: Waiter,
        page: &MissingPage,
        state: FaultState,
        now: Nanos,
        events: &mut Events,
    ) {
        let pages = (page.address % PAGE + u64::from(page.wanted)).div_ceil(PAGE);
        self.next_token = self.next_token.wrapping_add(1);
        let fault = PageFault {
            key: page.key,
            address: page.address,
            is_write: page.direction == Direction::Write,
            since: now,
            state,
            event: PageFaultEvent {
                event: Event {
                    cookie: page.cookie,
                    kind: EventKind::PageFault as u8,
                    ..Event::default()
                },
                address: page.address / PAGE * PAGE,
                token: self.next_token,
                pages: pages.min(MAX_FAULT_PAGES.into()) as u16,
                write: (page.direction == Direction::Write).into(),
                ..PageFaultEvent::default()
            },
        };
        match state {
            FaultState::Delayed(until) => _ = self.delayed.insert((until, waiter)),
            FaultState::Reported => events.raise_page_fault(&fault.event),
            FaultState::Failed(_) => {}
        }
        if !fault.has_failed() {
            self.pending.insert(fault.place(), waiter);
        }
        self.faults.insert(waiter, fault);
    }

    /// Ends the faults on these addresses of a region, and returns the QPs to wake.
    pub(super) fn resolve(
        &mut self,
        key: u32,
        addresses: RangeInclusive<u64>,
        writable: bool,
        events: &mut Events,
    ) -> Vec<u32> {
        let places = (key, *addresses.start(), 0)..=(key, *addresses.end(), u32::MAX);
        let mut waiters = Vec::from_iter(self.pending.range(places).map(|(_, &waiter)| waiter));
        waiters.retain(|waiter| writable || !self.faults[waiter].is_write);
        waiters
            .iter()
            .for_each(|&waiter| _ = self.end(waiter, events));
        waiters.into_iter().map(|(qpn, _)| qpn).collect()
    }

    /// Fails the fault with this key, page and token, and returns the QP to wake.
    pub(super) fn fail(
        &mut self,
        place: (u32, u64, u32),
        error: FaultError,
        events: &mut Events,
    ) -> Option<u32> {
        let waiter = *self.pending.get(&place)?;
        let mut fault = self.end(waiter, events)?;
        fault.state = FaultState::Failed(Some(error));
        self.faults.insert(waiter, fault);
        Some(waiter.0)
    }

    pub(super) fn replay(&self, events: &mut Events) {
        let reported = self
            .faults
            .values()
            .filter(|fault| fault.state == FaultState::Reported);
        reported.for_each(|fault| events.raise_page_fault(&fault.event));
    }

    /// Drops the faults of a QP that is reset or destroyed.
    pub(super) fn forget_qp(&mut self, qpn: u32, events: &mut Events) {
        while let Some((&waiter, _)) = self.faults.range(stages_of(qpn)).next() {
            self.end(waiter, events);
        }
    }

    pub(super) fn next_timer(&self) -> Option<Nanos> {
        self.delayed.first().map(|&(until, _)| until)
    }

    /// Reports the delayed faults whose time has come.
    pub(super) fn expire(&mut self, now: Nanos, events: &mut Events) {
        while let Some(&(_, waiter)) = self.delayed.first().filter(|(until, _)| *until <= now) {
            self.delayed.pop_first();
            if let Some(fault) = self.faults.get_mut(&waiter) {
                fault.state = FaultState::Reported;
                events.raise_page_fault(&fault.event);
            }
        }
    }

    fn end(&mut self, waiter: Waiter, events: &mut Events) -> Option<PageFault> {
        let fault = self.faults.remove(&waiter)?;
        self.pending.remove(&fault.place());
        match fault.state {
            FaultState::Delayed(until) => _ = self.delayed.remove(&(until, waiter)),
            FaultState::Reported => events.withdraw_page_fault(&fault.event),
            FaultState::Failed(_) => {}
        }
        Some(fault)
    }
}

impl PageFault {
    fn has_failed(&self) -> bool {
        matches!(self.state, FaultState::Failed(_))
    }

    fn place(&self) -> (u32, u64, u32) {
        (self.key, self.event.address, self.event.token)
    }
}

fn stages_of(qpn: u32) -> RangeInclusive<Waiter> {
    (qpn, Stage::Gather)..=(qpn, Stage::Respond)
}
