// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Packets: those of real traffic lost, repeated, reordered and changed, and others made up.

use super::{
    fixture::Fixture,
    input::Input,
    posting::{length, GROUP},
    tap::{frame, Tap},
};
use crate::pair::*;
use ferro_abi::limits::MAX_24_BITS;
use ferro_emulator::{fabric::Frame, hca::service_of, inspect::Capture};
use ferro_ib::wire::*;
use std::fs::File;

pub fn run(input: &mut Input<'_>) -> usize {
    let mut fixture = Fixture::new(input);
    let tap = Tap::insert(&fixture.subnet);
    if input.rarely() {
        let capture = Capture::to_file(
            File::create("/dev/null").unwrap(),
            u64::MAX,
            ferro_control::network::LinkLayer::Ib,
            0,
        )
        .unwrap();
        fixture.subnet.inspector.borrow_mut().capture(capture);
    }
    while !input.is_empty() {
        match input.below(16) {
            0..=6 => fixture.use_queues(input, false),
            7 => fixture.modify_subject(input),
            8..=10 => {
                for _ in 0..input.pick(&[2, 1, 4]) {
                    fixture.settle();
                    tap.held.take().into_iter().for_each(|held| tap.send(held));
                }
            }
            11 | 12 => {
                let synthesized = synthesize(input, &fixture);
                change_and_send(input, &fixture, &tap, synthesized);
            }
            _ => {
                fixture.settle();
                let place = input.pick(&[0, 0, 1, 2]);
                let held = match input.flag() {
                    true => tap.held.borrow().get(place).cloned(),
                    false => tap.held.borrow_mut().remove(place),
                };
                if let Some(held) = held.filter(|_| !input.rarely()) {
                    change_and_send(input, &fixture, &tap, held);
                }
            }
        }
    }
    fixture.settle();
    tap.remove();
    (0..4).for_each(|subject| fixture.check_drain(subject));
    fixture.check_all()
}

fn change_and_send(input: &mut Input<'_>, fixture: &Fixture, tap: &Tap, mut frame: Frame) {
    while input.flag() {
        change(input, fixture, &mut frame.packet);
    }
    frame.payload.resize(frame.packet.header.bytes as usize, 4);
    // Whoever has a QP's number and its peer's address is that peer.
    let bystanders = [fixture.bystanders.0.qpn, fixture.bystanders.1.qpn];
    let Packet { route, header } = frame.packet;
    if route.source_lid != 2
        || route.destination_lid != 2
        || !bystanders.contains(&header.destination_qpn)
    {
        tap.send(frame);
    }
    fixture.settle();
}

/// A packet for a subject, with a PSN that it expects or has just used.
fn synthesize(input: &mut Input<'_>, fixture: &Fixture) -> Frame {
    let subject = input.below(4);
    let (end, node) = (&fixture.subjects[subject], subject % 2);
    let (now, body) = (end.query(), body(input, fixture, node));
    let psn = match body.is_response() {
        true => Psn::new(now.send_psn.into()).previous(),
        false => Psn::new(now.receive_psn.into()),
    };
    let bytes = match body {
        Body::Write(target, _) => target.bytes.min(4096),
        Body::Send(_) | Body::Datagram { .. } | Body::ReadResponse => length(input),
        _ => 0,
    };
    let header = Header {
        service: service_of(end.qp_type),
        body,
        destination_qpn: end.qpn,
        psn,
        packets: bytes.div_ceil(128 << now.path_mtu).max(1),
        bytes,
        first: !input.rarely(),
        last: !input.rarely(),
        solicited: false,
        migrated: true,
        srq: end.srq,
        msn: 0,
        read_depth: Default::default(),
    };
    let route = Route::of_smp(2 - node as u16, 1 + node as u16);
    frame(1 - node, Packet { route, header }, Vec::new())
}

fn body(input: &mut Input<'_>, fixture: &Fixture, node: usize) -> Body {
    let (side, bytes) = (&fixture.sides[node], length(input));
    let place = side.place(input, bytes);
    let target = MemoryRange {
        address: input.mostly(place.address),
        key: input.mostly(place.key.into()) as u32,
        bytes: input.mostly(bytes.into()) as u32,
    };
    let invalidate = ImmOrInv::Invalidate(side.changing_key(input));
    let imm_or_inv = input.pick(&[ImmOrInv::None, ImmOrInv::Immediate([1; 4]), invalidate]);
    let (compare, swap) = (0x0202_0202_0202_0202, 5);
    let atomics = [
        Atomic::CompareSwap { compare, swap },
        Atomic::FetchAdd(1),
        Atomic::Write(6),
    ];
    let naks = [
        Nak::Sequence,
        Nak::InvalidRequest,
        Nak::RemoteAccess,
        Nak::RemoteOperation,
    ];
    match input.below(11) {
        0 => Body::Send(imm_or_inv),
        1 => Body::Write(target, imm_or_inv),
        2 => Body::Read(target),
        3 => Body::Atomic(target, input.pick(&atomics)),
        4 => Body::Flush {
            target,
            placement: input.mostly(1) as u8 % 16,
            level: input.byte() % 4,
        },
        5 => Body::Datagram {
            qkey: input.pick(&[QKEY, QKEY, mad::GSI_QKEY]),
            source_qpn: input.mostly(1) as u32 & MAX_24_BITS,
            imm_or_inv,
        },
        6 => Body::ReadResponse,
        7 => Body::AtomicResponse(7),
        8 => Body::Acknowledge(Syndrome::Ack),
        9 => Body::Acknowledge(Syndrome::RnrNak(input.byte() % 32)),
        _ => Body::Acknowledge(Syndrome::Nak(input.pick(&naks))),
    }
}

/// Gives one field any value that its bits on the wire can hold.
fn change(input: &mut Input<'_>, fixture: &Fixture, Packet { route, header }: &mut Packet) {
    let bits24 =
        |input: &mut Input<'_>, old: u32| input.instead_of(old.into()) as u32 & MAX_24_BITS;
    let lids = [1, 2, 257, 258, 1024, GROUP.1, 0xffff, 0];
    match input.below(16) {
        0 => header.psn = header.psn.plus(MAX_24_BITS - input.below(40) as u32),
        1 => header.psn = Psn::new(input.instead_of(header.psn.get().into())),
        2 => header.body = body(input, fixture, usize::from(route.destination_lid % 2 == 0)),
        3 => header.bytes = input.instead_of(header.bytes.into()) as u32 % 0x4001,
        4 => header.packets = 1 + input.below(4) as u32,
        5 => header.first ^= true,
        6 => header.last ^= true,
        7 => header.migrated ^= true,
        8 => header.solicited ^= true,
        9 => header.service = input.pick(&[Service::Rc, Service::Uc, Service::Ud, Service::Xrc]),
        10 => header.destination_qpn = bits24(input, header.destination_qpn),
        11 => header.srq = bits24(input, header.srq),
        12 => route.destination_lid = input.pick(&lids),
        13 => route.source_lid = input.pick(&lids),
        14 => route.pkey = input.pick(&[0x7fff, 0x8001, 1, 0]),
        _ => {
            let node = &fixture.sides[input.below(2)].node;
            let own = node.run(with!(QueryGid { port: 1 })).unwrap().bytes;
            route.grh = Some(Grh {
                destination: input.pick(&[own, GROUP.0]),
                source: own,
                traffic_class: input.byte(),
                flow_label: 0xf_ffff,
                hop_limit: input.byte(),
            });
        }
    }
}
