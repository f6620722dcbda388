// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Deregistering and unmapping memory that the device is writing to.

use crate::flood::{retry_until_interrupted, Flood, Target, BYTES, DEPTH, WRITABLE};
use crate::{ensure_contents, Poisoned};
use anyhow::{anyhow, ensure, Context as _, Result};
use ferro_verbs::{Access, Memory, Mr, Op, RecvWr, Status};
use std::io;

/// Deregisters the MR, and at once poisons its memory.
fn deregister_and_poison(region: Mr) -> Result<Poisoned> {
    let memory = Memory::clone(&region);
    (region.deregister()).map_err(|_| anyhow!("ibv_dereg_mr failed"))?;
    Ok(Poisoned::new(&memory))
}

/// Returns whether deregistering interrupted the traffic, which must then end as `expected`.
fn interrupts(flood: &mut Flood, region: Mr, expected: Status) -> Result<bool> {
    let poisoned = deregister_and_poison(region)?;
    let status = flood.finish()?;
    poisoned.check()?;
    ensure!(
        [expected, Status::SUCCESS].contains(&status),
        "the traffic ended with {status:?}, not {expected:?}"
    );
    Ok(status == expected)
}

/// As [`interrupts`], and the responder must have counted its NAK.
fn interrupts_with_nak(
    flood: &mut Flood,
    region: Mr,
    expected: Status,
    counter: &str,
) -> Result<bool> {
    let before = flood.counter(counter)?;
    let interrupted = interrupts(flood, region, expected)?;
    ensure!(
        !interrupted || flood.counter(counter)? > before,
        "{counter} did not rise"
    );
    Ok(interrupted)
}

fn under_writes(flood: &mut Flood) -> Result<bool> {
    let target = Target::of(flood, 1)?;
    let region = target.under_writes(flood)?;
    interrupts_with_nak(flood, region, Status::REM_ACCESS_ERR, "tx_access_naks")
}

fn under_sends(flood: &mut Flood) -> Result<bool> {
    let target = Target::of(flood, DEPTH)?;
    let region = target.pd.register(&Memory::new(BYTES)?, WRITABLE)?;
    let receive = RecvWr::new(0, region.sge(0, BYTES));
    target.qp.post_recv(&vec![receive; DEPTH as usize])?;
    flood.start(|_| Op::Send)?;
    flood.await_arrival(&region)?;
    interrupts_with_nak(flood, region, Status::REM_OP_ERR, "tx_operation_naks")
}

fn under_read_responses(flood: &mut Flood) -> Result<bool> {
    let target = Target::of(flood, 1)?;
    let source = target.pd.register(&flood.source, Access::REMOTE_READ)?;
    let region = flood.pd.register(&Memory::new(BYTES)?, WRITABLE)?;
    flood.start_with(region.sge(0, BYTES), |_| Op::Read(source.at(0)))?;
    flood.await_arrival(&region)?;
    interrupts(flood, region, Status::LOC_PROT_ERR)
}

/// Nothing tells a UC sender to stop, so its writes still arrive when the poison is in place.
fn under_uc_writes(flood: &mut Flood) -> Result<bool> {
    let target = Target::of(flood, 1)?;
    let poisoned = deregister_and_poison(target.under_writes(flood)?)?;
    let before = flood.counter("dropped_refused")?;
    flood.refill_and_finish()?;
    poisoned.check()?;
    Ok(flood.counter("dropped_refused")? > before)
}

pub fn deregister(flood: &mut Flood, uc_flood: &mut Flood) -> Result<()> {
    retry_until_interrupted(|| under_writes(flood)).context("under RC writes")?;
    retry_until_interrupted(|| under_sends(flood)).context("under sends")?;
    retry_until_interrupted(|| under_read_responses(flood)).context("under read responses")?;
    retry_until_interrupted(|| under_uc_writes(uc_flood)).context("under UC writes")
}

/// Unmaps the pages, and puts new ones at their address.
fn replace_pages(memory: &Memory) -> io::Result<()> {
    let (start, bytes) = (memory.address() as *mut libc::c_void, memory.size());
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: `MAP_FIXED` replaces only the pages of `memory`, which lends no references, and they
    // stay readable and writable.
    let mapped = unsafe {
        libc::mmap(
            start,
            bytes,
            libc::PROT_READ | libc::PROT_WRITE,
            flags,
            -1,
            0,
        )
    };
    (mapped == start)
        .then_some(())
        .ok_or_else(io::Error::last_os_error)
}

/// The MR keeps its pages pinned. If it did not, the next allocation would get them.
pub fn unmap(flood: &mut Flood) -> Result<()> {
    let target = Target::of(flood, 1)?;
    let region = target.under_writes(flood)?;
    replace_pages(&region)?;
    let new_pages = [
        Poisoned::new(&region),
        Poisoned::new(&Memory::new(4 * BYTES)?),
    ];
    flood.refill_and_finish()?;
    new_pages.iter().try_for_each(Poisoned::check)?;

    let copy = flood.pd.register(&Memory::new(BYTES)?, WRITABLE)?;
    flood.start_with(copy.sge(0, BYTES), |_| Op::Read(region.at(0)))?;
    flood.refill_and_finish()?;
    ensure_contents(&copy, &flood.source.to_vec()).context("the region lost its contents")
}
