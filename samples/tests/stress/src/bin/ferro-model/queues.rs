// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Steps on CQs and SRQs, and the comparison of completions with those that were predicted.

use crate::{
    qps::QpPair,
    shared::{Delivery, SharedState, STEP_COMPLETIONS},
    worker::Worker,
};
use anyhow::{bail, ensure, Context as _, Result};
use ferro_verbs::{errno::*, Access, Completion, Cq, Memory, Mr, Opcode, Pd, RecvWr, Srq, Status};
use std::{
    cell::RefCell,
    collections::VecDeque,
    rc::Rc,
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

/// Set in the id of each receive request.
pub const RECEIVE: u64 = 1 << 63;
pub const SLOT_BYTES: usize = 2048;
pub const TOO_MANY: u32 = 1 << 30;
const SLOTS: usize = 16;
const TIME_LIMIT: Duration = Duration::from_secs(120);

/// An SRQ of one thread.
pub struct SrqModel {
    pub srq: Srq,
    pub pd: u64,
    /// The arena of its receive buffers, which decides the end of a pair that may use it.
    pub arena: usize,
    pub posted: VecDeque<RecvWr>,
    pub depth: usize,
    pub limit: usize,
}

/// A thread's receive buffers in the shared SRQ. Any thread's message may land in them.
pub struct SrqSlots {
    pub srq: Srq,
    /// The slots, and then a word for the counter's value.
    pub mr: Mr,
    is_posted: [bool; SLOTS],
}

impl SrqSlots {
    pub const WORD: usize = SLOTS * SLOT_BYTES;

    pub fn new(shared: &SharedState, pd: &Pd) -> Result<Self> {
        Ok(Self {
            srq: shared.srq.local(),
            mr: pd.register(&Memory::new(Self::WORD + 8)?, Access::LOCAL_WRITE)?,
            is_posted: [false; SLOTS],
        })
    }

    pub fn posted(&self) -> u32 {
        self.is_posted.map(u32::from).iter().sum()
    }
}

/// The fields of a successful CQE that are compared. A send CQE's length is not.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CqeFields {
    pub opcode: Opcode,
    pub bytes: Option<u32>,
    pub immediate: Option<u32>,
    pub invalidated: Option<u32>,
}

impl CqeFields {
    pub fn of(opcode: Opcode) -> Self {
        Self {
            opcode,
            bytes: None,
            immediate: None,
            invalidated: None,
        }
    }
}

#[derive(Debug)]
pub struct Expected {
    pub qpn: u32,
    pub id: u64,
    pub outcome: Result<CqeFields, Status>,
    /// For a WR of the shared SRQ, whose `wr_id` cannot be predicted: the bytes that it receives.
    pub slot_bytes: Option<Vec<u8>>,
}

impl Worker<'_> {
    /// Replaces a CQ. The old one is destroyed with the last QP that uses it.
    pub fn change_cqs(&mut self) -> Result<()> {
        let entries = self.any_cq_size(1);
        let refusal = [0, TOO_MANY].contains(&entries).then_some(EINVAL);
        let cq = self.verb("create_cq", refusal, self.context.create_cq(entries))?;
        self.cqs.splice(1..1, cq);
        self.cqs.truncate(4);
        Ok(())
    }

    fn any_cq_size(&mut self, users: u32) -> u32 {
        let enough = users * STEP_COMPLETIONS + self.rng.u32(..200);
        self.weighted(&[(8, enough), (1, 0), (1, TOO_MANY)])
    }

    pub fn resize_any_cq(&mut self) -> Result<()> {
        let cq = self.cqs[self.rng.usize(..self.cqs.len())].clone();
        self.resize_cq(&cq)
    }

    pub fn is_shared(&self, cq: &Cq) -> bool {
        cq.element() == self.cqs[0].element()
    }

    fn resize_cq(&mut self, cq: &Cq) -> Result<()> {
        let is_shared = self.is_shared(cq);
        let entries = self.any_cq_size(if is_shared { self.shared.threads } else { 1 });
        let refusal = [0, TOO_MANY].contains(&entries).then_some(EINVAL);
        let before = cq.capacity();
        let is_right = match self.verb("resize_cq", refusal, cq.resize(entries))? {
            Some(()) => cq.capacity() >= entries,
            None => cq.capacity() == before,
        };
        ensure!(is_right || is_shared, "{entries} became {}", cq.capacity());
        Ok(())
    }

    pub fn change_srqs(&mut self) -> Result<()> {
        let domain = self.any_pd();
        let (depth, sges) =
            self.weighted(&[(4, (4, 2)), (4, (7, 2)), (1, (TOO_MANY, 2)), (1, (4, 99))]);
        let refusal = (depth == TOO_MANY || sges == 99).then_some(EINVAL);
        if let Some(srq) = self.verb("create_srq", refusal, domain.pd.create_srq(depth, sges))? {
            let queue = SrqModel {
                depth: srq.query()?.max_wr as usize,
                srq,
                pd: domain.id,
                arena: self.rng.usize(..2),
                posted: VecDeque::new(),
                limit: 0,
            };
            ensure!(queue.depth >= depth as usize, "the SRQ is too small");
            self.srqs.insert(0, Rc::new(RefCell::new(queue)));
            self.srqs.truncate(3);
        }
        Ok(())
    }

    pub fn modify_srq(&mut self) -> Result<()> {
        let Some(queue) = self.srqs.get(self.rng.usize(..4)).cloned() else {
            let depth = (self.shared.threads * STEP_COMPLETIONS) << self.rng.u8(..3);
            let outcome = self.slots.srq.resize(depth);
            return self.verb("resize the shared SRQ", None, outcome).map(drop);
        };
        let (mut queue, size) = (queue.borrow_mut(), self.pick(&[1, 2, 4, 8, 16]));
        if self.rng.bool() {
            let refusal = (size < queue.posted.len()).then_some(EINVAL);
            let done = self.verb("resize_srq", refusal, queue.srq.resize(size as u32))?;
            queue.depth = done.map_or(queue.depth, |()| size);
        } else {
            let refusal = (size > queue.depth).then_some(EINVAL);
            let done = self.verb("arm_srq", refusal, queue.srq.arm(size as u32))?;
            queue.limit = done.map_or(queue.limit, |()| size);
        }
        queue.check()
    }

    /// Posts a receive to the shared SRQ, for a message that is about to consume one.
    pub fn post_slot(&mut self) -> Result<()> {
        let start = Instant::now();
        let slot = loop {
            self.check_deliveries()?;
            if let Some(slot) = self.slots.is_posted.iter().position(|posted| !posted) {
                break slot;
            }
            ensure!(start.elapsed() < TIME_LIMIT, "no receive ever comes back");
            thread::yield_now();
        };
        self.slots.is_posted[slot] = true;
        let id = RECEIVE | (self.index * SLOTS + slot) as u64;
        let request = RecvWr::new(id, self.slots.mr.sge(slot * SLOT_BYTES, SLOT_BYTES));
        let outcome = self.slots.srq.post_recv(&[request]);
        self.verb("post to the shared SRQ", None, outcome).map(drop)
    }

    pub fn check_deliveries(&mut self) -> Result<()> {
        let own = take_from(&self.shared.deliveries, |claim| claim.owner == self.index);
        for Delivery { slot, bytes, .. } in own {
            let was_posted = std::mem::take(&mut self.slots.is_posted[slot]);
            ensure!(was_posted, "slot {slot} of the shared SRQ completed twice");
            let found = self.slots.mr.read(slot * SLOT_BYTES, bytes.len());
            ensure!(
                found == bytes,
                "slot {slot} of the shared SRQ has other bytes"
            );
        }
        Ok(())
    }

    /// Polls until every predicted CQE has arrived, and then once more.
    pub fn collect(&mut self, pair: &QpPair) -> Result<()> {
        if !self.expected.is_empty() && self.rarely() {
            let side = self.rng.usize(..2);
            self.resize_cq(&pair.ends[side].cq)?;
        }
        // The number of polls depends on timing, so draw random numbers only outside the loop.
        let (start, most) = (Instant::now(), self.rng.u16(1..8));
        loop {
            let is_last = self.expected.is_empty();
            for end in &pair.ends {
                let (mut found, is_shared) = (end.cq.poll_many(most)?, self.is_shared(&end.cq));
                if is_shared {
                    self.shared.completions.lock().unwrap().append(&mut found);
                    found = take_from(&self.shared.completions, |c| c.qp_num == end.qp.number());
                }
                for completion in found {
                    (self.compare(&completion, !is_shared))
                        .with_context(|| format!("{completion:x?}"))?;
                }
            }
            if is_last {
                return Ok(());
            }
            ensure!(
                start.elapsed() < TIME_LIMIT,
                "never came: {:x?}",
                self.expected
            );
            thread::yield_now();
        }
    }

    /// Threads that poll one CQ may pass on its CQEs out of order.
    fn compare(&mut self, found: &Completion, is_in_order: bool) -> Result<()> {
        let is_receive = found.id & RECEIVE != 0;
        let place = self.expected.iter().position(|expected| {
            let is_same_queue = (expected.id & RECEIVE != 0) == is_receive;
            expected.qpn == found.qp_num
                && is_same_queue
                && (is_in_order || expected.id == found.id)
        });
        let Some(expected) = place.map(|place| self.expected.remove(place)) else {
            bail!("it is none of {:x?}", self.expected);
        };
        let outcome = match found.status {
            Status::SUCCESS => Ok(CqeFields {
                opcode: found.opcode,
                bytes: is_receive.then_some(found.byte_len),
                immediate: found.immediate,
                invalidated: found.invalidated,
            }),
            failure => Err(failure),
        };
        let has_right_id = expected.id == found.id || expected.slot_bytes.is_some();
        ensure!(
            has_right_id && outcome == expected.outcome,
            "expected {:#x} with {:x?}",
            expected.id,
            expected.outcome
        );
        if let Some(bytes) = expected.slot_bytes {
            let number = (found.id & !RECEIVE) as usize;
            let (owner, slot) = (number / SLOTS, number % SLOTS);
            (self.shared.deliveries.lock().unwrap()).push(Delivery { owner, slot, bytes });
            let whose = if owner == self.index {
                "its own"
            } else {
                "another"
            };
            self.note(format!("sent to {whose} thread"));
        }
        self.note(match outcome {
            Ok(fields) => format!("{:?}", fields.opcode),
            Err(status) => format!("{status:?}"),
        });
        Ok(())
    }
}

impl SrqModel {
    pub fn take(&mut self) -> Option<RecvWr> {
        let request = self.posted.pop_front()?;
        if self.posted.len() < self.limit {
            self.limit = 0;
        }
        Some(request)
    }

    pub fn check(&self) -> Result<()> {
        let found = self.srq.query()?;
        ensure!(
            (found.max_wr as usize, found.srq_limit as usize) == (self.depth, self.limit),
            "{found:?} should have depth {} and limit {}",
            self.depth,
            self.limit
        );
        Ok(())
    }
}

fn take_from<T>(list: &Mutex<Vec<T>>, is_wanted: impl Fn(&T) -> bool) -> Vec<T> {
    let mut list = list.lock().unwrap();
    let (wanted, rest) = list.drain(..).partition(is_wanted);
    *list = rest;
    wanted
}
