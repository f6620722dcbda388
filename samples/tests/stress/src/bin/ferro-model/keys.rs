// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The model of memory: what each lkey and rkey allows, and the expected contents of every byte.

use crate::{memory::SHARED_PD, shared::SharedState};
use anyhow::{bail, Result};
use fastrand::Rng;
use ferro_verbs::{pattern, Access, Memory, Sge};
use std::ops::Range;

pub const TAG: u32 = 0xff;
/// The arena of the read-only MR that the threads share.
const CONSTANT: usize = 2;
const FREED_KEYS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeyKind {
    Mr,
    MwType1,
    MwType2,
}

#[derive(Clone, Debug)]
pub struct KeyEntry {
    pub key: u32,
    pub pd: u64,
    pub arena: usize,
    pub range: Range<u64>,
    pub access: Access,
    pub key_kind: KeyKind,
    /// For a bound MW: the MR's key, and the QP that bound it.
    pub bound: Option<(u32, u32)>,
}

/// The QP that uses a key, and whether it does so for a remote request.
#[derive(Clone, Copy)]
pub struct Accessor {
    pub pd: u64,
    pub qpn: u32,
    pub is_remote: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Bind {
    pub key: u32,
    /// The range to bind, with the MR's key.
    pub place: Sge,
    pub access: Access,
}

pub struct Keys {
    pub live: Vec<KeyEntry>,
    freed: Vec<KeyEntry>,
    /// Each arena's address and bytes.
    arenas: [(u64, Vec<u8>); 3],
}

pub fn allows_remote_write(access: Access) -> bool {
    access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
}

impl KeyEntry {
    fn covers(&self, place: Sge) -> bool {
        self.range.start <= place.addr && place.addr + u64::from(place.length) <= self.range.end
    }
}

impl Keys {
    pub fn new([first, second]: &[Memory; 2], shared: &SharedState) -> Self {
        let (at, bytes) = shared.constant.clone();
        let constant = KeyEntry {
            key: at.rkey,
            pd: SHARED_PD,
            arena: CONSTANT,
            range: at.addr..at.addr + bytes.len() as u64,
            access: Access::REMOTE_READ,
            key_kind: KeyKind::Mr,
            bound: None,
        };
        let [first, second] = [first, second].map(|arena| (arena.address(), arena.to_vec()));
        Self {
            live: vec![constant],
            freed: Vec::new(),
            arenas: [first, second, (at.addr, bytes)],
        }
    }

    /// Looks up a key, ignoring its tag.
    pub fn get(&mut self, key: u32) -> Option<&mut KeyEntry> {
        (self.live.iter_mut()).find(|entry| entry.key | TAG == key | TAG)
    }

    pub fn remove(&mut self, key: u32) {
        let gone = self.get(key).cloned();
        self.live.retain(|entry| entry.key | TAG != key | TAG);
        self.freed.splice(..0, gone);
        self.freed.truncate(FREED_KEYS);
    }

    pub fn has_windows(&self, region: u32) -> bool {
        (self.live.iter()).any(|entry| entry.bound.is_some_and(|bound| bound.0 == region))
    }

    /// A random SGE in an arena, usually one that `accessor` may use with `right`.
    pub fn place(
        &self,
        rng: &mut Rng,
        arena: usize,
        accessor: Accessor,
        right: Access,
        length: u32,
    ) -> Sge {
        let at = |entry: &KeyEntry, addr| Sge {
            addr,
            length,
            lkey: entry.key,
        };
        let is_valid = rng.u8(..24) != 0;
        let candidates = (self.live.iter().chain(&self.freed))
            .filter(|entry| [arena, CONSTANT].contains(&entry.arena))
            .filter(|entry| {
                !is_valid || self.allows(accessor, at(entry, entry.range.start), right)
            });
        let entry = rng.choice(Vec::from_iter(candidates));
        let entry = entry.unwrap_or(&self.live[0]);
        let Range { start, end } = entry.range;
        let last = end.saturating_sub(length.into()).max(start);
        let aligned = (rng.u64(start..=last) & !7).max(start);
        let addresses = [start, last, aligned, aligned, last + 1, start - 1];
        at(entry, addresses[rng.usize(..if is_valid { 4 } else { 6 })])
    }

    fn find(&self, key: u32, pd: u64) -> Option<&KeyEntry> {
        (self.live.iter()).find(|entry| entry.key == key && entry.pd == pd)
    }

    fn allows(&self, accessor: Accessor, place: Sge, right: Access) -> bool {
        self.find(place.lkey, accessor.pd).is_some_and(|entry| {
            let may_use = match (entry.key_kind, entry.bound) {
                (KeyKind::Mr, _) => true,
                (_, None) => false,
                (KeyKind::MwType1, _) => accessor.is_remote,
                (KeyKind::MwType2, Some((_, qpn))) => accessor.is_remote && qpn == accessor.qpn,
            };
            may_use && entry.access.contains(right) && entry.covers(place)
        })
    }

    /// The bytes at `place`, if the access is allowed. A zero-length access always is.
    pub fn resolve(&mut self, accessor: Accessor, place: Sge, right: Access) -> Option<&mut [u8]> {
        if place.length == 0 {
            return Some(&mut []);
        }
        let entry = self.find(place.lkey, accessor.pd);
        let arena = entry.filter(|_| self.allows(accessor, place, right))?.arena;
        let (address, bytes) = &mut self.arenas[arena];
        Some(&mut bytes[(place.addr - *address) as usize..][..place.length as usize])
    }

    pub fn gather(&mut self, accessor: Accessor, sges: &[Sge]) -> Option<Vec<u8>> {
        sges.iter().try_fold(Vec::new(), |mut all, &sge| {
            all.extend_from_slice(self.resolve(accessor, sge, Access::empty())?);
            Some(all)
        })
    }

    /// Scatters `bytes` over `sges` from offset `skip`. Returns false at the first SGE that faults.
    pub fn scatter(
        &mut self,
        accessor: Accessor,
        sges: &[Sge],
        mut skip: u32,
        mut bytes: &[u8],
    ) -> bool {
        sges.iter().all(|sge| {
            let passed = skip.min(sge.length);
            let (now, later) = bytes.split_at(bytes.len().min((sge.length - passed) as usize));
            (skip, bytes) = (skip - passed, later);
            let place = Sge {
                addr: sge.addr + u64::from(passed),
                length: now.len() as u32,
                lkey: sge.lkey,
            };
            let target = self.resolve(accessor, place, Access::LOCAL_WRITE);
            target.map(|target| target.copy_from_slice(now)).is_some()
        })
    }

    pub fn bind(&mut self, accessor: Accessor, Bind { key, place, access }: Bind) -> bool {
        let mut needed = Access::MW_BIND;
        needed.set(Access::LOCAL_WRITE, allows_remote_write(access));
        let mr_allows = self.allows(accessor, place, needed);
        let Some(window) = self.get(key).filter(|window| window.pd == accessor.pd) else {
            return false;
        };
        let is_allowed = match window.key_kind {
            KeyKind::MwType1 => mr_allows || place.length == 0,
            _ => mr_allows && place.length != 0 && window.bound.is_none(),
        };
        if is_allowed {
            (window.key, window.access) = (key, access);
            window.range = place.addr..place.addr + u64::from(place.length);
            window.bound = (place.length != 0).then_some((place.lkey, accessor.qpn));
        }
        is_allowed
    }

    pub fn invalidate(&mut self, accessor: Accessor, key: u32) -> bool {
        let is_eligible =
            |entry: &&mut KeyEntry| entry.pd == accessor.pd && entry.key_kind == KeyKind::MwType2;
        let Some(window) = self.get(key).filter(is_eligible) else {
            return false;
        };
        let is_allowed = match (accessor.is_remote, window.bound) {
            (false, None) => true,
            (true, Some((_, qpn))) => window.key == key && qpn == accessor.qpn,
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
