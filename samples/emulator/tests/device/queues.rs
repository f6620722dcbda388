// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Doorbells, CQs, SRQs and event queues.

use crate::pair::*;
use ferro_abi::registers::{CONTROL_BAR, DOORBELL_BAR, EVENT_DOORBELL};

fn with_options(options: Options) -> (End, End) {
    connect(unconnected(QpType::Rc, options), |_| {})
}

fn post_writes(a: &End, ids: std::ops::Range<u64>) {
    for id in ids {
        a.post(
            SendHeader {
                id,
                ..request(Op::Write, Remote::default())
            },
            &[],
        );
    }
}

#[test]
fn only_the_owners_page_rings_for_a_qp() {
    let (a, b) = with_options(with!(Options { user_context: true }));
    a.sends.push(&request(Op::Write, b.at(0)), &[]);
    for page in [0, a.context as usize + 1] {
        a.node.write_register(DOORBELL_BAR, page * 4096, a.qpn);
    }
    assert_eq!(a.statuses(), []);
    a.ring(&a.sends);
    assert_eq!(a.statuses(), [WcStatus::Success]);
}

#[test]
fn an_armed_cq_raises_one_event() {
    let (a, b) = pair(QpType::Rc);
    let (plain, solicited) = (SendFlags::NONE, SendFlags::SOLICITED);
    for (arm, flags, events) in [
        (None, solicited, 0),
        (Some(Word::ArmSolicited), plain, 0),
        (None, solicited, 1),
        (None, solicited, 0),
        (Some(Word::ArmAny), plain, 1),
        (None, plain, 0),
    ] {
        arm.into_iter().for_each(|word| b.cq.queue.increment(word));
        b.receive(1, &[]);
        a.post(
            SendHeader {
                flags,
                ..request(Op::Send, b.at(0))
            },
            &[],
        );
        assert_eq!(b.statuses(), [WcStatus::Success]);
        let expected = with!(Event {
            cookie: b.cq.queue.address,
            kind: Completion as u8
        });
        assert_eq!(
            b.node.event_queues[1].drain::<Event>(),
            vec![expected; events]
        );
        assert_eq!(b.node.interrupts() >> 1, events as u32);
    }
}

#[test]
fn an_overrun_cq_fails_with_its_qps_alone() {
    let (a, b) = with_options(with!(Options {
        cq_entries: Some(4)
    }));
    let end = |node| End::new(node, QpType::Rc, Options::default());
    let (bystander, peer) = connect((end(&a.node), end(&b.node)), |_| {});
    post_writes(&a, 0..9);
    assert_eq!(a.statuses(), [WcStatus::Success; 4]);
    assert_eq!(
        (a.node.events(), a.state()),
        (vec![CqError, QpFatal], QpState::Error)
    );
    post_writes(&a, 0..1);
    assert_eq!((a.statuses(), a.node.events()), (vec![], vec![]));
    assert_eq!(
        bystander.perform(request(Op::Write, peer.at(0)), &[]),
        WcStatus::Success
    );
}

#[test]
fn a_resize_sees_earlier_doorbells_and_keeps_the_entries() {
    let (mut a, _b) = with_options(with!(Options {
        cq_entries: Some(16)
    }));
    post_writes(&a, 0..13);
    assert_eq!(a.completions().len(), 13);
    post_writes(&a, 0..7);
    for (entries, refusal) in [(4, Some(Status::Invalid)), (8, None)] {
        a.cq.queue = a.node.queue(Ring::for_completions(entries).unwrap());
        let request = with!(ResizeCq {
            ring: a.cq.queue.ring.shape(),
            cq: a.cq.number
        });
        assert_eq!(
            a.node.run_with(request, &[a.cq.queue.extent()]).err(),
            refusal
        );
    }
    post_writes(&a, 7..8);
    assert!(a.completions().iter().map(|c| c.id).eq(0..8));
}

#[test]
fn a_resized_srq_keeps_its_requests_and_reports_its_limit_once() {
    let (a, mut b) = with_options(with!(Options { srq: true }));
    (0..4).for_each(|id| b.receive(id, &[]));
    b.receives = b.node.queue(Ring::for_receives(4, 4).unwrap());
    let (ring, changes) = (b.receives.ring.shape(), SrqChanges::KNOWN);
    let modification = with!(ModifySrq {
        ring,
        srq: b.srq,
        changes,
        limit: 3
    });
    (b.node.run_with(modification, &[b.receives.extent()])).unwrap();
    for id in 0..4 {
        assert_eq!(
            a.perform(request(Op::Send, b.at(0)), &[]),
            WcStatus::Success
        );
        assert!(b
            .completions()
            .iter()
            .map(|c| (c.id, c.srq))
            .eq([(id, b.srq)]));
        assert_eq!(
            b.node.events(),
            Vec::from_iter((id == 1).then_some(SrqLimitReached))
        );
    }
}

#[test]
fn an_impossible_index_fails_its_queue() {
    let (a, _b) = pair(QpType::Rc);
    a.sends.set(Word::SoftwareIndex, 257);
    a.ring(&a.sends);
    assert_eq!((a.statuses(), a.node.events()), (vec![], vec![QpFatal]));

    for (srq, events) in [
        (false, &[QpFatal][..]),
        (true, &[SrqError, QpFatal, LastWqeReached]),
    ] {
        let (a, b) = with_options(with!(Options { srq }));
        b.receives.set(Word::SoftwareIndex, u32::MAX);
        assert_eq!(
            a.perform(request(Op::Send, b.at(0)), &[]),
            WcStatus::RemoteOperation
        );
        assert_eq!(b.node.events(), events);
    }
}

#[test]
fn a_reset_qp_starts_afresh() {
    let (a, b) = pair(QpType::Rc);
    post_writes(&a, 0..3);
    for end in [&a, &b] {
        end.receive(1, &[]);
        end.move_to(QpState::Error);
        assert_eq!(end.statuses().last(), Some(&WcStatus::Flushed));
        end.move_to(QpState::Reset);
        for (queue, off) in [(&end.sends, 0), (&end.receives, 1)] {
            assert_eq!(
                [Word::DeviceIndex, Word::DoorbellOff].map(|w| queue.word(w)),
                [0, off]
            );
            queue.set(Word::SoftwareIndex, 0);
        }
    }
    a.bring_up(b.attributes_of_peer());
    for state in [QpState::Init, QpState::Rtr] {
        b.modify(state, a.attributes_of_peer(), QpMask::NONE);
    }
    post_writes(&a, 0..2);
    assert_eq!(a.statuses(), [WcStatus::Success; 2]);
    assert_eq!(b.node.events(), [CommunicationEstablished]);
}

#[test]
fn a_full_event_queue_holds_events_back_and_merges_them() {
    let [node, _] = Subnet::boot();
    (0..21).for_each(|flap| node.set_link(1, flap % 2 == 1));
    assert_eq!(node.events(), [PortError, PortActive].repeat(8));
    assert_eq!(node.event_queues[0].word(Word::DoorbellOff), 0);
    node.write_register(CONTROL_BAR, EVENT_DOORBELL, 0);
    assert_eq!(node.events(), [PortActive, PortError]);
    assert_eq!(node.event_queues[0].word(Word::DoorbellOff), 1);
}
