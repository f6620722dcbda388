// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Deregistering and unmapping memory that the device is writing to.

use crate::flood::{in_time, Flood, Target, BYTES, DEPTH, WRITABLE};
use crate::{holds, Poisoned};
use anyhow::{anyhow, ensure, Context as _, Result};
use ferro_verbs::{Access, Memory, Mr, Op, RecvWr, Status};
use std::io;

/// Takes the region away, and at once fills its memory with something else.
fn withdraw(region: Mr) -> Result<Poisoned> {
    let memory = Memory::clone(&region);
    (region.deregister()).map_err(|_| anyhow!("ibv_dereg_mr failed"))?;
    Ok(Poisoned::new(&memory))
}

/// Says whether the withdrawal cut the traffic short, which must then end as `expected`.
fn cuts_short(flood: &mut Flood, region: Mr, expected: Status) -> Result<bool> {
    let poisoned = withdraw(region)?;
    let status = flood.finish()?;
    poisoned.check()?;
    ensure!(
        [expected, Status::SUCCESS].contains(&status),
        "the traffic ended with {status:?}, not {expected:?}"
    );
    Ok(status == expected)
}

/// The same, where the responder must have counted its refusal.
fn is_refused(flood: &mut Flood, region: Mr, expected: Status, counter: &str) -> Result<bool> {
    let before = flood.counter(counter)?;
    let was_cut = cuts_short(flood, region, expected)?;
    ensure!(
        !was_cut || flood.counter(counter)? > before,
        "{counter} did not rise"
    );
    Ok(was_cut)
}

fn under_writes(flood: &mut Flood) -> Result<bool> {
    let target = Target::of(flood, 1)?;
    let region = target.under_writes(flood)?;
    is_refused(flood, region, Status::REM_ACCESS_ERR, "tx_access_naks")
}

fn under_sends(flood: &mut Flood) -> Result<bool> {
    let target = Target::of(flood, DEPTH)?;
    let region = target.pd.register(&Memory::new(BYTES)?, WRITABLE)?;
    let receive = RecvWr::new(0, region.sge(0, BYTES));
    target.qp.post_recv(&vec![receive; DEPTH as usize])?;
    flood.start(|_| Op::Send)?;
    flood.await_arrival(&region)?;
    is_refused(flood, region, Status::REM_OP_ERR, "tx_operation_naks")
}

fn under_read_responses(flood: &mut Flood) -> Result<bool> {
    let target = Target::of(flood, 1)?;
    let source = target.pd.register(&flood.source, Access::REMOTE_READ)?;
    let region = flood.pd.register(&Memory::new(BYTES)?, WRITABLE)?;
    flood.start_with(region.sge(0, BYTES), |_| Op::Read(source.at(0)))?;
    flood.await_arrival(&region)?;
    cuts_short(flood, region, Status::LOC_PROT_ERR)
}

/// Nothing tells a UC sender to stop, so its writes still arrive when the poison is in place.
fn under_blind_writes(flood: &mut Flood) -> Result<bool> {
    let target = Target::of(flood, 1)?;
    let poisoned = withdraw(target.under_writes(flood)?)?;
    let before = flood.counter("dropped_refused")?;
    flood.go_on()?;
    poisoned.check()?;
    Ok(flood.counter("dropped_refused")? > before)
}

pub fn deregister(flood: &mut Flood, blind: &mut Flood) -> Result<()> {
    in_time(|| under_writes(flood)).context("under RC writes")?;
    in_time(|| under_sends(flood)).context("under sends")?;
    in_time(|| under_read_responses(flood)).context("under read responses")?;
    in_time(|| under_blind_writes(blind)).context("under UC writes")
}

/// Unmaps the pages, and puts new ones at their address.
fn replace_pages(memory: &Memory) -> io::Result<()> {
    let (start, bytes) = (memory.address() as *mut libc::c_void, memory.size());
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: The range is `memory`'s, which lends no references, and it stays readable and
    // writable.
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

/// The region keeps its pages. Had it not, they would be the first to be handed out again.
pub fn unmap(flood: &mut Flood) -> Result<()> {
    let target = Target::of(flood, 1)?;
    let region = target.under_writes(flood)?;
    replace_pages(&region)?;
    let newcomers = [
        Poisoned::new(&region),
        Poisoned::new(&Memory::new(4 * BYTES)?),
    ];
    flood.go_on()?;
    newcomers.iter().try_for_each(Poisoned::check)?;

    let copy = flood.pd.register(&Memory::new(BYTES)?, WRITABLE)?;
    flood.start_with(copy.sge(0, BYTES), |_| Op::Read(region.at(0)))?;
    flood.go_on()?;
    holds(&copy, &flood.source.to_vec()).context("the region lost its contents")
}
