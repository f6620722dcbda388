// SPDX-License-Identifier: GPL-2.0 OR MIT

//! RoCE within one emulator: GIDs, ports, the netdevs' share of the traffic, ECN and explanations.

use crate::{ethernet::*, heap, user::*};
use ferro_abi::port::{PortState, NO_VLAN};
use ferro_ib::wire::{ethernet::EthernetFrame, roce::RoceFrame};

/// The switch's port of the second node.
const NETDEV: u8 = 2;

fn local_pair(qp_type: QpType, index: u8) -> (End, End) {
    roce_pair(boot_roce(0).each_ref(), qp_type, index)
}

/// A QP whose peer has no GIDs, as under rxe, so that its packets go to the netdev.
fn pair_with_netdev(qp_type: QpType) -> (End, End) {
    let (a, b) = local_pair(qp_type, IPV4);
    b.node.set_gid(IPV4, [0; 16]);
    a.node.subnet.attach(NETDEV);
    (a, b)
}

#[test]
fn a_transfer_between_two_hcas_is_never_queued_or_encoded() {
    for qp_type in [QpType::Rc, QpType::Uc, QpType::XrcInitiator] {
        for index in [IPV4, IPV6, VLAN] {
            let ((a, b), data) = (local_pair(qp_type, index), noise(BUFFER as usize, 1));
            a.node.subnet.attach(NETDEV);
            a.write(0, &data);
            let write = |bytes| {
                a.write_to(&b, bytes);
                a.node.subnet.run_for(MILLISECOND);
            };
            write(BUFFER / 2);
            assert!(heap::measure(|| write(BUFFER)).1.peak < 4096);
            assert_eq!(a.statuses(), [WcStatus::Success; 2]);
            assert!(b.read(0, BUFFER) == data);
            assert!(a.node.subnet.take_frames(NETDEV, 1).is_empty());
        }
    }
}

#[test]
fn a_datagram_comes_with_its_ip_header_and_its_vlan() {
    for (index, version, vlan) in [(IPV4, 4, NO_VLAN), (IPV6, 6, NO_VLAN), (VLAN, 4, VLAN_ID)] {
        let (a, b) = local_pair(QpType::Ud, index);
        let mut datagram = b.roce_datagram(index);
        (datagram.path.traffic_class, datagram.path.flow_label) = (0x68, 0x12345);
        b.receive(1, &[b.sge(0, 48)]);
        a.post(request(Op::Send, datagram), &[a.sge(0, 8)]);
        let [got] = b.completions().try_into().unwrap();
        assert_eq!(
            (got.flags, got.ip_version, got.vlan),
            (CompletionFlags::GRH, version, vlan)
        );
        let (header, from, to) = (b.read(0, 40), a.node.gid(index), b.node.gid(index));
        if version == 4 {
            assert_eq!(header[20..30], [0x45, 0x68, 0, 60, 0, 0, 0x40, 0, 64, 17]);
            assert_eq!(header[32..], [&from[12..], &to[12..]].concat());
        } else {
            assert_eq!(
                header,
                [&[0x66, 0x81, 0x23, 0x45, 0, 40, 17, 64][..], &from, &to].concat()
            );
        }
    }
}

#[test]
fn a_vlan_is_not_reached_from_outside_it() {
    let (a, b) = local_pair(QpType::Ud, VLAN);
    let mut untagged = b.roce_datagram(VLAN);
    untagged.path.source_gid_index = IPV4;
    b.receive(1, &[b.sge(0, 48)]);
    a.post(request(Op::Send, untagged), &[]);
    assert!(b.completions().is_empty());
    assert_eq!(a.node.counter(Counter::DroppedNoRoute), 1);
}

#[test]
fn a_port_follows_its_netdev() {
    let [node, _] = boot_roce(0);
    assert_eq!(node.events(), [PortActive]);
    let port = || node.run(with!(QueryPort { port: 1 })).unwrap();
    for (mtu, code) in [
        (0, 1),
        (607, 1),
        (608, 2),
        (1500, 3),
        (4191, 4),
        (4192, 5),
        (65_535, 5),
    ] {
        node.set_netdev(true, mtu);
        assert_eq!(port().active_mtu, code, "{mtu}");
    }
    node.set_netdev(false, 1500);
    assert_eq!(
        (port().state, node.events()),
        (PortState::Down as u8, vec![PortError])
    );
    assert_eq!((port().mac, port().lid), (node.mac(), 0));
}

#[test]
fn each_link_layer_refuses_what_belongs_to_the_other() {
    let ([roce, _], [ib, _]) = (boot_roce(0), Subnet::boot());
    assert_eq!(ib.run(with!(SetGid { port: 1 })), Err(Status::Unsupported));
    assert_eq!(
        ib.run(with!(SetNetdev { port: 1 })),
        Err(Status::Unsupported)
    );
    for bad in [
        with!(SetGid { index: 64 }),
        with!(SetGid { vlan: 0x1000 }),
        with!(SetGid { mac: [1; 6] }),
    ] {
        assert_eq!(roce.run(SetGid { port: 1, ..bad }), Err(Status::Invalid));
    }
    let qp0 = with!(CreateQp {
        qp_type: QpType::Smi as u8,
        port: 1
    });
    assert_eq!(roce.run(qp0), Err(Status::Invalid));
    let (a, b) = local_pair(QpType::Ud, IPV4);
    let mut without_grh = b.roce_datagram(IPV4);
    without_grh.path.global = 0;
    assert_eq!(
        a.perform(request(Op::Send, without_grh), &[]),
        WcStatus::LocalQpOperation
    );
}

#[test]
fn a_slow_netdev_holds_its_sender_back_and_loses_nothing() {
    let (a, b) = pair_with_netdev(QpType::Uc);
    let (subnet, data, mut arrived) = (&a.node.subnet, noise(BUFFER as usize, 2), Vec::<u8>::new());
    a.write(0, &data);
    (0..4).for_each(|_| a.write_to(&b, BUFFER));
    subnet.run_for(MILLISECOND);
    assert!(a.node.counter(Counter::TxBytes) < 512 << 10);
    for _ in 0..100 {
        for frame in subnet.take_frames(NETDEV, 100) {
            let frame = RoceFrame::recognize(&EthernetFrame::parse(&frame).unwrap());
            arrived.extend(frame.unwrap().decode().unwrap().1);
        }
        subnet.run_for(100 * MILLISECOND);
    }
    assert!(arrived == data.repeat(4));
}

#[test]
fn a_netdev_that_takes_nothing_stops_no_other_qp_and_its_own_only_for_a_second() {
    let (a, b) = pair_with_netdev(QpType::Uc);
    let (c, d) = roce_pair([&a.node, &b.node], QpType::Rc, IPV6);
    let subnet = &a.node.subnet;
    (0..8).for_each(|_| a.write_to(&b, BUFFER));
    subnet.run_for(MILLISECOND);
    subnet.take_frames(NETDEV, 0);
    c.write_to(&d, BUFFER);
    subnet.run_for(MILLISECOND);
    assert_eq!((a.cq.poll().len(), c.cq.poll().len()), (0, 1));
    subnet.run_for(SECOND);
    assert_eq!(a.statuses(), [WcStatus::Success; 8]);
    assert!(subnet.take_frames(NETDEV, usize::MAX).concat().len() < 5 << 20);
}

#[test]
fn ecn_marks_are_answered_and_slow_the_sender_until_they_stop() {
    // The responder is the one that sends a read's data.
    for (opcode, marked) in [(Op::Write, "write"), (Op::Read, "read-response")] {
        let (a, b) = local_pair(QpType::Rc, IPV4);
        let (sender, receiver) = if opcode == Op::Write {
            (&a, &b)
        } else {
            (&b, &a)
        };
        let milliseconds = || {
            a.post(request(opcode, b.at(0)), &[a.sge(0, BUFFER)]);
            let done = (1..).find(|_| {
                a.node.subnet.run_for(MILLISECOND);
                a.cq.poll()
                    .pop()
                    .inspect(|done| assert_eq!(done.status, 0))
                    .is_some()
            });
            done.unwrap()
        };
        a.fault(&format!("ecn opcode={marked}"));
        milliseconds();
        milliseconds();
        assert!(milliseconds() > 100);
        let cnps = receiver.node.counter(Counter::TxCnps);
        assert!(cnps > 0 && cnps < receiver.node.counter(Counter::RxEcnMarked));
        assert_eq!(sender.node.counter(Counter::RxCnps), cnps);
        a.ask(Request::clear());
        assert!((0..200).any(|_| milliseconds() == 1));
    }
}

#[test]
fn explanations_name_the_addresses_and_the_nodes_own_numbers() {
    type Mistake = fn(&End, &End, &mut QpAttributes);
    let cases: [(Mistake, &str); 6] = [
        (|a, _, _| a.node.set_gid(IPV4, [0; 16]), "the GID at sgid_index has gone"),
        (|_, _, own| own.path.source_gid_index = IPV6, "2001:db8::b and dgid is 10.0.0.12, which are of different address families"),
        (|_, _, own| own.path.destination_gid[15] = 99, "dgid is 10.0.0.99, but node11 port 1 with MAC 02:fe:22:00:0b:01 has the GIDs 10.0.0.12, 2001:db8::c, 10.0.2.12 on VLAN 100"),
        (|_, b, own| own.path = b.roce_path(IPV6), "has dgid 10.0.0.11, but the GID at sgid_index here is 2001:db8::b"),
        (|_, b, _| b.node.set_netdev(true, 1000), "path_mtu is 1024 bytes, but the link of node11 port 1 has an MTU of 512, which follows"),
        (|_, b, _| b.node.set_netdev(false, 9000), "node11 port 1 is not active: its network interface is down"),
    ];
    for (mistake, expected) in cases {
        let [a, b] = boot_roce(10)
            .map(|node| End::new(&node, QpType::Rc, with!(Options { user_context: true })));
        a.node.subnet.inspector.borrow_mut().explain();
        let mut own = b.roce_attributes(IPV4);
        mistake(&a, &b, &mut own);
        a.bring_up(own);
        b.bring_up(a.roce_attributes(IPV4));
        a.write_to(&b, 1024);
        assert_eq!(a.statuses(), [WcStatus::RetryExceeded]);
        let line = a.log().pop().unwrap();
        assert!(
            line.starts_with("node10 QP") && line.contains(expected),
            "{line}"
        );
    }
}

#[test]
fn a_slowed_qp_still_sends_requests_between_its_read_responses() {
    let (a, b) = local_pair(QpType::Rc, IPV4);
    a.fault("ecn opcode=read-response");
    (0..16).for_each(|_| a.post(request(Op::Read, b.at(0)), &[a.sge(0, BUFFER)]));
    a.node.subnet.run_for(100 * MILLISECOND);
    b.write_to(&a, 8);
    a.node.subnet.run_for(10 * MILLISECOND);
    assert!(a.cq.poll().len() < 16 && b.cq.poll().len() == 1);
}
