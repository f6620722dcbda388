// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The transports under seeded loss, duplication and reordering, across PSN wrap.

use crate::medium::Medium;
use crate::pair::*;
use fastrand::Rng;

const MESSAGES: u32 = 120;
const SLOT: u32 = 8192;
const COUNTER: u32 = BUFFER - 8;

/// Loses, repeats and delays one frame in twenty each.
pub fn lossy(mut rng: Rng) -> Medium {
    Box::new(move |frame, link, now| {
        assert_eq!(frame.packet.header.packets, 1);
        let copies = [0, 2].get(rng.usize(..20)).unwrap_or(&1);
        for _ in 0..*copies {
            let delay = match rng.u8(..40) {
                0 => rng.u64(..20_000),
                // Longer than the time-out, so that it arrives after its replacement.
                1 => rng.u64(..10_000_000),
                _ => 0,
            };
            link.push(frame.clone(), now, 5_000 + delay);
        }
    })
}

fn lossy_pair(qp_type: QpType, seed: u64) -> (End, End, Rng) {
    let mut rng = Rng::with_seed(seed);
    let (psn, mtu, reads) = (
        0xff_ffff - rng.u32(..MESSAGES / 2),
        rng.u8(1..=5),
        rng.u8(1..=16),
    );
    let (a, b) = tuned(qp_type, |attributes| {
        (attributes.send_psn, attributes.receive_psn) = (psn, psn);
        (attributes.max_reads_out, attributes.max_reads_in) = (reads, reads);
        attributes.path_mtu = mtu;
    });
    a.node.subnet.medium.replace(Some(lossy(rng.fork())));
    a.write(0, &noise(COUNTER as usize, seed));
    b.write(0, &noise(COUNTER as usize, !seed));
    (a, b, rng)
}

fn check_reliable(qp_type: QpType, seed: u64) -> [u64; 4] {
    use Op::*;
    let (a, b, mut rng) = lossy_pair(qp_type, seed);
    let mut plan = Vec::new();
    for id in 0..MESSAGES {
        let opcodes = [SendWithImmediate, Write, WriteWithImmediate, Read, FetchAdd];
        let (opcode, slot) = (rng.choice(opcodes).unwrap(), id * SLOT);
        let (remote, bytes) = match opcode {
            FetchAdd => (b.at(COUNTER), 8),
            _ => (
                b.at(slot),
                [0, 1024, rng.u32(..SLOT)][rng.usize(..6).min(2)],
            ),
        };
        let mut header = request(
            opcode,
            Remote {
                operand: 1,
                ..remote
            },
        );
        (header.id, header.immediate_or_key) = (id.into(), id);
        header.flags |= SendFlags::FENCE.when(rng.u8(..10) == 0);
        let cut = rng.u32(..=bytes);
        a.post(header, &[a.sge(slot, cut), a.sge(slot + cut, bytes - cut)]);
        let source = if opcode == Read { &b } else { &a };
        plan.push((id, opcode, source.read(slot, bytes)));
    }
    let notifying = Vec::from_iter(
        plan.iter()
            .filter(|m| matches!(m.1, SendWithImmediate | WriteWithImmediate)),
    );
    for (id, ..) in &notifying {
        // Receives come late, so that RNR NAKs are part of the mix.
        a.node.subnet.run_for(rng.u64(..1_000_000));
        b.receive((*id).into(), &[b.sge(id * SLOT, SLOT)]);
    }
    a.node.subnet.run_for(10 * SECOND);

    let sent = Vec::from_iter(a.cq.poll().iter().map(|c| (c.id as u32, c.status)));
    assert_eq!(
        sent,
        Vec::from_iter((0..MESSAGES).map(|id| (id, 0))),
        "seed {seed}"
    );
    let received =
        b.cq.poll()
            .into_iter()
            .map(|c| (c.immediate_or_key, c.bytes as usize, c.status));
    let expected = notifying.iter().map(|(id, _, data)| (*id, data.len(), 0));
    assert_eq!(
        Vec::from_iter(received),
        Vec::from_iter(expected),
        "seed {seed}"
    );
    let mut additions = 0u64;
    for (id, opcode, data) in &plan {
        if *opcode == FetchAdd {
            assert_eq!(a.read(id * SLOT, 8), additions.as_bytes(), "seed {seed}");
            additions += 1;
        } else {
            let intact = |end: &End| end.read(id * SLOT, data.len() as u32) == *data;
            assert!(intact(&a) && intact(&b), "seed {seed}, message {id}");
        }
    }
    assert_eq!(b.read(COUNTER, 8), additions.as_bytes(), "seed {seed}");
    assert!(a.query().send_psn < 1 << 20, "the PSN did not wrap");
    assert_eq!(a.node.subnet.step(), None);
    [
        a.node.counter(Counter::Timeouts),
        a.node.counter(Counter::RxRnrNaks),
        a.node.counter(Counter::RxSequenceNaks),
        b.node.counter(Counter::DuplicateRequests),
    ]
}

#[test]
fn reliable_messages_arrive_once_in_order_and_intact() {
    let mut recoveries = [0; 4];
    for seed in 0..24 {
        let qp_type = [QpType::Rc, QpType::XrcInitiator][seed as usize % 2];
        for (total, count) in recoveries.iter_mut().zip(check_reliable(qp_type, seed)) {
            *total += count;
        }
    }
    assert!(recoveries.iter().all(|&count| count > 20), "{recoveries:?}");
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(
        check_reliable(QpType::Rc, 99),
        check_reliable(QpType::Rc, 99)
    );
}

#[test]
fn uc_delivers_whole_messages_or_none() {
    for seed in 0..8 {
        let (a, b, mut rng) = lossy_pair(QpType::Uc, seed);
        let lengths = Vec::from_iter((0..MESSAGES).map(|_| rng.u32(..2000)));
        for (id, &bytes) in (0..).zip(&lengths) {
            b.receive(id.into(), &[b.sge(id * SLOT, SLOT)]);
            let mut header = request(Op::SendWithImmediate, b.at(0));
            header.immediate_or_key = id;
            a.post(header, &[a.sge(id * SLOT, bytes)]);
        }
        assert_eq!(a.statuses(), [WcStatus::Success; MESSAGES as usize]);
        let received = b.completions();
        assert!(received.len() > 20, "seed {seed}");
        for completion in received {
            let (id, bytes) = (completion.immediate_or_key, completion.bytes);
            assert_eq!((completion.status, bytes), (0, lengths[id as usize]));
            assert!(b.read(completion.id as u32 * SLOT, bytes) == a.read(id * SLOT, bytes));
        }
    }
}
