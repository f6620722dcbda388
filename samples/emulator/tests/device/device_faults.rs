// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Faults of requests, queues, commands and the device, and relaxed ordering.

use crate::user::*;
use ferro_abi::registers::{DeviceState, COMMAND_DOORBELL, CONTROL_BAR};
use ferro_control::fault::values::STATUSES;

#[test]
fn the_nth_request_ends_with_any_status() {
    for &(name, status) in STATUSES {
        let (a, b) = user_pair(QpType::Rc);
        a.fault(&format!("complete nth=2 status={name}"));
        (0..3).for_each(|_| a.write_to(&b, 8));
        let ends = Vec::from_iter(a.completions().iter().map(|c| (c.status, c.vendor_error)));
        assert_eq!(
            ends,
            [
                (0, 0),
                (status, Cause::Injected as u32),
                (WcStatus::Flushed as u8, 0)
            ]
        );
        assert_eq!(a.state(), QpState::Error);
    }
}

#[test]
fn so_does_a_receive() {
    let (a, b) = user_pair(QpType::Rc);
    a.fault("complete queue=receive nth=2 status=loc_len_err");
    for _ in 0..3 {
        b.receive(0, &[b.sge(0, 8)]);
        a.post(request(Op::Send, b.at(0)), &[a.sge(0, 8)]);
    }
    assert_eq!(
        b.statuses(),
        [WcStatus::Success, WcStatus::LocalLength, WcStatus::Flushed]
    );
    assert_eq!(
        a.statuses(),
        [
            WcStatus::Success,
            WcStatus::RemoteOperation,
            WcStatus::Flushed
        ]
    );
}

#[test]
fn the_kernels_qps_are_spared_unless_named() {
    let (a, b) = pair(QpType::Rc);
    for (spec, status) in [
        ("complete", WcStatus::Success),
        ("complete owner=kernel", WcStatus::General),
    ] {
        a.fault(spec);
        a.write_to(&b, 8);
        assert_eq!(a.statuses(), [status]);
    }
}

#[test]
fn rnr_is_forced_although_a_receive_is_posted() {
    for (spec, status, naks) in [
        ("rnr count=2", WcStatus::Success, 2),
        ("rnr", WcStatus::RnrRetryExceeded, 3),
    ] {
        let (a, b) = connect(users(QpType::Rc, false), |qp| qp.rnr_retry = 2);
        a.fault(spec);
        b.receive(0, &[b.sge(0, 8)]);
        assert_eq!(
            a.perform(request(Op::Send, b.at(0)), &[a.sge(0, 8)]),
            status
        );
        assert_eq!(a.node.counter(Counter::RxRnrNaks), naks);
    }
}

#[test]
fn a_qp_cq_or_srq_fails_with_its_events() {
    for (kind, events) in [
        ("fail-qp", &[QpFatal, LastWqeReached][..]),
        ("fail-cq", &[CqError, QpFatal, LastWqeReached]),
        ("fail-srq", &[SrqError, QpFatal, LastWqeReached]),
    ] {
        let (a, b) = connect(users(QpType::Rc, true), |_| {});
        b.node.events();
        a.fault(&format!("{kind} node=1"));
        assert_eq!(b.node.events(), events);
        assert_eq!((a.state(), b.state()), (QpState::Rts, QpState::Error));
    }
}

#[test]
fn a_failure_waits_for_a_qp_and_happens_once() {
    let ends = users(QpType::Rc, false);
    ends.0.fault("fail-qp");
    let (a, b) = connect(ends, |_| {});
    a.write_to(&b, 8);
    assert_eq!(a.statuses(), [WcStatus::Flushed]);
    assert_eq!(b.state(), QpState::Rts);
}

#[test]
fn the_nth_command_fails_and_health_checks_do_not_count() {
    let (a, b) = user_pair(QpType::Rc);
    a.fault("fail-command node=0 nth=2 error=ebusy");
    let outcomes = [&a, &b, &a, &a].map(|end| {
        end.node.run(QueryDevice::default()).unwrap();
        end.node.run(with!(QueryPort { port: 1 })).err()
    });
    assert_eq!(outcomes, [None, None, Some(Status::Busy), None]);
    a.fault("fail-command command=allocate");
    a.state();
    assert_eq!(
        a.node.run(with!(Allocate { kind: 1 })),
        Err(Status::Exhausted)
    );
}

#[test]
fn a_command_hangs_for_its_time_or_for_good() {
    for (spec, ends) in [("hang-command time=2s", true), ("hang-command", false)] {
        let [node, _] = Subnet::boot();
        let (slot, done) = (PAGE + 2 * COMMAND_SLOT_BYTES as u64, 3);
        node.subnet.ask(&Request::inject(spec)).unwrap();
        node.write(
            slot,
            with!(CommandHeader {
                opcode: Opcode::QueryPort as u16
            })
            .as_bytes(),
        );
        node.write_register(CONTROL_BAR, COMMAND_DOORBELL, done);
        let is_done_after = |time| {
            node.subnet.run_for(time);
            node.ram.read::<CommandHeader>(slot).unwrap().done == done
        };
        assert_eq!([SECOND, 2 * SECOND].map(is_done_after), [false, ends]);
    }
}

#[test]
fn the_device_dies_at_a_time_or_on_a_packet() {
    for spec in ["fatal node=0 at=1ms", "fatal nth=2"] {
        let (a, b) = user_pair(QpType::Rc);
        a.fault(spec);
        assert_eq!(a.node.state(), DeviceState::Running);
        a.write_to(&b, 100_000);
        a.node.subnet.run_for(SECOND);
        assert_eq!(
            (a.node.state(), b.node.state()),
            (DeviceState::Fatal, DeviceState::Running)
        );
    }
}

/// Starts a write of ones into a region, and lets no time pass.
fn relaxed_write(access: Access) -> (End, End) {
    let (a, b) = user_pair(QpType::Rc);
    let key = b
        .node
        .register(b.pd, b.buffer, 1 << 16, ALL_RIGHTS | access);
    a.fault("relax time=2ms");
    a.write(0, &[1; 3000]);
    a.post(
        request(Op::Write, Remote { key, ..b.at(0) }),
        &[a.sge(0, 3000)],
    );
    a.node.subnet.run_for(MILLISECOND);
    (a, b)
}

#[test]
fn the_end_of_a_relaxed_write_lands_first_and_its_completion_last() {
    let (a, b) = relaxed_write(Access::RELAXED_ORDERING);
    assert_eq!(b.read(0, 3000), [&[0; 2992][..], &[1; 8]].concat());
    assert_eq!(a.cq.poll(), []);
    assert_eq!(a.statuses(), [WcStatus::Success]);
    assert_eq!(b.read(0, 3000), [1; 3000]);

    let (a, b) = relaxed_write(Access::NONE);
    assert_eq!((b.read(0, 3000), a.cq.poll().len()), (vec![1; 3000], 1));
}

#[test]
fn nothing_ordered_overtakes_a_relaxed_write() {
    for opcode in [Op::Write, Op::Send, Op::Read, Op::FetchAdd] {
        let (a, b) = relaxed_write(Access::RELAXED_ORDERING);
        b.receive(0, &[b.sge(8192, 8)]);
        a.post(request(opcode, b.at(8192)), &[a.sge(8192, 8)]);
        a.node.subnet.run_for(0);
        assert_eq!(b.read(0, 3000), [1; 3000], "{opcode:?}");
        assert_eq!(a.cq.poll().len(), 2, "{opcode:?}");
    }
}
