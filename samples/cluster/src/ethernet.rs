// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The management network: an Ethernet switch between QEMU `stream` sockets, and nothing else.

use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread;

/// A locally administered address; the last byte is the node's number.
const PREFIX: [u8; 5] = [0x02, 0, 0, 0, 0];
/// Frames queued for one guest. More are dropped, so that a stalled guest blocks no other.
const QUEUE: usize = 1024;
const MAX_FRAME: usize = 1 << 17;
/// QEMU puts a big-endian length before each frame.
const HEADER: usize = 4;

pub fn mac_address(node: usize) -> String {
    let prefix = PREFIX.map(|byte| format!("{byte:02x}:")).concat();
    format!("{prefix}{node:02x}")
}

/// The transmit queue towards a node, once it is connected.
type Port = Mutex<Option<SyncSender<Vec<u8>>>>;

pub struct Switch(Arc<[Port]>);

impl Switch {
    pub fn new(nodes: usize) -> Self {
        Self((0..nodes).map(|_| Port::default()).collect())
    }

    /// Accepts a node's QEMU, in place of any earlier one. The threads end when the guests do.
    pub fn connect(&self, node: usize, listener: UnixListener) {
        let (port, queue) = mpsc::sync_channel::<Vec<u8>>(QUEUE);
        *self.0[node].lock().unwrap() = Some(port);
        let ports = self.0.clone();
        thread::spawn(move || {
            let (mut guest, _) = listener.accept()?;
            let incoming = guest.try_clone()?;
            thread::spawn(move || queue.iter().try_for_each(|frame| guest.write_all(&frame)));
            forward(node, incoming, &ports)
        });
    }
}

fn forward(from: usize, guest: UnixStream, ports: &[Port]) -> io::Result<()> {
    let mut guest = BufReader::new(guest);
    loop {
        let mut header = [0; HEADER];
        guest.read_exact(&mut header)?;
        let length = u32::from_be_bytes(header) as usize;
        if length > MAX_FRAME {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut frame = header.to_vec();
        frame.resize(HEADER + length, 0);
        guest.read_exact(&mut frame[HEADER..])?;
        let unicast = frame[HEADER..].strip_prefix(&PREFIX);
        let unicast = unicast.and_then(<[u8]>::first);
        for (to, port) in ports.iter().enumerate() {
            if to != from && unicast.is_none_or(|&node| usize::from(node) == to) {
                let port = port.lock().unwrap();
                let _ = port.as_ref().map(|port| port.try_send(frame.clone()));
            }
        }
    }
}
