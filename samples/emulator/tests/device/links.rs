// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Links that take time, fill up and push back.

use crate::user::*;

use ferro_emulator::fabric::{PortId, Timing, MAX_DELAYED};
use std::num::NonZeroU64;

/// The path MTU of the pairs here is 256 bytes, so that this is far more than links buffer.
const FLOOD_PACKETS: u64 = 1 << 14;
const FLOOD_BYTES: u64 = FLOOD_PACKETS * 256;
/// Such a packet takes this link 280 s.
const STOPPED: Timing = Timing {
    bits_per_second: NonZeroU64::new(8),
    delay: 0,
};

#[derive(Clone, Copy)]
enum Direction {
    ToSwitch,
    FromSwitch,
}
use Direction::*;

fn set_timing(end: &End, direction: Direction, timing: Timing) {
    let subnet = &mut end.node.subnet.fabric.borrow_mut().subnet;
    let own = PortId {
        node: end.node.index,
        port: 1,
    };
    let from = match direction {
        ToSwitch => own,
        FromSwitch => subnet.topology.peer(own).unwrap(),
    };
    subnet.set_timing(from, timing);
}

fn delay(delay: u64) -> Timing {
    Timing {
        delay,
        ..Timing::default()
    }
}

/// A UC pair, which has no window of its own to hold the sender back.
fn uc_pair_on(first: &Rc<Node>, second: &Rc<Node>) -> (End, End) {
    let end = |node| End::new(node, QpType::Uc, with!(Options { user_context: true }));
    connect((end(first), end(second)), |attributes| {
        attributes.path_mtu = 1
    })
}

/// Posts `FLOOD_BYTES` in sends of `bytes`, with their receives, and returns how many.
fn flood(a: &End, b: &End, bytes: u32) -> usize {
    let messages = FLOOD_BYTES / u64::from(bytes);
    for id in 0..messages {
        b.receive(id, &[b.sge(0, bytes)]);
        a.post(request(Op::Send, b.at(0)), &[a.sge(0, bytes)]);
    }
    messages as usize
}

#[test]
fn a_round_trip_takes_the_delays_of_its_links_and_the_time_of_its_bits() {
    let (a, b) = tuned(QpType::Rc, |attributes| attributes.timeout = 20);
    let gigabit = Timing {
        bits_per_second: NonZeroU64::new(1_000_000_000),
        delay: 1000,
    };
    set_timing(&a, ToSwitch, gigabit);
    set_timing(&b, FromSwitch, delay(20_000));
    set_timing(&a, FromSwitch, delay(300_000));
    let start = a.node.subnet.now.get();
    (0..2).for_each(|_| a.write_to(&b, 960));
    let times = Vec::from_iter(a.completions().iter().map(|entry| entry.timestamp - start));
    // Each packet has 1000 bytes with its headers, and the second waits for the first.
    assert_eq!(times, [321_000 + 8000, 321_000 + 16_000]);
}

#[test]
fn a_queued_packet_keeps_the_data_that_it_was_sent_with() {
    let (a, b) = user_pair(QpType::Uc);
    set_timing(&b, FromSwitch, delay(2 * SECOND));
    a.write(0, &noise(5000, 1));
    a.write_to(&b, 5000);
    assert_eq!(a.statuses(), [WcStatus::Success]);
    a.write(0, &noise(5000, 2));
    assert_eq!(b.read(0, 5000), [0; 5000]);
    a.node.subnet.run_for(2 * SECOND);
    assert_eq!(b.read(0, 5000), noise(5000, 1));
}

#[test]
fn a_full_link_stops_its_sender_and_loses_nothing() {
    // A slow link buffers 16 KiB, and one without a rate 256 KiB at each end.
    for (direction, buffered) in [(ToSwitch, 16 << 10), (FromSwitch, 512 << 10)] {
        let [first, second] = Subnet::boot();
        let (a, b) = uc_pair_on(&first, &second);
        set_timing([&a, &b][direction as usize], direction, STOPPED);
        let messages = flood(&a, &b, 64 << 10);
        first.subnet.run_for(SECOND);
        assert!(first.counter(Counter::TxPackets).abs_diff(buffered / 280) < 5);
        assert_eq!(second.counter(Counter::RxPackets), 0);
        assert!(
            first.subnet.step() > Some(first.subnet.now.get() + SECOND),
            "the fabric spins"
        );

        first.subnet.run_for(300 * FLOOD_PACKETS * SECOND);
        assert_eq!(b.statuses(), vec![WcStatus::Success; messages]);
        assert_eq!(second.counter(Counter::OutOfSequence), 0);
    }
}

#[test]
fn a_long_link_holds_a_bounded_amount() {
    let [first, second] = Subnet::boot();
    let (a, b) = uc_pair_on(&first, &second);
    set_timing(&a, ToSwitch, delay(10 * SECOND));
    (0..32).for_each(|_| a.write_to(&b, 2 << 20));
    first.subnet.run_for(SECOND);
    assert_eq!((280 * first.counter(Counter::TxPackets)) >> 20, 32);
    first.subnet.run_for(60 * SECOND);
    assert_eq!(second.counter(Counter::RxBytes), 64 << 20);
}

#[test]
fn qps_share_a_congested_link() {
    let [first, second] = Subnet::boot();
    let pairs = [(); 3].map(|()| uc_pair_on(&first, &second));
    let slow = Timing {
        bits_per_second: NonZeroU64::new(8_000_000),
        delay: 0,
    };
    set_timing(&pairs[0].0, ToSwitch, slow);
    pairs.iter().for_each(|(a, b)| _ = flood(a, b, 16 << 10));
    // The first turns fill the queue. What matters is who gets the room that comes free.
    first.subnet.step();
    first.subnet.run_for(MILLISECOND);
    pairs.iter().for_each(|(a, _)| _ = a.cq.poll());
    first.subnet.run_for(SECOND);
    let sent = pairs.map(|(a, _)| a.cq.poll().len());
    assert!(sent.iter().all(|sent| (18..=21).contains(sent)), "{sent:?}");
}

#[test]
fn a_blocked_qp_still_flushes_and_can_be_destroyed() {
    let [first, second] = Subnet::boot();
    let (a, b) = uc_pair_on(&first, &second);
    set_timing(&a, ToSwitch, STOPPED);
    let messages = flood(&a, &b, 64 << 10);
    let sent = a.statuses().len();
    assert!(sent <= messages / 2);
    a.move_to(QpState::Error);
    assert_eq!(a.statuses(), vec![WcStatus::Flushed; messages - sent]);
    first.destroy(ObjectKind::Qp, a.qpn).unwrap();
    first.subnet.run_for(100_000 * SECOND);
    assert_eq!(
        second.counter(Counter::RxPackets),
        first.counter(Counter::TxPackets)
    );
}

#[test]
fn packets_that_a_fault_delays_stop_neither_timeouts_nor_other_qps() {
    let (a, b) = user_pair(QpType::Rc);
    a.fault("delay time=1000s transport=rc");
    a.write_to(&b, 2 << 20);
    assert_eq!(a.statuses(), [WcStatus::RetryExceeded]);
    assert!(a.node.counter(Counter::TxPackets) >= 8192);
    let (c, d) = uc_pair_on(&a.node, &b.node);
    let messages = flood(&c, &d, 64 << 10);
    assert_eq!(d.statuses(), vec![WcStatus::Success; messages]);
}

#[test]
fn past_their_limit_delayed_packets_arrive_early_and_in_order() {
    let [first, second] = Subnet::boot();
    let (a, b) = uc_pair_on(&first, &second);
    a.fault("delay time=1000s");
    (0..9).for_each(|_| a.write_to(&b, 2 << 20));
    assert_eq!(a.statuses(), [WcStatus::Success; 9]);
    assert_eq!(
        second.counter(Counter::RxPackets),
        9 * 8192 - MAX_DELAYED as u64
    );
    assert_eq!(second.counter(Counter::OutOfSequence), 0);
}

#[test]
fn what_is_not_flow_controlled_is_discarded_at_a_bound() {
    let (a, b) = pair(QpType::Gsi);
    set_timing(&a, ToSwitch, STOPPED);
    for _ in 0..8 {
        (0..250).for_each(|_| a.post(datagram_to(&b, Op::Send, 0), &[a.sge(0, 256)]));
        assert_eq!(a.statuses(), [WcStatus::Success; 250]);
    }
    a.node.subnet.run_for(1_000_000 * SECOND);
    let arrived = b.node.counter(Counter::RxPackets);
    assert!(arrived.abs_diff((272 << 10) / 288) < 3, "{arrived}");
    assert_eq!(a.node.counter(Counter::DroppedNoRoute), 2000 - arrived);
}
