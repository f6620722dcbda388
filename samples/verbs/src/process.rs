// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Forked child processes, which start with the providers already loaded.

use crate::{error::check_errno, Result};
use std::{
    fs::{self, File},
    io::{self, Write},
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
        unix::{fs::FileExt, process::ExitStatusExt},
    },
    panic::{self, AssertUnwindSafe},
    process::ExitStatus,
    time::Duration,
};

/// How long a killed process may take to release its resources.
const EXIT_TIME: Duration = Duration::from_secs(30);

pub(crate) fn memory_file(flags: u32) -> Result<File> {
    // SAFETY: The name is a NUL-terminated literal.
    let fd = check_errno("memfd_create", unsafe {
        libc::memfd_create(c"ferro-verbs".as_ptr(), libc::MFD_CLOEXEC | flags)
    })?;
    // SAFETY: `memfd_create` has just returned this descriptor, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(fd) })
}

pub(crate) fn readable(fd: RawFd, timeout: Duration) -> Result<bool> {
    let mut wanted = libc::pollfd {
        fd,
        events: libc::POLLIN,
        revents: 0,
    };
    let milliseconds = timeout.as_millis().try_into().unwrap_or(i32::MAX);
    // SAFETY: `wanted` is one writable entry.
    Ok(check_errno("poll", unsafe { libc::poll(&mut wanted, 1, milliseconds) })? > 0)
}

/// A child process. It is killed when this drops, or when its parent dies.
pub struct Child {
    pid: libc::pid_t,
    pidfd: OwnedFd,
    output: File,
    status: Option<ExitStatus>,
}

impl Child {
    /// Runs `body` in a child, which exits with its result, or with 101 if it panics.
    ///
    /// The child must open the device itself: its parent's objects are not its own.
    ///
    /// # Panics
    ///
    /// If this process has more than one thread.
    pub fn fork(body: impl FnOnce() -> u8) -> Result<Self> {
        let threads = fs::read_dir("/proc/self/task").map(Iterator::count);
        assert_eq!(threads.ok(), Some(1), "only a single thread may fork");
        let output = memory_file(0)?;
        let _ = io::stdout().flush();

        // SAFETY: There is no other thread, so the child inherits no held lock.
        let pid = check_errno("fork", unsafe { libc::fork() })?;
        if pid == 0 {
            // SAFETY: These calls touch no memory, and the standard streams stay open.
            unsafe {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                libc::dup2(output.as_raw_fd(), libc::STDOUT_FILENO);
                libc::dup2(output.as_raw_fd(), libc::STDERR_FILENO);
            }
            let code = panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or(101);
            let _ = io::stdout().flush();
            // SAFETY: `_exit` has no preconditions, and runs no destructor of the parent's.
            unsafe { libc::_exit(code.into()) }
        }

        // SAFETY: `pidfd_open` takes no pointer.
        let pidfd = unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) };
        let pidfd = check_errno("pidfd_open", pidfd as i32)?;
        // SAFETY: `pidfd_open` has just returned this descriptor, so nothing else owns it.
        let pidfd = unsafe { OwnedFd::from_raw_fd(pidfd) };
        Ok(Self {
            pid,
            pidfd,
            output,
            status: None,
        })
    }

    /// The child's exit status, or `None` if it still runs after `timeout`.
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<ExitStatus>> {
        if self.status.is_none() && readable(self.pidfd.as_raw_fd(), timeout)? {
            let mut status = 0;
            // SAFETY: The only pointer is to the local `status`.
            check_errno("waitpid", unsafe {
                libc::waitpid(self.pid, &mut status, 0)
            })?;
            self.status = Some(ExitStatus::from_raw(status));
        }
        Ok(self.status)
    }

    /// What the child has written to its standard output and error so far.
    pub fn output(&self) -> io::Result<String> {
        let mut bytes = vec![0; self.output.metadata()?.len() as usize];
        self.output.read_exact_at(&mut bytes, 0)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.status.is_none() {
            // SAFETY: `kill` takes no pointer, and the pid is the child's until it is reaped.
            unsafe { libc::kill(self.pid, libc::SIGKILL) };
            // A child that is stuck in the kernel must not block its parent forever.
            let _ = self.wait(EXIT_TIME);
        }
    }
}
