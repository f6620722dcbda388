// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The management network: an Ethernet switch between QEMU `stream` sockets, and nothing else.

use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::mpsc::{self, SyncSender};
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

/// Listens on one socket for each node. The threads end when the guests do.
pub fn start(sockets: impl Iterator<Item = PathBuf>) -> io::Result<()> {
    let listeners = sockets
        .map(UnixListener::bind)
        .collect::<io::Result<Vec<_>>>()?;
    let (ports, queues): (Vec<_>, Vec<_>) = listeners
        .iter()
        .map(|_| mpsc::sync_channel::<Vec<u8>>(QUEUE))
        .unzip();
    for (node, (listener, queue)) in listeners.into_iter().zip(queues).enumerate() {
        let ports = ports.clone();
        thread::spawn(move || {
            let (mut guest, _) = listener.accept()?;
            let incoming = guest.try_clone()?;
            thread::spawn(move || queue.iter().try_for_each(|frame| guest.write_all(&frame)));
            switch(node, incoming, &ports)
        });
    }
    Ok(())
}

fn switch(from: usize, guest: UnixStream, ports: &[SyncSender<Vec<u8>>]) -> io::Result<()> {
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
                let _ = port.try_send(frame.clone());
            }
        }
    }
}
