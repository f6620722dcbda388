// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The tap device of the uplink.

#![allow(unsafe_code)]

use anyhow::{bail, ensure, Context, Result};
use rustix::{
    io::Errno,
    ioctl::{ioctl, opcode, Opcode, Updater},
    net::{socket, AddressFamily, SocketType},
};
use std::{fs::File, os::fd::AsFd};

const TUNSETIFF: Opcode = opcode::write::<i32>(b'T', 202);
const SIOCGIFFLAGS: Opcode = 0x8913;
const SIOCGIFMTU: Opcode = 0x8921;
const IFF_UP: u32 = 0x1;
const IFF_TAP: u32 = 0x2;
const IFF_NO_PI: u32 = 0x1000;

/// `struct ifreq`. Flags are the low half of `value`, since the device ABI is little-endian too.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
struct InterfaceRequest {
    name: [u8; 16],
    value: u32,
    rest: [u8; 20],
}

impl InterfaceRequest {
    fn send<const OPCODE: Opcode>(mut self, fd: impl AsFd) -> Result<u32, Errno> {
        const { assert!(matches!(OPCODE, TUNSETIFF | SIOCGIFFLAGS | SIOCGIFMTU)) };
        // SAFETY: Each of these requests reads and writes one `struct ifreq`, whose size and layout
        // this has, and follows no pointer in it. Any bytes are valid for its fields.
        unsafe { ioctl(fd, Updater::<OPCODE, Self>::new(&mut self)) }.map(|()| self.value)
    }
}

/// An open tap device. Each read or write is one frame, and neither blocks.
pub struct Tap {
    pub(super) file: File,
    pub(super) mtu: u32,
}

impl Tap {
    /// Attaches to a tap device that exists and is up.
    pub fn open(name: &str) -> Result<Self> {
        let mut request = InterfaceRequest::default();
        ensure!(
            name.len() < request.name.len(),
            "an interface's name has at most 15 bytes"
        );
        request.name[..name.len()].copy_from_slice(name.as_bytes());
        let control = socket(AddressFamily::UNIX, SocketType::DGRAM, None)?;
        // Asked first, since attaching would create a device that is missing.
        let flags = match request.send::<SIOCGIFFLAGS>(&control) {
            Err(Errno::NODEV) => bail!(
                "there is no such interface; `ip tuntap add NAME mode tap user $USER` makes one"
            ),
            flags => flags?,
        };
        let file = File::options().read(true).write(true).open("/dev/net/tun");
        let file = file.context("cannot open /dev/net/tun")?;
        let value = IFF_TAP | IFF_NO_PI;
        match (InterfaceRequest { value, ..request }).send::<TUNSETIFF>(&file) {
            Err(Errno::INVAL) => bail!("it is not a tap device with a single queue"),
            Err(Errno::BUSY) => bail!("another program, perhaps another cluster, is using it"),
            Err(Errno::PERM) => bail!("it belongs to another user; make it with `user $USER`"),
            attached => attached?,
        };
        ensure!(
            flags & IFF_UP != 0,
            "it is down; `ip link set NAME up` brings it up"
        );
        rustix::io::ioctl_fionbio(&file, true)?;
        let mtu = request.send::<SIOCGIFMTU>(&control)?;
        Ok(Self { file, mtu })
    }
}
