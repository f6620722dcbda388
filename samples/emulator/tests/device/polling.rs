// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Doing without doorbells and interrupts, and sharing time.

use crate::pair::*;

fn post_write(from: &End, to: &End, bytes: u32) {
    from.post(request(Op::Write, to.at(0)), &[from.sge(0, bytes)]);
}

/// More pairs than an HCA polls.
fn crowd() -> Vec<(End, End)> {
    let nodes = Subnet::boot();
    let end = |node| End::new(&nodes[node], QpType::Rc, Options::default());
    Vec::from_iter((0..12).map(|_| connect((end(0), end(1)), |_| {})))
}

#[test]
fn an_emptied_queue_needs_no_doorbell_until_the_fabric_rests() {
    let (a, b) = pair(QpType::Rc);
    let subnet = &a.node.subnet;
    let fabric = || subnet.fabric.borrow_mut();
    for _ in 0..3 {
        post_write(&a, &b, 8);
        subnet.work();
        assert_eq!(a.cq.poll().len(), 1);
        assert_eq!(a.sends.word(Word::DoorbellOff), 1);
        assert!(!fabric().poll_send_queues());
    }
    assert_eq!(fabric().stop_polling(), None);
    assert_eq!(a.sends.word(Word::DoorbellOff), 0);
}

#[test]
fn no_request_is_missed_whenever_it_is_posted() {
    let pairs = crowd();
    let subnet = &pairs[0].0.node.subnet;
    let fabric = || subnet.fabric.borrow_mut();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let mut posted = vec![0; pairs.len()];
        for _ in 0..random.usize(1..60) {
            match random.u8(..8) {
                0 => drop(subnet.work()),
                1 => drop(fabric().poll_send_queues()),
                2 => drop(fabric().stop_polling()),
                _ => {
                    let index = random.usize(..pairs.len());
                    post_write(&pairs[index].0, &pairs[index].1, 8);
                    posted[index] += 1;
                }
            }
        }
        // A server that is told of no work sleeps until a doorbell, which would then never come.
        while fabric().stop_polling().is_some() {
            subnet.work();
        }
        let completed = Vec::from_iter(pairs.iter().map(|(a, _)| a.cq.poll().len()));
        assert_eq!(completed, posted);
    }
}

#[test]
fn a_small_write_passes_bulk_traffic_and_a_command_that_waits_for_it() {
    let pairs = crowd();
    let [(small, small_peer), (bulk, bulk_peer), ..] = &pairs[..] else {
        unreachable!()
    };
    (0..64).for_each(|_| post_write(bulk, bulk_peer, BUFFER));
    let slot = bulk.node.submit(
        with!(CommandHeader {
            opcode: Opcode::QueryDevice as u16
        }),
        &[0; 8],
    );
    bulk.node.subnet.step();
    post_write(small, small_peer, 8);
    bulk.node.subnet.step();
    assert_eq!(small.cq.poll().len(), 1);
    assert!(!bulk.node.is_done(slot));
    while !bulk.node.is_done(slot) {
        bulk.node.subnet.step();
    }
    assert!(bulk.cq.poll().len() < 16);
}

#[test]
fn a_command_interrupts_only_a_driver_that_does_not_poll() {
    let [node, _] = Subnet::boot();
    node.interrupts();
    for (polling, vectors) in [(1, 0), (0, 1)] {
        let opcode = Opcode::QueryDevice as u16;
        let slot = node.submit(with!(CommandHeader { opcode, polling }), &[0; 8]);
        node.subnet.step();
        assert_eq!((node.is_done(slot), node.interrupts()), (true, vectors));
    }
}
