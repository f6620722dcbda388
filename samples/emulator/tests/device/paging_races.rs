// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Reliable traffic between two regions whose pages keep being taken, with and without loss.

use crate::{lossy::lossy, pager::Pager, user::*};
use fastrand::Rng;

const MESSAGES: u32 = 24;
const SLOT: u32 = 20_000;
const COUNTER: u32 = MESSAGES * SLOT;
const BYTES: u32 = COUNTER.next_multiple_of(PAGE as u32);

struct Message {
    opcode: Op,
    range: std::ops::Range<usize>,
    /// No byte is zero, so one that has arrived shows.
    data: Vec<u8>,
}

fn post_messages(a: &End, b: &End, rng: &mut Rng) -> Vec<Message> {
    use Op::*;
    let post = |id: u32| {
        let opcode = rng
            .choice([Send, Write, WriteWithImmediate, Read, FetchAdd])
            .unwrap();
        let start = id * SLOT;
        let (remote, bytes) = match opcode {
            FetchAdd => (b.at(COUNTER), 8),
            _ => (b.at(start), rng.u32(1..SLOT)),
        };
        if matches!(opcode, Send | WriteWithImmediate) {
            let cut = rng.u32(..=bytes);
            b.receive(
                id.into(),
                &[b.sge(start, cut), b.sge(start + cut, SLOT - cut)],
            );
        }
        let mut header = request(
            opcode,
            Remote {
                operand: 1,
                ..remote
            },
        );
        header.id = id.into();
        let cut = rng.u32(..=bytes);
        a.post(
            header,
            &[a.sge(start, cut), a.sge(start + cut, bytes - cut)],
        );
        Message {
            opcode,
            range: start as usize..(start + bytes) as usize,
            data: (0..bytes).map(|_| rng.u8(1..)).collect(),
        }
    };
    (0..MESSAGES).map(post).collect()
}

/// The messages that go one way must have arrived as one prefix. Returns whether all have.
fn check_order(plan: &[Message], memory: &[u8], goes_there: fn(Op) -> bool, seed: u64) -> bool {
    let mut is_whole = true;
    for message in plan.iter().filter(|message| goes_there(message.opcode)) {
        let found = &memory[message.range.clone()];
        let arrived = match is_whole {
            true if found == message.data => continue,
            true => found.iter().take_while(|&&byte| byte != 0).count(),
            false => 0,
        };
        let (head, tail) = found.split_at(arrived);
        assert!(message.data.starts_with(head), "seed {seed}: a wrong byte");
        assert!(tail == vec![0; tail.len()], "seed {seed}: out of order");
        is_whole = false;
    }
    is_whole
}

/// Returns how many page faults there were.
fn run(qp_type: QpType, is_lossy: bool, seed: u64) -> u64 {
    let mut rng = Rng::with_seed(seed);
    let (mtu, reads) = (rng.u8(2..=5), rng.u8(1..=16));
    let (mut a, mut b) = tuned(qp_type, |attributes| {
        (attributes.max_reads_out, attributes.max_reads_in) = (reads, reads);
        attributes.path_mtu = mtu;
    });
    let mut pagers = [&mut a, &mut b].map(|end| Pager::new(end, BYTES));
    let subnet = &a.node.subnet;
    subnet.medium.replace(is_lossy.then(|| lossy(rng.fork())));
    let plan = post_messages(&a, &b, &mut rng);
    for (side, pager) in pagers.iter().enumerate() {
        let mut image = vec![0; BYTES as usize];
        let sources = plan.iter().filter(|message| message.opcode != Op::FetchAdd);
        for message in sources.filter(|message| usize::from(message.opcode == Op::Read) == side) {
            image[message.range.clone()].copy_from_slice(&message.data);
        }
        pager.fill(&image);
    }

    let (mut waiting, mut completed) = (Vec::new(), Vec::new());
    let arrived = |pagers: &[Pager; 2]| {
        check_order(
            &plan,
            &pagers[0].contents(),
            |opcode| opcode == Op::Read,
            seed,
        ) & check_order(&plan, &pagers[1].contents(), Op::carries_data, seed)
    };
    for round in 0.. {
        assert!(round < 5000, "seed {seed}: stuck after {completed:?}");
        // Some faults outlast every retry of the requester.
        subnet.run_for([rng.u64(..MILLISECOND), 50 * MILLISECOND][usize::from(rng.u8(..16) == 0)]);
        for (side, pager) in pagers.iter_mut().enumerate() {
            waiting.extend(pager.faults().into_iter().map(|fault| (side, fault)));
            let near =
                (completed.len() * SLOT as usize + rng.usize(..2 * SLOT as usize)) / PAGE as usize;
            if rng.u8(..3) == 0 {
                pager.migrate(near.min(pager.pages() - 1));
            }
        }
        rng.shuffle(&mut waiting);
        if let Some((side, fault)) = waiting.pop() {
            pagers[side].resolve(&fault, rng.usize(1..8));
        }
        completed.extend(
            a.cq.poll()
                .iter()
                .map(|entry| (entry.id as u32, entry.status)),
        );
        assert!(
            completed.iter().all(|entry| entry.1 == 0),
            "seed {seed}: {completed:?}"
        );
        if round % 4 == 0 {
            arrived(&pagers);
        }
        if completed.len() == plan.len() {
            break;
        }
    }

    assert!(arrived(&pagers), "seed {seed}");
    assert!(
        completed.iter().map(|entry| entry.0).eq(0..MESSAGES),
        "seed {seed}"
    );
    let notifying = plan
        .iter()
        .filter(|m| matches!(m.opcode, Op::Send | Op::WriteWithImmediate));
    let received =
        b.cq.poll()
            .into_iter()
            .map(|entry| (entry.bytes as usize, entry.status));
    assert!(
        received.eq(notifying.map(|m| (m.data.len(), 0))),
        "seed {seed}"
    );
    let (own, theirs) = (pagers[0].contents(), pagers[1].contents());
    let additions = Vec::from_iter(plan.iter().filter(|m| m.opcode == Op::FetchAdd));
    for (before, message) in (0u64..).zip(&additions) {
        assert_eq!(
            &own[message.range.clone()],
            before.as_bytes(),
            "seed {seed}"
        );
    }
    assert_eq!(
        theirs[COUNTER as usize..][..8],
        additions.len().to_le_bytes(),
        "seed {seed}"
    );
    for pager in &mut pagers {
        (0..pager.pages()).for_each(|page| pager.migrate(page));
    }
    a.node.counter(Counter::PageFaults) + b.node.counter(Counter::PageFaults)
}

#[test]
fn messages_arrive_once_in_order_and_never_in_a_page_that_was_taken() {
    for seed in 0..16 {
        let qp_type = [QpType::Rc, QpType::XrcInitiator][seed as usize % 2];
        assert!(run(qp_type, seed % 4 >= 2, seed) > MESSAGES.into());
    }
}
