// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ferro-stall-fault COMMAND...`: stalls the driver in a page fault while it copies out the reason
//! for a failed modify_qp, and runs COMMAND, which must not block on it. It needs root for
//! userfaultfd.

use anyhow::{ensure, Context as _, Result};
use ferro_stress::{
    loopback::{wait_for, Loopback},
    user_faults::UserFaults,
};
use ferro_verbs::{Mask, Memory, QpType, State, PAGE};
use std::{
    env,
    fs::File,
    io::Write,
    os::fd::{AsRawFd, BorrowedFd},
    process::Command,
    thread,
};
use zerocopy::IntoBytes;

const EXTENDED_MODIFY_QP: u32 = (1 << 31) | 26;
/// The sizes of ib_core's part of the reply and of the driver's.
const REPLY: [u32; 2] = [8, 512];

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
        memory.slice(0, PAGE).discard()?;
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
