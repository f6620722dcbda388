// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Ethernet frames from the uplink and from a netdev: a peer's real ones, changed at will.

use super::{input::Input, side};
use crate::{ethernet::*, pair::*};
use ferro_emulator::fabric::UPLINK;
use ferro_ib::wire::{ethernet::EthernetFrame, roce::RoceFrame};

const BYTES: u32 = 3 * PAGE as u32;
/// The switch's port of the second node.
const NETDEV: u8 = 2;

pub fn run(input: &mut Input<'_>) -> usize {
    let [target, peer] = Subnet::boot_in(roce_fabric(0), [0, 1].map(side::blank_ram));
    target.configure_netdev();
    peer.configure_netdev();
    let (qp_type, index) = (
        input.pick(&[QpType::Rc, QpType::Uc, QpType::Ud, QpType::XrcInitiator]),
        input.pick(&[IPV4, IPV6, VLAN]),
    );
    let options = with!(Options {
        depth: Some(8),
        cq_entries: Some(64),
        buffer_bytes: Some(BYTES)
    });
    let (a, b) = (
        End::new(&peer, qp_type, options),
        End::new(&target, peer_type(qp_type), options),
    );
    let fence = target.pages(PAGE);
    // The peer's frames leave by the uplink, as if for a router, and come back for the target.
    let router = [2, 0, 0, 0, 0, 9];
    a.bring_up(QpAttributes {
        destination_mac: router,
        ..b.roce_attributes(index)
    });
    b.bring_up(QpAttributes {
        destination_mac: router,
        ..a.roce_attributes(index)
    });
    let subnet = &target.subnet;
    [UPLINK, 1, NETDEV]
        .into_iter()
        .for_each(|port| subnet.attach(port));

    let mut accepted = 0;
    while !input.is_empty() {
        post(
            input,
            &a,
            &b,
            Datagram {
                destination_mac: router,
                ..b.roce_datagram(index)
            },
        );
        subnet.run_for(input.pick(&[0, 1_000_000, SECOND]));
        for mut frame in subnet.take_frames(UPLINK, 64) {
            let to = if frame[6..12] == peer.mac() {
                &target
            } else {
                &peer
            };
            frame[..12].copy_from_slice([to.mac(), router].as_flattened());
            spoil(input, &mut frame);
            accepted += usize::from(check_decoder(&frame));
            subnet.give_frame(input.pick(&[UPLINK, UPLINK, UPLINK, NETDEV]), &frame);
        }
        if input.rarely() {
            let mut gid = with!(SetGid {
                port: 1,
                gid: target.gid(IPV4),
                mac: target.mac()
            });
            let mut netdev = with!(SetNetdev {
                port: 1,
                up: 1,
                mtu: 1500
            });
            input.mutate(gid.as_mut_bytes());
            input.mutate(netdev.as_mut_bytes());
            _ = (target.run(gid), target.run(netdev));
        }
        _ = (a.cq.poll(), b.cq.poll());
    }
    assert_eq!(target.read(fence, PAGE as usize), [0; PAGE as usize]);
    assert_eq!(target.state(), ferro_abi::registers::DeviceState::Running);
    accepted
}

fn post(input: &mut Input<'_>, a: &End, b: &End, datagram: Datagram) {
    let has_room = |queue: &Queue| {
        queue
            .word(Word::SoftwareIndex)
            .wrapping_sub(queue.word(Word::DeviceIndex))
            < 8
    };
    if has_room(&b.receives) {
        b.receive(0, &[b.sge(0, BYTES)]);
    }
    let opcode = input.pick(&[Op::Send, Op::WriteWithImmediate, Op::Read, Op::FetchAdd]);
    let bytes = if opcode == Op::FetchAdd {
        8
    } else {
        input.pick(&[0, 5, 1024, 3000])
    };
    let header = match a.qp_type {
        QpType::Ud => request(Op::Send, datagram),
        qp_type if opcode.is_valid_on(qp_type) => request(opcode, b.at(0)),
        _ => request(Op::Write, b.at(0)),
    };
    if has_room(&a.sends) {
        a.post(header, &[a.sge(0, bytes)]);
    }
}

fn spoil(input: &mut Input<'_>, frame: &mut Vec<u8>) {
    let headers = frame.len().min(112);
    input.mutate(&mut frame[..headers]);
    if input.rarely() {
        let length = input.below(frame.len() + 8);
        frame.resize(length, 0);
    }
    let has_tag = frame.get(12..14) == Some(&[0x81, 0]);
    if let Some(frame) = frame
        .get_mut(4 * usize::from(has_tag)..)
        .filter(|_| !input.rarely())
    {
        reseal(frame);
    }
}

/// A packet that is accepted must encode and decode to itself.
fn check_decoder(frame: &[u8]) -> bool {
    let decode = |frame| {
        RoceFrame::recognize(&EthernetFrame::parse(frame)?)?
            .decode()
            .ok()
    };
    let Some((packet, payload)) = decode(frame) else {
        return false;
    };
    let mut again = Vec::new();
    packet.encode(payload, &mut again);
    assert_eq!(decode(&again), Some((packet, payload)));
    true
}
