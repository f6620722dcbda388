// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The parts of an HCA that a running QP may use.

use super::{
    counter_sets::CounterSet,
    cq::Cq,
    deferred::DeferredWrites,
    dma::{Memory, Quota},
    events::Events,
    keys::Keys,
    limits, numbered_from,
    page_faults::PageFaults,
    qp::PolledQueues,
    srq::Srq,
    table::Table,
    Port,
};
use ferro_abi::{
    cause::Cause, command::NO_OBJECT, completion::Completion, counters::Counter, qp::Tables,
};
use ferro_ib::Nanos;
use std::{collections::BTreeSet, rc::Rc};

/// Everything in an HCA but its QPs and its control path.
#[derive(Debug)]
pub struct Resources {
    pub now: Nanos,
    pub keys: Keys,
    pub page_faults: PageFaults,
    pub(super) memory: Rc<Memory>,
    pub(super) quota: Quota,
    pub(super) ports: Vec<Port>,
    pub(super) cqs: Table<Cq>,
    /// When the periods of moderated CQs end. An event may have gone out earlier.
    pub(super) cq_timers: BTreeSet<(Nanos, u32)>,
    pub(super) counter_sets: Table<CounterSet>,
    pub(super) srqs: Table<Srq>,
    pub(super) events: Events,
    pub(super) pending_failures: Vec<PendingFailure>,
    pub(super) polled: PolledQueues,
    pub(super) deferred: DeferredWrites,
}

/// A failure that affects QPs. It waits until the QP that caused it has stopped running.
#[derive(Clone, Copy, Debug)]
pub(super) enum PendingFailure {
    Qp(u32),
    /// `overrun` is the CQ's depth, if it failed by being full.
    Cq {
        cq: u32,
        overrun: Option<u32>,
    },
}

impl Resources {
    pub(super) fn new(memory: Rc<Memory>, ports: Vec<Port>, now: Nanos) -> Self {
        Self {
            now,
            keys: Keys::new(),
            page_faults: PageFaults::default(),
            memory,
            quota: Quota::new(limits::EXTENTS),
            ports,
            cqs: numbered_from(1),
            cq_timers: BTreeSet::new(),
            counter_sets: numbered_from(1),
            srqs: numbered_from(1),
            events: Events::default(),
            pending_failures: Vec::new(),
            polled: PolledQueues::default(),
            deferred: DeferredWrites::default(),
        }
    }

    pub fn tables(&self) -> Tables {
        let is_roce = self.ports.iter().any(|port| port.ethernet.is_some());
        Tables {
            ports: self.ports.len() as u8,
            pkeys: if is_roce { 1 } else { limits::PKEYS },
            gids: if is_roce {
                limits::ROCE_GIDS
            } else {
                limits::GIDS
            },
            is_roce,
        }
    }

    #[inline]
    pub fn port(&self, number: u8) -> Option<&Port> {
        self.ports.get(usize::from(number).wrapping_sub(1))
    }

    #[inline]
    pub(super) fn port_mut(&mut self, number: u8) -> Option<&mut Port> {
        self.ports.get_mut(usize::from(number).wrapping_sub(1))
    }

    /// Adds to one of a port's hardware counters.
    pub fn add(&mut self, port: u8, counter: Counter, amount: u32) {
        if let Some(port) = self.port_mut(port) {
            port.add(counter, amount);
        }
    }

    /// The SRQs of an XRC domain, each with its CQ.
    pub fn xrc_srqs(&self, xrcd: u32) -> Vec<(u32, u32)> {
        let members = (self.srqs.iter()).filter(|(_, srq)| xrcd != NO_OBJECT && srq.xrcd == xrcd);
        members.map(|(number, srq)| (number, srq.cq)).collect()
    }

    #[inline]
    pub(super) fn flush_deferred_writes(&mut self) {
        self.deferred.flush(&self.memory);
    }

    pub(super) fn forget_page_faults(&mut self, qpn: u32) {
        self.page_faults.forget_qp(qpn, &mut self.events);
    }

    /// Raises the events that were held back until now.
    pub(super) fn expire_events(&mut self) {
        self.page_faults.expire(self.now, &mut self.events);
        while let Some(&(_, cq)) = self.cq_timers.first().filter(|(at, _)| *at <= self.now) {
            self.cq_timers.pop_first();
            if let Some(queue) = self.cqs.get_mut(cq) {
                queue.expire(self.now, &mut self.events);
            }
        }
    }

    /// Writes a CQE, after any data that it makes visible.
    pub(super) fn complete(
        &mut self,
        cq: u32,
        entry: Completion,
        solicited: bool,
    ) -> Result<(), Cause> {
        self.flush_deferred_writes();
        let queue = (self.cqs.get_mut(cq).filter(|cq| !cq.has_failed())).ok_or(Cause::CqFailed)?;
        if let Some(until) = queue.push(entry, solicited, self.now, &mut self.events) {
            self.cq_timers.insert((until, cq));
        }
        if queue.has_failed() {
            let overrun = Some(queue.depth());
            self.pending_failures
                .push(PendingFailure::Cq { cq, overrun });
            return Err(Cause::CqFailed);
        }
        Ok(())
    }
}
