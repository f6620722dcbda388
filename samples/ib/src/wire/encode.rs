// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Serializing a packet.

use super::{
    crc, Atomic, Body, Header, ImmOrInv, MemoryRange, Packet, Service, Syndrome, MANAGEMENT_VL,
};

/// The credit count of a responder that does not use end-to-end flow control.
const NO_CREDITS: u8 = 0x1f;
pub(super) const CNP_OPCODE: u8 = 0x81;
/// The backward congestion bit, in the BTH's byte before the QP number.
const BECN: u8 = 0x40;

impl Header {
    /// The opcode in the BTH.
    pub fn opcode(&self) -> u8 {
        let immediate = u8::from(matches!(self.body.imm_or_inv(), ImmOrInv::Immediate(_)));
        let part = match (self.first, self.last) {
            (true, false) => 0,
            (false, false) => 1,
            (false, true) => 2 + immediate,
            (true, true) => 4 + immediate,
        };
        let operation = match self.body {
            Body::Send(ImmOrInv::Invalidate(_)) => 0x16 + u8::from(self.first),
            Body::Send(_) | Body::Datagram { .. } => part,
            Body::Write(..) => 0x06 + part,
            Body::Read(_) => 0x0c,
            Body::ReadResponse => 0x0d + part.min(3),
            Body::Acknowledge(_) => 0x11,
            Body::AtomicResponse(_) => 0x12,
            Body::Atomic(_, Atomic::CompareSwap { .. }) => 0x13,
            Body::Atomic(_, Atomic::FetchAdd(_)) => 0x14,
            Body::Flush { .. } => 0x1c,
            Body::Atomic(_, Atomic::Write(_)) => 0x1d,
            Body::Cnp => return CNP_OPCODE,
        };
        ((self.service as u8) << 5) | operation
    }

    /// Appends a single packet, from its BTH to its padding.
    pub(super) fn encode(
        &self,
        pkey: u16,
        wants_ack: bool,
        fill_payload: impl FnOnce(&mut [u8]),
        out: &mut Vec<u8>,
    ) {
        let (bytes, padding) = (self.bytes as usize, self.bytes.wrapping_neg() % 4);
        let flags = (u8::from(self.solicited) << 7) | (u8::from(self.migrated) << 6);
        let wants_ack = wants_ack && self.service.is_reliable() && !self.body.is_response();
        let congestion = if self.body == Body::Cnp { BECN } else { 0 };
        out.extend([self.opcode(), flags | ((padding as u8) << 4)]);
        out.extend(pkey.to_be_bytes());
        out.extend(byte_and_u24(congestion, self.destination_qpn));
        out.extend(byte_and_u24(u8::from(wants_ack) << 7, self.psn.get()));
        self.encode_extensions(out);
        let start = out.len();
        out.resize(start + bytes + padding as usize, 0);
        fill_payload(&mut out[start..start + bytes]);
    }

    fn encode_extensions(&self, out: &mut Vec<u8>) {
        let address_and_key = |out: &mut Vec<u8>, target: MemoryRange| {
            out.extend(target.address.to_be_bytes());
            out.extend(target.key.to_be_bytes());
        };
        let reth = |out: &mut Vec<u8>, target: MemoryRange| {
            address_and_key(out, target);
            out.extend(target.bytes.to_be_bytes());
        };
        if self.service == Service::Xrc && !self.body.is_response() {
            out.extend(byte_and_u24(0, self.srq));
        }
        match self.body {
            Body::Write(target, _) if self.first => reth(out, target),
            Body::Read(target) => reth(out, target),
            Body::Atomic(target, Atomic::CompareSwap { compare, swap }) => {
                address_and_key(out, target);
                out.extend([swap, compare].map(u64::to_be_bytes).as_flattened());
            }
            Body::Atomic(target, Atomic::FetchAdd(addend)) => {
                address_and_key(out, target);
                out.extend([addend, 0].map(u64::to_be_bytes).as_flattened());
            }
            // The value is payload, so it is in memory order rather than big-endian.
            Body::Atomic(target, Atomic::Write(value)) => {
                reth(out, MemoryRange { bytes: 8, ..target });
                out.extend(value.to_le_bytes());
            }
            Body::Flush {
                target,
                placement,
                level,
            } => {
                out.extend([0, 0, 0, (level << 4) | (placement & 0xf)]);
                reth(out, target);
            }
            Body::Datagram {
                qkey, source_qpn, ..
            } => {
                out.extend(qkey.to_be_bytes());
                out.extend(byte_and_u24(0, source_qpn));
            }
            Body::ReadResponse if self.first || self.last => {
                out.extend(byte_and_u24(NO_CREDITS, self.msn))
            }
            Body::AtomicResponse(original) => {
                out.extend(byte_and_u24(NO_CREDITS, self.msn));
                out.extend(original.to_be_bytes());
            }
            Body::Acknowledge(syndrome) => {
                let code = match syndrome {
                    Syndrome::Ack => NO_CREDITS,
                    Syndrome::RnrNak(timer) => 0x20 | timer,
                    Syndrome::Nak(nak) => 0x60 | nak as u8,
                };
                out.extend(byte_and_u24(code, self.msn));
            }
            Body::Cnp => out.extend([0; 16]),
            Body::Send(_) | Body::Write(..) | Body::ReadResponse => {}
        }
        match self.body.imm_or_inv() {
            ImmOrInv::None => {}
            ImmOrInv::Immediate(data) => out.extend(data),
            ImmOrInv::Invalidate(key) => out.extend(key.to_be_bytes()),
        }
    }
}

impl Packet {
    /// Appends a single packet, from its LRH to its variant CRC, or on RoCE as an Ethernet frame.
    ///
    /// Panics unless the payload has the size that the header gives.
    pub fn encode(&self, payload: &[u8], out: &mut Vec<u8>) {
        self.encode_with(|room| room.copy_from_slice(payload), out);
    }

    /// As [`Self::encode`], for a payload that is written in place.
    pub fn encode_with(&self, fill_payload: impl FnOnce(&mut [u8]), out: &mut Vec<u8>) {
        let (Self { route, header }, start) = (self, out.len());
        if let Some(addresses) = route.ethernet.zip(route.grh) {
            return self.encode_roce(addresses, fill_payload, out);
        }
        let lane = if self.is_subnet_management() {
            MANAGEMENT_VL
        } else {
            route.virtual_lane
        };
        let next_header = 2 + u8::from(route.grh.is_some());
        out.extend([lane << 4, (route.service_level << 4) | next_header]);
        let words = (self.link_bytes() / 4) as u16;
        out.extend(
            [route.destination_lid, words, route.source_lid]
                .map(u16::to_be_bytes)
                .as_flattened(),
        );
        out.extend(route.grh.iter().flat_map(|grh| grh.to_bytes(header)));

        header.encode(route.pkey, header.last, fill_payload, out);
        out.extend(crc::invariant(&out[start..]).into_iter().flatten());
        out.extend(crc::variant(&out[start..]));
    }
}

/// A byte, and 24 bits after it.
fn byte_and_u24(byte: u8, value: u32) -> [u8; 4] {
    let [_, high, middle, low] = value.to_be_bytes();
    [byte, high, middle, low]
}
