// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A context's page of device registers.

use super::buffer;
use crate::error::Result;
use ferro_abi::{
    limits::PAGE_BYTES,
    registers::{CLOCK, QP_DOORBELL},
    user::DOORBELL_MMAP_OFFSET,
};
use std::{ffi::c_void, os::fd::RawFd, ptr::NonNull};

pub struct DoorbellPage(NonNull<c_void>);

impl DoorbellPage {
    pub fn map(command_fd: RawFd) -> Result<Self> {
        buffer::map(
            PAGE_BYTES,
            libc::MAP_SHARED,
            command_fd,
            DOORBELL_MMAP_OFFSET,
        )
        .map(Self)
    }

    /// Tells the device that a QP's rings have new work.
    #[inline(always)]
    pub fn ring(&self, qp: u32) {
        // SAFETY: The register is aligned and lies within the mapping.
        unsafe { self.0.byte_add(QP_DOORBELL).cast().write_volatile(qp) }
    }

    /// The clock of completion timestamps.
    pub fn clock(&self) -> u64 {
        // SAFETY: The register is aligned and lies within the mapping.
        unsafe { self.0.byte_add(CLOCK).cast().read_volatile() }
    }
}

impl Drop for DoorbellPage {
    fn drop(&mut self) {
        // SAFETY: The mapping is ours.
        unsafe { libc::munmap(self.0.as_ptr(), PAGE_BYTES) };
    }
}
