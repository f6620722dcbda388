// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Steps that create, modify, query and destroy QPs. They come in pairs that talk to each other.

use crate::{
    keys::User,
    memory::{Domain, REMOTE_RIGHTS, SHARED_PD},
    queues::{SharedQueue, TOO_MANY},
    transport::Work,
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
    Srq(Rc<RefCell<SharedQueue>>),
    /// The SRQ that the threads share.
    Common,
}

pub struct End {
    pub qp: Qp,
    pub cq: Cq,
    pub state: State,
    /// The state that the provider last heard of, by which it refuses work.
    pub known_state: State,
    pub access: Access,
    /// Of this end's next request.
    pub psn: u32,
    pub sends: VecDeque<Work>,
    pub receives: Receives,
    /// The receive request that a message has taken and not completed.
    pub held: Option<RecvWr>,
}

pub struct Link {
    pub kind: QpType,
    pub domain: Domain,
    pub ah: Option<Ah>,
    pub ends: [End; 2],
}

impl Link {
    pub fn user(&self, side: usize, is_remote: bool) -> User {
        User {
            pd: self.domain.id,
            qpn: self.ends[side].qp.number(),
            is_remote,
        }
    }
}

impl fmt::Display for Link {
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
    pub fn change_links(&mut self) -> Result<()> {
        if self.links.len() > self.rng.usize(1..4) {
            let link = self.links.swap_remove(self.rng.usize(..self.links.len()));
            return self.destroy(link);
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
        self.links.push(Link {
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
            // Its completions are told apart only by their order, and must always come.
            (1, _) if kind == QpType::RC => {
                let own = self.context.create_cq(crate::common::STEP_COMPLETIONS)?;
                (Receives::Common, Some(self.inbox.srq.clone()), own)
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
            known_state: State::RESET,
            access: Access::empty(),
            psn: MAX_PSN - self.rng.u32(..50),
            sends: VecDeque::new(),
            receives,
            held: None,
        })
    }

    /// A QP takes with it the completions that have not been polled.
    fn destroy(&mut self, link: Link) -> Result<()> {
        let cqs = link.ends.each_ref().map(|end| end.cq.clone());
        for end in &link.ends {
            if end.state != State::RESET && !self.is_shared(&end.cq) {
                self.verb("modify_qp", None, end.qp.set_state(State::ERR))?;
            }
        }
        drop(link);
        for cq in cqs.iter().filter(|cq| !self.is_shared(cq)) {
            let stale = cq.poll()?;
            ensure!(stale.is_none(), "a destroyed QP has left {stale:?}");
        }
        self.note("destroy_qp done".into());
        Ok(())
    }

    /// Not on what the threads share: while ib_core tries, it refuses the others with `EBUSY`.
    pub fn destroy_in_use(&mut self, link: &mut Link, side: usize) -> Result<()> {
        let end = &link.ends[side];
        let error = match (self.rng.u8(..3), &end.receives) {
            (0, Receives::Srq(queue)) => queue.borrow().srq.destroy_in_use(),
            (1, _) if link.domain.id != SHARED_PD => link.domain.pd.destroy_in_use(),
            _ if !self.is_shared(&end.cq) => end.cq.destroy_in_use(),
            _ => return Ok(()),
        };
        self.verb::<()>("destroy", Some(EBUSY), Err(error))
            .map(drop)
    }

    pub fn modify(&mut self, link: &mut Link, side: usize) -> Result<()> {
        let (to, is_sound) = (State(self.rng.u32(..7)), self.rng.u8(..4) != 0);
        let to = self.weighted(&[(3, to), (1, State::SQD)]);
        self.move_to(link, side, to, is_sound)
    }

    /// Takes both ends to RTS.
    pub fn repair(&mut self, link: &mut Link) -> Result<()> {
        self.furnish(&link.domain)?;
        for side in 0..2 {
            while link.ends[side].state != State::RTS {
                let next = match link.ends[side].state {
                    State::ERR => State::RESET,
                    State::RESET => State::INIT,
                    State::INIT => State::RTR,
                    _ => State::RTS,
                };
                self.move_to(link, side, next, true)?;
                self.collect(link)?;
            }
        }
        Ok(())
    }

    fn move_to(&mut self, link: &mut Link, side: usize, to: State, is_sound: bool) -> Result<()> {
        let (end, peer) = (&link.ends[side], &link.ends[1 - side]);
        let mut attributes = QpAttr {
            access: self.most_of(REMOTE_RIGHTS),
            qkey: QKEY,
            sq_psn: end.psn,
            rq_psn: peer.psn,
            timeout: 4,
            retry_cnt: 1,
            rnr_retry: 0,
            ..QpAttr::towards(self.path, peer.qp.number()).to(to)
        };
        let mut mask = match to.0 == end.state.0 + 1 {
            true => Mask::required(link.kind, to),
            false => Mask::STATE,
        };
        if to == State::RTS && link.kind != QpType::UD && self.rng.bool() {
            mask |= Mask::ACCESS_FLAGS;
        }
        if !is_sound {
            self.spoil(link.kind, end.state, &mut attributes, &mut mask);
        }
        let is_legal = is_sound && has_transition(end.state, to);
        if is_legal {
            self.predict_modification(link, side, &attributes, mask)?;
        }
        let outcome = link.ends[side].qp.modify(attributes, mask);
        let name = format!("modify_qp to {to:?}");
        self.verb(&name, (!is_legal).then_some(EINVAL), outcome)?;
        Ok(())
    }

    fn spoil(&mut self, kind: QpType, from: State, attributes: &mut QpAttr, mask: &mut Mask) {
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
        link: &mut Link,
        side: usize,
        new: &QpAttr,
        mask: Mask,
    ) -> Result<()> {
        let end = &mut link.ends[side];
        (end.state, end.known_state) = (new.state, new.state);
        if mask.contains(Mask::ACCESS_FLAGS) {
            end.access = new.access;
        }
        if new.state == State::RESET {
            (end.held, end.access) = (None, Access::empty());
            end.sends.clear();
            if let Receives::Own(posted) = &mut end.receives {
                posted.clear();
            }
        }
        self.advance(link)
    }

    pub fn query(&mut self, link: &mut Link, side: usize) -> Result<()> {
        let outcome = self.verb("query_qp", None, link.ends[side].qp.query())?;
        let (found, end) = (outcome.expect("it was not refused"), &link.ends[side]);
        let peer = &link.ends[1 - side];
        ensure!(
            (found.state, found.access) == (end.state, end.access),
            "{found:?}"
        );
        if link.kind == QpType::RC && end.state == State::RTS {
            let expected = (peer.qp.number(), end.psn, peer.psn);
            let is_right = (found.dest_qp_num, found.sq_psn, found.rq_psn) == expected;
            ensure!(is_right, "{found:x?} should have {expected:x?}");
        }
        if let Receives::Srq(queue) = &end.receives {
            queue.borrow().check()?;
        }
        link.ends[side].known_state = found.state;
        Ok(())
    }
}

impl Link {
    /// Whether an end can reach the counter that the threads share.
    pub fn can_count(&self, side: usize) -> bool {
        (self.kind, self.domain.id) == (QpType::RC, SHARED_PD)
            && self.ends.iter().all(|end| end.state == State::RTS)
            && self.ends[1 - side].access.contains(Access::REMOTE_ATOMIC)
    }
}
