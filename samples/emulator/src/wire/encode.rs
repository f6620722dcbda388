// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Packets as the bytes that a link would carry.

use super::{Atomic, Body, Header, Notice, Packet, Service, Syndrome, Target, GRH_BYTES};
use crc::{Algorithm, Crc, Table, CRC_32_ISO_HDLC};

const LRH_BYTES: usize = 8;
const MANAGEMENT_LANE: u8 = 15;
/// The credit count of a responder that does not use end-to-end flow control.
const NO_CREDITS: u8 = 0x1f;

static INVARIANT_CRC: Crc<u32, Table<16>> = Crc::<u32, Table<16>>::new(&CRC_32_ISO_HDLC);
static VARIANT_CRC: Crc<u16, Table<16>> = Crc::<u16, Table<16>>::new(&Algorithm {
    width: 16,
    poly: 0x100b,
    init: 0xffff,
    refin: true,
    refout: true,
    xorout: 0xffff,
    check: 0x0a3d,
    residue: 0,
});

impl Header {
    /// The opcode in the BTH.
    pub fn opcode(&self) -> u8 {
        let immediate = u8::from(matches!(self.body.notice(), Notice::Immediate(_)));
        let part = match (self.first, self.last) {
            (true, false) => 0,
            (false, false) => 1,
            (false, true) => 2 + immediate,
            (true, true) => 4 + immediate,
        };
        let operation = match self.body {
            Body::Send(Notice::Invalidate(_)) => 0x16 + u8::from(self.first),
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
        };
        ((self.service as u8) << 5) | operation
    }

    fn encode_extensions(&self, out: &mut Vec<u8>) {
        let place = |out: &mut Vec<u8>, target: Target| {
            out.extend(target.address.to_be_bytes());
            out.extend(target.key.to_be_bytes());
        };
        let range = |out: &mut Vec<u8>, target: Target| {
            place(out, target);
            out.extend(target.bytes.to_be_bytes());
        };
        if self.service == Service::Xrc && !self.body.is_response() {
            out.extend(tagged(0, self.srq));
        }
        match self.body {
            Body::Write(target, _) if self.first => range(out, target),
            Body::Read(target) => range(out, target),
            Body::Atomic(target, Atomic::CompareSwap { compare, swap }) => {
                place(out, target);
                out.extend([swap, compare].map(u64::to_be_bytes).as_flattened());
            }
            Body::Atomic(target, Atomic::FetchAdd(addend)) => {
                place(out, target);
                out.extend([addend, 0].map(u64::to_be_bytes).as_flattened());
            }
            // The value is a payload, and so has the order of memory.
            Body::Atomic(target, Atomic::Write(value)) => {
                range(out, Target { bytes: 8, ..target });
                out.extend(value.to_le_bytes());
            }
            Body::Flush {
                target,
                placement,
                level,
            } => {
                out.extend([0, 0, 0, (level << 4) | (placement & 0xf)]);
                range(out, target);
            }
            Body::Datagram {
                qkey, source_qpn, ..
            } => {
                out.extend(qkey.to_be_bytes());
                out.extend(tagged(0, source_qpn));
            }
            Body::ReadResponse if self.first || self.last => {
                out.extend(tagged(NO_CREDITS, self.msn))
            }
            Body::AtomicResponse(original) => {
                out.extend(tagged(NO_CREDITS, self.msn));
                out.extend(original.to_be_bytes());
            }
            Body::Acknowledge(syndrome) => {
                let code = match syndrome {
                    Syndrome::Ack => NO_CREDITS,
                    Syndrome::NotReady(timer) => 0x20 | timer,
                    Syndrome::Nak(nak) => 0x60 | nak as u8,
                };
                out.extend(tagged(code, self.msn));
            }
            Body::Send(_) | Body::Write(..) | Body::ReadResponse => {}
        }
        match self.body.notice() {
            Notice::None => {}
            Notice::Immediate(data) => out.extend(data),
            Notice::Invalidate(key) => out.extend(key.to_be_bytes()),
        }
    }
}

impl Packet {
    /// Appends a single packet, from its LRH to its variant CRC.
    pub fn encode(&self, payload: &[u8], out: &mut Vec<u8>) {
        let (Self { route, header }, start) = (self, out.len());
        let lane = if self.is_subnet_management() {
            MANAGEMENT_LANE
        } else {
            0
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

        let padding = payload.len().wrapping_neg() % 4;
        let flags = (u8::from(header.solicited) << 7) | (u8::from(header.migrated) << 6);
        let wants_ack = header.service.is_reliable() && header.last && !header.body.is_response();
        out.extend([header.opcode(), flags | ((padding as u8) << 4)]);
        out.extend(route.pkey.to_be_bytes());
        out.extend(tagged(0, header.destination_qpn));
        out.extend(tagged(u8::from(wants_ack) << 7, header.psn.get()));
        header.encode_extensions(out);
        out.extend(payload);
        out.extend(&[0; 3][..padding]);

        out.extend(invariant_crc(&out[start..], route.grh.is_some()).to_le_bytes());
        out.extend(VARIANT_CRC.checksum(&out[start..]).to_le_bytes());
    }
}

/// A byte, and 24 bits after it.
fn tagged(tag: u8, value: u32) -> [u8; 4] {
    let [_, high, middle, low] = value.to_be_bytes();
    [tag, high, middle, low]
}

/// The fields that a switch or a router may change count as ones.
fn invariant_crc(packet: &[u8], is_global: bool) -> u32 {
    const GRH_MASK: [u8; 8] = [0x0f, 0xff, 0xff, 0xff, 0, 0, 0, 0xff];
    let bth = LRH_BYTES + if is_global { GRH_BYTES as usize } else { 0 };
    let (head, rest) = packet.split_at(bth + 5);
    let mut head = head.to_vec();
    head[0] |= 0xf0;
    head[bth + 4] = 0xff;
    if is_global {
        head[..LRH_BYTES].fill(0xff);
        (head[LRH_BYTES..].iter_mut().zip(GRH_MASK)).for_each(|(byte, mask)| *byte |= mask);
    }
    let mut digest = INVARIANT_CRC.digest();
    digest.update(&head);
    digest.update(rest);
    digest.finalize()
}
