// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The encoder and the decoder, against each other and against real hardware.

use fastrand::Rng;
use ferro_ib::wire::{crc, DecodeError::*, *};

/// An RDMA read request from its LRH on, with its ICRC and its VCRC. It is from a capture that
/// Chuck Lever posted to the linux-nfs list on 2018-11-19.
const HARDWARE: &str =
    "0002000b000a0005 0c40ffff00000240809e782d 9a195f87d879e0007001037a00000faf d492a3e1 8736";

fn hardware_packet() -> Vec<u8> {
    let digits = HARDWARE.replace(' ', "");
    let bytes = (0..digits.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&digits[at..at + 2], 16));
    bytes.collect::<Result<_, _>>().unwrap()
}

fn encode(packet: &Packet, payload: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    packet.encode(payload, &mut bytes);
    bytes
}

#[test]
fn both_crcs_agree_with_hardware() {
    let bytes = hardware_packet();
    assert_eq!(crc::invariant(&bytes[..36]), Some([0xd4, 0x92, 0xa3, 0xe1]));
    assert_eq!(crc::variant(&bytes[..40]), [0x87, 0x36]);
}

#[test]
fn a_packet_from_hardware_decodes_and_encodes_to_itself() {
    let bytes = hardware_packet();
    let (packet @ Packet { route, header }, payload) = Packet::decode(&bytes).unwrap();
    assert_eq!(
        (route.destination_lid, route.source_lid, route.pkey),
        (11, 5, 0xffff)
    );
    assert_eq!(
        (header.service, header.destination_qpn, header.psn.get()),
        (Service::Rc, 0x240, 0x9e_782d)
    );
    let target = MemoryRange {
        address: 0x9a19_5f87_d879_e000,
        key: 0x7001_037a,
        bytes: 4015,
    };
    assert_eq!(header.body, Body::Read(target));
    assert_eq!(encode(&packet, payload), bytes);
}

/// A valid packet in which every field that the wire does not carry is zero.
fn random_packet(rng: &mut Rng) -> (Packet, Vec<u8>) {
    let service = rng
        .choice([Service::Rc, Service::Uc, Service::Ud, Service::Xrc])
        .unwrap();
    let (mut first, mut last) = (
        rng.bool() || service == Service::Ud,
        rng.bool() || service == Service::Ud,
    );
    let target = MemoryRange {
        address: rng.u64(..),
        key: rng.u32(..),
        bytes: rng.u32(..),
    };
    let word = MemoryRange { bytes: 8, ..target };
    let immediate = match last && rng.bool() {
        true => ImmOrInv::Immediate(rng.u32(..).to_le_bytes()),
        false => ImmOrInv::None,
    };
    let naks = [
        Nak::Sequence,
        Nak::InvalidRequest,
        Nak::RemoteAccess,
        Nak::RemoteOperation,
    ];
    let body = match rng.u8(..if service.is_reliable() { 13 } else { 2 }) {
        _ if service == Service::Ud => Body::Datagram {
            qkey: rng.u32(..),
            source_qpn: rng.u32(..=MAX_24_BITS),
            imm_or_inv: immediate,
        },
        0 => Body::Send(immediate),
        1 => Body::Write(
            if first {
                target
            } else {
                MemoryRange::default()
            },
            immediate,
        ),
        2 if last => Body::Send(ImmOrInv::Invalidate(rng.u32(..))),
        3 => Body::Read(target),
        4 => Body::Atomic(
            word,
            Atomic::CompareSwap {
                compare: rng.u64(..),
                swap: rng.u64(..),
            },
        ),
        5 => Body::Atomic(word, Atomic::FetchAdd(rng.u64(..))),
        6 => Body::Atomic(word, Atomic::Write(rng.u64(..))),
        7 => Body::Flush {
            target,
            placement: rng.u8(..16),
            level: rng.u8(..4),
        },
        8 => Body::AtomicResponse(rng.u64(..)),
        9 => Body::Acknowledge(Syndrome::Ack),
        10 => Body::Acknowledge(Syndrome::RnrNak(rng.u8(..32))),
        11 => Body::Acknowledge(Syndrome::Nak(rng.choice(naks).unwrap())),
        _ => Body::ReadResponse,
    };
    let bytes = if !body.carries_data() && body != Body::ReadResponse {
        (first, last) = (true, true);
        0
    } else if last {
        let most = rng.choice([8, MAX_MTU]).unwrap();
        rng.u32(u32::from(!first)..=most)
    } else {
        256 << rng.u8(..5)
    };
    let mut u24_if = |is_carried: bool| rng.u32(..=MAX_24_BITS) * u32::from(is_carried);
    let (srq, msn) = (
        u24_if(service == Service::Xrc && !body.is_response()),
        u24_if(body.is_response() && (first || last)),
    );
    let header = Header {
        service,
        body,
        packets: 1,
        bytes,
        first,
        last,
        srq,
        msn,
        destination_qpn: rng.u32(..=MAX_24_BITS) >> rng.choice([0, 23]).unwrap(),
        psn: Psn::new(rng.u64(..)),
        solicited: rng.bool(),
        migrated: rng.bool(),
        read_depth: ReadDepth::default(),
    };
    let grh = Grh {
        traffic_class: rng.u8(..),
        flow_label: rng.u32(..1 << 20),
        hop_limit: rng.u8(..),
        source: rng.u128(..).to_be_bytes(),
        destination: rng.u128(..).to_be_bytes(),
    };
    let route = Route {
        destination_lid: rng.u16(..),
        source_lid: rng.u16(..),
        service_level: rng.u8(..16),
        virtual_lane: match header.service == Service::Ud && header.destination_qpn == 0 {
            true => 0,
            false => rng.u8(..15),
        },
        pkey: rng.u16(..),
        grh: rng.bool().then_some(grh),
        ethernet: None,
    };
    let mut payload = vec![0; bytes as usize];
    rng.fill(&mut payload);
    (Packet { route, header }, payload)
}

#[test]
fn every_valid_packet_survives_a_round_trip() {
    let (mut rng, mut opcodes) = (Rng::with_seed(1), std::collections::BTreeSet::new());
    for _ in 0..5000 {
        let (packet, payload) = random_packet(&mut rng);
        let bytes = encode(&packet, &payload);
        assert_eq!(bytes.len() as u64, packet.link_bytes() + 2, "{packet:?}");
        assert_eq!(Packet::decode(&bytes), Ok((packet, &payload[..])));
        opcodes.insert(packet.header.opcode());
    }
    // RC and XRC have 25 opcodes each, UC has 12 and UD 2.
    assert_eq!(opcodes.len(), 64);
}

fn decode_frame(bytes: &[u8]) -> Option<(Packet, &[u8])> {
    roce::RoceFrame::recognize(&ethernet::EthernetFrame::parse(bytes)?)?
        .decode()
        .ok()
}

#[test]
fn every_roce_packet_survives_a_round_trip_and_no_change_to_its_transport_part() {
    let mut rng = Rng::with_seed(3);
    for _ in 0..5000 {
        let (mut packet, payload) = random_packet(&mut rng);
        let (Some(mut grh), false) = (packet.route.grh, packet.is_subnet_management()) else {
            continue;
        };
        if rng.bool() {
            let mut address = || {
                std::net::Ipv4Addr::from(rng.u32(..))
                    .to_ipv6_mapped()
                    .octets()
            };
            (grh.source, grh.destination, grh.flow_label) = (address(), address(), 0);
        }
        let vlan = rng.bool().then(|| rng.u16(..=ethernet::MAX_VLAN));
        packet.route = Route {
            destination_lid: 0,
            source_lid: 0,
            virtual_lane: 0,
            service_level: vlan.map_or(0, |_| rng.u8(..8)),
            grh: Some(grh),
            ethernet: Some(ethernet::Ethernet {
                destination: [rng.u8(..); 6],
                source: [rng.u8(..); 6],
                vlan,
                udp_source_port: rng.u16(..),
            }),
            ..packet.route
        };
        let mut bytes = encode(&packet, &payload);
        assert_eq!(bytes.len() as u64, packet.link_bytes(), "{packet:?}");
        assert_eq!(decode_frame(&bytes), Some((packet, &payload[..])));
        assert_eq!(decode_frame(&bytes[..rng.usize(..bytes.len())]), None);
        // The ICRC leaves out the BTH's fifth byte.
        let place = bytes.len() - 1 - rng.usize(..packet.header.transport_bytes() as usize - 5);
        bytes[place] ^= 1 << rng.u8(..8);
        assert_eq!(decode_frame(&bytes), None);
    }
}

#[test]
fn a_flipped_bit_or_a_missing_end_is_always_noticed() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..2000 {
        let (packet, payload) = random_packet(&mut rng);
        let mut bytes = encode(&packet, &payload);
        assert!(Packet::decode(&bytes[..rng.usize(..bytes.len())]).is_err());
        let bit = rng.usize(..8 * bytes.len());
        bytes[bit / 8] ^= 1 << (bit % 8);
        assert_eq!(Packet::decode(&bytes), Err(BadVcrc));
    }
}

#[test]
fn each_refusal_names_its_reason() {
    // Each change is an offset and a new byte. The CRCs are made right again afterwards.
    let cases: [(&[(usize, u8)], _); 13] = [
        (&[(0, 0x01)], BadVersion),
        (&[(9, 0x41)], BadVersion),
        (&[(1, 0x00)], NotTransport),
        (&[(5, 0x0b)], BadLength),
        (&[(0, 0xf0)], WrongVl),
        (&[(8, 0x15)], BadOpcode(0x15)),
        // UC has neither reads nor a send with invalidate, and RD is not supported.
        (&[(8, 0x2c)], BadOpcode(0x2c)),
        (&[(8, 0x37)], BadOpcode(0x37)),
        (&[(8, 0x44)], BadOpcode(0x44)),
        // An atomic, an ACK with 12 bytes to spare, and a first packet of 16 bytes.
        (&[(8, 0x13)], Truncated),
        (&[(8, 0x11)], BadPayload),
        (&[(8, 0x00)], BadPayload),
        (&[(8, 0x11), (20, 0x64)], BadSyndrome(0x64)),
    ];
    for (changes, reason) in cases {
        let mut bytes = hardware_packet()[..36].to_vec();
        changes.iter().for_each(|&(at, byte)| bytes[at] = byte);
        bytes.extend(crc::invariant(&bytes).unwrap());
        bytes.extend(crc::variant(&bytes));
        assert_eq!(Packet::decode(&bytes), Err(reason), "{changes:x?}");
    }
}

#[test]
fn the_icrc_covers_all_that_no_switch_changes() {
    // The VL and the BTH's reserved byte may change on the way. The LID and the PSN may not.
    for (at, change, is_covered) in [
        (0, 0x10, false),
        (12, 0xff, false),
        (3, 1, true),
        (19, 1, true),
    ] {
        let mut bytes = hardware_packet()[..40].to_vec();
        bytes[at] ^= change;
        bytes.extend(crc::variant(&bytes));
        assert_eq!(
            Packet::decode(&bytes).err(),
            is_covered.then_some(BadIcrc),
            "byte {at}"
        );
    }
}
