// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A guest's way to the emulator's control socket.

use crate::Request;
use anyhow::{Context, Result};
use rustix::fs::{flock, FlockOperation};
use std::fs::{self, File};
use std::path::Path;

/// The virtio serial port that leads to the emulator. One process at a time can open it.
pub struct GuestPort {
    port: File,
    _lock: File,
}

impl GuestPort {
    /// The port's name on QEMU's command line.
    pub const NAME: &str = "ferro.faults";

    /// Waits until no other process has the port.
    pub fn open() -> Result<Self> {
        let lock =
            File::create("/run/ferro-fault.lock").context("cannot lock; run this as root")?;
        flock(&lock, FlockOperation::LockExclusive)?;
        let mut ports = fs::read_dir("/sys/class/virtio-ports")?.map_while(Result::ok);
        let ours = ports.find(|port| {
            fs::read_to_string(port.path().join("name")).is_ok_and(|name| name.trim() == Self::NAME)
        });
        let path = Path::new("/dev").join(ours.context("this guest has no HCA")?.file_name());
        let port = File::options().read(true).write(true).open(path)?;
        Ok(Self { port, _lock: lock })
    }

    /// Sends a request and waits for its reply.
    pub fn ask(&self, request: &Request) -> Result<String> {
        crate::ask(&self.port, request)
    }
}
