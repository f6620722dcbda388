// SPDX-License-Identifier: GPL-2.0 OR MIT

//! RC and XRC on a sound fabric: transfers, refusals, timers and migration.

use crate::pair::*;

const RELIABLE: [QpType; 2] = [QpType::Rc, QpType::XrcInitiator];

#[test]
fn every_size_and_alignment_arrives_intact() {
    for qp_type in RELIABLE {
        let (a, b) = pair(qp_type);
        let sizes = [0, 1, 15, 17, 1023, 1024, 1025, 65_536, 65_537, 300_001];
        for (skew, bytes) in (0..).zip(sizes) {
            for opcode in [Op::Send, Op::Write, Op::WriteWithImmediate, Op::Read] {
                let (from, to) = if opcode == Op::Read {
                    (&b, &a)
                } else {
                    (&a, &b)
                };
                let offset = |end: &End| if end.qpn == a.qpn { 3 * skew } else { 7 + skew };
                let data = noise(bytes as usize, opcode as u64);
                from.write(offset(from), &data);
                to.write(offset(to), &vec![0xee; data.len() + 1]);
                let receives = usize::from(matches!(opcode, Op::Send | Op::WriteWithImmediate));
                if receives > 0 {
                    b.receive(1, &[b.sge(offset(&b), 9), b.sge(offset(&b) + 9, bytes)]);
                }
                let (start, half) = (offset(&a), bytes / 2);
                let sges = [
                    a.sge(start, half),
                    Sge::default(),
                    a.sge(start + half, bytes - half),
                ];
                assert_eq!(
                    a.perform(request(opcode, b.at(offset(&b))), &sges),
                    WcStatus::Success
                );
                assert!(to.read(offset(to), bytes + 1) == [&data[..], &[0xee]].concat());
                let lengths = Vec::from_iter(b.completions().iter().map(|c| c.bytes));
                assert_eq!(lengths, vec![bytes; receives]);
            }
        }
        assert_eq!(a.node.counter(Counter::Retransmissions), 0);
    }
}

#[test]
fn an_unsignalled_inline_send_holds_its_slot_until_a_later_completion() {
    let (a, b) = pair(QpType::Rc);
    let mut header = request(Op::Send, b.at(0));
    (header.flags, header.count) = (SendFlags::INLINE, 256);
    b.receive(1, &[b.sge(0, 256)]);
    a.sends.push(&header, &noise(256, 1));
    a.ring(&a.sends);
    assert_eq!(
        (a.statuses(), b.statuses()),
        (vec![], vec![WcStatus::Success])
    );
    assert_eq!(b.read(0, 256), noise(256, 1));
    assert_eq!(a.sends.word(Word::DeviceIndex), 0);
    assert_eq!(
        a.perform(request(Op::Write, Remote::default()), &[]),
        WcStatus::Success
    );
    assert_eq!(a.sends.word(Word::DeviceIndex), 2);
}

#[test]
fn a_fence_waits_for_a_long_read() {
    let (a, b) = pair(QpType::Rc);
    let (bytes, data) = (1 << 20, noise(1 << 20, 1));
    b.write(0, &data);
    a.post(request(Op::Read, b.at(0)), &[a.sge(0, bytes)]);
    let mut overwrite = request(Op::Write, b.at(bytes - 8));
    overwrite.flags |= SendFlags::FENCE;
    a.post(overwrite, &[a.sge(bytes, 8)]);
    assert_eq!(a.statuses(), [WcStatus::Success; 2]);
    assert!(a.read(0, bytes) == data);
}

#[test]
fn atomics_return_the_old_word() {
    let (a, b) = pair(QpType::Rc);
    let steps: [(Op, u64, u64, u64, u64); 4] = [
        (Op::AtomicWrite, 5, 0, 0, 5),
        (Op::FetchAdd, u64::MAX, 0, 5, 4),
        (Op::CompareSwap, 9, 3, 4, 4),
        (Op::CompareSwap, 9, 4, 4, 9),
    ];
    for (opcode, operand, compare, returned, left) in steps {
        let header = request(
            opcode,
            Remote {
                operand,
                compare,
                ..b.at(8)
            },
        );
        assert_eq!(a.perform(header, &[a.sge(0, 8)]), WcStatus::Success);
        assert_eq!(
            [a.read(0, 8), b.read(8, 8)].concat(),
            [returned, left].as_bytes()
        );
    }
}

#[test]
fn a_refused_request_fails_both_ends_and_flushes_the_rest() {
    use WcStatus::*;
    type Mistake = fn(&End) -> SendHeader;
    let cases: [(Mistake, WcStatus, _); 5] = [
        (
            |b| request(Op::Write, b.at(BUFFER - 7)),
            RemoteAccess,
            QpAccessError,
        ),
        (
            |b| {
                request(
                    Op::Read,
                    Remote {
                        key: b.key + 1,
                        ..b.at(0)
                    },
                )
            },
            RemoteAccess,
            QpAccessError,
        ),
        (
            |b| {
                request(
                    Op::Read,
                    Remote {
                        address: u64::MAX - 3,
                        ..b.at(0)
                    },
                )
            },
            RemoteAccess,
            QpAccessError,
        ),
        (
            |b| {
                request(
                    Op::Flush,
                    Remote {
                        flush_type: 2,
                        ..b.at(0)
                    },
                )
            },
            RemoteAccess,
            QpAccessError,
        ),
        (
            |b| request(Op::FetchAdd, b.at(4)),
            RemoteInvalidRequest,
            QpRequestError,
        ),
    ];
    for qp_type in RELIABLE {
        for (mistake, status, event) in cases {
            let (a, b) = pair(qp_type);
            for header in [
                request(Op::Read, b.at(0)),
                mistake(&b),
                request(Op::Write, b.at(0)),
            ] {
                a.post(header, &[a.sge(0, 8)]);
            }
            assert_eq!(a.statuses(), [Success, status, Flushed]);
            assert_eq!((a.node.events(), b.node.events()), (vec![], vec![event]));
            assert_eq!((a.state(), b.state()), (QpState::Error, QpState::Error));
            assert_eq!(a.perform(request(Op::Send, b.at(0)), &[]), Flushed);
        }
    }
}

#[test]
fn a_bad_receive_is_reported_in_its_completion() {
    use WcStatus::*;
    for (offset, bytes, local, cause, remote) in [
        (
            0,
            99,
            LocalLength,
            Cause::ReceiveTooShort,
            RemoteInvalidRequest,
        ),
        (
            BUFFER - 99,
            100,
            LocalProtection,
            Cause::OutOfBounds,
            RemoteOperation,
        ),
    ] {
        let (a, b) = pair(QpType::Rc);
        b.receive(1, &[b.sge(offset, bytes)]);
        assert_eq!(
            a.perform(request(Op::Send, b.at(0)), &[a.sge(0, 100)]),
            remote
        );
        assert_eq!(
            (b.outcome(), b.node.events()),
            ((local, Some(cause)), vec![])
        );
        b.receive(2, &[]);
        assert_eq!(b.outcome(), (Flushed, None));
    }
}

#[test]
fn an_xrc_target_uses_the_named_srqs_pd_and_only_in_its_own_domain() {
    let (a, b) = pair(QpType::XrcInitiator);
    let other_pd = b.node.allocate(ObjectKind::Pd);
    let key = b.node.register(other_pd, b.buffer, 8, ALL_RIGHTS);
    let header = request(Op::Write, Remote { key, ..b.at(0) });
    assert_eq!(a.perform(header, &[a.sge(0, 8)]), WcStatus::RemoteAccess);

    let (a, b) = pair(QpType::XrcInitiator);
    let other_xrcd = b.node.allocate(ObjectKind::Xrcd);
    let (srq, _) = b.node.create_srq(b.pd, other_xrcd, b.cq.number);
    let header = request(Op::Write, Remote { srq, ..b.at(0) });
    assert_eq!(
        a.perform(header, &[a.sge(0, 8)]),
        WcStatus::RemoteInvalidRequest
    );
}

#[test]
fn retries_take_the_time_that_the_attributes_imply() {
    for (link_up, status, time) in [
        (false, WcStatus::RetryExceeded, 4 * (4096 << 10)),
        (true, WcStatus::RnrRetryExceeded, 2 * 640_000),
    ] {
        let (a, b) = tuned(QpType::Rc, |at| (at.retry_count, at.rnr_retry) = (3, 2));
        b.node.set_link(1, link_up);
        let start = a.node.subnet.now.get();
        a.post(request(Op::Send, b.at(0)), &[]);
        let [failed] = a.completions().try_into().unwrap();
        assert_eq!(
            (failed.status, failed.timestamp - start),
            (status as u8, time)
        );
    }
}

#[test]
fn a_stalled_emulator_causes_no_time_out() {
    let (a, b) = tuned(QpType::Rc, |at| (at.timeout, at.retry_count) = (1, 0));
    for opcode in [Op::Write, Op::Read].repeat(4) {
        a.post(request(opcode, b.at(0)), &[a.sge(0, BUFFER - 1)]);
    }
    let subnet = &a.node.subnet;
    while subnet.step().is_some() {
        subnet.now.set(subnet.now.get() + SECOND);
    }
    assert_eq!(a.statuses(), [WcStatus::Success; 8]);
}

#[test]
fn a_small_message_overtakes_another_qps_long_one() {
    let (a, b) = pair(QpType::Rc);
    let end = |node| End::new(node, QpType::Rc, Options::default());
    let (c, d) = connect((end(&a.node), end(&b.node)), |_| {});
    a.post(request(Op::Write, b.at(0)), &[a.sge(0, BUFFER)]);
    c.post(request(Op::Write, d.at(0)), &[c.sge(0, 8)]);
    a.node.subnet.step();
    assert_eq!((a.cq.poll().len(), c.cq.poll().len()), (0, 1));
    assert_eq!(a.sends.word(Word::DoorbellOff), 1);
    assert_eq!(c.sends.word(Word::DoorbellOff), 0);
}

#[test]
fn draining_waits_for_the_started_send_and_holds_later_ones() {
    let (a, b) = pair(QpType::Rc);
    a.post(request(Op::Send, b.at(0)), &[]);
    let notify = with!(QpAttributes { notify_drained: 1 });
    a.modify(QpState::Sqd, notify, QpMask::EN_SQD_ASYNC_NOTIFY);
    a.post(request(Op::Write, b.at(0)), &[]);
    assert_eq!(
        (a.statuses(), a.node.events(), a.query().draining),
        (vec![], vec![], 1)
    );
    b.receive(1, &[]);
    assert_eq!(a.statuses(), [WcStatus::Success]);
    assert_eq!(
        (a.node.events(), a.query().draining),
        (vec![SendQueueDrained], 0)
    );
    a.move_to(QpState::Rts);
    assert_eq!(a.statuses(), [WcStatus::Success]);
}

#[test]
fn traffic_migrates_when_its_link_goes_down() {
    let (a, b) = pair(QpType::Rc);
    for (end, peer) in [(&a, &b), (&b, &a)] {
        let attributes = with!(QpAttributes {
            alternate_path: peer.path_to(2),
            alternate_timeout: 10,
            migration_state: MigrationState::Rearm as u8,
        });
        end.modify(
            QpState::Rts,
            attributes,
            QpMask::ALT_PATH | QpMask::PATH_MIG_STATE,
        );
    }
    let write = || a.perform(request(Op::Write, b.at(0)), &[a.sge(0, 5000)]);
    assert_eq!(write(), WcStatus::Success);
    a.node.set_link(1, false);
    assert_eq!(write(), WcStatus::Success);
    assert_eq!(a.node.events(), [PortError, PathMigrated]);
    assert_eq!(b.node.events(), [PathMigrated]);
    assert_eq!((a.query().port, b.query().port), (2, 2));
}
