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
/// What one origin sends before the other has its turn, rounded up to a frame.
const QUANTUM_BYTES: usize = 16 << 10;
/// A port that takes nothing for this long stops pausing QPs, so that they can time out.
const WATCHDOG: Nanos = 1_000_000_000;

/// Frames from the uplink queue apart, so that a flood of them leaves room for the guests'.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    Local,
    Uplink,
}

/// The first frame, if it is complete, and what follows it.
pub fn split_frame(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first_chunk::<LENGTH_BYTES>()?;
    rest.split_at_checked(u32::from_be_bytes(*length) as usize)
}

/// The frames of one origin.
#[derive(Debug, Default)]
struct Frames {
    waiting: Vec<u8>,
    sending: Vec<u8>,
    sent: usize,
}

impl Frames {
    fn is_empty(&self) -> bool {
        self.sent == self.sending.len() && self.waiting.is_empty()
    }

    /// Where in `sending` a turn ends that starts now.
    fn start_turn(&mut self) -> usize {
        if self.sent == self.sending.len() {
            self.sending.clear();
            std::mem::swap(&mut self.sending, &mut self.waiting);
            self.sent = 0;
        }
        let mut end = self.sent;
        while let Some((frame, _)) = split_frame(&self.sending[end..]) {
            end += LENGTH_BYTES + frame.len();
            if end - self.sent >= QUANTUM_BYTES {
                break;
            }
        }
        end
    }
}

#[derive(Debug, Default)]
pub(super) struct EgressQueue {
    pub is_attached: bool,
    by_origin: [Frames; 2],
    /// The origin that is sending, and how far it may go.
    turn: usize,
    turn_end: usize,
    /// Since when the port has had frames and taken none.
    stalled_since: Option<Nanos>,
}

impl EgressQueue {
    /// Drops the frame if there is no room.
    pub fn push_frame(&mut self, origin: Origin, frame: &[u8]) {
        if let Some(queue) = self.with_room(origin) {
            queue.extend((frame.len() as u32).to_be_bytes());
            queue.extend(frame);
        }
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
        let queue = &mut self.by_origin[origin as usize].waiting;
        (self.is_attached && queue.len() < CAPACITY_BYTES).then_some(queue)
    }

    pub fn is_empty(&self) -> bool {
        self.by_origin.iter().all(Frames::is_empty)
    }

    /// Offers the frames to `write`, which says how many bytes it took, until it takes none.
    pub fn drain(&mut self, now: Nanos, mut write: impl FnMut(&[u8]) -> usize) {
        while !self.is_empty() {
            let frames = &mut self.by_origin[self.turn];
            if frames.sent == self.turn_end {
                self.turn ^= 1;
                self.turn_end = self.by_origin[self.turn].start_turn();
                continue;
            }
            match write(&frames.sending[frames.sent..self.turn_end]) {
                0 => {
                    self.stalled_since.get_or_insert(now);
                    return;
                }
                bytes => (frames.sent, self.stalled_since) = (frames.sent + bytes, None),
            }
        }
    }

    /// Whether the QPs that send here must wait.
    pub fn pauses_senders(&self, now: Nanos) -> bool {
        self.by_origin[Origin::Local as usize].waiting.len() >= PAUSE_BYTES
            && self.watchdog().is_none_or(|at| now < at)
    }

    pub fn watchdog(&self) -> Option<Nanos> {
        self.stalled_since.map(|since| since + WATCHDOG)
    }
}
