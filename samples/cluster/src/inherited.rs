// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The descriptors that this process was started with.

#![allow(unsafe_code)]

use rustix::io::{fcntl_setfd, FdFlags};
use std::os::fd::{BorrowedFd, RawFd};
use std::{fs, io};

/// Keeps this process's descriptors from the programs that it starts, except the standard streams
/// and those that `is_needed`. A cluster that stays up must not hold its caller's pipes and locks.
pub fn withhold_descriptors(is_needed: impl Fn(RawFd) -> bool) -> io::Result<()> {
    for entry in fs::read_dir("/proc/self/fd")? {
        let number = entry?
            .file_name()
            .to_str()
            .and_then(|name| name.parse().ok());
        let Some(number) = number.filter(|&number| number > 2 && !is_needed(number)) else {
            continue;
        };
        // SAFETY: The kernel has just listed `number`, so it is not -1, and the borrow lasts for one
        // fcntl, which neither closes it nor does I/O. If another thread has closed it meanwhile,
        // that fails, or sets a flag that Rust sets on every descriptor anyway.
        _ = fcntl_setfd(unsafe { BorrowedFd::borrow_raw(number) }, FdFlags::CLOEXEC);
    }
    Ok(())
}
