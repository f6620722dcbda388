// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The ways in which pages are taken. Where the old pages can still be seen, they must not change.

use crate::slot::{Pages, Slot, READ_WRITE};
use anyhow::{bail, ensure, Context, Result};
use ferro_stress::loopback::ensure_same_bytes;
use ferro_verbs::{Memory, PAGE};
use std::{
    fs,
    io::{Read, Write},
    os::unix::net::UnixStream,
    sync::atomic::Ordering::SeqCst,
};

type Change = fn(&Slot, &mut Pages) -> Result<()>;

/// Each with how many rounds one of its turns counts for, since some are slow.
pub const CHANGES: [(&str, u32, Change); 9] = [
    ("munmap", 1, |slot, pages| {
        slot.disturb(|| pages.without_mapping(|| slot.await_traffic()))
    }),
    ("mmap", 1, |slot, pages| slot.disturb(|| pages.replace())),
    ("discard", 1, |slot, pages| {
        slot.disturb(|| pages.advise(libc::MADV_DONTNEED))
    }),
    ("mremap", 1, move_away),
    ("mprotect", 1, protect),
    ("fork", 2, fork),
    ("pageout", 1, |_, pages| pages.advise(libc::MADV_PAGEOUT)),
    ("compaction", 10, |_, _| {
        Ok(fs::write("/proc/sys/vm/compact_memory", "1")?)
    }),
    ("reclaim", 20, reclaim),
];

/// More than the guest has free, and less than its swap.
const PRESSURE_BYTES: usize = 768 << 20;
const PRESSURE_STEP: usize = 1 << 20;

fn move_away(slot: &Slot, pages: &mut Pages) -> Result<()> {
    let moved = slot.disturb(|| pages.move_away())?;
    let before = moved.to_vec();
    slot.await_traffic()?;
    ensure_same_bytes(&moved.to_vec(), &before)
}

fn protect(slot: &Slot, pages: &mut Pages) -> Result<()> {
    slot.disturb(|| {
        pages.protect(libc::PROT_READ)?;
        let before = pages.read();
        slot.await_traffic()?;
        ensure_same_bytes(&pages.read(), &before)?;
        pages.protect(READ_WRITE)
    })
}

fn fork(slot: &Slot, pages: &mut Pages) -> Result<()> {
    let (mut parent, mut child) = UnixStream::pair()?;
    // SAFETY: The child only copies bytes and makes system calls, so it needs no thread's lock.
    let pid = unsafe { libc::fork() };
    ensure!(pid >= 0, "fork failed");
    if pid == 0 {
        drop(parent);
        let before = pages.read();
        let _ = child.write(&[0]).and_then(|_| child.read(&mut [0]));
        // SAFETY: `_exit` has no preconditions, and runs no destructor of the parent's.
        unsafe { libc::_exit((pages.read() != before).into()) }
    }
    parent.read_exact(&mut [0])?;
    slot.await_traffic()?;
    drop(parent);
    let mut status = -1;
    // SAFETY: The only pointer is to the local `status`.
    unsafe { libc::waitpid(pid, &mut status, 0) };
    ensure!(status == 0, "the child's copy changed");
    Ok(())
}

/// Takes memory until the kernel itself has chosen to swap out pages that the device has.
fn reclaim(slot: &Slot, pages: &mut Pages) -> Result<()> {
    slot.is_idle.store(true, SeqCst);
    let pressure = Memory::sparse(PRESSURE_BYTES)?;
    for start in (0..PRESSURE_BYTES).step_by(PRESSURE_STEP) {
        // Pages that have come back from swap count as active, and would outlast any pressure.
        pages.advise(libc::MADV_COLD)?;
        // Zeros take no room on the swap device, which is in the same memory.
        (start..start + PRESSURE_STEP)
            .step_by(PAGE)
            .for_each(|offset| pressure.write(offset, &[0]));
        if pages.count_resident()? == 0 {
            slot.is_idle.store(false, SeqCst);
            return slot.await_traffic().context("after swapping");
        }
    }
    bail!("the pages were never swapped out")
}
