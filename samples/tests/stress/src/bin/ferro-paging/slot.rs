// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A few pages of the region, as the threads share them.

use anyhow::{ensure, Result};
use ferro_stress::loopback::wait_for;
use ferro_verbs::{Memory, PAGE};
use std::{
    ffi::{c_int, c_void},
    io, ptr,
    sync::{
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
        Mutex,
    },
};

pub const BYTES: usize = 6 * PAGE;
pub const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

pub struct Slot {
    /// Whoever has the lock may change the mapping, and leaves it readable and writable.
    pub pages: Mutex<Pages>,
    /// It is odd during a change that may fail requests or leave zeros.
    version: AtomicU64,
    /// How often traffic has tried the slot.
    pub visits: AtomicU64,
    /// Traffic passes the slot by, so that its pages grow old.
    pub is_idle: AtomicBool,
}

impl Slot {
    /// # Safety
    ///
    /// `memory` has [`BYTES`] in whole pages, and outlives every use of the slot. The process reads
    /// them only through the slot, and maps nothing else there while they are unmapped.
    pub unsafe fn new(memory: &Memory) -> Self {
        Self {
            pages: Mutex::new(Pages(memory.address() as usize)),
            version: AtomicU64::new(0),
            visits: AtomicU64::new(0),
            is_idle: AtomicBool::new(false),
        }
    }

    pub fn version(&self) -> u64 {
        self.version.load(SeqCst)
    }

    /// Whether a change that may fail requests or leave zeros has been under way since `version`.
    pub fn was_disturbed_since(&self, version: u64) -> bool {
        version % 2 == 1 || self.version() != version
    }

    /// Makes such a change.
    pub fn disturb<T>(&self, change: impl FnOnce() -> Result<T>) -> Result<T> {
        self.version.fetch_add(1, SeqCst);
        change().inspect(|_| _ = self.version.fetch_add(1, SeqCst))
    }

    /// Waits for a visit that begins after this call.
    pub fn await_traffic(&self) -> Result<()> {
        let wanted = self.visits.load(SeqCst) + 2;
        wait_for("traffic", || {
            Ok((self.visits.load(SeqCst) >= wanted).then_some(()))
        })
    }
}

/// The address of [`BYTES`] that belong to this value, and to which no reference exists.
pub struct Pages(usize);

fn check(call: &str, succeeded: bool) -> Result<()> {
    ensure!(succeeded, "{call}: {}", io::Error::last_os_error());
    Ok(())
}

impl Pages {
    fn start(&self) -> *mut c_void {
        self.0 as _
    }

    /// It allocates nothing, so a forked child may call it.
    pub fn read(&self) -> [u8; BYTES] {
        let mut bytes = [0; BYTES];
        // SAFETY: The pages are mapped, except inside `without_mapping`, which has them borrowed.
        unsafe { ptr::copy_nonoverlapping(self.start().cast(), bytes.as_mut_ptr(), BYTES) };
        bytes
    }

    pub fn advise(&self, advice: c_int) -> Result<()> {
        // SAFETY: The pages are ours, and any bytes are valid in them.
        let code = unsafe { libc::madvise(self.start(), BYTES, advice) };
        check("madvise", code == 0)
    }

    pub fn protect(&self, protection: c_int) -> Result<()> {
        // SAFETY: The pages are ours, and an access that they forbid only ends the process.
        let code = unsafe { libc::mprotect(self.start(), BYTES, protection) };
        check("mprotect", code == 0)
    }

    /// Maps new pages in place of these.
    pub fn replace(&self) -> Result<()> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: The addresses are ours, and any bytes are valid in them.
        let mapped = unsafe { libc::mmap(self.start(), BYTES, READ_WRITE, flags, -1, 0) };
        check("mmap", mapped != libc::MAP_FAILED)
    }

    /// Unmaps the pages for the length of `wait`.
    pub fn without_mapping(&mut self, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: The pages are ours, and `Slot::new` requires that their addresses stay free.
        check("munmap", unsafe { libc::munmap(self.start(), BYTES) } == 0)?;
        wait().and(self.replace())
    }

    /// Moves the pages to a new address, and leaves zeros here.
    pub fn move_away(&self) -> Result<Memory> {
        let (new, flags) = (
            Memory::sparse(BYTES)?,
            libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP,
        );
        // SAFETY: Both ranges are ours and stay mapped, and no reference to either exists.
        let moved = unsafe { libc::mremap(self.start(), BYTES, BYTES, flags, new.address()) };
        check("mremap", moved != libc::MAP_FAILED).map(|()| new)
    }

    pub fn count_resident(&self) -> Result<usize> {
        let mut states = [0; BYTES / PAGE];
        // SAFETY: `states` has a byte for each page.
        let code = unsafe { libc::mincore(self.start(), BYTES, states.as_mut_ptr()) };
        check("mincore", code == 0)?;
        Ok(states.iter().filter(|&state| state & 1 == 1).count())
    }
}
