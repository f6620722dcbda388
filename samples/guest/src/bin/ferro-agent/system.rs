// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What the host asks of the guest's kernel.

use rustix::ioctl::{ioctl, opcode, NoArg, Opcode};
use rustix::time::{clock_settime, ClockId, Timespec};
use std::fs::File;
use std::io::{self, Write};
use std::{os::unix::fs::FileExt, time::Duration};

const RNDRESEEDCRNG: Opcode = opcode::none(b'R', 0x07);

/// Mixes in `seed`, and has the kernel use it now instead of within a minute.
pub fn reseed(seed: &[u8]) -> io::Result<()> {
    let mut random = File::options().write(true).open("/dev/urandom")?;
    random.write_all(seed)?;
    // SAFETY: `random` is the random device, whose RNDRESEEDCRNG takes no argument and touches no
    // memory of this process.
    Ok(unsafe { ioctl(&random, NoArg::<RNDRESEEDCRNG>::new()) }?)
}

pub fn set_time(nanoseconds: u64) -> io::Result<()> {
    let time = Timespec::try_from(Duration::from_nanos(nanoseconds)).map_err(io::Error::other)?;
    Ok(clock_settime(ClockId::Realtime, time)?)
}

/// Held open, so that it works whatever a command does to the guest's mounts.
pub struct KernelLog {
    log: File,
    console_level: File,
}

impl KernelLog {
    pub fn open() -> io::Result<Self> {
        let open = |path| File::options().write(true).open(path);
        Ok(Self {
            log: open("/dev/kmsg")?,
            console_level: open("/proc/sys/kernel/printk")?,
        })
    }

    pub fn write(&mut self, line: &[u8]) -> io::Result<()> {
        // A command may have lowered the console's log level.
        self.console_level.write_all_at(b"5\n", 0)?;
        self.log.write_all(&[b"<1>", line, b"\n"].concat())
    }
}
