// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The management network: an Ethernet switch between QEMU `stream` sockets, and nothing else.

use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread;

/// A locally administered address; the last byte is the node's number.
const PREFIX: [u8; 5] = [0x02, 0, 0, 0, 0];
/// Frames waiting for one guest. More are dropped, so that a stalled guest stalls no other.
const QUEUE: usize = 1024;
const MAX_FRAME: usize = 1 << 17;
/// QEMU puts a big-endian length before each frame.
const HEADER: usize = 4;

pub fn address(node: usize) -> String {
    let prefix = PREFIX.map(|byte| format!("{byte:02x}:")).concat();
    format!("{prefix}{node:02x}")
}

/// The way to a node, once it has been plugged in.
type Port = Mutex<Option<SyncSender<Vec<u8>>>>;

pub struct Switch(Arc<[Port]>);

impl Switch {
    pub fn new(nodes: usize) -> Self {
        Self((0..nodes).map(|_| Port::default()).collect())
    }

    /// Listens for a node's guest, in place of any earlier one. The threads end when the guests do.
    pub fn plug(&self, node: usize, socket: &Path) -> io::Result<()> {
        let listener = UnixListener::bind(socket)?;
        let (port, queue) = mpsc::sync_channel::<Vec<u8>>(QUEUE);
        *self.0[node].lock().unwrap() = Some(port);
        let ports = self.0.clone();
        thread::spawn(move || {
            let (mut guest, _) = listener.accept()?;
            let incoming = guest.try_clone()?;
            thread::spawn(move || queue.iter().try_for_each(|frame| guest.write_all(&frame)));
            switch(node, incoming, &ports)
        });
        Ok(())
    }
}

fn switch(from: usize, guest: UnixStream, ports: &[Port]) -> io::Result<()> {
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
        let only = frame[HEADER..]
            .strip_prefix(&PREFIX)
            .and_then(<[u8]>::first);
        for (to, port) in ports.iter().enumerate() {
            if to != from && only.is_none_or(|&node| usize::from(node) == to) {
                let port = port.lock().unwrap();
                let _ = port.as_ref().map(|port| port.try_send(frame.clone()));
            }
        }
    }
}
