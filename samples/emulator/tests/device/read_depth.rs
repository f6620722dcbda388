// SPDX-License-Identifier: GPL-2.0 OR MIT

//! How many reads a responder takes at once, and what their responses say.

use crate::{fuzz::tap::Tap, user::*};

/// The requester may have 16 reads in flight, and the responder grants 2.
fn mismatched() -> (End, End) {
    tuned(QpType::Rc, |attributes| attributes.max_reads_in = 2)
}

fn read(a: &End, b: &End, flags: SendFlags) {
    let header = request(Op::Read, b.at(0));
    a.post(SendHeader { flags, ..header }, &[a.sge(0, 8)]);
}

#[test]
fn too_many_reads_are_refused_however_soon_each_is_answered() {
    for device_keeps_up in [false, true] {
        let (a, b) = mismatched();
        for _ in 0..3 {
            read(&a, &b, SendFlags::SIGNALED);
            if device_keeps_up {
                a.node.subnet.run_for(MILLISECOND);
            }
        }
        let ends = [
            WcStatus::Success,
            WcStatus::Success,
            WcStatus::RemoteInvalidRequest,
        ];
        assert_eq!(a.statuses(), ends);
        assert_eq!(b.node.counter(Counter::TxInvalidRequestNaks), 1);
    }
}

#[test]
fn a_program_that_waits_or_fences_is_not_refused() {
    let (a, b) = mismatched();
    for _ in 0..20 {
        read(&a, &b, SendFlags::NONE);
        read(&a, &b, SendFlags::SIGNALED);
        assert_eq!(a.statuses(), [WcStatus::Success]);
    }
    for _ in 0..20 {
        read(&a, &b, SendFlags::FENCE);
        read(&a, &b, SendFlags::SIGNALED);
    }
    assert_eq!(a.statuses(), [WcStatus::Success; 20]);
}

#[test]
fn a_requester_with_the_granted_depth_may_post_any_number() {
    let (a, b) = tuned(QpType::Rc, |attributes| {
        (attributes.max_reads_in, attributes.max_reads_out) = (2, 2);
    });
    (0..50).for_each(|_| read(&a, &b, SendFlags::SIGNALED));
    assert_eq!(a.statuses(), [WcStatus::Success; 50]);
}

#[test]
fn a_response_counts_no_later_request_in_its_msn() {
    let (a, b) = pair(QpType::Rc);
    let tap = Tap::insert(&a.node.subnet);
    (0..3).for_each(|_| read(&a, &b, SendFlags::SIGNALED));
    a.write_to(&b, 8);
    a.node.subnet.step();
    tap.held
        .take()
        .into_iter()
        .for_each(|frame| tap.send(frame));
    a.node.subnet.step();
    let responses = tap.held.take().into_iter();
    let msns = responses.map(|frame| frame.packet.header.msn);
    assert_eq!(Vec::from_iter(msns), [1, 2, 3, 4]);
}
