// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Packets that the hooks have seen, and may hold back, before they enter the fabric.

use super::PortId;
use crate::hca::Payload;
use ferro_ib::{wire::Packet, Nanos};
use std::collections::BTreeMap;

/// How many frames can be held back. Beyond that, the earliest leave early.
pub const MAX_DELAYED: usize = 1 << 16;

/// Who sent a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Hca(PortId),
    /// The agents of a node without a guest. A switch's port 0 leaves the choice to its table.
    Agent(PortId),
    /// A netdev or the uplink, at this port of the Ethernet switch.
    Ethernet {
        port: u8,
    },
}

/// A packet with a copy of its payload.
#[derive(Clone, Debug)]
pub struct Frame {
    pub from: Source,
    /// The QP that sent it, unless a management agent did.
    pub qpn: Option<u32>,
    pub packet: Packet,
    pub payload: Vec<u8>,
    /// If the CRCs are wrong, a number that chooses the bit that has flipped.
    pub bit_error: Option<u64>,
}

impl Frame {
    /// `None` if the payload is in memory that can no longer be read.
    pub fn new(
        from: Source,
        qpn: Option<u32>,
        packet: Packet,
        payload: Payload<'_>,
    ) -> Option<Self> {
        let (payload, bit_error) = match payload {
            Payload::Corrupt => (Vec::new(), Some(0)),
            intact => (intact.to_vec().ok()?, None),
        };
        Some(Self {
            from,
            qpn,
            packet,
            payload,
            bit_error,
        })
    }

    pub(super) fn payload(&self) -> Payload<'_> {
        match self.bit_error {
            None => Payload::Bytes(&self.payload),
            Some(_) => Payload::Corrupt,
        }
    }
}

/// A frame's position in the [`HoldQueue`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    pub release: Nanos,
    serial: u64,
}

/// Frames in the order of their release. They take no room on a link, so that delaying one QP does
/// not stop the others.
#[derive(Debug, Default)]
pub struct HoldQueue {
    frames: BTreeMap<Ticket, Frame>,
    serial: u64,
}

impl HoldQueue {
    pub fn push(&mut self, frame: Frame, now: Nanos, delay: Nanos) -> Ticket {
        self.serial += 1;
        let ticket = Ticket {
            release: now + delay,
            serial: self.serial,
        };
        self.frames.insert(ticket, frame);
        ticket
    }

    /// Takes a frame back, unless it has already left.
    pub fn remove(&mut self, ticket: Ticket) -> Option<Frame> {
        self.frames.remove(&ticket)
    }

    #[inline]
    pub(super) fn next_release(&self) -> Option<Nanos> {
        self.frames.first_key_value().map(|(it, _)| it.release)
    }

    #[inline]
    pub(super) fn has_due(&self, now: Nanos) -> bool {
        !self.frames.is_empty()
            && (self.frames.len() > MAX_DELAYED || self.next_release() <= Some(now))
    }

    #[inline]
    pub(super) fn take_due(&mut self, now: Nanos) -> Option<Frame> {
        let due = self.has_due(now).then(|| self.frames.pop_first());
        due.flatten().map(|(_, frame)| frame)
    }
}
