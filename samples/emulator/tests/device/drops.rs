// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Dropped packets, and their counters.

use crate::{fuzz::tap::Tap, user::*};
use ferro_ib::wire::{Body, ImmOrInv};

#[test]
fn every_packet_of_a_burst_is_counted() {
    type Change = fn(&mut QpAttributes);
    let mistakes: [(Change, usize, Counter); 4] = [
        (|a| a.path.destination_lid = 9, 0, Counter::DroppedNoRoute),
        (|a| a.destination_qpn = 7, 1, Counter::DroppedUnknownQp),
        (|a| a.pkey_index = 1, 1, Counter::DroppedPkey),
        (|a| a.path.destination_lid = 1, 0, Counter::DroppedUnknownQp),
    ];
    for (change, node, counter) in mistakes {
        let (a, b) = users(QpType::Uc, false);
        let mut attributes = b.attributes_of_peer();
        change(&mut attributes);
        a.bring_up(attributes);
        b.bring_up(a.attributes_of_peer());
        a.write_to(&b, 10 << 10);
        assert_eq!(a.statuses(), [WcStatus::Success]);
        assert_eq!([&a, &b][node].node.counter(counter), 10, "{counter:?}");
    }
}

#[test]
fn the_counter_of_losses_agrees_with_the_report() {
    let (a, b) = user_pair(QpType::Uc);
    for kind in ["drop", "reorder", "duplicate"] {
        a.fault(&format!("{kind} probability=10%"));
    }
    a.write_to(&b, 2 << 20);
    a.completions();
    let lost = a.node.counter(Counter::DroppedByFault);
    let report = a.ask(Request::Report);
    let line = format!("(drop probability=10%) fired {lost} times");
    assert!(report.contains(&line), "{lost} were lost:\n{report}");
}

#[test]
fn a_corrupt_multicast_packet_is_an_error_at_the_ports_that_it_reaches() {
    let (a, b) = user_pair(QpType::Ud);
    a.fault("corrupt count=3");
    let path = with!(Path {
        destination_lid: 0xc001,
        destination_gid: [0xff; 16],
        global: 1,
        port: 1
    });
    let datagram = with!(Datagram {
        path,
        qpn: 0xff_ffff,
        qkey: QKEY
    });
    (0..5).for_each(|_| a.post(request(Op::Send, datagram), &[a.sge(0, 64)]));
    a.completions();
    assert_eq!(b.node.counter(Counter::DroppedBadCrc), 3);
}

#[test]
fn uc_neither_sends_nor_takes_an_invalidation() {
    let (a, b) = pair(QpType::Uc);
    let tap = Tap::insert(&a.node.subnet);
    b.receive(1, &[]);
    assert_eq!(
        a.perform(request(Op::Send, b.at(0)), &[]),
        WcStatus::Success
    );
    let mut frame = tap.held.take().remove(0).unwrap();
    frame.packet.header.body = Body::Send(ImmOrInv::Invalidate(b.key));
    tap.send(frame);
    assert_eq!(b.statuses(), []);
    assert_eq!(b.node.counter(Counter::DroppedWrongService), 1);

    a.post(request(Op::SendWithInvalidate, b.at(0)), &[]);
    assert_eq!(
        a.outcome(),
        (WcStatus::LocalQpOperation, Some(Cause::BadOpcode))
    );
}
