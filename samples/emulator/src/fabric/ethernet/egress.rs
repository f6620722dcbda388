// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The frames that wait to leave the emulator at one port of the Ethernet switch.

use crate::hca::Payload;
use ferro_ib::{wire::Packet, Nanos};

/// Each frame follows its length, big-endian, as on QEMU's `stream` sockets.
pub const LENGTH_BYTES: usize = 4;
/// With this much from local senders queued, the QPs among them wait.
const PAUSE_BYTES: usize = 256 << 10;
/// Beyond this, frames of one origin are dropped.
const CAPACITY_BYTES: usize = 4 << 20;
/// A port that takes nothing for this long stops pausing QPs, so that they can time out.
const WATCHDOG: Nanos = 1_000_000_000;

/// Frames from the uplink queue apart, so that a flood of them leaves room for the guests'.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    Local,
    Uplink,
}

#[derive(Debug, Default)]
pub(super) struct EgressQueue {
    pub is_attached: bool,
    /// By origin. They take turns to become `sending`.
    waiting: [Vec<u8>; 2],
    sending: Vec<u8>,
    sent: usize,
    /// The origin whose turn is next.
    turn: usize,
    /// Since when the port has had frames and taken none.
    stalled_since: Option<Nanos>,
}

impl EgressQueue {
    /// False if the frame is dropped.
    pub fn push_frame(&mut self, origin: Origin, frame: &[u8]) -> bool {
        let Some(queue) = self.with_room(origin) else {
            return false;
        };
        queue.extend((frame.len() as u32).to_be_bytes());
        queue.extend(frame);
        true
    }

    /// Encodes a packet or a burst. False if any of it is dropped.
    pub fn push_packet(&mut self, packet: &Packet, mut payload: Payload<'_>) -> bool {
        packet.header.split().all(|header| {
            let Some(queue) = self.with_room(Origin::Local) else {
                return false;
            };
            let (start, mut is_intact) = (queue.len() + LENGTH_BYTES, true);
            queue.resize(start, 0);
            let fill = |room: &mut [u8]| is_intact = payload.drain_into_slice(room).is_ok();
            Packet { header, ..*packet }.encode_with(fill, queue);
            let length = queue.len() - start;
            queue[start - LENGTH_BYTES..start].copy_from_slice(&(length as u32).to_be_bytes());
            // A wrong ICRC is how a packet that is already on its way gets called off.
            queue[start + length - 1] ^= u8::from(!is_intact);
            true
        })
    }

    fn with_room(&mut self, origin: Origin) -> Option<&mut Vec<u8>> {
        let queue = &mut self.waiting[origin as usize];
        (self.is_attached && queue.len() < CAPACITY_BYTES).then_some(queue)
    }

    pub fn is_empty(&self) -> bool {
        self.sent == self.sending.len() && self.waiting.iter().all(Vec::is_empty)
    }

    /// Offers the frames to `write`, which says how many bytes it took, until it takes none.
    pub fn drain(&mut self, now: Nanos, mut write: impl FnMut(&[u8]) -> usize) {
        while !self.is_empty() {
            if self.sent == self.sending.len() {
                self.sending.clear();
                std::mem::swap(&mut self.sending, &mut self.waiting[self.turn]);
                (self.sent, self.turn) = (0, self.turn ^ 1);
                continue;
            }
            match write(&self.sending[self.sent..]) {
                0 => {
                    self.stalled_since.get_or_insert(now);
                    return;
                }
                bytes => (self.sent, self.stalled_since) = (self.sent + bytes, None),
            }
        }
    }

    /// Whether the QPs that send here must wait.
    pub fn pauses_senders(&self, now: Nanos) -> bool {
        self.waiting[Origin::Local as usize].len() >= PAUSE_BYTES
            && self.watchdog().is_none_or(|at| now < at)
    }

    pub fn watchdog(&self) -> Option<Nanos> {
        self.stalled_since.map(|since| since + WATCHDOG)
    }
}
