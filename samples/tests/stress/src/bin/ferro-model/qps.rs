// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Steps that create, modify, query and destroy QPs, which come in connected pairs.

use crate::{
    keys::Accessor,
    memory::{Domain, REMOTE_ACCESS, SHARED_PD},
    queues::{SrqModel, TOO_MANY},
    transport::SendModel,
    worker::Worker,
};
use anyhow::{ensure, Result};
use ferro_verbs::{errno::*, Access, Ah, Cq, Mask, Qp, QpAttr, QpInit, QpType, RecvWr, State};
use std::{cell::RefCell, collections::VecDeque, fmt, rc::Rc};

pub const DEPTH: usize = 4;
pub const QKEY: u32 = 0x1234;
pub const MAX_PSN: u32 = 0xff_ffff;
pub const INLINE_BYTES: u32 = 64;

pub enum Receives {
    Own(VecDeque<RecvWr>),
    Srq(Rc<RefCell<SrqModel>>),
    /// The SRQ that the threads share.
    SharedSrq,
}

pub struct End {
    pub qp: Qp,
    pub cq: Cq,
    pub state: State,
    /// The state in `ibv_qp`, by which the provider rejects WRs.
    pub cached_state: State,
    pub access: Access,
    /// The PSN of this end's next request.
    pub psn: u32,
    pub sends: VecDeque<SendModel>,
    pub receives: Receives,
    /// The receive WR that a message has consumed but not yet completed.
    pub current_receive: Option<RecvWr>,
}

pub struct QpPair {
    pub kind: QpType,
    pub domain: Domain,
    pub ah: Option<Ah>,
    pub ends: [End; 2],
}

impl QpPair {
    pub fn accessor(&self, side: usize, is_remote: bool) -> Accessor {
        Accessor {
            pd: self.domain.id,
            qpn: self.ends[side].qp.number(),
            is_remote,
        }
    }
}

impl fmt::Display for QpPair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ends = self.ends.each_ref().map(|end| (end.qp.number(), end.state));
        write!(f, "the {:?} QPs {ends:x?}", self.kind)
    }
}

fn has_transition(from: State, to: State) -> bool {
    match to {
        State::RESET => true,
        State::ERR => from != State::RESET,
        State::INIT => [State::RESET, State::INIT].contains(&from),
        State::RTR => from == State::INIT,
        State::RTS => [State::RTR, State::RTS, State::SQD, State::SQE].contains(&from),
        State::SQD => [State::RTS, State::SQD].contains(&from),
        _ => false,
    }
}

impl Worker<'_> {
    pub fn change_pairs(&mut self) -> Result<()> {
        if self.pairs.len() > self.rng.usize(1..4) {
            let pair = self.pairs.swap_remove(self.rng.usize(..self.pairs.len()));
            return self.destroy(pair);
        }
        let kind = self.weighted(&[(4, QpType::RC), (1, QpType::UC), (1, QpType::UD)]);
        let domain = self.any_pd();
        if self.rarely() {
            let init = QpInit::new(kind, &self.cqs[0], TOO_MANY);
            self.verb("create_qp", Some(EINVAL), domain.pd.create_qp(init))?;
        }
        let ends = [
            self.new_end(kind, &domain, 0)?,
            self.new_end(kind, &domain, 1)?,
        ];
        let ah = (kind == QpType::UD).then(|| domain.pd.create_ah(self.path));
        self.pairs.push(QpPair {
            ah: ah.transpose()?,
            kind,
            domain,
            ends,
        });
        Ok(())
    }

    fn new_end(&mut self, kind: QpType, domain: &Domain, side: usize) -> Result<End> {
        let cq = self.cqs[self.rng.usize(..self.cqs.len()) * self.rng.usize(..2)].clone();
        let srq = (self.srqs.iter()).find(|queue| queue.borrow().arena == side);
        let (receives, srq, cq) = match (self.rng.u8(..3), srq) {
            (0, Some(queue)) => {
                let srq = queue.borrow().srq.clone();
                (Receives::Srq(queue.clone()), Some(srq), cq)
            }
            // CQEs of the shared SRQ are matched only by order, so the QP needs its own CQ.
            (1, _) if kind == QpType::RC => {
                let own = self.context.create_cq(crate::shared::STEP_COMPLETIONS)?;
                (Receives::SharedSrq, Some(self.slots.srq.clone()), own)
            }
            _ => (Receives::Own(VecDeque::new()), None, cq),
        };
        let mut init = QpInit::new(kind, &cq, DEPTH as u32);
        (init.cap.max_send_sge, init.cap.max_recv_sge) = (2, 2);
        (init.srq, init.cap.max_inline_data) = (srq.as_ref(), INLINE_BYTES);
        let qp = self.verb("create_qp", None, domain.pd.create_qp(init))?;
        Ok(End {
            qp: qp.expect("it was not refused"),
            cq,
            state: State::RESET,
            cached_state: State::RESET,
            access: Access::empty(),
            psn: MAX_PSN - self.rng.u32(..50),
            sends: VecDeque::new(),
            receives,
            current_receive: None,
        })
    }

    /// Destroying a QP must remove its unpolled CQEs.
    fn destroy(&mut self, pair: QpPair) -> Result<()> {
        let cqs = pair.ends.each_ref().map(|end| end.cq.clone());
        for end in &pair.ends {
            if end.state != State::RESET && !self.is_shared(&end.cq) {
                self.verb("modify_qp", None, end.qp.set_state(State::ERR))?;
            }
        }
        drop(pair);
        for cq in cqs.iter().filter(|cq| !self.is_shared(cq)) {
            let stale = cq.poll()?;
            ensure!(stale.is_none(), "a destroyed QP has left {stale:?}");
        }
        self.note("destroy_qp done".into());
        Ok(())
    }

    /// Spares the shared objects: while ib_core tries to destroy one, other threads get `EBUSY`.
    pub fn destroy_in_use(&mut self, pair: &mut QpPair, side: usize) -> Result<()> {
        let end = &pair.ends[side];
        let error = match (self.rng.u8(..3), &end.receives) {
            (0, Receives::Srq(queue)) => queue.borrow().srq.destroy_in_use(),
            (1, _) if pair.domain.id != SHARED_PD => pair.domain.pd.destroy_in_use(),
            _ if !self.is_shared(&end.cq) => end.cq.destroy_in_use(),
            _ => return Ok(()),
        };
        self.verb::<()>("destroy", Some(EBUSY), Err(error))
            .map(drop)
    }

    pub fn modify(&mut self, pair: &mut QpPair, side: usize) -> Result<()> {
        let (to, is_valid) = (State(self.rng.u32(..7)), self.rng.u8(..4) != 0);
        let to = self.weighted(&[(3, to), (1, State::SQD)]);
        self.move_to(pair, side, to, is_valid)
    }

    /// Takes both ends to RTS.
    pub fn bring_to_rts(&mut self, pair: &mut QpPair) -> Result<()> {
        self.ensure_full_mrs(&pair.domain)?;
        for side in 0..2 {
            while pair.ends[side].state != State::RTS {
                let next = match pair.ends[side].state {
                    State::ERR => State::RESET,
                    State::RESET => State::INIT,
                    State::INIT => State::RTR,
                    _ => State::RTS,
                };
                self.move_to(pair, side, next, true)?;
                self.collect(pair)?;
            }
        }
        Ok(())
    }

    fn move_to(&mut self, pair: &mut QpPair, side: usize, to: State, is_valid: bool) -> Result<()> {
        let (end, peer) = (&pair.ends[side], &pair.ends[1 - side]);
        let mut attributes = QpAttr {
            access: self.mostly_all(REMOTE_ACCESS),
            qkey: QKEY,
            sq_psn: end.psn,
            rq_psn: peer.psn,
            timeout: 4,
            retry_cnt: 1,
            rnr_retry: 0,
            ..QpAttr::towards(self.path, peer.qp.number()).to(to)
        };
        let mut mask = match to.0 == end.state.0 + 1 {
            true => Mask::required(pair.kind, to),
            false => Mask::STATE,
        };
        if to == State::RTS && pair.kind != QpType::UD && self.rng.bool() {
            mask |= Mask::ACCESS_FLAGS;
        }
        if !is_valid {
            self.make_invalid(pair.kind, end.state, &mut attributes, &mut mask);
        }
        let is_legal = is_valid && has_transition(end.state, to);
        if is_legal {
            self.predict_modification(pair, side, &attributes, mask)?;
        }
        let outcome = pair.ends[side].qp.modify(attributes, mask);
        let name = format!("modify_qp to {to:?}");
        self.verb(&name, (!is_legal).then_some(EINVAL), outcome)?;
        Ok(())
    }

    fn make_invalid(
        &mut self,
        kind: QpType,
        from: State,
        attributes: &mut QpAttr,
        mask: &mut Mask,
    ) {
        let required = match attributes.state.0 == from.0 + 1 {
            true => Mask::required(kind, attributes.state) - Mask::STATE,
            false => Mask::empty(),
        };
        match (self.rng.u8(..3), self.rng.choice(Vec::from_iter(required))) {
            (0, Some(bit)) => mask.remove(bit),
            (1, _) if kind == QpType::UD => mask.insert(Mask::PATH_MTU),
            (1, _) => mask.insert(Mask::QKEY),
            _ => (*mask, attributes.pkey_index) = (*mask | Mask::PKEY_INDEX, 999),
        }
    }

    fn predict_modification(
        &mut self,
        pair: &mut QpPair,
        side: usize,
        new: &QpAttr,
        mask: Mask,
    ) -> Result<()> {
        let end = &mut pair.ends[side];
        (end.state, end.cached_state) = (new.state, new.state);
        if mask.contains(Mask::ACCESS_FLAGS) {
            end.access = new.access;
        }
        if new.state == State::RESET {
            (end.current_receive, end.access) = (None, Access::empty());
            end.sends.clear();
            if let Receives::Own(posted) = &mut end.receives {
                posted.clear();
            }
        }
        self.advance(pair)
    }

    pub fn query(&mut self, pair: &mut QpPair, side: usize) -> Result<()> {
        let outcome = self.verb("query_qp", None, pair.ends[side].qp.query())?;
        let (found, end) = (outcome.expect("it was not refused"), &pair.ends[side]);
        let peer = &pair.ends[1 - side];
        ensure!(
            (found.state, found.access) == (end.state, end.access),
            "{found:?}"
        );
        if pair.kind == QpType::RC && end.state == State::RTS {
            let expected = (peer.qp.number(), end.psn, peer.psn);
            let is_right = (found.dest_qp_num, found.sq_psn, found.rq_psn) == expected;
            ensure!(is_right, "{found:x?} should have {expected:x?}");
        }
        if let Receives::Srq(queue) = &end.receives {
            queue.borrow().check()?;
        }
        pair.ends[side].cached_state = found.state;
        Ok(())
    }
}

impl QpPair {
    /// Whether an end can reach the counter that the threads share.
    pub fn can_reach_counter(&self, side: usize) -> bool {
        (self.kind, self.domain.id) == (QpType::RC, SHARED_PD)
            && self.ends.iter().all(|end| end.state == State::RTS)
            && self.ends[1 - side].access.contains(Access::REMOTE_ATOMIC)
    }
}
