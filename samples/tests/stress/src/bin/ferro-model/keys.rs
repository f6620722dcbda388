// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The model of memory: what each key grants, and every byte.

use crate::{common::Common, memory::SHARED_PD};
use anyhow::{bail, Result};
use fastrand::Rng;
use ferro_verbs::{pattern, Access, Memory, Sge};
use std::ops::Range;

pub const TAG: u32 = 0xff;
/// The arena of the region that the threads share.
const CONSTANT: usize = 2;
const DEAD_KEYS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Holder {
    Region,
    Window1,
    Window2,
}

#[derive(Clone, Debug)]
pub struct Grant {
    pub key: u32,
    pub pd: u64,
    pub arena: usize,
    pub range: Range<u64>,
    pub access: Access,
    pub holder: Holder,
    /// For a window that is bound: the region's key, and the QP that bound it.
    pub bound: Option<(u32, u32)>,
}

/// Who presents a key.
#[derive(Clone, Copy)]
pub struct User {
    pub pd: u64,
    pub qpn: u32,
    pub is_remote: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Bind {
    pub key: u32,
    /// With the region's key.
    pub place: Sge,
    pub access: Access,
}

pub struct Keys {
    pub live: Vec<Grant>,
    dead: Vec<Grant>,
    /// Each arena's address and bytes.
    arenas: [(u64, Vec<u8>); 3],
}

pub fn lets_peers_write(access: Access) -> bool {
    access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
}

impl Grant {
    fn covers(&self, place: Sge) -> bool {
        self.range.start <= place.addr && place.addr + u64::from(place.length) <= self.range.end
    }
}

impl Keys {
    pub fn new([first, second]: &[Memory; 2], common: &Common) -> Self {
        let (at, bytes) = common.constant.clone();
        let constant = Grant {
            key: at.rkey,
            pd: SHARED_PD,
            arena: CONSTANT,
            range: at.addr..at.addr + bytes.len() as u64,
            access: Access::REMOTE_READ,
            holder: Holder::Region,
            bound: None,
        };
        let [first, second] = [first, second].map(|arena| (arena.address(), arena.to_vec()));
        Self {
            live: vec![constant],
            dead: Vec::new(),
            arenas: [first, second, (at.addr, bytes)],
        }
    }

    /// By its key under any tag.
    pub fn get(&mut self, key: u32) -> Option<&mut Grant> {
        (self.live.iter_mut()).find(|grant| grant.key | TAG == key | TAG)
    }

    pub fn remove(&mut self, key: u32) {
        let gone = self.get(key).cloned();
        self.live.retain(|grant| grant.key | TAG != key | TAG);
        self.dead.splice(..0, gone);
        self.dead.truncate(DEAD_KEYS);
    }

    pub fn has_windows(&self, region: u32) -> bool {
        (self.live.iter()).any(|grant| grant.bound.is_some_and(|bound| bound.0 == region))
    }

    /// A place in an arena that `user` most likely has this right to.
    pub fn place(
        &self,
        rng: &mut Rng,
        arena: usize,
        user: User,
        right: Access,
        length: u32,
    ) -> Sge {
        let at = |grant: &Grant, addr| Sge {
            addr,
            length,
            lkey: grant.key,
        };
        let is_careful = rng.u8(..24) != 0;
        let candidates = (self.live.iter().chain(&self.dead))
            .filter(|grant| [arena, CONSTANT].contains(&grant.arena))
            .filter(|grant| !is_careful || self.allows(user, at(grant, grant.range.start), right));
        let grant = rng.choice(Vec::from_iter(candidates));
        let grant = grant.unwrap_or(&self.live[0]);
        let Range { start, end } = grant.range;
        let last = end.saturating_sub(length.into()).max(start);
        let aligned = (rng.u64(start..=last) & !7).max(start);
        let addresses = [start, last, aligned, aligned, last + 1, start - 1];
        at(
            grant,
            addresses[rng.usize(..if is_careful { 4 } else { 6 })],
        )
    }

    fn find(&self, key: u32, pd: u64) -> Option<&Grant> {
        (self.live.iter()).find(|grant| grant.key == key && grant.pd == pd)
    }

    fn allows(&self, user: User, place: Sge, right: Access) -> bool {
        self.find(place.lkey, user.pd).is_some_and(|grant| {
            let may_use = match (grant.holder, grant.bound) {
                (Holder::Region, _) => true,
                (_, None) => false,
                (Holder::Window1, _) => user.is_remote,
                (Holder::Window2, Some((_, qpn))) => user.is_remote && qpn == user.qpn,
            };
            may_use && grant.access.contains(right) && grant.covers(place)
        })
    }

    /// The bytes at `place`, if the access is allowed. One of no bytes always is.
    pub fn reach(&mut self, user: User, place: Sge, right: Access) -> Option<&mut [u8]> {
        if place.length == 0 {
            return Some(&mut []);
        }
        let grant = self.find(place.lkey, user.pd);
        let arena = grant.filter(|_| self.allows(user, place, right))?.arena;
        let (address, bytes) = &mut self.arenas[arena];
        Some(&mut bytes[(place.addr - *address) as usize..][..place.length as usize])
    }

    pub fn gather(&mut self, user: User, sges: &[Sge]) -> Option<Vec<u8>> {
        sges.iter().try_fold(Vec::new(), |mut all, &sge| {
            all.extend_from_slice(self.reach(user, sge, Access::empty())?);
            Some(all)
        })
    }

    /// Writes `bytes` from `skip` bytes into the list on, until a piece is refused.
    pub fn scatter(&mut self, user: User, sges: &[Sge], mut skip: u32, mut bytes: &[u8]) -> bool {
        sges.iter().all(|sge| {
            let passed = skip.min(sge.length);
            let (now, later) = bytes.split_at(bytes.len().min((sge.length - passed) as usize));
            (skip, bytes) = (skip - passed, later);
            let place = Sge {
                addr: sge.addr + u64::from(passed),
                length: now.len() as u32,
                lkey: sge.lkey,
            };
            let target = self.reach(user, place, Access::LOCAL_WRITE);
            target.map(|target| target.copy_from_slice(now)).is_some()
        })
    }

    pub fn bind(&mut self, user: User, Bind { key, place, access }: Bind) -> bool {
        let mut needed = Access::MW_BIND;
        needed.set(Access::LOCAL_WRITE, lets_peers_write(access));
        let region_agrees = self.allows(user, place, needed);
        let Some(window) = self.get(key).filter(|window| window.pd == user.pd) else {
            return false;
        };
        let is_allowed = match window.holder {
            Holder::Window1 => region_agrees || place.length == 0,
            _ => region_agrees && place.length != 0 && window.bound.is_none(),
        };
        if is_allowed {
            (window.key, window.access) = (key, access);
            window.range = place.addr..place.addr + u64::from(place.length);
            window.bound = (place.length != 0).then_some((place.lkey, user.qpn));
        }
        is_allowed
    }

    pub fn invalidate(&mut self, user: User, key: u32) -> bool {
        let is_fit = |grant: &&mut Grant| grant.pd == user.pd && grant.holder == Holder::Window2;
        let Some(window) = self.get(key).filter(is_fit) else {
            return false;
        };
        let is_allowed = match (user.is_remote, window.bound) {
            (false, None) => true,
            (true, Some((_, qpn))) => window.key == key && qpn == user.qpn,
            _ => window.key == key,
        };
        window.bound = window.bound.filter(|_| !is_allowed);
        is_allowed
    }

    pub fn bytes_mut(&mut self, arena: usize) -> &mut [u8] {
        &mut self.arenas[arena].1
    }

    pub fn check_bytes(&self, arenas: &[Memory; 2]) -> Result<()> {
        for (number, (found, (_, expected))) in arenas.iter().zip(&self.arenas).enumerate() {
            if let Some(difference) = pattern::difference(&found.to_vec(), expected) {
                bail!("in arena {number}, {difference}");
            }
        }
        Ok(())
    }
}
