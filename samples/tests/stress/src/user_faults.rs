// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Page faults that last for as long as a test likes. They need root.

use crate::loopback::wait_for;
use anyhow::{ensure, Result};
use ferro_verbs::{Memory, PAGE};
use std::{
    fs::File,
    io::{self, Read},
    os::fd::{AsRawFd, FromRawFd},
};
use zerocopy::IntoBytes;

const UFFDIO_API: u64 = 0xc018_aa3f;
const UFFDIO_REGISTER: u64 = 0xc020_aa00;
const UFFDIO_ZEROPAGE: u64 = 0xc020_aa04;

/// Whole pages under userfaultfd. Dropping this lets a pending fault complete.
pub struct UserFaults {
    file: File,
    memory: Memory,
}

impl UserFaults {
    /// Discards what the pages hold.
    pub fn of(memory: &Memory) -> Result<Self> {
        // SAFETY: The call takes no pointer.
        let fd =
            unsafe { libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | libc::O_NONBLOCK) };
        ensure!(fd >= 0, "userfaultfd: {}", io::Error::last_os_error());
        let this = Self {
            // SAFETY: `userfaultfd` has just returned this descriptor, so nothing else owns it.
            file: unsafe { File::from_raw_fd(fd as i32) },
            memory: memory.clone(),
        };
        this.ioctl(UFFDIO_API, [0xaa, 0, 0, 0])?;
        this.ioctl(
            UFFDIO_REGISTER,
            [memory.address(), memory.size() as u64, 1, 0],
        )?;
        memory.discard()?;
        Ok(this)
    }

    fn ioctl(&self, request: u64, mut argument: [u64; 4]) -> io::Result<()> {
        // SAFETY: Each of the three requests takes at most four words, and changes only pages of a
        // `Memory`, which lends no references.
        match unsafe { libc::ioctl(self.file.as_raw_fd(), request, argument.as_mut_ptr()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    fn address(&self, page: usize) -> u64 {
        self.memory.slice(page * PAGE, PAGE).address()
    }

    /// Supplies a page of zeros.
    pub fn resolve(&self, page: usize) -> io::Result<()> {
        self.ioctl(UFFDIO_ZEROPAGE, [self.address(page), PAGE as u64, 0, 0])
    }

    /// Waits for the next fault, which must be on this page.
    pub fn expect(&self, page: usize) -> Result<()> {
        let mut message = [0u64; 4];
        wait_for("a page fault", || {
            match (&self.file).read(message.as_mut_bytes()) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
                read => Ok(Some(read?)),
            }
        })?;
        ensure!(
            message[2] == self.address(page),
            "the fault was not on page {page}"
        );
        Ok(())
    }
}
