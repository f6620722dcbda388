// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Links that take time, fill up and push back.

use crate::user::*;

use ferro_emulator::fabric::{Cable, PortId, Timing, LINK_CAPACITY, MAX_DELAYED};
use std::num::NonZeroU64;

/// The path MTU of the pairs here is 256 bytes, so that this is twice what a link queues.
const FLOOD_BYTES: u64 = 2 * LINK_CAPACITY * 256;

fn with_cable<T>(end: &End, access: impl FnOnce(&mut Cable) -> T) -> T {
    let subnet = &mut end.node.subnet.fabric.borrow_mut().subnet;
    let cable = subnet.cable_of(PortId {
        node: end.node.index,
        port: 1,
    });
    access(&mut subnet.cables[cable])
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
    with_cable(&a, |cable| cable.to_switch.timing = gigabit);
    with_cable(&b, |cable| cable.from_switch.timing = delay(20_000));
    with_cable(&a, |cable| cable.from_switch.timing = delay(300_000));
    let start = a.node.subnet.now.get();
    (0..2).for_each(|_| a.write_to(&b, 960));
    let times = Vec::from_iter(a.completions().iter().map(|entry| entry.timestamp - start));
    // Each packet has 1000 bytes with its headers, and the second waits for the first.
    assert_eq!(times, [321_000 + 8000, 321_000 + 16_000]);
}

#[test]
fn a_queued_packet_keeps_the_data_that_it_was_sent_with() {
    let (a, b) = user_pair(QpType::Uc);
    with_cable(&b, |cable| cable.from_switch.timing = delay(2 * SECOND));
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
    for is_behind_switch in [false, true] {
        let [first, second] = Subnet::boot();
        let (a, b) = uc_pair_on(&first, &second);
        match is_behind_switch {
            false => with_cable(&a, |cable| cable.to_switch.timing = delay(10 * SECOND)),
            true => with_cable(&b, |cable| cable.from_switch.timing = delay(10 * SECOND)),
        }
        let messages = flood(&a, &b, 64 << 10) + flood(&a, &b, 64 << 10);
        first.subnet.run_for(SECOND);
        let full_links = 1 + u64::from(is_behind_switch);
        assert_eq!(
            first.counter(Counter::TxPackets),
            full_links * LINK_CAPACITY
        );
        assert_eq!(second.counter(Counter::RxPackets), 0);
        assert!(
            first.subnet.step() > Some(first.subnet.now.get() + SECOND),
            "the fabric spins"
        );

        first.subnet.run_for(60 * SECOND);
        assert_eq!(b.statuses(), vec![WcStatus::Success; messages]);
        assert_eq!(second.counter(Counter::OutOfSequence), 0);
    }
}

#[test]
fn qps_share_a_congested_link() {
    let [first, second] = Subnet::boot();
    let pairs = [(); 3].map(|()| uc_pair_on(&first, &second));
    let slow = Timing {
        bits_per_second: NonZeroU64::new(8_000_000),
        delay: 0,
    };
    with_cable(&pairs[0].0, |cable| cable.to_switch.timing = slow);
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
    with_cable(&a, |cable| cable.to_switch.timing = delay(1000 * SECOND));
    let messages = flood(&a, &b, 64 << 10);
    let sent = a.statuses().len();
    assert!(sent <= messages / 2);
    a.move_to(QpState::Error);
    assert_eq!(a.statuses(), vec![WcStatus::Flushed; messages - sent]);
    first.destroy(ObjectKind::Qp, a.qpn).unwrap();
    first.subnet.run_for(2000 * SECOND);
    assert_eq!(second.counter(Counter::RxPackets), LINK_CAPACITY);
}

#[test]
fn packets_that_a_fault_delays_stop_neither_timeouts_nor_other_qps() {
    let (a, b) = user_pair(QpType::Rc);
    a.fault("delay time=1000s transport=rc");
    a.write_to(&b, 2 << 20);
    assert_eq!(a.statuses(), [WcStatus::RetryExceeded]);
    assert!(a.node.counter(Counter::TxPackets) >= LINK_CAPACITY);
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
    assert_eq!(second.counter(Counter::RxPackets), 9 * 8192 - MAX_DELAYED);
    assert_eq!(second.counter(Counter::OutOfSequence), 0);
}

#[test]
fn what_is_not_flow_controlled_is_discarded_at_a_bound() {
    let [first, second] = Subnet::boot();
    let (a, b) = uc_pair_on(&first, &second);
    with_cable(&a, |cable| cable.to_switch.timing = delay(10 * SECOND));
    // This leaves room for one packet, and copies of the next use up the headroom.
    a.write_to(&b, (LINK_CAPACITY as u32 - 1) * 256);
    a.completions();
    let mut copies = 0;
    first
        .subnet
        .medium
        .replace(Some(Box::new(move |frame, link, now| {
            while link.push(frame.clone(), now, 0).is_some() {
                copies += 1;
            }
            assert_eq!(copies, 1025);
        })));
    a.write_to(&b, 8);
    first.subnet.run_for(20 * SECOND);
    assert_eq!(second.counter(Counter::RxPackets), LINK_CAPACITY + 1024);
}
