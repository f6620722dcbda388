// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Checked traffic through an explicit and an implicit region, while threads take their pages.

use crate::{
    changes::CHANGES,
    slot::{Slot, BYTES},
    ON_DEMAND,
};
use anyhow::{ensure, Context, Result};
use fastrand::Rng;
use ferro_stress::loopback::{next_completion, Loopback, ALL_ACCESS};
use ferro_verbs::{Destination, Memory, Mr, Op, Qp, QpType, SendWr, Status};
use std::{
    ops::RangeInclusive,
    process,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    thread,
};

const SLOTS: usize = 8;
/// More than all else that the process maps.
const GAP: usize = 1 << 36;

/// What a slot may hold. Each word has its own position, and the number of the write.
struct Contents {
    /// From the last write that succeeded to the last that was tried.
    writes: RangeInclusive<u32>,
    /// The slot's, before that success.
    version: u64,
}

#[derive(Debug, Default)]
struct Tally {
    exact_reads: u64,
    disturbed_reads: u64,
    failed_requests: u64,
}

struct Traffic<'a> {
    qp: Qp,
    /// Both have the slots.
    regions: [Mr; 2],
    pinned: Mr,
    loopback: Loopback,
    slots: &'a [Slot],
    contents: Vec<Contents>,
    rng: Rng,
    tally: Tally,
}

fn positions(index: usize) -> impl Iterator<Item = u32> {
    (index * BYTES..(index + 1) * BYTES)
        .step_by(8)
        .map(|offset| offset as u32)
}

impl Traffic<'_> {
    /// Copies between the pinned buffer and a slot, as either end of a request. Returns whether
    /// that succeeded.
    fn copy(&mut self, index: usize, into_slot: bool) -> Result<bool> {
        let (slot, region) = (&self.slots[index], &self.regions[self.rng.usize(..2)]);
        let mut ends = [(region, index * BYTES), (&self.pinned, 0)];
        let is_local = self.rng.bool();
        ends.rotate_left(usize::from(!is_local));
        let [(local, offset), (remote, at)] = ends;
        let op = if into_slot == is_local {
            Op::Read
        } else {
            Op::Write
        };
        let (version, sge) = (slot.version(), local.sge(offset, BYTES));
        (self.qp).post_send(&[SendWr::new(op(remote.at(at)), sge, &Destination::Connected)])?;
        let status = next_completion(&self.loopback.cq)?.status;
        if status != Status::SUCCESS {
            ensure!(
                slot.was_disturbed_since(version),
                "{status:?} at a good address"
            );
            self.tally.failed_requests += 1;
            self.qp = self.loopback.self_connected_qp(QpType::RC)?;
        }
        Ok(status == Status::SUCCESS)
    }

    fn check(&mut self, index: usize, bytes: &[u8]) -> Result<()> {
        let Contents { writes, version } = &self.contents[index];
        let may_be_zero = self.slots[index].was_disturbed_since(*version);
        for (position, word) in positions(index).zip(bytes.chunks(8)) {
            let word = u64::from_ne_bytes(word.try_into()?);
            let is_written = word as u32 == position && writes.contains(&((word >> 32) as u32));
            ensure!(
                is_written || (may_be_zero && word == 0),
                "{word:#x} at {position:#x}, after writes {writes:#x?}"
            );
        }
        match may_be_zero {
            true => self.tally.disturbed_reads += 1,
            false => self.tally.exact_reads += 1,
        }
        Ok(())
    }

    /// The device reads what was left, and writes anew. Then the process may look.
    fn visit(&mut self, index: usize) -> Result<()> {
        let slot = &self.slots[index];
        if self.copy(index, false)? {
            self.check(index, &self.pinned.to_vec())?;
        }
        let (version, (oldest, newest)) = (
            slot.version(),
            self.contents[index].writes.clone().into_inner(),
        );
        let number = newest + 1;
        let word = |position| ((u64::from(number) << 32) | u64::from(position)).to_ne_bytes();
        self.pinned
            .write(0, &Vec::from_iter(positions(index).flat_map(word)));
        self.contents[index].writes = oldest..=number;
        if self.copy(index, true)? {
            self.contents[index] = Contents {
                writes: number..=number,
                version,
            };
        }
        if let Ok(pages) = slot.pages.try_lock() {
            self.check(index, &pages.read())?;
        }
        slot.visits.fetch_add(1, SeqCst);
        Ok(())
    }
}

/// The other threads would wait for one that failed.
fn or_exit(result: Result<()>) {
    if let Err(error) = result {
        eprintln!("Error: {error:#}");
        process::exit(1);
    }
}

pub fn run(seed: u64, rounds: u32) -> Result<()> {
    // Linux takes the highest free addresses, so with a gap above them it leaves the slots' alone.
    let (gap, memory) = (
        Memory::sparse(GAP)?,
        Memory::sparse(GAP)?.slice(0, SLOTS * BYTES),
    );
    drop(gap);
    // SAFETY: `memory` outlives the threads, only the device has other access, and there is the gap.
    let slot = |index| unsafe { Slot::new(&memory.slice(index * BYTES, BYTES)) };
    let (slots, loopback) = (Vec::from_iter((0..SLOTS).map(slot)), Loopback::open()?);
    // SAFETY: `copy` names only the slots, which hold nothing else even while they are unmapped.
    let implicit = unsafe { loopback.pd.register_implicit(&memory, ON_DEMAND) }?;
    // An odd version allows the zeros that are there at first.
    let empty = |_| Contents {
        writes: 0..=0,
        version: 1,
    };
    let mut traffic = Traffic {
        qp: loopback.self_connected_qp(QpType::RC)?,
        regions: [loopback.pd.register(&memory, ON_DEMAND)?, implicit],
        pinned: loopback.pd.register(&Memory::new(BYTES)?, ALL_ACCESS)?,
        loopback,
        slots: &slots,
        contents: (0..SLOTS).map(empty).collect(),
        rng: Rng::with_seed(seed),
        tally: Tally::default(),
    };

    let (slots, unfinished) = (&slots, &AtomicUsize::new(CHANGES.len()));
    thread::scope(|scope| {
        let threads = CHANGES.map(|(name, weight, change)| {
            let (mut rng, turns) = (traffic.rng.fork(), rounds.div_ceil(weight));
            let mut turn = move || {
                let slot = &slots[rng.usize(..SLOTS)];
                let mut pages = slot.pages.lock().expect("no thread panics");
                // The wait gives the device the pages, and keeps the changes from crowding it out.
                let changed = slot.await_traffic().and_then(|()| change(slot, &mut pages));
                or_exit(changed.context(name));
            };
            scope.spawn(move || {
                (0..turns).for_each(|_| turn());
                unfinished.fetch_sub(1, SeqCst);
                while weight == 1 && unfinished.load(SeqCst) > 0 {
                    turn();
                }
            })
        });
        while !threads.iter().all(|thread| thread.is_finished()) {
            let index = traffic.rng.usize(..SLOTS);
            if !slots[index].is_idle.load(SeqCst) {
                or_exit(traffic.visit(index));
            }
        }
    });
    let tally = traffic.tally;
    println!("{tally:?}");
    let counts = [
        tally.exact_reads,
        tally.disturbed_reads,
        tally.failed_requests,
    ];
    ensure!(!counts.contains(&0), "the threads did not meet");
    Ok(())
}
