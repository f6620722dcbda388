// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ferro-agent --lead COMMAND...`: leads the session of a job that has a controlling terminal.
//!
//! When a session's leader exits, the kernel hangs up on the terminal's foreground group. That
//! would end a server that the command has left in the background.

use crate::start::{exit_status, failure};
use signal_hook::consts::{SIGINT, SIGQUIT};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{ffi::OsString, io};

pub const OPTION: &str = "--lead";

pub fn lead(argv: &[OsString]) -> io::Result<u8> {
    // The keyboard's signals are for the command. Unlike ignoring them, this is not inherited.
    for signal in [SIGINT, SIGQUIT] {
        signal_hook::flag::register(signal, Default::default())?;
    }
    let status = match Command::new(&argv[0]).args(&argv[1..]).status() {
        Ok(status) => exit_status(status),
        Err(error) => {
            let (status, message) = failure(&argv[0], &error);
            eprint!("{message}");
            status
        }
    };
    // An empty group takes the hang-up. This fails only if the command has already given the
    // terminal to another.
    let mut placeholder = Command::new("/usr/bin/true").process_group(0).spawn()?;
    _ = rustix::termios::tcsetpgrp(io::stdin(), rustix::process::Pid::from_child(&placeholder));
    placeholder.wait()?;
    Ok(status)
}
