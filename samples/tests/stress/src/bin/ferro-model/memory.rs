// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Steps on PDs, regions and windows.

use crate::{
    keys::{allows_remote_write, KeyEntry, KeyKind},
    worker::{Worker, ARENA_BYTES},
};
use anyhow::{ensure, Result};
use ferro_verbs::{errno::*, pattern, Access, Memory, Mr, Mw, MwType, Pd};

pub const SHARED_PD: u64 = 0;
pub const REMOTE_ACCESS: Access = Access::REMOTE_WRITE
    .union(Access::REMOTE_READ)
    .union(Access::REMOTE_ATOMIC);
const ALL_ACCESS: Access = REMOTE_ACCESS
    .union(Access::LOCAL_WRITE)
    .union(Access::MW_BIND);
const MAX_REGIONS: usize = 16;

#[derive(Clone)]
pub struct Domain {
    pub id: u64,
    pub pd: Pd,
}

pub struct Region {
    pub mr: Mr,
    pub arena: usize,
    is_pinned_writable: bool,
}

pub struct Window {
    pub mw: Mw,
    pub arena: usize,
}

fn expected_errno(access: Access) -> Option<i32> {
    (allows_remote_write(access) && !access.contains(Access::LOCAL_WRITE)).then_some(EINVAL)
}

fn pins_writable(access: Access) -> bool {
    allows_remote_write(access) || access.intersects(Access::LOCAL_WRITE | Access::MW_BIND)
}

impl Worker<'_> {
    pub fn any_pd(&mut self) -> Domain {
        let place = self.rng.usize(..self.pds.len()) * self.rng.usize(..2);
        self.pds[place].clone()
    }

    /// `all`, or sometimes a random subset of it.
    pub fn mostly_all(&mut self, all: Access) -> Access {
        match self.rng.u8(..5) {
            0 => all & Access::from_bits_retain(self.rng.u32(..)),
            _ => all,
        }
    }

    fn any_slice(&mut self, arena: usize) -> Memory {
        let start = self.rng.usize(..ARENA_BYTES / 2) & self.pick(&[!0, !7, !7]);
        self.arenas[arena].slice(start, self.rng.usize(1..=ARENA_BYTES - start))
    }

    /// Replaces a PD. The old one is freed with its last object.
    pub fn change_pds(&mut self) -> Result<()> {
        self.pds.truncate(2);
        let (id, pd) = (self.new_id(), self.context.alloc_pd());
        let pd = self.verb("alloc_pd", None, pd)?;
        self.pds.splice(1..1, pd.map(|pd| Domain { id, pd }));
        Ok(())
    }

    pub fn randomize_memory(&mut self) -> Result<()> {
        let (arena, start) = (self.rng.usize(..2), self.rng.usize(..ARENA_BYTES));
        let bytes = &mut self.keys.bytes_mut(arena)[start..];
        pattern::fill(bytes, self.rng.u64(..));
        self.arenas[arena].write(start, bytes);
        Ok(())
    }

    pub fn register(&mut self) -> Result<()> {
        let (domain, arena) = (self.any_pd(), self.rng.usize(..2));
        let (memory, access) = (self.any_slice(arena), self.mostly_all(ALL_ACCESS));
        match self.regions.len() < MAX_REGIONS {
            true => self.add_region(&domain, arena, &memory, access),
            false => self.deregister(),
        }
    }

    /// Gives a PD a large MR with full access in each arena, unless it has one.
    pub fn ensure_full_mrs(&mut self, domain: &Domain) -> Result<()> {
        for arena in 0..2 {
            let is_usable = |entry: &KeyEntry| {
                (entry.pd, entry.arena, entry.access) == (domain.id, arena, ALL_ACCESS)
                    && entry.range.end - entry.range.start >= ARENA_BYTES as u64 / 2
            };
            if !self.keys.live.iter().any(is_usable) {
                self.add_region(domain, arena, &self.arenas[arena].clone(), ALL_ACCESS)?;
            }
        }
        Ok(())
    }

    fn add_region(
        &mut self,
        domain: &Domain,
        arena: usize,
        memory: &Memory,
        access: Access,
    ) -> Result<()> {
        let mr = domain.pd.register(memory, access);
        if let Some(mr) = self.verb("reg_mr", expected_errno(access), mr)? {
            self.add_key(mr.lkey(), domain.id, arena, memory, access, KeyKind::Mr)?;
            self.regions.push(Region {
                mr,
                arena,
                is_pinned_writable: pins_writable(access),
            });
        }
        Ok(())
    }

    fn add_key(
        &mut self,
        key: u32,
        pd: u64,
        arena: usize,
        memory: &Memory,
        access: Access,
        key_kind: KeyKind,
    ) -> Result<()> {
        ensure!(self.keys.get(key).is_none(), "key {key:#x} is in use");
        self.keys.live.push(KeyEntry {
            key,
            pd,
            arena,
            range: memory.address()..memory.address() + memory.size() as u64,
            access,
            key_kind,
            bound: None,
        });
        Ok(())
    }

    fn take_region(&mut self) -> Option<Region> {
        let place = self.rng.choice(0..self.regions.len())?;
        Some(self.regions.swap_remove(place))
    }

    pub fn reregister(&mut self) -> Result<()> {
        let Some(Region {
            mut mr,
            arena,
            mut is_pinned_writable,
        }) = self.take_region()
        else {
            return Ok(());
        };
        let (key, changes) = (mr.lkey(), self.rng.u8(1..8));
        let domain = (changes & 1 != 0).then(|| self.any_pd());
        let memory = (changes & 2 != 0).then(|| self.any_slice(arena));
        let access = (changes & 4 != 0).then(|| self.mostly_all(ALL_ACCESS));
        let lacks_pin =
            memory.is_none() && !is_pinned_writable && access.is_some_and(pins_writable);
        let refusal = (access.and_then(expected_errno))
            .or(lacks_pin.then_some(EACCES))
            .or(self.keys.has_windows(key).then_some(EBUSY));
        let outcome = mr.reregister(domain.as_ref().map(|d| &d.pd), memory.as_ref(), access);
        if self.verb("rereg_mr", refusal, outcome)?.is_some() {
            let old = self.keys.get(key).expect("a region has a grant").clone();
            self.keys.remove(key);
            let (pd, access) = (
                domain.map_or(old.pd, |d| d.id),
                access.unwrap_or(old.access),
            );
            self.add_key(mr.lkey(), pd, arena, &mr, access, KeyKind::Mr)?;
            if memory.is_some() {
                is_pinned_writable = pins_writable(access);
            }
        }
        self.regions.push(Region {
            mr,
            arena,
            is_pinned_writable,
        });
        Ok(())
    }

    pub fn deregister(&mut self) -> Result<()> {
        let Some(region) = self.take_region() else {
            return Ok(());
        };
        let key = region.mr.lkey();
        let kept = region.mr.deregister().err();
        let is_busy = self.keys.has_windows(key);
        ensure!(
            kept.is_some() == is_busy,
            "dereg_mr, with windows: {is_busy}"
        );
        self.note(format!(
            "dereg_mr {}",
            if is_busy { "refused" } else { "done" }
        ));
        match kept {
            Some(mr) => self.regions.push(Region { mr, ..region }),
            None => self.keys.remove(key),
        }
        Ok(())
    }

    pub fn change_windows(&mut self) -> Result<()> {
        if self.windows.len() > self.rng.usize(3..8) {
            let window = self
                .windows
                .swap_remove(self.rng.usize(..self.windows.len()));
            self.keys.remove(window.mw.rkey());
            return Ok(());
        }
        let (domain, arena) = (self.any_pd(), self.rng.usize(..2));
        let (kind, key_kind) = self.weighted(&[
            (3, (MwType::TYPE_1, Some(KeyKind::MwType1))),
            (6, (MwType::TYPE_2, Some(KeyKind::MwType2))),
            (1, (MwType(3), None)),
        ]);
        let refusal = key_kind.is_none().then_some(EINVAL);
        let mw = self.verb("alloc_mw", refusal, domain.pd.alloc_mw(kind))?;
        if let Some((mw, key_kind)) = mw.zip(key_kind) {
            let nothing = self.arenas[arena].slice(0, 0);
            self.add_key(
                mw.rkey(),
                domain.id,
                arena,
                &nothing,
                Access::empty(),
                key_kind,
            )?;
            self.windows.push(Window { mw, arena });
        }
        Ok(())
    }
}
