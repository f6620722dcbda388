// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Flows that share links with a rate, and QPs with a static rate.

use crate::{ethernet::*, manager::*, topologies::*, user::*};
use ferro_emulator::fabric::Timing;
use ferro_ib::management::PortCounter::*;
use std::num::NonZeroU64;

const VL_ARBITRATION_TABLE: u16 = 0x18;
const MESSAGE: u32 = 64 << 10;
/// What a link of 1 Gb/s leaves of that for payloads of 4096 bytes.
const PAYLOAD_MEGABITS: f64 = 1000.0 * 4096.0 / 4120.0;

/// Each flow's Mb/s, while all keep their queues full for this long.
fn megabits<const N: usize>(flows: [&(End, End); N], opcode: Op, time: u64) -> [f64; N] {
    let post = |(a, b): &(End, End)| a.post(request(opcode, b.at(0)), &[a.sge(0, MESSAGE)]);
    flows
        .iter()
        .for_each(|flow| (0..64).for_each(|_| post(flow)));
    let mut messages = [0; N];
    // The first ten fill the queues.
    for step in 0..60 {
        flows[0].0.node.subnet.run_for(time / 50);
        for (flow, messages) in flows.iter().zip(&mut messages) {
            for entry in flow.0.cq.poll() {
                assert_eq!(entry.status, WcStatus::Success as u8);
                *messages += u32::from(step >= 10);
                post(flow);
            }
        }
    }
    for (a, _) in flows {
        assert_eq!(a.node.counter(Counter::Retransmissions), 0);
    }
    messages.map(|count| 8000.0 * f64::from(count * MESSAGE) / time as f64)
}

#[track_caller]
fn assert_near<const N: usize>(found: [f64; N], expected: [f64; N]) {
    let is_near = |(found, expected): (&f64, f64)| (found / expected - 1.0).abs() < 0.03;
    assert!(
        found.iter().zip(expected).all(is_near),
        "{found:?}, not {expected:?}"
    );
}

#[test]
fn one_flow_gets_the_rate_of_its_links_however_slow() {
    for (rate, opcode) in [
        (1, Op::Write),
        (100, Op::Read),
        (1000, Op::Write),
        (100_000, Op::Read),
    ] {
        let [first, second] = boot(fabric(&line(), 2, rate * 1_000_000));
        let timeout = if rate == 1 { 17 } else { 14 };
        let flow = flow([&first, &second], QpType::Rc, |it| it.timeout = timeout);
        let expected = PAYLOAD_MEGABITS * rate as f64 / 1000.0;
        assert_near(megabits([&flow], opcode, 100 * SECOND / rate), [expected]);
        assert_eq!(first.subnet.ports_with(SendWait), [""; 0]);
    }
}

#[test]
fn flows_share_a_link_and_their_senders_wait_for_credits() {
    let [first, second, third] = boot(fabric(&graph(2, &[(0, 1)], &[0, 0, 1]), 3, GIGABIT));
    let flows = [&first, &second].map(|from| flow([from, &third], QpType::Rc, |_| {}));
    let shares = megabits(flows.each_ref(), Op::Write, 100 * MILLISECOND);
    assert_near(shares, [PAYLOAD_MEGABITS / 2.0; 2]);
    assert_eq!(first.subnet.ports_with(SendWait), ["h0/1", "h1/1"]);
    // Half of 120 ms, in ticks of 4 ns.
    assert_near([first.subnet.count("h0", 1, SendWait) as f64], [15e6]);
    assert_eq!(first.subnet.ports_with(Discards), [""; 0]);
}

#[test]
fn qps_of_one_port_share_its_link() {
    for qp_type in [QpType::Rc, QpType::Uc] {
        let [first, second] = boot(fabric(&line(), 2, GIGABIT));
        let flows = [(); 3].map(|()| flow([&first, &second], qp_type, |_| {}));
        let shares = megabits(flows.each_ref(), Op::Write, 200 * MILLISECOND);
        assert_near(shares, [PAYLOAD_MEGABITS / 3.0; 3]);
    }
}

#[test]
fn virtual_lanes_share_a_link_by_their_weights() {
    let manager = Manager::on(fabric(&line(), 2, GIGABIT));
    manager.ask(&[], SET, VL_ARBITRATION_TABLE, 1 << 16, &[0, 50, 5, 150]);
    let nodes = [&manager.smi.node, &manager.peer];
    let flows = [0, 5].map(|level| flow(nodes, QpType::Rc, |it| it.path.service_level = level));
    let shares = megabits(flows.each_ref(), Op::Write, 200 * MILLISECOND);
    assert_near(shares, [0.25, 0.75].map(|share| share * PAYLOAD_MEGABITS));
}

#[test]
fn a_congested_lane_holds_up_its_own_flows_and_no_others() {
    for (level, expected) in [(0, 250.0), (1, 750.0)] {
        let text = graph(2, &[(0, 1)], &[0, 0, 1, 1]).replace("[22]", "[22] w=1");
        let [first, second, slow, fast] = boot(fabric(&text, 4, GIGABIT));
        let flows = [
            flow([&first, &slow], QpType::Rc, |_| {}),
            flow([&second, &fast], QpType::Rc, |it| {
                it.path.service_level = level
            }),
        ];
        let shares = megabits(flows.each_ref(), Op::Write, 200 * MILLISECOND);
        assert_near(shares, [250.0, expected]);
    }
}

#[test]
fn a_credit_loop_deadlocks_until_the_switches_discard() {
    let ring = graph(3, &[(0, 1), (1, 2), (2, 0)], &[0, 1, 2]);
    let manager = Manager::on(fabric(&ring, 3, GIGABIT));
    let subnet = &manager.peer.subnet;
    let third = Node::boot(subnet, 2, dma_range_of(&ram_file()));
    // Each flow takes two cables round the ring, where one the other way would do.
    [(2, 2, 2), (1, 1, 2), (0, 3, 1)].map(|(switch, lid, port)| manager.route(switch, lid, port));
    let nodes = [&manager.smi.node, &manager.peer, &third];
    let flows = [0, 1, 2].map(|it| flow([nodes[it], nodes[(it + 2) % 3]], QpType::Uc, |_| {}));
    flows.iter().for_each(|(a, b)| a.write_to(b, BUFFER));
    subnet.run_for(SECOND);
    assert!(flows.iter().all(|(a, _)| a.cq.poll().is_empty()));
    assert_eq!(subnet.ports_with(Discards), [""; 0]);
    subnet.run_for(200 * SECOND);
    assert!(flows
        .iter()
        .all(|(a, _)| a.statuses() == [WcStatus::Success]));
    assert!(!subnet.ports_with(HeadOfQueueDiscards).is_empty());
}

#[test]
fn a_host_that_stalls_costs_neither_a_timeout_nor_the_rate() {
    let [first, second] = boot(fabric(&line(), 2, GIGABIT));
    let (a, b) = flow([&first, &second], QpType::Rc, |it| {
        (it.timeout, it.retry_count) = (10, 0)
    });
    let (subnet, start) = (&first.subnet, first.subnet.now.get());
    (0..4).for_each(|_| a.write_to(&b, BUFFER));
    subnet.step();
    subnet.now.set(start + 500 * MILLISECOND);
    let entries = a.completions();
    assert!(entries
        .iter()
        .all(|it| it.status == WcStatus::Success as u8));
    let rate = 8000.0 * f64::from(4 * BUFFER) / (entries[3].timestamp - start) as f64;
    assert_near([rate], [PAYLOAD_MEGABITS]);
}

#[test]
fn a_static_rate_below_the_ports_own_paces_a_qp() {
    for (code, opcode, rate) in [(2, Op::Write, 2500.0), (3, Op::Read, 10_000.0)] {
        let [first, second] = Subnet::boot();
        let flow = flow([&first, &second], QpType::Rc, |it| {
            it.path.static_rate = code
        });
        assert_near(megabits([&flow], opcode, 20 * MILLISECOND), [rate]);
    }
    // 40 Gb/s is what a path record gives these ports, and 24 is more.
    for code in [7, 24, 1, 255] {
        let (a, b) = tuned(QpType::Rc, |it| it.path.static_rate = code);
        let start = a.node.subnet.now.get();
        a.write_to(&b, BUFFER);
        assert_eq!(a.completions()[0].timestamp, start);
    }
}

#[test]
fn a_datagram_is_paced_by_its_address_handle() {
    let (a, b) = user_pair(QpType::Ud);
    let start = a.node.subnet.now.get();
    let path = Path {
        static_rate: 2,
        ..b.path_to(1)
    };
    let datagram = with!(Datagram { path, qpn: b.qpn });
    (0..200).for_each(|_| a.post(request(Op::Send, datagram), &[a.sge(0, 4096)]));
    let time = a.completions()[199].timestamp - start;
    assert_near([8000.0 * 200.0 * 4096.0 / time as f64], [2500.0]);
}

#[test]
fn roce_has_a_rate_and_a_delay_for_packets_and_frames_alike() {
    let timing = Timing {
        bits_per_second: NonZeroU64::new(GIGABIT),
        delay: MILLISECOND,
    };
    let nodes = Subnet::boot_on(timed_roce_fabric(0, timing));
    nodes.iter().for_each(|node| node.configure_netdev());
    let (subnet, flow) = (
        &nodes[0].subnet,
        roce_pair(nodes.each_ref(), QpType::Uc, IPV4),
    );
    subnet.attach(2);
    let frame = [
        &nodes[1].mac()[..],
        &nodes[0].mac(),
        &[0x88, 0xb5],
        &[0; 986],
    ]
    .concat();
    (0..1000).for_each(|_| subnet.give_frame(1, &frame));
    subnet.run_for(2 * MILLISECOND + 15_000);
    assert_eq!(subnet.take_frames(2, 1000).len(), 0);
    subnet.run_for(10 * 8000);
    assert_eq!(subnet.take_frames(2, 1000), vec![frame; 10]);
    subnet.run_for(SECOND);
    // The path MTU is 1024, and each packet has 58 bytes of headers.
    assert_near(
        megabits([&flow], Op::Write, 100 * MILLISECOND),
        [1000.0 * 1024.0 / 1082.0],
    );
    assert_eq!(nodes[1].counter(Counter::OutOfSequence), 0);
}

#[test]
fn a_qp_that_fails_still_sends_its_earlier_responses_at_the_links_rate() {
    let [first, second] = boot(fabric(&line(), 2, GIGABIT));
    let (a, b) = flow([&first, &second], QpType::Rc, |it| it.retry_count = 0);
    (0..4).for_each(|_| a.post(request(Op::Read, b.at(0)), &[a.sge(0, BUFFER)]));
    a.post(request(Op::Write, b.at(BUFFER)), &[a.sge(0, 8)]);
    let statuses = a.statuses();
    assert_eq!(statuses[..4], [WcStatus::Success; 4]);
    assert_eq!(statuses[4..], [WcStatus::RemoteAccess]);
}
