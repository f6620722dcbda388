// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The base transport header and its extensions.

use super::{Psn, BTH_BYTES, ICRC_BYTES};

/// The transport service: the top three bits of an opcode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Rc = 0,
    Uc = 1,
    Ud = 3,
    Xrc = 5,
}

impl Service {
    pub fn is_reliable(self) -> bool {
        matches!(self, Self::Rc | Self::Xrc)
    }
}

/// A range of memory and its key, as in an RETH.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryRange {
    pub address: u64,
    pub key: u32,
    pub bytes: u32,
}

impl MemoryRange {
    #[inline]
    pub const fn new(address: u64, key: u32, bytes: u32) -> Self {
        Self {
            address,
            key,
            bytes,
        }
    }

    /// What is left after the first `bytes`.
    #[inline]
    pub fn after(self, bytes: u32) -> Self {
        let address = self.address.wrapping_add(bytes.into());
        Self::new(address, self.key, self.bytes.saturating_sub(bytes))
    }

    /// The first `bytes`, or fewer if there are no more.
    #[inline]
    pub fn first(self, bytes: u32) -> Self {
        Self::new(self.address, self.key, bytes.min(self.bytes))
    }
}

/// The ImmDt or IETH of a message's last packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImmOrInv {
    None,
    Immediate([u8; 4]),
    Invalidate(u32),
}

/// An operation on one aligned 64-bit word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    CompareSwap { compare: u64, swap: u64 },
    FetchAdd(u64),
    Write(u64),
}

/// The NAK codes of the AETH.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nak {
    Sequence = 0,
    InvalidRequest = 1,
    RemoteAccess = 2,
    RemoteOperation = 3,
}

/// The syndrome of the AETH.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    Ack,
    /// With the RNR timer code.
    RnrNak(u8),
    Nak(Nak),
}

/// The operation of a packet, with the extension headers that go with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    Send(ImmOrInv),
    /// Only a first packet has an RETH. In later ones the range is zero.
    Write(MemoryRange, ImmOrInv),
    Read(MemoryRange),
    Atomic(MemoryRange, Atomic),
    Flush {
        target: MemoryRange,
        placement: u8,
        level: u8,
    },
    Datagram {
        qkey: u32,
        source_qpn: u32,
        imm_or_inv: ImmOrInv,
    },
    /// Also the response to a flush or an atomic write, with no payload.
    ReadResponse,
    AtomicResponse(u64),
    Acknowledge(Syndrome),
    /// RoCEv2's congestion notification packet. It belongs to no service, and decodes as RC.
    Cnp,
}

impl Body {
    pub fn is_response(&self) -> bool {
        matches!(
            self,
            Self::ReadResponse | Self::AtomicResponse(_) | Self::Acknowledge(_) | Self::Cnp
        )
    }

    /// Whether this is a request with a payload. Other requests need a response of their own.
    #[inline]
    pub fn carries_data(&self) -> bool {
        matches!(
            self,
            Self::Send(_) | Self::Write(..) | Self::Datagram { .. }
        )
    }

    #[inline]
    pub fn imm_or_inv(&self) -> ImmOrInv {
        match *self {
            Self::Send(imm_or_inv)
            | Self::Write(_, imm_or_inv)
            | Self::Datagram { imm_or_inv, .. } => imm_or_inv,
            _ => ImmOrInv::None,
        }
    }
}

/// The transport headers of a packet, or of a burst.
///
/// A burst is consecutive packets of one message, handled as one to save work. It must be
/// [split](Self::split) to be encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub service: Service,
    pub body: Body,
    pub destination_qpn: u32,
    /// In a burst, the PSN of the first packet.
    pub psn: Psn,
    /// More than one in a burst.
    pub packets: u32,
    /// The size of the payload.
    pub bytes: u32,
    /// Whether the message starts here.
    pub first: bool,
    /// Whether the message ends here.
    pub last: bool,
    pub solicited: bool,
    /// The MigReq bit: the sender has no alternate path armed.
    pub migrated: bool,
    /// In an XRC request, the SRQ at the target (XRCETH).
    pub srq: u32,
    /// In a response, the message sequence number (AETH).
    pub msn: u32,
    /// In a read, an atomic or a flush. It is not on the wire, and decodes as zero.
    pub read_depth: ReadDepth,
}

/// How many reads, atomics and flushes would be outstanding on a real link.
///
/// On a link without delay each is answered before the next is sent, so the responder's own count
/// would never catch a program that exceeds `max_dest_rd_atomic`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReadDepth {
    /// This request included.
    pub in_flight: u8,
    /// The requester's `max_rd_atomic`.
    pub limit: u8,
}

impl Header {
    /// A message of one packet, with no payload and no flags.
    #[inline]
    pub fn new(service: Service, body: Body, destination_qpn: u32, psn: Psn) -> Self {
        Self {
            service,
            body,
            destination_qpn,
            psn,
            packets: 1,
            bytes: 0,
            first: true,
            last: true,
            solicited: false,
            migrated: false,
            srq: 0,
            msn: 0,
            read_depth: ReadDepth::default(),
        }
    }

    /// Whether the payload size and the packet count are right for this path MTU.
    #[inline]
    pub fn fits(&self, mtu: u32) -> bool {
        match (self.first, self.last) {
            (_, false) => self.packets > 0 && self.packets.checked_mul(mtu) == Some(self.bytes),
            (true, true) if self.bytes == 0 => self.packets == 1,
            (_, true) => self.bytes > 0 && self.packets == self.bytes.div_ceil(mtu),
        }
    }

    /// The payload of the largest packet. A path's MTU is a power of two.
    #[inline]
    pub fn packet_bytes(&self) -> u32 {
        match self.packets {
            0 | 1 => self.bytes,
            packets => self.bytes.div_ceil(packets).next_power_of_two(),
        }
    }

    /// The single packets of a burst.
    pub fn split(self) -> impl Iterator<Item = Self> {
        let mtu = self.packet_bytes();
        (0..self.packets).map(move |index| {
            let (first, last) = (
                self.first && index == 0,
                self.last && index + 1 == self.packets,
            );
            let imm_or_inv = match last {
                true => self.body.imm_or_inv(),
                false => ImmOrInv::None,
            };
            Self {
                body: match self.body {
                    Body::Send(_) => Body::Send(imm_or_inv),
                    Body::Write(target, _) if first => Body::Write(target, imm_or_inv),
                    Body::Write(..) => Body::Write(MemoryRange::default(), imm_or_inv),
                    other => other,
                },
                psn: self.psn.plus(index),
                packets: 1,
                bytes: mtu.min(self.bytes - index * mtu),
                first,
                last,
                solicited: self.solicited && last,
                ..self
            }
        })
    }

    /// The size of a single packet from its BTH to its invariant CRC.
    #[inline]
    pub fn transport_bytes(&self) -> u32 {
        let word_if = |present: bool| 4 * u32::from(present);
        let extensions = match self.body {
            Body::Send(_) => 0,
            Body::Write(..) => 16 * u32::from(self.first),
            Body::Read(_) | Body::Cnp => 16,
            Body::Atomic(_, Atomic::Write(_)) => 24,
            Body::Atomic(..) => 28,
            Body::Flush { .. } => 20,
            Body::Datagram { .. } => 8,
            Body::ReadResponse => word_if(self.first || self.last),
            Body::AtomicResponse(_) => 12,
            Body::Acknowledge(_) => 4,
        };
        BTH_BYTES
            + ICRC_BYTES
            + word_if(self.service == Service::Xrc && !self.body.is_response())
            + extensions
            + word_if(self.body.imm_or_inv() != ImmOrInv::None)
            + self.bytes.next_multiple_of(4)
    }
}
