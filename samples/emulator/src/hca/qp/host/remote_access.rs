// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A peer's RDMA writes, reads, atomics and invalidations.

use super::QpHost;
use crate::{
    hca::{
        convert,
        dma::{Direction, Order},
        keys::{Accessor, Translation},
        page_faults::Stage,
    },
    hooks::{Override, QpStep},
};
use ferro_abi::{cause::Cause, memory::Access};
use ferro_ib::{
    transport::{self, RemoteAccess, Right},
    wire::{Atomic, MemoryRange},
};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

impl QpHost<'_> {
    fn remote_accessor(&self) -> Accessor {
        Accessor {
            is_remote: true,
            ..self.local_accessor(self.xrc_srq.map_or(self.context.created.pd, |srq| srq.pd))
        }
    }

    fn translate(&self, target: MemoryRange, right: Right) -> Result<Translation<'_>, Cause> {
        let keys = &self.resources.keys;
        keys.translate(self.remote_accessor(), target, convert::access(right))
    }

    /// Offers a write to an MR with relaxed ordering to the hooks. True if they had it deferred.
    fn defer_write(&mut self, target: MemoryRange) -> Result<bool, Cause> {
        let choice = self.intercept(QpStep::RelaxedWrite);
        if choice.is_none() && self.resources.deferred.due().is_none() {
            return Ok(false);
        }
        let (mut extents, memory) = (Vec::new(), &self.resources.memory);
        let translation = self.translate(target, Right::Write)?;
        let reached = translation.for_extents(Direction::Write, |piece| {
            memory.probe(piece, Direction::Write)?;
            extents.push(piece);
            Ok(())
        });
        let deferred = &mut self.resources.deferred;
        deferred.make_way_for(&extents, memory);
        // An ordinary write deals with whatever is in the way.
        let choice = choice.filter(|_| reached.is_ok());
        let (Some(Override::Defer(time)), Some((packet, payload))) = (choice, self.incoming) else {
            return Ok(false);
        };
        deferred.begin(self.qpn, self.resources.now + time);
        deferred.write(&payload.to_vec()?, packet.header.last, &extents, memory)?;
        Ok(true)
    }
}

impl RemoteAccess for QpHost<'_> {
    fn check(&mut self, target: MemoryRange, right: Right) -> Result<(), Cause> {
        self.translate(target, right).map(drop)
    }

    fn check_read(&mut self, target: MemoryRange) -> transport::Access<Cause> {
        (self.translate(target, Right::Read)?.check_first_page())
            .map_err(|obstacle| self.access_error(Stage::Execute, obstacle))
    }

    fn write(&mut self, rest: MemoryRange) -> transport::Access<Cause> {
        let (packet, mut payload) = self.incoming.ok_or(Cause::BusError)?;
        let target = rest.first(packet.header.bytes);
        let mut translation = self.translate(target, Right::Write)?;
        if translation.order == Order::Any || self.resources.deferred.due().is_some() {
            match translation.order {
                Order::Any if self.defer_write(target)? => return Ok(()),
                Order::Any => {}
                Order::Ascending => self.resources.flush_deferred_writes(),
            }
            translation = self.translate(target, Right::Write)?;
        }
        (payload.drain_into(&self.resources.memory, &translation))
            .map_err(|obstacle| self.access_error(Stage::Execute, obstacle.within(0, rest.bytes)))
    }

    fn read(&mut self, rest: MemoryRange, bytes: u32) -> transport::Access<Cause> {
        let (keys, target) = (&self.resources.keys, rest.first(bytes));
        let translation = keys.translate(self.remote_accessor(), target, Access::REMOTE_READ)?;
        let outgoing = self.outgoing.as_mut().ok_or(Cause::BusError)?;
        outgoing.clear();
        (translation.lend(outgoing, &self.resources.memory))
            .map_err(|obstacle| self.access_error(Stage::Respond, obstacle.within(0, rest.bytes)))
    }

    fn atomic(&mut self, target: MemoryRange, operation: Atomic) -> transport::Access<Cause, u64> {
        let translation = self.translate(target, operation.into())?;
        let (mut original, memory) = (0, &self.resources.memory);
        let outcome = translation.for_extents(Direction::Write, |word| {
            if word.bytes != 8 || word.address % 8 != 0 {
                return Err(Cause::Misaligned);
            }
            original = memory.atomically(word.address, |word| execute(operation, word))?;
            Ok(())
        });
        outcome.map_err(|obstacle| self.access_error(Stage::Execute, obstacle))?;
        Ok(original)
    }

    fn invalidate(&mut self, key: u32) -> Result<(), Cause> {
        let accessor = self.remote_accessor();
        self.resources.keys.invalidate(accessor, key)
    }
}

/// Returns the word's previous value.
fn execute(operation: Atomic, word: &AtomicU64) -> u64 {
    match operation {
        Atomic::FetchAdd(addend) => word.fetch_add(addend, SeqCst),
        Atomic::Write(value) => word.swap(value, SeqCst),
        Atomic::CompareSwap { compare, swap } => {
            let (Ok(found) | Err(found)) = word.compare_exchange(compare, swap, SeqCst, SeqCst);
            found
        }
    }
}
