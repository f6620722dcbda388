// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Starts processes that the kernel kills when this one ends, however it ends.

#![allow(unsafe_code)]

use rustix::process::{getpid, getppid, nice, set_parent_process_death_signal, Signal};
use std::process::{Child, Command};
use std::sync::{mpsc, LazyLock};
use std::{io, os::unix::process::CommandExt, thread};

#[derive(Clone, Copy, PartialEq)]
pub enum Priority {
    Normal,
    /// Guests spin while they wait for the emulator, and at equal priority the scheduler would let
    /// them finish their time slices first.
    Low,
}

type Request = (Command, mpsc::Sender<io::Result<Child>>);

/// The death signal comes when the thread that forked ends, so one that never ends does the forking.
static PARENT: LazyLock<mpsc::Sender<Request>> = LazyLock::new(|| {
    let (sender, requests) = mpsc::channel::<Request>();
    thread::spawn(|| {
        for (mut command, reply) in requests {
            _ = reply.send(command.spawn());
        }
    });
    sender
});

pub fn tied(mut command: Command, priority: Priority) -> io::Result<Child> {
    let parent = getpid();
    let prepare = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() != Some(parent) {
            return Err(rustix::io::Errno::SRCH.into());
        }
        if priority == Priority::Low {
            _ = nice(5);
        }
        Ok(())
    };
    // SAFETY: `prepare` only makes system calls, through rustix, and turns their errors into
    // `io::Error` by number. It neither allocates nor locks, so it may run between fork and exec.
    unsafe { command.pre_exec(prepare) };
    let (reply, child) = mpsc::channel();
    PARENT
        .send((command, reply))
        .expect("the thread never ends");
    child.recv().expect("the thread replies")
}
