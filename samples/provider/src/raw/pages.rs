// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Fresh pages for rings.
//!
//! Small rings are cut from a larger mapping. That saves a system call for each, and lets the
//! kernel fault their pages in as large folios. Each ring's pages are unmapped with it, and the rest
//! of the mapping with the last ring.

use crate::error::{Errno, Result};
use ferro_abi::limits::PAGE_BYTES;
use std::{
    ffi::c_void,
    ptr::{self, NonNull},
    sync::{
        atomic::{AtomicUsize, Ordering::Relaxed},
        Mutex,
    },
};

const RESERVE_BYTES: usize = 1 << 20;
const ANONYMOUS: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

/// Only ever `try_lock`ed: a child that was forked while another thread held it would wait forever.
static RESERVE: Mutex<Option<Reserve>> = Mutex::new(None);
/// How many results of `take` have not been released.
static TAKEN: AtomicUsize = AtomicUsize::new(0);

/// Invariant: it owns `bytes` of mapped pages at `start`, which have never been handed out.
struct Reserve {
    start: NonNull<c_void>,
    bytes: usize,
}

// SAFETY: A mapping belongs to no thread.
unsafe impl Send for Reserve {}

impl Drop for Reserve {
    fn drop(&mut self) {
        if self.bytes != 0 {
            // SAFETY: By the invariant nothing else refers to these pages.
            unsafe { libc::munmap(self.start.as_ptr(), self.bytes) };
        }
    }
}

/// Returns zeroed pages that hold `bytes`, for the caller to `release`.
pub(super) fn take(bytes: usize) -> Result<NonNull<c_void>> {
    let start = cut_or_map(bytes)?;
    TAKEN.fetch_add(1, Relaxed);
    Ok(start)
}

/// Returns what `munmap` did.
///
/// # Safety
///
/// `take(bytes)` returned `start`, and those pages are not used or released again.
pub(super) unsafe fn release(start: NonNull<c_void>, bytes: usize) -> i32 {
    // SAFETY: These are whole pages that only the caller refers to.
    let status = unsafe { libc::munmap(start.as_ptr(), bytes) };
    if TAKEN.fetch_sub(1, Relaxed) == 1 {
        drop(RESERVE.try_lock().map(|mut reserve| reserve.take()));
    }
    status
}

fn cut_or_map(bytes: usize) -> Result<NonNull<c_void>> {
    let guard = RESERVE.try_lock().ok();
    let Some(mut guard) = guard.filter(|_| bytes <= RESERVE_BYTES / 4) else {
        return map(bytes, ANONYMOUS, -1, 0);
    };
    let bytes = bytes.next_multiple_of(PAGE_BYTES);
    let reserve = match guard.take().filter(|reserve| reserve.bytes >= bytes) {
        Some(reserve) => reserve,
        None => Reserve {
            start: map(RESERVE_BYTES, ANONYMOUS, -1, 0)?,
            bytes: RESERVE_BYTES,
        },
    };
    let reserve = guard.insert(reserve);
    let start = reserve.start;
    // SAFETY: The reserve has at least `bytes`, so this is within its mapping or at the end.
    reserve.start = unsafe { start.byte_add(bytes) };
    reserve.bytes -= bytes;
    Ok(start)
}

/// Makes a readable and writable mapping at an address of the kernel's choice.
pub(super) fn map(bytes: usize, flags: i32, fd: i32, offset: u64) -> Result<NonNull<c_void>> {
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    let flags = flags & !libc::MAP_FIXED;
    // SAFETY: Without `MAP_FIXED` no existing mapping changes.
    let start = unsafe { libc::mmap(ptr::null_mut(), bytes, protection, flags, fd, offset as _) };
    NonNull::new(start)
        .filter(|_| start != libc::MAP_FAILED)
        .ok_or_else(Errno::last)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_are_zeroed_and_nobody_elses() {
        let sizes = (0..200).map(|round| [1, 7, 64, 65][round % 4] * PAGE_BYTES);
        let taken = Vec::from_iter(sizes.map(|bytes| (take(bytes).unwrap(), bytes)));
        for (start, bytes) in taken {
            // SAFETY: The pages are ours until they are released.
            let pages =
                unsafe { NonNull::slice_from_raw_parts(start.cast::<u8>(), bytes).as_mut() };
            assert!(pages.iter().step_by(PAGE_BYTES).all(|&byte| byte == 0));
            pages.fill(1);
            // SAFETY: `take` gave these pages, and `pages` is not used again.
            assert_eq!(unsafe { release(start, bytes) }, 0);
        }
    }
}
