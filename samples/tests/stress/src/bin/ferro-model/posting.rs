// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Steps that post work.

use crate::{
    keys::{Bind, Holder, User, TAG},
    links::{Link, Receives, DEPTH, INLINE_BYTES, MAX_PSN, QKEY},
    memory::REMOTE_RIGHTS,
    queues::{Details, Inbox, RECEIVE},
    transport::{Action, Work, MTU},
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

fn destination(link: &Link, side: usize, qkey: u32) -> Destination {
    (link.ah.clone()).map_or(Destination::Connected, |ah| Destination::Datagram {
        ah,
        qp_num: link.ends[1 - side].qp.number(),
        qkey,
    })
}

impl Worker<'_> {
    fn sges(&mut self, side: usize, user: User, right: Access, length: u32) -> Vec<Sge> {
        let first = self.rng.u32(..=length);
        let lengths = [&[length][..], &[first, length - first]][self.rng.usize(..2)].to_vec();
        let place = |length| self.keys.place(&mut self.rng, side, user, right, length);
        lengths.into_iter().map(place).collect()
    }

    /// Checks that a post took the first `accepted` of its requests and no more.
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

    pub fn post_receives(&mut self, link: &mut Link, side: usize) -> Result<()> {
        let count = self.rng.usize(1..=DEPTH);
        let (mut user, end) = (link.user(side, false), &mut link.ends[side]);
        if let Receives::Srq(queue) = &end.receives {
            user.pd = queue.borrow().pd;
        }
        let requests = Vec::from_iter((0..count).map(|_| {
            let length = self.weighted(&[(6, 5000), (1, 1024), (1, 0)]);
            RecvWr {
                id: RECEIVE | self.new_id(),
                sges: self.sges(side, user, Access::LOCAL_WRITE, length),
            }
        }));
        let full = |room: usize| (room.min(count), (room < count).then_some(ENOMEM));
        let ((accepted, refusal), outcome) = match &mut end.receives {
            Receives::Srq(queue) => {
                let mut queue = queue.borrow_mut();
                let verdict = full(queue.depth - queue.posted.len());
                queue.posted.extend(requests[..verdict.0].iter().cloned());
                (verdict, queue.srq.post_recv(&requests))
            }
            Receives::Own(posted) if end.state != State::RESET => {
                let verdict = full(DEPTH - posted.len() - usize::from(end.held.is_some()));
                posted.extend(requests[..verdict.0].iter().cloned());
                (verdict, end.qp.post_recv(&requests))
            }
            _ => ((0, Some(EINVAL)), end.qp.post_recv(&requests)),
        };
        self.posted("post_recv", accepted, refusal, outcome)?;
        self.advance(link)
    }

    /// The key of a window, most likely one that `user` can invalidate.
    fn window_key(&mut self, arena: usize, user: User) -> Option<u32> {
        let is_careless = self.rarely();
        let windows = self.keys.live.iter().filter(|grant| {
            let is_fit = grant.pd == user.pd && grant.holder == Holder::Window2;
            let is_own = grant
                .bound
                .is_none_or(|bound| bound.1 == user.qpn || !user.is_remote);
            grant.arena == arena && (is_careless || is_fit && is_own)
        });
        let key = self.rng.choice(Vec::from_iter(windows))?.key;
        Some(key ^ u32::from(self.rarely()))
    }

    fn any_bind(&mut self, side: usize, user: User, holder: Holder) -> Option<Bind> {
        let (length, is_careless) = (self.weighted(&[(4, 5000), (2, 64), (1, 0)]), self.rarely());
        let needed = Access::MW_BIND | Access::LOCAL_WRITE;
        let place = self.keys.place(&mut self.rng, side, user, needed, length);
        let region = self.regions.iter().find(|r| r.mr.lkey() == place.lkey)?;
        let region_pd = (place.addr >= region.mr.address())
            .then(|| self.keys.get(place.lkey))??
            .pd;
        let windows =
            (self.windows.iter().filter(|window| window.arena == side)).filter(|window| {
                let grant = self.keys.get(window.mw.rkey()).expect("it has a grant");
                let is_free = holder == Holder::Window1 || grant.bound.is_none();
                // libibverbs itself refuses a region of another PD than the window's.
                (grant.holder, grant.pd) == (holder, region_pd) && (is_free || is_careless)
            });
        let old = self.rng.choice(Vec::from_iter(windows))?.mw.rkey();
        let tag = if holder == Holder::Window1 {
            old + 1
        } else {
            self.rng.u32(..)
        };
        Some(Bind {
            key: old & !TAG | tag & TAG,
            place,
            access: self.most_of(REMOTE_RIGHTS),
        })
    }

    fn any_work(&mut self, link: &Link, side: usize) -> Work {
        let (user, peer) = (link.user(side, false), link.user(1 - side, true));
        let most = self.weighted(&[(4, INLINE_BYTES), (4, MTU + 1), (3, 4200), (1, 0)]);
        let mut length = self.rng.u32(most / 2..=most);
        let (value, word) = (self.rng.u32(..), self.rng.u64(..));
        let kinds = match link.kind {
            QpType::UD => 2,
            QpType::UC => 8,
            _ => 12,
        };
        let is_unreliable = link.kind == QpType::UC;
        let choice = self.rng.u8(..kinds);
        length = match choice {
            // Of a longer one, a part would land before it is known whether there is a receive.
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
            6 => self.window_key(side, user).map(Action::Invalidate),
            7 => self.any_bind(side, user, Holder::Window2).map(Action::Bind),
            8 | 9 => Some(Action::Read(at(Access::REMOTE_READ))),
            10 => Some(Action::FetchAdd(at(Access::REMOTE_ATOMIC), word)),
            _ => {
                let place = at(Access::REMOTE_ATOMIC);
                let now = self.keys.reach(peer, place, Access::empty());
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
        Work {
            id: self.new_id(),
            action: action.unwrap_or(Action::Send),
            sges: self.sges(side, user, right, length),
            inline: is_inline.then(|| pattern::bytes(length as usize, word)),
            qkey: QKEY ^ u32::from(link.kind == QpType::UD && self.rarely()),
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

    /// Each request is fenced, so that it sees what the reads before it have brought.
    fn request<'w>(&'w self, link: &Link, side: usize, work: &'w Work) -> SendWr<'w> {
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
        let request = SendWr::new(op, data, &destination(link, side, work.qkey));
        let request = request.id(work.id).with(SendFlags::FENCE);
        match work.is_signalled {
            true => request,
            false => request.unsignalled(),
        }
    }

    pub fn post_sends(&mut self, link: &mut Link, side: usize) -> Result<()> {
        if self.rng.u8(..4) != 0 {
            self.post_receives(link, 1 - side)?;
            self.collect(link)?;
        }
        let count = self.weighted(&[(4, 1), (3, 2), (2, DEPTH), (1, DEPTH + 1)]);
        let mut list = Vec::from_iter((0..count).map(|_| self.any_work(link, side)));
        let is_bind = link.kind != QpType::UD && self.rng.u8(..8) == 0;
        let user = link.user(side, false);
        let bind = is_bind
            .then(|| self.any_bind(side, user, Holder::Window1))
            .flatten();
        if let Some(bind) = bind {
            list.truncate(1);
            list[0].action = Action::Bind(bind);
        }
        let (end, count) = (&mut link.ends[side], list.len());
        let (accepted, refusal) = match DEPTH - end.sends.len() {
            _ if end.known_state < State::RTS => (0, Some(EINVAL)),
            room => (room.min(count), (room < count).then_some(ENOMEM)),
        };
        // Its completion frees the slots of those before it.
        list[accepted.max(1) - 1].is_signalled = true;
        end.sends.extend(list[..accepted].iter().cloned());
        self.advance(link)?;
        let qp = &link.ends[side].qp;
        let outcome = match bind.map(|bind| self.binding(bind)) {
            Some((window, binding)) => qp.bind(list[0].id, window, binding),
            None => qp.post_send(&Vec::from_iter(
                list.iter().map(|w| self.request(link, side, w)),
            )),
        };
        self.posted("post_send", accepted, refusal, outcome)?;
        self.collect(link).with_context(|| format!("{list:x?}"))
    }

    /// The provider refuses these before the device sees them.
    pub fn post_nonsense(&mut self, link: &mut Link, side: usize) -> Result<()> {
        let (end, sge) = (&link.ends[side], Sge::default());
        let (cap, too_long) = (end.qp.cap(), [0; 1000]);
        let (op, data) = match self.rng.u8(..3) {
            0 => (Op::Send, vec![sge; cap.max_send_sge as usize + 1].into()),
            1 => (Op::Send, Data::Inline(vec![&too_long])),
            _ if link.kind == QpType::RC => (Op::Read(remote(sge)), Data::Inline(vec![&[0]])),
            _ => (Op::Read(remote(sge)), sge.into()),
        };
        if end.sends.len() < DEPTH {
            let outcome =
                end.qp
                    .post_send(&[SendWr::new(op, data, &destination(link, side, QKEY))]);
            self.posted("post_send", 0, Some(EINVAL), outcome)?;
        }
        Ok(())
    }

    /// Adds one to the word that the threads share.
    pub fn count(&mut self, link: &mut Link, side: usize) -> Result<()> {
        if !link.can_count(side) {
            return Ok(());
        }
        let (id, end) = (self.new_id(), &mut link.ends[side]);
        let (op, word) = (
            Op::FetchAdd(self.common.counter, 1),
            self.inbox.mr.sge(Inbox::WORD, 8),
        );
        let outcome = (end.qp).post_send(&[SendWr::new(op, word, &Destination::Connected).id(id)]);
        self.verb("add to the shared counter", None, outcome)?;
        end.psn = (end.psn + 1) & MAX_PSN;
        self.expect(end, id, Ok(Details::of(Opcode::FETCH_ADD)));
        self.collect(link)?;
        (self.common.counts.lock().unwrap()).push(self.inbox.mr.read_u64(Inbox::WORD));
        Ok(())
    }
}
