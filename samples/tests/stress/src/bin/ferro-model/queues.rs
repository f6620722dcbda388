// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Steps on CQs and SRQs, and the comparison of completions with those that were predicted.

use crate::{
    common::{Claim, Common, STEP_COMPLETIONS},
    links::Link,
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
const PATIENCE: Duration = Duration::from_secs(120);

/// An SRQ of one thread.
pub struct SharedQueue {
    pub srq: Srq,
    pub pd: u64,
    /// That of the receive buffers, and so the end of a link that may use the queue.
    pub arena: usize,
    pub posted: VecDeque<RecvWr>,
    pub depth: usize,
    pub limit: usize,
}

/// A thread's buffers for the SRQ that the threads share. Any of them may send to these.
pub struct Inbox {
    pub srq: Srq,
    /// The slots, and then a word for the counter's value.
    pub mr: Mr,
    is_posted: [bool; SLOTS],
}

impl Inbox {
    pub const WORD: usize = SLOTS * SLOT_BYTES;

    pub fn new(common: &Common, pd: &Pd) -> Result<Self> {
        Ok(Self {
            srq: common.srq.local(),
            mr: pd.register(&Memory::new(Self::WORD + 8)?, Access::LOCAL_WRITE)?,
            is_posted: [false; SLOTS],
        })
    }

    pub fn posted(&self) -> u32 {
        self.is_posted.map(u32::from).iter().sum()
    }
}

/// What a successful completion says. A requester's has no length.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Details {
    pub opcode: Opcode,
    pub bytes: Option<u32>,
    pub immediate: Option<u32>,
    pub invalidated: Option<u32>,
}

impl Details {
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
    pub outcome: Result<Details, Status>,
    /// For a request of the threads' SRQ, whose id nobody can know: the bytes that it gets.
    pub slot_bytes: Option<Vec<u8>>,
}

impl Worker<'_> {
    /// A CQ that is given up goes with the last QP that uses it.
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
        let entries = self.any_cq_size(if is_shared { self.common.threads } else { 1 });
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
            let queue = SharedQueue {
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
            let depth = (self.common.threads * STEP_COMPLETIONS) << self.rng.u8(..3);
            let outcome = self.inbox.srq.resize(depth);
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

    /// Adds a receive to the threads' SRQ, for a message that is about to take one.
    pub fn post_slot(&mut self) -> Result<()> {
        let start = Instant::now();
        let slot = loop {
            self.check_claims()?;
            if let Some(slot) = self.inbox.is_posted.iter().position(|posted| !posted) {
                break slot;
            }
            ensure!(start.elapsed() < PATIENCE, "no receive ever comes back");
            thread::yield_now();
        };
        self.inbox.is_posted[slot] = true;
        let id = RECEIVE | (self.index * SLOTS + slot) as u64;
        let request = RecvWr::new(id, self.inbox.mr.sge(slot * SLOT_BYTES, SLOT_BYTES));
        let outcome = self.inbox.srq.post_recv(&[request]);
        self.verb("post to the shared SRQ", None, outcome).map(drop)
    }

    pub fn check_claims(&mut self) -> Result<()> {
        let own = take_from(&self.common.claims, |claim| claim.owner == self.index);
        for Claim { slot, bytes, .. } in own {
            let was_posted = std::mem::take(&mut self.inbox.is_posted[slot]);
            ensure!(was_posted, "slot {slot} of the shared SRQ completed twice");
            let found = self.inbox.mr.read(slot * SLOT_BYTES, bytes.len());
            ensure!(
                found == bytes,
                "slot {slot} of the shared SRQ has other bytes"
            );
        }
        Ok(())
    }

    /// Polls until all that was predicted has come, and then once more.
    pub fn collect(&mut self, link: &Link) -> Result<()> {
        if !self.expected.is_empty() && self.rarely() {
            let side = self.rng.usize(..2);
            self.resize_cq(&link.ends[side].cq)?;
        }
        // How often the queues are polled depends on timing, and the seed's choices must not.
        let (start, most) = (Instant::now(), self.rng.u16(1..8));
        loop {
            let is_last = self.expected.is_empty();
            for end in &link.ends {
                let (mut found, is_shared) = (end.cq.poll_many(most)?, self.is_shared(&end.cq));
                if is_shared {
                    self.common.completions.lock().unwrap().append(&mut found);
                    found = take_from(&self.common.completions, |c| c.qp_num == end.qp.number());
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
                start.elapsed() < PATIENCE,
                "never came: {:x?}",
                self.expected
            );
            thread::yield_now();
        }
    }

    /// Threads that poll one CQ may hand on its completions in another order.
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
            Status::SUCCESS => Ok(Details {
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
            (self.common.claims.lock().unwrap()).push(Claim { owner, slot, bytes });
            let whose = if owner == self.index {
                "its own"
            } else {
                "another"
            };
            self.note(format!("sent to {whose} thread"));
        }
        self.note(match outcome {
            Ok(details) => format!("{:?}", details.opcode),
            Err(status) => format!("{status:?}"),
        });
        Ok(())
    }
}

impl SharedQueue {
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
