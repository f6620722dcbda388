// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Two emulators on a network that is slow and loses frames, and what else may come by the uplink.

use crate::{ethernet::*, heap, user::*};
use ferro_emulator::fabric::UPLINK;
use std::collections::VecDeque;

const TICK: u64 = 20_000;
/// Where the BTH is in an untagged IPv4 frame.
const BTH: usize = 42;

/// The first nodes of two clusters, and a switch between them that drops what it cannot queue.
struct Network {
    nodes: [Rc<Node>; 2],
    queues: [VecDeque<Vec<u8>>; 2],
    capacity: usize,
    frames_per_tick: usize,
    loss: f64,
    random: fastrand::Rng,
    dropped: u64,
}

impl Network {
    fn new(seed: u64) -> Self {
        let nodes = [0, 10].map(|first| boot_roce(first)[0].clone());
        nodes.iter().for_each(|node| node.subnet.attach(UPLINK));
        Self {
            nodes,
            queues: Default::default(),
            capacity: 1000,
            frames_per_tick: 100,
            loss: 0.0,
            random: fastrand::Rng::with_seed(seed),
            dropped: 0,
        }
    }

    fn pair(&self, qp_type: QpType, index: u8) -> (End, End) {
        roce_pair(self.nodes.each_ref(), qp_type, index)
    }

    fn tick(&mut self) {
        let is_idle = self.queues.iter().all(VecDeque::is_empty);
        for (side, queue) in self.queues.iter_mut().enumerate() {
            self.nodes[side]
                .subnet
                .run_for(if is_idle { 10 * TICK } else { TICK });
            for frame in self.nodes[side].subnet.take_frames(UPLINK, usize::MAX) {
                match queue.len() < self.capacity && self.random.f64() >= self.loss {
                    true => queue.push_back(frame),
                    false => self.dropped += 1,
                }
            }
        }
        for (side, queue) in self.queues.iter_mut().enumerate() {
            for frame in queue.drain(..self.frames_per_tick.min(queue.len())) {
                self.nodes[1 - side].subnet.give_frame(UPLINK, &frame);
            }
        }
    }

    /// Moves seeded bytes between the ends' buffers, and compares them.
    fn transfer(&mut self, (a, b): &(End, End), opcode: Op, bytes: u32) {
        let data = noise(bytes as usize, self.random.u64(..));
        let (from, to) = if opcode == Op::Read { (b, a) } else { (a, b) };
        from.write(0, &data);
        if matches!(opcode, Op::Send | Op::WriteWithImmediate) {
            b.receive(0, &[b.sge(0, bytes)]);
        }
        a.post(request(opcode, b.at(0)), &[a.sge(0, bytes)]);
        let done = std::iter::repeat_with(|| {
            self.tick();
            a.cq.poll().pop()
        });
        assert_eq!(
            done.take(1_000_000).flatten().next().unwrap().status,
            0,
            "{opcode:?} {bytes}"
        );
        assert!(to.read(0, bytes) == data, "{opcode:?} {bytes}");
    }

    /// A valid frame for the second cluster's node: a write of eight bytes.
    fn sample(&self) -> (End, Vec<u8>) {
        let (a, b) = self.pair(QpType::Uc, IPV4);
        a.write(0, b"intact!!");
        a.perform(request(Op::Write, b.at(0)), &[a.sge(0, 8)]);
        (b, a.node.subnet.take_frames(UPLINK, 1).remove(0))
    }
}

#[test]
fn reliable_transfers_are_right_with_and_without_loss() {
    for seed in 0..6 {
        let mut network = Network::new(seed);
        network.loss = [0.0, 0.05][seed as usize % 2];
        let qp_type = [QpType::Rc, QpType::XrcInitiator][usize::from(seed >= 4)];
        let pair = network.pair(qp_type, [IPV4, IPV6, VLAN][seed as usize % 3]);
        for opcode in [Op::Send, Op::Write, Op::WriteWithImmediate, Op::Read] {
            for bytes in [0, 1, 1024, 1025, 200_001] {
                network.transfer(&pair, opcode, bytes);
            }
        }
        let repeats = pair.0.node.counter(Counter::Retransmissions);
        assert_eq!(repeats > 0, network.loss > 0.0);
    }
}

#[test]
fn a_bottleneck_is_filled_without_being_swamped() {
    for opcode in [Op::Write, Op::Read] {
        // About 400 Mb/s, with a buffer of 32 KiB.
        let mut network = Network {
            capacity: 32,
            frames_per_tick: 1,
            ..Network::new(1)
        };
        let pair = network.pair(QpType::Rc, IPV4);
        (0..3).for_each(|_| network.transfer(&pair, opcode, BUFFER));
        let (start, dropped) = (pair.0.node.subnet.now.get(), network.dropped);
        (0..4).for_each(|_| network.transfer(&pair, opcode, BUFFER));
        let packets = u64::from(4 * BUFFER / 1024);
        let (ticks, dropped) = (
            (pair.0.node.subnet.now.get() - start) / TICK,
            network.dropped - dropped,
        );
        assert!(
            ticks < 2 * packets && dropped < packets / 10,
            "{opcode:?}: {ticks} ticks, {dropped} lost"
        );
    }
}

#[test]
fn a_long_message_asks_for_acknowledgements_on_the_way() {
    let network = Network::new(1);
    let (a, b) = network.pair(QpType::Rc, IPV4);
    a.write_to(&b, BUFFER);
    a.node.subnet.run_for(MILLISECOND);
    let frames = a.node.subnet.take_frames(UPLINK, usize::MAX);
    assert_eq!(frames.len(), 64);
    assert!(frames
        .windows(8)
        .all(|window| window.iter().any(|frame| frame[BTH + 8] & 0x80 != 0)));
}

#[test]
fn a_qp_whose_packets_are_all_delayed_still_gets_the_minimum_timeout() {
    let (a, b) = Network::new(1).pair(QpType::Rc, IPV4);
    a.fault("delay time=10us");
    a.write_to(&b, 8);
    a.node.subnet.run_for(200 * MILLISECOND);
    assert_eq!(a.node.counter(Counter::Timeouts), 0);
}

#[test]
fn a_bad_frame_costs_one_counter() {
    type Spoil = fn(&mut Vec<u8>);
    let resealed: [Spoil; 9] = [
        |frame| frame[BTH] = 0x3f,
        |frame| frame[BTH] = 0x40,
        |frame| frame[BTH + 1] |= 1,
        |frame| frame[17] += 4,
        |frame| frame[17] = 24,
        |frame| frame[39] -= 4,
        |frame| frame[20] |= 0x20,
        |frame| frame.truncate(BTH + 6),
        |frame| frame[BTH] = 0x26,
    ];
    let raw: [(Spoil, _); 3] = [
        (|frame| frame[BTH + 30] ^= 1, Counter::DroppedBadCrc),
        (
            |frame| *frame.last_mut().unwrap() ^= 1,
            Counter::DroppedBadCrc,
        ),
        (|frame| frame[24] ^= 1, Counter::DroppedMalformed),
    ];
    let resealed = resealed.map(|spoil| (spoil, true, Counter::DroppedMalformed));
    let (b, good) = Network::new(1).sample();
    let counters = || b.node.run(with!(QueryCounters { port: 1 })).unwrap().values;
    let cases = resealed
        .into_iter()
        .chain(raw.map(|(spoil, counter)| (spoil, false, counter)));
    for (number, (spoil, is_resealed, counter)) in cases.enumerate() {
        let (mut frame, mut expected) = (good.clone(), counters());
        spoil(&mut frame);
        if is_resealed {
            reseal(&mut frame);
        }
        b.node.subnet.give_frame(UPLINK, &frame);
        expected[counter as usize] += 1;
        assert_eq!(counters(), expected, "case {number}");
    }
    assert_eq!(b.read(0, 8), [0; 8]);
    // A router changes the TOS and the TTL, and a NIC pads.
    let mut routed = good.clone();
    (routed[15], routed[22]) = (0x20, 3);
    reseal(&mut routed);
    assert!(routed.ends_with(&good[good.len() - 4..]));
    b.node
        .subnet
        .give_frame(UPLINK, &[routed, vec![0; 6]].concat());
    assert_eq!(b.read(0, 8), b"intact!!");
}

#[test]
fn a_flood_neither_grows_memory_nor_crowds_out_the_guests() {
    let [first, second] = boot_roce(0);
    let subnet = &first.subnet;
    [UPLINK, 1, 2]
        .into_iter()
        .for_each(|port| subnet.attach(port));
    let frame = |to: [u8; 6], from: [u8; 6]| [&to[..], &from, &[0x88, 0xb5], &[0; 1000]].concat();
    let flood = || {
        for number in 0..20_000u32 {
            let [.., high, low] = number.to_be_bytes();
            for to in [[0xff; 6], first.mac(), [2, 1, 1, 1, high, low]] {
                subnet.give_frame(UPLINK, &frame(to, [2, 0, 0, 0, high, low]));
            }
        }
    };
    flood();
    assert_eq!(heap::measure(flood).1.live, 0);
    let local = frame(first.mac(), second.mac());
    // It waits for one turn of the flood's, wherever in its backlog the port is.
    let mut taken = Vec::new();
    for first_taken in [0, 1, 40, 7] {
        taken.extend(subnet.take_frames(1, first_taken));
        subnet.give_frame(2, &local);
        let next = subnet.take_frames(1, 18);
        assert!(next.contains(&local));
        taken.extend(next);
    }
    // No time has passed, so the policers have admitted one burst each.
    taken.extend(subnet.take_frames(1, usize::MAX));
    assert_eq!(taken.len(), 4 + 1024 + 256);
    assert_eq!(subnet.take_frames(2, usize::MAX).len(), 256);
}

#[test]
fn the_private_network_does_not_cross_the_uplink() {
    let [node, _] = boot_roce(0);
    let subnet = &node.subnet;
    subnet.fabric.borrow_mut().subnet.ethernet.private_network = Some([192, 0, 2]);
    [UPLINK, 1].into_iter().for_each(|port| subnet.attach(port));
    let tags: [&[u8]; 3] = [&[], &[0x81, 0, 0, 5], &[0x88, 0xa8, 0, 5, 0x81, 0, 0, 6]];
    for (ingress, egress, from) in [(UPLINK, 1, [2, 0, 0, 0, 0, 9]), (1, UPLINK, node.mac())] {
        for (ethertype, at) in [(0, 12), (0, 16), (6, 14), (6, 24)] {
            for (tag, third) in tags.into_iter().flat_map(|tag| [(tag, 2), (tag, 3)]) {
                let mut packet = [0; 28];
                packet[at..at + 4].copy_from_slice(&[192, 0, third, 1]);
                subnet.give_frame(
                    ingress,
                    &[&[0xff; 6], &from[..], tag, &[8, ethertype], &packet].concat(),
                );
                assert_eq!(subnet.take_frames(egress, 1).len(), usize::from(third == 3));
            }
        }
    }
}
