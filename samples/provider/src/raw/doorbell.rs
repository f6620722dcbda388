// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A context's mapping of the device's doorbell page.

use super::pages;
use crate::error::Result;
use ferro_abi::{
    limits::PAGE_BYTES,
    registers::{CLOCK, QP_DOORBELL},
    user::DOORBELL_MMAP_OFFSET,
};
use std::{ffi::c_void, os::fd::RawFd, ptr::NonNull};

/// Invariant: it owns a shared mapping of `PAGE_BYTES` bytes.
pub struct DoorbellPage(NonNull<c_void>);

impl DoorbellPage {
    pub fn map(command_fd: RawFd) -> Result<Self> {
        let offset = DOORBELL_MMAP_OFFSET;
        pages::map(PAGE_BYTES, libc::MAP_SHARED, command_fd, offset).map(Self)
    }

    /// Rings the doorbell: tells the device that this QP has new WQEs.
    #[inline(always)]
    pub fn ring(&self, qp: u32) {
        // SAFETY: The ABI puts `QP_DOORBELL`, an aligned `u32`, inside the page that `self` maps.
        unsafe { self.0.byte_add(QP_DOORBELL).cast().write_volatile(qp) }
    }

    /// The clock of completion timestamps.
    pub fn clock(&self) -> u64 {
        // SAFETY: The ABI puts `CLOCK`, an aligned `u64`, inside the page that `self` maps.
        unsafe { self.0.byte_add(CLOCK).cast().read_volatile() }
    }
}

impl Drop for DoorbellPage {
    fn drop(&mut self) {
        // SAFETY: By the invariant `self` owns this mapping, and no pointer into it has left.
        unsafe { libc::munmap(self.0.as_ptr(), PAGE_BYTES) };
    }
}
