// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Parsing and validating the bytes of a packet.
//!
//! Any input is safe. Reserved bits are ignored, as the specification asks of a receiver.

use super::{
    crc,
    encode::CNP_OPCODE,
    route::{IP_VERSION, NEXT_HEADER_IS_BTH},
    Atomic, Body, Grh, Header, ImmOrInv, MemoryRange, Nak, Packet, Psn, Route, Service, Syndrome,
    ICRC_BYTES, MANAGEMENT_VL, MAX_24_BITS, MAX_FLOW_LABEL, MAX_MTU, VCRC_BYTES,
};
use std::fmt;

/// Why bytes are not a valid packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DecodeError {
    /// The packet ends inside a header.
    Truncated,
    BadVcrc,
    BadIcrc,
    /// A header has an unknown version, or an IPv4 header has options.
    BadVersion,
    /// An IPv4 header with a wrong checksum, a fragment, or an IPv4 address in an IPv6 header.
    BadIpHeader,
    /// A raw packet, or a GRH that no BTH follows.
    NotTransport,
    /// The length in a header is not the packet's.
    BadLength,
    /// An SMP outside VL 15, which RoCE lacks, or another packet on it.
    WrongVl,
    /// The opcode is reserved, or belongs to an unsupported service.
    BadOpcode(u8),
    /// The AETH has a reserved syndrome, or a NAK where data is returned.
    BadSyndrome(u8),
    /// The payload's size or padding does not suit the opcode.
    BadPayload,
}

use DecodeError::*;

impl fmt::Display for DecodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "invalid packet: {self:x?}")
    }
}

impl std::error::Error for DecodeError {}

pub(super) type Result<T> = std::result::Result<T, DecodeError>;

pub(super) fn require(holds: bool, error: DecodeError) -> Result<()> {
    holds.then_some(()).ok_or(error)
}

impl Packet {
    /// Parses one packet, from its LRH to its VCRC, and returns it with its payload.
    pub fn decode(bytes: &[u8]) -> Result<(Self, &[u8])> {
        let (with_icrc, vcrc) = bytes.split_last_chunk().ok_or(Truncated)?;
        let (covered, icrc) = with_icrc.split_last_chunk().ok_or(Truncated)?;
        require(crc::variant(with_icrc) == *vcrc, BadVcrc)?;

        let mut reader = Reader(covered);
        let [vl_and_version, sl_and_next] = reader.bytes()?;
        let (destination_lid, words, source_lid) = (reader.u16()?, reader.u16()?, reader.u16()?);
        require(vl_and_version & 0xf == 0, BadVersion)?;
        require(sl_and_next & 2 != 0, NotTransport)?;
        let length = 4 * u32::from(words & 0x7ff) + VCRC_BYTES;
        require(length as usize == bytes.len(), BadLength)?;
        let grh = (sl_and_next & 1 != 0).then(|| reader.grh()).transpose()?;
        require(crc::invariant(covered).ok_or(Truncated)? == *icrc, BadIcrc)?;

        let (header, pkey) = reader.transport_headers()?;
        require(header.body != Body::Cnp, BadOpcode(CNP_OPCODE))?;
        let route = Route {
            destination_lid,
            source_lid,
            service_level: sl_and_next >> 4,
            virtual_lane: (vl_and_version >> 4) % MANAGEMENT_VL,
            pkey,
            grh,
            ethernet: None,
        };
        let packet = Self { route, header };
        let is_on_vl15 = vl_and_version >> 4 == MANAGEMENT_VL;
        require(is_on_vl15 == packet.is_subnet_management(), WrongVl)?;
        Ok((packet, &reader.0[..header.bytes as usize]))
    }
}

/// What is left of a packet, up to its ICRC.
pub(super) struct Reader<'a>(pub &'a [u8]);

impl Reader<'_> {
    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(Truncated)?;
        self.0 = rest;
        Ok(*bytes)
    }

    pub fn u16(&mut self) -> Result<u16> {
        self.bytes().map(u16::from_be_bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_be_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_be_bytes)
    }

    /// The low 24 bits of a word.
    fn u24(&mut self) -> Result<u32> {
        Ok(self.u32()? & MAX_24_BITS)
    }

    fn grh(&mut self) -> Result<Grh> {
        let (grh, next_header, length) = self.ipv6_header()?;
        require(next_header == NEXT_HEADER_IS_BTH, NotTransport)?;
        let left = self.0.len() + ICRC_BYTES as usize;
        require(usize::from(length) == left, BadLength).map(|()| grh)
    }

    /// Returns the next header's type and the payload's length too.
    pub fn ipv6_header(&mut self) -> Result<(Grh, u8, u16)> {
        let (flow, length, [next_header, hop_limit]) = (self.u32()?, self.u16()?, self.bytes()?);
        let (source, destination) = (self.bytes()?, self.bytes()?);
        require(flow >> 28 == IP_VERSION, BadVersion)?;
        let grh = Grh {
            traffic_class: (flow >> 20) as u8,
            flow_label: flow & MAX_FLOW_LABEL,
            hop_limit,
            source,
            destination,
        };
        Ok((grh, next_header, length))
    }

    /// Reads the BTH and its extensions, which leaves the payload. Returns the P_Key too.
    pub fn transport_headers(&mut self) -> Result<(Header, u16)> {
        let ([opcode, flags], pkey) = (self.bytes()?, self.u16()?);
        require(flags & 0xf == 0, BadVersion)?;
        let (destination_qpn, psn) = (self.u24()?, Psn::new(self.u24()?.into()));
        if opcode == CNP_OPCODE {
            self.bytes::<16>()?;
            require(self.0.is_empty(), BadPayload)?;
            return Ok((
                Header::new(Service::Rc, Body::Cnp, destination_qpn, psn),
                pkey,
            ));
        }
        let (service, operation) = split_opcode(opcode).ok_or(BadOpcode(opcode))?;
        let (first, last) = match operation {
            0x00 | 0x06 | 0x0d => (true, false),
            0x01 | 0x07 | 0x0e => (false, false),
            0x02 | 0x03 | 0x08 | 0x09 | 0x0f | 0x16 => (false, true),
            _ => (true, true),
        };
        let is_response = (0x0d..=0x12).contains(&operation);
        let has_xrceth = service == Service::Xrc && !is_response;
        let srq = if has_xrceth { self.u24()? } else { 0 };
        let (body, msn) = match is_response {
            true => self.response(operation)?,
            false => (self.request(service, operation)?, 0),
        };

        let padding = u32::from((flags >> 4) & 3);
        let bytes = (self.0.len() as u32)
            .checked_sub(padding)
            .ok_or(BadPayload)?;
        let is_valid = match body {
            _ if !body.carries_data() && body != Body::ReadResponse => bytes == 0,
            // Every packet but a message's last is as long as the path MTU.
            _ if !last => bytes.is_power_of_two() && (256..=MAX_MTU).contains(&bytes),
            _ => bytes <= MAX_MTU && (first || bytes > 0),
        };
        require(is_valid, BadPayload)?;
        let header = Header {
            bytes,
            first,
            last,
            solicited: flags & 0x80 != 0,
            migrated: flags & 0x40 != 0,
            srq,
            msn,
            ..Header::new(service, body, destination_qpn, psn)
        };
        Ok((header, pkey))
    }

    fn request(&mut self, service: Service, operation: u8) -> Result<Body> {
        Ok(match operation {
            _ if service == Service::Ud => Body::Datagram {
                qkey: self.u32()?,
                source_qpn: self.u24()?,
                imm_or_inv: self.imm_or_inv(operation)?,
            },
            0x06 | 0x0a | 0x0b => Body::Write(self.reth()?, self.imm_or_inv(operation)?),
            0x07..=0x09 => Body::Write(MemoryRange::default(), self.imm_or_inv(operation)?),
            0x0c => Body::Read(self.reth()?),
            0x13 | 0x14 => {
                let target = MemoryRange::new(self.u64()?, self.u32()?, 8);
                let (swap, compare) = (self.u64()?, self.u64()?);
                let atomic = match operation {
                    0x13 => Atomic::CompareSwap { compare, swap },
                    _ => Atomic::FetchAdd(swap),
                };
                Body::Atomic(target, atomic)
            }
            0x1c => {
                let [.., feth] = self.bytes::<4>()?;
                Body::Flush {
                    target: self.reth()?,
                    placement: feth & 0xf,
                    level: (feth >> 4) & 3,
                }
            }
            0x1d => {
                let (target, value) = (self.reth()?, u64::from_le_bytes(self.bytes()?));
                require(target.bytes == 8, BadPayload)?;
                Body::Atomic(target, Atomic::Write(value))
            }
            _ => Body::Send(self.imm_or_inv(operation)?),
        })
    }

    /// Returns the MSN too.
    fn response(&mut self, operation: u8) -> Result<(Body, u32)> {
        // Only the middle of a read response has no AETH.
        let aeth = if operation == 0x0e { 0 } else { self.u32()? };
        let body = match (operation, (aeth >> 24) as u8 & 0x7f) {
            (0x0d..=0x10, ..0x20) => Body::ReadResponse,
            (0x12, ..0x20) => Body::AtomicResponse(self.u64()?),
            (0x11, code) => Body::Acknowledge(match code {
                ..0x20 => Syndrome::Ack,
                0x20..0x40 => Syndrome::RnrNak(code & 0x1f),
                0x60 => Syndrome::Nak(Nak::Sequence),
                0x61 => Syndrome::Nak(Nak::InvalidRequest),
                0x62 => Syndrome::Nak(Nak::RemoteAccess),
                0x63 => Syndrome::Nak(Nak::RemoteOperation),
                _ => return Err(BadSyndrome(code)),
            }),
            (_, code) => return Err(BadSyndrome(code)),
        };
        Ok((body, aeth & MAX_24_BITS))
    }

    fn reth(&mut self) -> Result<MemoryRange> {
        Ok(MemoryRange::new(self.u64()?, self.u32()?, self.u32()?))
    }

    fn imm_or_inv(&mut self, operation: u8) -> Result<ImmOrInv> {
        Ok(match operation {
            0x03 | 0x05 | 0x09 | 0x0b => ImmOrInv::Immediate(self.bytes()?),
            0x16 | 0x17 => ImmOrInv::Invalidate(self.u32()?),
            _ => ImmOrInv::None,
        })
    }
}

/// The service and the operation of an opcode, if that service has that operation.
fn split_opcode(opcode: u8) -> Option<(Service, u8)> {
    let operation = opcode & 0x1f;
    let is_reliable_operation = matches!(operation, 0x00..=0x14 | 0x16 | 0x17 | 0x1c | 0x1d);
    let service = match opcode >> 5 {
        0 if is_reliable_operation => Service::Rc,
        1 if operation <= 0x0b => Service::Uc,
        3 if matches!(operation, 0x04 | 0x05) => Service::Ud,
        5 if is_reliable_operation => Service::Xrc,
        _ => return None,
    };
    Some((service, operation))
}
