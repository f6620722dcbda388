// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Steps that post work.

use crate::{
    keys::{Accessor, Bind, KeyKind, TAG},
    memory::REMOTE_ACCESS,
    qps::{QpPair, Receives, DEPTH, INLINE_BYTES, MAX_PSN, QKEY},
    queues::{CqeFields, SrqSlots, RECEIVE},
    transport::{Action, SendModel, MTU},
    worker::Worker,
};
use anyhow::{ensure, Context as _, Result};
use ferro_verbs::{
    errno::*, pattern, Access, Binding, Data, Destination, Mw, Op, Opcode, QpType, RecvWr, Remote,
    SendFlags, SendWr, Sge, State,
};

fn remote(place: Sge) -> Remote {
    Remote {
        addr: place.addr,
        rkey: place.lkey,
    }
}

fn destination(pair: &QpPair, side: usize, qkey: u32) -> Destination {
    (pair.ah.clone()).map_or(Destination::Connected, |ah| Destination::Datagram {
        ah,
        qp_num: pair.ends[1 - side].qp.number(),
        qkey,
    })
}

impl Worker<'_> {
    fn sges(&mut self, side: usize, accessor: Accessor, right: Access, length: u32) -> Vec<Sge> {
        let first = self.rng.u32(..=length);
        let lengths = [&[length][..], &[first, length - first]][self.rng.usize(..2)].to_vec();
        let place = |length| {
            self.keys
                .place(&mut self.rng, side, accessor, right, length)
        };
        lengths.into_iter().map(place).collect()
    }

    /// Checks that a post accepted the first `accepted` of its WRs and no more.
    fn posted(
        &mut self,
        name: &str,
        accepted: usize,
        refusal: Option<i32>,
        outcome: ferro_verbs::Result,
    ) -> Result<()> {
        let bad = outcome.as_ref().err().and_then(|error| error.bad_request);
        self.verb(name, refusal, outcome)?;
        ensure!(
            bad.is_none_or(|bad| bad == accepted),
            "{name} stopped at {bad:?}, not {accepted}"
        );
        Ok(())
    }

    pub fn post_receives(&mut self, pair: &mut QpPair, side: usize) -> Result<()> {
        let count = self.rng.usize(1..=DEPTH);
        let (mut accessor, end) = (pair.accessor(side, false), &mut pair.ends[side]);
        if let Receives::Srq(queue) = &end.receives {
            accessor.pd = queue.borrow().pd;
        }
        let requests = Vec::from_iter((0..count).map(|_| {
            let length = self.weighted(&[(6, 5000), (1, 1024), (1, 0)]);
            RecvWr {
                id: RECEIVE | self.new_id(),
                sges: self.sges(side, accessor, Access::LOCAL_WRITE, length),
            }
        }));
        let full = |room: usize| (room.min(count), (room < count).then_some(ENOMEM));
        let ((accepted, refusal), outcome) = match &mut end.receives {
            Receives::Srq(queue) => {
                let mut queue = queue.borrow_mut();
                let expected = full(queue.depth - queue.posted.len());
                queue.posted.extend(requests[..expected.0].iter().cloned());
                (expected, queue.srq.post_recv(&requests))
            }
            Receives::Own(posted) if end.state != State::RESET => {
                let expected =
                    full(DEPTH - posted.len() - usize::from(end.current_receive.is_some()));
                posted.extend(requests[..expected.0].iter().cloned());
                (expected, end.qp.post_recv(&requests))
            }
            _ => ((0, Some(EINVAL)), end.qp.post_recv(&requests)),
        };
        self.posted("post_recv", accepted, refusal, outcome)?;
        self.advance(pair)
    }

    /// The key of a window, most likely one that `accessor` can invalidate.
    fn window_key(&mut self, arena: usize, accessor: Accessor) -> Option<u32> {
        let allow_invalid = self.rarely();
        let windows = self.keys.live.iter().filter(|entry| {
            let is_eligible = entry.pd == accessor.pd && entry.key_kind == KeyKind::MwType2;
            let is_own = entry
                .bound
                .is_none_or(|bound| bound.1 == accessor.qpn || !accessor.is_remote);
            entry.arena == arena && (allow_invalid || is_eligible && is_own)
        });
        let key = self.rng.choice(Vec::from_iter(windows))?.key;
        Some(key ^ u32::from(self.rarely()))
    }

    fn any_bind(&mut self, side: usize, accessor: Accessor, key_kind: KeyKind) -> Option<Bind> {
        let (length, allow_invalid) = (self.weighted(&[(4, 5000), (2, 64), (1, 0)]), self.rarely());
        let needed = Access::MW_BIND | Access::LOCAL_WRITE;
        let place = self
            .keys
            .place(&mut self.rng, side, accessor, needed, length);
        let region = self.regions.iter().find(|r| r.mr.lkey() == place.lkey)?;
        let region_pd = (place.addr >= region.mr.address())
            .then(|| self.keys.get(place.lkey))??
            .pd;
        let windows =
            (self.windows.iter().filter(|window| window.arena == side)).filter(|window| {
                let entry = self.keys.get(window.mw.rkey()).expect("it has a grant");
                let is_free = key_kind == KeyKind::MwType1 || entry.bound.is_none();
                // libibverbs itself rejects an MR of another PD than the MW's.
                (entry.key_kind, entry.pd) == (key_kind, region_pd) && (is_free || allow_invalid)
            });
        let old = self.rng.choice(Vec::from_iter(windows))?.mw.rkey();
        let tag = if key_kind == KeyKind::MwType1 {
            old + 1
        } else {
            self.rng.u32(..)
        };
        Some(Bind {
            key: old & !TAG | tag & TAG,
            place,
            access: self.mostly_all(REMOTE_ACCESS),
        })
    }

    fn any_work(&mut self, pair: &QpPair, side: usize) -> SendModel {
        let (accessor, peer) = (pair.accessor(side, false), pair.accessor(1 - side, true));
        let most = self.weighted(&[(4, INLINE_BYTES), (4, MTU + 1), (3, 4200), (1, 0)]);
        let mut length = self.rng.u32(most / 2..=most);
        let (value, word) = (self.rng.u32(..), self.rng.u64(..));
        let kinds = match pair.kind {
            QpType::UD => 2,
            QpType::UC => 8,
            _ => 12,
        };
        let is_unreliable = pair.kind == QpType::UC;
        let choice = self.rng.u8(..kinds);
        length = match choice {
            // Part of a longer write would land before the responder finds that it has no receive
            // WR.
            4 => length.min(MTU),
            10 | 11 => 8,
            _ => length,
        };
        let mut at = |right| {
            self.keys
                .place(&mut self.rng, 1 - side, peer, right, length)
        };
        let action = match choice {
            0 => Some(Action::Send),
            1 => Some(Action::SendImmediate(value)),
            2 | 3 => Some(Action::Write(at(Access::REMOTE_WRITE), None)),
            4 => Some(Action::Write(at(Access::REMOTE_WRITE), Some(value))),
            5 if is_unreliable => None,
            5 => self.window_key(1 - side, peer).map(Action::SendInvalidate),
            6 => self.window_key(side, accessor).map(Action::Invalidate),
            7 => self
                .any_bind(side, accessor, KeyKind::MwType2)
                .map(Action::Bind),
            8 | 9 => Some(Action::Read(at(Access::REMOTE_READ))),
            10 => Some(Action::FetchAdd(at(Access::REMOTE_ATOMIC), word)),
            _ => {
                let place = at(Access::REMOTE_ATOMIC);
                let now = self.keys.resolve(peer, place, Access::empty());
                let now = now.map_or(0, |now| u64::from_ne_bytes(now[..].try_into().unwrap()));
                Some(Action::CompareSwap(place, now ^ u64::from(value % 2), word))
            }
        };
        let right = if choice < 8 {
            Access::empty()
        } else {
            Access::LOCAL_WRITE
        };
        let is_inline = choice < 6 && length <= INLINE_BYTES && self.rng.bool();
        SendModel {
            id: self.new_id(),
            action: action.unwrap_or(Action::Send),
            sges: self.sges(side, accessor, right, length),
            inline: is_inline.then(|| pattern::bytes(length as usize, word)),
            qkey: QKEY ^ u32::from(pair.kind == QpType::UD && self.rarely()),
            is_signalled: self.rng.bool(),
        }
    }

    fn binding(&self, bind: Bind) -> (&Mw, Binding<'_>) {
        let window = (self.windows.iter()).find(|window| window.mw.rkey() | TAG == bind.key | TAG);
        let region = (self.regions.iter()).find(|region| region.mr.lkey() == bind.place.lkey);
        let mr = &region.expect("it was just chosen").mr;
        let binding = Binding {
            mr,
            offset: (bind.place.addr - mr.address()) as usize,
            len: bind.place.length as usize,
            access: bind.access,
        };
        (&window.expect("it was just chosen").mw, binding)
    }

    /// Each WR is fenced, so that it sees the data of the reads before it.
    fn request<'w>(&'w self, pair: &QpPair, side: usize, work: &'w SendModel) -> SendWr<'w> {
        let op = match work.action {
            Action::Send => Op::Send,
            Action::SendImmediate(value) => Op::SendImm(value),
            Action::SendInvalidate(key) => Op::SendInv(key),
            Action::Write(at, None) => Op::Write(remote(at)),
            Action::Write(at, Some(value)) => Op::WriteImm(remote(at), value),
            Action::Read(at) => Op::Read(remote(at)),
            Action::FetchAdd(at, addend) => Op::FetchAdd(remote(at), addend),
            Action::CompareSwap(at, compare, swap) => Op::CompareSwap {
                at: remote(at),
                compare,
                swap,
            },
            Action::Invalidate(key) => Op::LocalInv(key),
            Action::Bind(bind) => {
                let ((mw, binding), rkey) = (self.binding(bind), bind.key);
                Op::Bind { mw, rkey, binding }
            }
        };
        let data = match &work.inline {
            Some(bytes) => Data::Inline(vec![bytes]),
            None => Data::Registered(work.sges.clone()),
        };
        let request = SendWr::new(op, data, &destination(pair, side, work.qkey));
        let request = request.id(work.id).with(SendFlags::FENCE);
        match work.is_signalled {
            true => request,
            false => request.unsignalled(),
        }
    }

    pub fn post_sends(&mut self, pair: &mut QpPair, side: usize) -> Result<()> {
        if self.rng.u8(..4) != 0 {
            self.post_receives(pair, 1 - side)?;
            self.collect(pair)?;
        }
        let count = self.weighted(&[(4, 1), (3, 2), (2, DEPTH), (1, DEPTH + 1)]);
        let mut list = Vec::from_iter((0..count).map(|_| self.any_work(pair, side)));
        let is_bind = pair.kind != QpType::UD && self.rng.u8(..8) == 0;
        let accessor = pair.accessor(side, false);
        let bind = is_bind
            .then(|| self.any_bind(side, accessor, KeyKind::MwType1))
            .flatten();
        if let Some(bind) = bind {
            list.truncate(1);
            list[0].action = Action::Bind(bind);
        }
        let (end, count) = (&mut pair.ends[side], list.len());
        let (accepted, refusal) = match DEPTH - end.sends.len() {
            _ if end.cached_state < State::RTS => (0, Some(EINVAL)),
            room => (room.min(count), (room < count).then_some(ENOMEM)),
        };
        // Its completion frees the slots of those before it.
        list[accepted.max(1) - 1].is_signalled = true;
        end.sends.extend(list[..accepted].iter().cloned());
        self.advance(pair)?;
        let qp = &pair.ends[side].qp;
        let outcome = match bind.map(|bind| self.binding(bind)) {
            Some((window, binding)) => qp.bind(list[0].id, window, binding),
            None => qp.post_send(&Vec::from_iter(
                list.iter().map(|w| self.request(pair, side, w)),
            )),
        };
        self.posted("post_send", accepted, refusal, outcome)?;
        self.collect(pair).with_context(|| format!("{list:x?}"))
    }

    /// WRs that the provider rejects before the device sees them.
    pub fn post_invalid(&mut self, pair: &mut QpPair, side: usize) -> Result<()> {
        let (end, sge) = (&pair.ends[side], Sge::default());
        let (cap, too_long) = (end.qp.cap(), [0; 1000]);
        let (op, data) = match self.rng.u8(..3) {
            0 => (Op::Send, vec![sge; cap.max_send_sge as usize + 1].into()),
            1 => (Op::Send, Data::Inline(vec![&too_long])),
            _ if pair.kind == QpType::RC => (Op::Read(remote(sge)), Data::Inline(vec![&[0]])),
            _ => (Op::Read(remote(sge)), sge.into()),
        };
        if end.sends.len() < DEPTH {
            let outcome =
                end.qp
                    .post_send(&[SendWr::new(op, data, &destination(pair, side, QKEY))]);
            self.posted("post_send", 0, Some(EINVAL), outcome)?;
        }
        Ok(())
    }

    /// Adds one to the word that the threads share.
    pub fn add_to_counter(&mut self, pair: &mut QpPair, side: usize) -> Result<()> {
        if !pair.can_reach_counter(side) {
            return Ok(());
        }
        let (id, end) = (self.new_id(), &mut pair.ends[side]);
        let (op, word) = (
            Op::FetchAdd(self.shared.counter, 1),
            self.slots.mr.sge(SrqSlots::WORD, 8),
        );
        let outcome = (end.qp).post_send(&[SendWr::new(op, word, &Destination::Connected).id(id)]);
        self.verb("add to the shared counter", None, outcome)?;
        end.psn = (end.psn + 1) & MAX_PSN;
        self.expect(end, id, Ok(CqeFields::of(Opcode::FETCH_ADD)));
        self.collect(pair)?;
        (self.shared.counts.lock().unwrap()).push(self.slots.mr.read_u64(SrqSlots::WORD));
        Ok(())
    }
}
