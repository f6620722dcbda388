// SPDX-License-Identifier: GPL-2.0 OR MIT

//! An allocator that counts each thread's allocations.

#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub allocations: u64,
    /// Bytes allocated, less those freed.
    pub live: isize,
    pub peak: isize,
}

const NONE: Usage = Usage {
    allocations: 0,
    live: 0,
    peak: 0,
};

thread_local!(static USAGE: Cell<Usage> = const { Cell::new(NONE) });

pub fn measure<T>(work: impl FnOnce() -> T) -> (T, Usage) {
    USAGE.set(NONE);
    (work(), USAGE.get())
}

fn note(allocations: u64, bytes: isize) {
    let old = USAGE.get();
    USAGE.set(Usage {
        allocations: old.allocations + allocations,
        live: old.live + bytes,
        peak: old.peak.max(old.live + bytes),
    });
}

struct Counting;

// SAFETY: Each call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        note(1, layout.size() as isize);
        // SAFETY: `System.alloc` needs a layout of non-zero size, as this method's contract does.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        note(0, -(layout.size() as isize));
        // SAFETY: The block and its layout come from `alloc`, which got it from `System`.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;
