// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ferro-stall-fault COMMAND...`: stalls the driver in a page fault while it copies out the reason
//! for a failed modify_qp, and runs COMMAND, which must not block on it. It needs root for
//! userfaultfd.

use anyhow::{ensure, Context as _, Result};
use ferro_stress::loopback::{wait_for, Loopback};
use ferro_verbs::{Mask, Memory, QpType, State, PAGE};
use std::{
    env,
    fs::File,
    io::{self, Read, Write},
    os::fd::{AsRawFd, BorrowedFd, FromRawFd},
    process::Command,
    thread,
};
use zerocopy::IntoBytes;

const UFFDIO_API: u64 = 0xc018_aa3f;
const UFFDIO_REGISTER: u64 = 0xc020_aa00;
const UFFDIO_ZEROPAGE: u64 = 0xc020_aa04;
const EXTENDED_MODIFY_QP: u32 = (1 << 31) | 26;
/// The sizes of ib_core's part of the reply and of the driver's.
const REPLY: [u32; 2] = [8, 512];

/// Two pages under userfaultfd. Dropping this lets a pending fault complete.
struct UserFaults {
    file: File,
    start: u64,
}

impl UserFaults {
    fn of(memory: &Memory) -> io::Result<Self> {
        // SAFETY: The call takes no pointer.
        let fd =
            unsafe { libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | libc::O_NONBLOCK) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: `userfaultfd` has just returned this descriptor, so nothing else owns it.
        let file = unsafe { File::from_raw_fd(fd as i32) };
        let start = memory.address();
        let this = Self { file, start };
        this.ioctl(UFFDIO_API, [0xaa, 0, 0, 0])?;
        this.ioctl(UFFDIO_REGISTER, [start, 2 * PAGE as u64, 1, 0])?;
        this.discard(0).and(this.discard(1)).map(|()| this)
    }

    fn ioctl(&self, request: u64, mut argument: [u64; 4]) -> io::Result<()> {
        // SAFETY: Each of the three requests takes at most four words, and changes only pages of a
        // `Memory`, which lends no references.
        match unsafe { libc::ioctl(self.file.as_raw_fd(), request, argument.as_mut_ptr()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    fn address(&self, page: u64) -> u64 {
        self.start + page * PAGE as u64
    }

    fn discard(&self, page: u64) -> io::Result<()> {
        // SAFETY: The page is inside a `Memory`, which lends no references, and stays mapped.
        match unsafe { libc::madvise(self.address(page) as _, PAGE, libc::MADV_DONTNEED) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    fn resolve(&self, page: u64) -> io::Result<()> {
        self.ioctl(UFFDIO_ZEROPAGE, [self.address(page), PAGE as u64, 0, 0])
    }

    fn expect(&self, page: u64) -> Result<()> {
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

/// A uverbs command for the invalid transition from RESET to RTS, with its reply at `reply`.
fn invalid_modify_qp(qp: u32, reply: u64) -> Vec<u32> {
    let mut body = [0; 30];
    (body[16], body[17], body[24]) = (qp, Mask::STATE.bits(), State::RTS.0);
    let words = |bytes: u32| bytes / 8;
    let header = [
        EXTENDED_MODIFY_QP,
        words(size_of_val(&body) as u32) | (words(REPLY[0]) << 16),
        reply as u32,
        (reply >> 32) as u32,
        words(REPLY[1]) << 16,
        0,
    ];
    [&header[..], &body].concat()
}

fn main() -> Result<()> {
    let mut argv = env::args_os().skip(1);
    let mut command = Command::new(argv.next().context("usage: ferro-stall-fault COMMAND...")?);
    let loopback = Loopback::open()?;
    let (qp, memory) = (
        loopback.pd.create_qp(loopback.init(QpType::RC))?,
        Memory::new(2 * PAGE)?,
    );
    // SAFETY: The context keeps its descriptor open while it is borrowed here.
    let uverbs = unsafe { BorrowedFd::borrow_raw(loopback.context.as_raw_fd()) };
    let uverbs = uverbs.try_clone_to_owned()?;
    let request = invalid_modify_qp(qp.kernel_handle(), memory.address() + PAGE as u64 - 256);
    thread::scope(|scope| {
        let faults = UserFaults::of(&memory)?;
        let caller = scope.spawn(|| File::from(uverbs).write(request.as_bytes()));
        // The driver first zeroes the reply. Discard page 0 meanwhile, so that the later copy of
        // the reason faults on it.
        faults.expect(0)?;
        faults.resolve(0)?;
        faults.expect(1)?;
        faults.discard(0)?;
        faults.resolve(1)?;
        faults.expect(0)?;
        let mut child = command.args(argv).spawn()?;
        let status = wait_for("the command's end", || Ok(child.try_wait()?))?;
        drop(faults);
        let errno = caller.join().expect("the thread does not panic").err();
        let errno = errno.and_then(|error| error.raw_os_error());
        ensure!(
            status.success() && errno == Some(libc::EINVAL),
            "{status}; errno {errno:?}"
        );
        Ok(())
    })
}
