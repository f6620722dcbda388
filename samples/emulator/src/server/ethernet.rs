// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The ends of the Ethernet switch's ports: QEMU's `stream` netdevs, and the uplink's tap device.

use super::{output, Tap};
use crate::{
    fabric::{split_frame, PortId, Subnet, LENGTH_BYTES, UPLINK},
    hooks::Hooks,
};
use ferro_control::network::{format_mac, Carrier};
use rustix::event::{PollFd, PollFlags};
use std::{
    io::{self, ErrorKind::WouldBlock, Read, Write},
    os::unix::net::{UnixListener, UnixStream},
};

/// Room for the largest frame, and the most that is read at once.
const BUFFER_BYTES: usize = 128 << 10;
/// The most frames that the uplink gets read before the guests are served again.
const UPLINK_BATCH: usize = 64;
/// Without an uplink: jumbo frames, which allow the largest path MTU.
const DEFAULT_MTU: u32 = 9000;

/// A netdev's socket. It has one QEMU at a time.
struct Netdev {
    listener: UnixListener,
    stream: Option<UnixStream>,
    input: Box<[u8]>,
    filled: usize,
    /// As last announced.
    has_carrier: bool,
}

impl Netdev {
    /// Accepts a QEMU, or reads from it once. False if it has gone.
    fn serve(&mut self, port: u8, subnet: &mut Subnet, hooks: &mut dyn Hooks) -> io::Result<bool> {
        let Some(stream) = &mut self.stream else {
            let stream = self.listener.accept()?.0;
            stream.set_nonblocking(true)?;
            (self.stream, self.filled, self.has_carrier) = (Some(stream), 0, true);
            subnet.ethernet.set_attached(port, true);
            return Ok(true);
        };
        match stream.read(&mut self.input[self.filled..]) {
            Err(error) if error.kind() == WouldBlock => return Ok(true),
            // That is also how a frame ends that is longer than the buffer.
            Ok(0) | Err(_) => return Ok(false),
            Ok(bytes) => self.filled += bytes,
        }
        let mut rest = &self.input[..self.filled];
        while let Some((frame, later)) = split_frame(rest) {
            subnet.receive_frame(port, frame, hooks);
            rest = later;
        }
        let used = self.filled - rest.len();
        self.input.copy_within(used..self.filled, 0);
        self.filled -= used;
        Ok(true)
    }
}

/// On InfiniBand there are none.
#[derive(Default)]
pub struct EthernetPorts {
    /// From port 1 of the switch on.
    netdevs: Vec<Netdev>,
    uplink: Option<(Tap, Box<[u8]>)>,
    /// The ports that have not taken all their frames, a bit each.
    backlogged: u64,
    has_warned_of_duplicate: bool,
}

impl EthernetPorts {
    /// `listeners` has a socket for each port of each node, in that order.
    pub fn new(listeners: Vec<UnixListener>, uplink: Option<Tap>, subnet: &mut Subnet) -> Self {
        let buffer = || vec![0; BUFFER_BYTES].into();
        let netdev = |listener| Netdev {
            listener,
            stream: None,
            input: buffer(),
            filled: 0,
            has_carrier: true,
        };
        subnet.ethernet.set_attached(UPLINK, uplink.is_some());
        Self {
            netdevs: listeners.into_iter().map(netdev).collect(),
            uplink: uplink.map(|tap| (tap, buffer())),
            backlogged: 0,
            has_warned_of_duplicate: false,
        }
    }

    pub(super) fn mtu(&self) -> u32 {
        self.uplink.as_ref().map_or(DEFAULT_MTU, |(tap, _)| tap.mtu)
    }

    /// What to wait for: each netdev, and then the uplink.
    pub(super) fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let flags = |port: u8| match self.backlogged & (1 << port) != 0 {
            true => PollFlags::IN | PollFlags::OUT,
            false => PollFlags::IN,
        };
        let netdevs =
            (self.netdevs.iter().zip(1..)).map(move |(netdev, port)| match &netdev.stream {
                None => PollFd::new(&netdev.listener, PollFlags::IN),
                Some(stream) => PollFd::new(stream, flags(port)),
            });
        let uplink = self.uplink.as_ref();
        netdevs.chain(uplink.map(|(tap, _)| PollFd::new(&tap.file, flags(UPLINK))))
    }

    /// Reads from those that are `ready`, which has a bit for each of [`Self::interests`].
    pub(super) fn receive(
        &mut self,
        ready: u64,
        subnet: &mut Subnet,
        hooks: &mut dyn Hooks,
    ) -> io::Result<()> {
        for (netdev, port) in self.netdevs.iter_mut().zip(1..) {
            if ready & (1 << (port - 1)) != 0 && !netdev.serve(port, subnet, hooks)? {
                netdev.stream = None;
                subnet.ethernet.set_attached(port, false);
            }
        }
        if ready & (1 << self.netdevs.len()) != 0 {
            self.read_uplink(subnet, hooks);
        }
        Ok(())
    }

    fn read_uplink(&mut self, subnet: &mut Subnet, hooks: &mut dyn Hooks) {
        for _ in 0..UPLINK_BATCH {
            let Some((tap, buffer)) = &mut self.uplink else {
                return;
            };
            match tap.file.read(buffer) {
                Ok(bytes) => subnet.receive_frame(UPLINK, &buffer[..bytes], hooks),
                Err(error) if error.kind() == WouldBlock => break,
                Err(error) => {
                    output::print(vec![format!("warning: the uplink has gone: {error}")]);
                    self.uplink = None;
                    subnet.ethernet.set_attached(UPLINK, false);
                }
            }
        }
        if let Some(mac) = subnet
            .ethernet
            .duplicate_mac
            .filter(|_| !self.has_warned_of_duplicate)
        {
            self.has_warned_of_duplicate = true;
            output::print(vec![format!(
                "warning: {} is also beyond the uplink; give each cluster its own --first-node",
                format_mac(mac)
            )]);
        }
    }

    /// Writes what the ports will take, and announces changes of carrier.
    pub(super) fn transmit(&mut self, subnet: &mut Subnet) {
        for (netdev, cable) in self.netdevs.iter_mut().zip(1..) {
            let Some(stream) = &mut netdev.stream else {
                continue;
            };
            // After any other error than a full socket, the next read finds that QEMU has gone.
            subnet.drain_frames(cable, |frames| stream.write(frames).unwrap_or(0));
            let is_on = subnet.is_plugged(cable);
            if std::mem::replace(&mut netdev.has_carrier, is_on) != is_on {
                let PortId { node, port } = subnet.hca_port_at(cable);
                let node = subnet.first_node + node;
                output::print(vec![Carrier { node, port, is_on }.to_string()]);
            }
        }
        if let Some((tap, _)) = &mut self.uplink {
            subnet.drain_frames(UPLINK, |frames| {
                split_frame(frames).map_or(0, |(frame, _)| match tap.file.write(frame) {
                    Err(error) if error.kind() == WouldBlock => 0,
                    // A tap device that is down drops it.
                    _ => LENGTH_BYTES + frame.len(),
                })
            });
        }
        let ports = 0..=self.netdevs.len() as u8;
        let backlogged = ports.filter(|&port| subnet.ethernet.has_frames(port));
        self.backlogged = backlogged.map(|port| 1 << port).sum();
    }
}
