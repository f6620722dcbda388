// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One direction of a cable.

use super::PortId;
use crate::hca::Payload;
use ferro_ib::{wire::Packet, Nanos};
use std::{collections::BTreeMap, num::NonZeroU64};

/// With this many packets queued, a link pushes back on its sender.
pub const LINK_CAPACITY: u64 = 8192;
/// How many frames a link holds back for the hooks. Beyond that, the earliest arrive early.
///
/// They do not count against [`LINK_CAPACITY`], so that delaying one QP does not stop the others.
pub const MAX_DELAYED: u64 = 1 << 16;
/// Further room for what is not flow-controlled, such as MADs. Beyond it, packets are discarded.
const HEADROOM: u64 = 1024;

/// Who sent a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Hca(PortId),
    /// The switch, out of this port. Port 0 leaves the choice to its forwarding table.
    Switch {
        port: u8,
    },
    /// A netdev or the uplink, at this port of the Ethernet switch.
    Ethernet {
        port: u8,
    },
}

/// A queued packet, with a copy of its payload.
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

/// How fast a link carries packets. The default takes no time at all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timing {
    pub bits_per_second: Option<NonZeroU64>,
    pub delay: Nanos,
}

/// A frame's position in a link's queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    pub arrival: Nanos,
    serial: u64,
    is_delayed: bool,
}

/// A bounded queue of frames, in the order of their arrival times.
#[derive(Debug, Default)]
pub struct Link {
    pub timing: Timing,
    queue: BTreeMap<Ticket, Frame>,
    /// The queued packets without an extra delay, and those with one.
    packets: [u64; 2],
    /// When the link will have sent the last frame's last bit.
    busy_until: Nanos,
    serial: u64,
    /// Packets that found no room, and that the sender's port has yet to count.
    pub(super) discards: u32,
}

impl Link {
    /// Whether a packet sent now would arrive at once. It then needs neither the queue nor a copy.
    #[inline]
    pub fn is_immediate(&self, now: Nanos) -> bool {
        self.timing == Timing::default() && (self.is_empty() || self.due(now).is_none())
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether a flow-controlled sender may send.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.packets[0] < LINK_CAPACITY && self.packets[1] <= MAX_DELAYED
    }

    /// Queues a frame, to arrive `extra_delay` later than the link's timing says. `None` if it had
    /// to be discarded.
    pub fn push(&mut self, frame: Frame, now: Nanos, extra_delay: Nanos) -> Option<Ticket> {
        let is_delayed = extra_delay > 0;
        let queued = &mut self.packets[usize::from(is_delayed)];
        if *queued >= [LINK_CAPACITY, MAX_DELAYED][usize::from(is_delayed)] + HEADROOM {
            self.discards = self.discards.saturating_add(frame.packet.header.packets);
            return None;
        }
        let serialization = (self.timing.bits_per_second).map_or(0, |rate| {
            8 * frame.packet.link_bytes() * 1_000_000_000 / rate
        });
        self.busy_until = self.busy_until.max(now) + serialization;
        self.serial += 1;
        let ticket = Ticket {
            arrival: self.busy_until + self.timing.delay + extra_delay,
            serial: self.serial,
            is_delayed,
        };
        *queued += u64::from(frame.packet.header.packets);
        self.queue.insert(ticket, frame);
        Some(ticket)
    }

    /// Takes a frame out of the queue, unless it has already arrived.
    pub fn remove(&mut self, ticket: Ticket) -> Option<Frame> {
        let frame = self.queue.remove(&ticket)?;
        self.packets[usize::from(ticket.is_delayed)] -= u64::from(frame.packet.header.packets);
        Some(frame)
    }

    /// The frame that arrives next.
    #[inline]
    pub(super) fn front(&self) -> Option<(Ticket, &Frame)> {
        self.queue
            .first_key_value()
            .map(|(&ticket, frame)| (ticket, frame))
    }

    /// The same, if its time has come.
    #[inline]
    pub(super) fn due(&self, now: Nanos) -> Option<(Ticket, &Frame)> {
        let is_overfull = self.packets[1] > MAX_DELAYED;
        self.front()
            .filter(|(ticket, _)| ticket.arrival <= now || is_overfull)
    }
}
