// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Posting: signalling, fences, ring and PSN wrap, and the WRs that a post rejects.

use super::prelude::*;

tests! {
    selective_signalling: RELIABLE,
    signal_all: ALL_TYPES,
    unsignalled_error_completes: RELIABLE,
    fence_waits_for_read: RELIABLE,
    read_sees_earlier_write: RELIABLE,
    ring_wrap: ALL_TYPES,
    psn_wrap: CONNECTED,
    full_send_queue: RELIABLE,
    full_receive_queue: RELIABLE,
    too_many_sges: RELIABLE,
    too_much_inline: RELIABLE,
    send_before_rts: ALL_TYPES,
    receive_in_reset: WITH_RQ,
    receive_in_init: WITH_RQ,
    poll_in_batches,
    many_qps_on_one_cq: RELIABLE,
}

/// A signalled request frees the slots of the unsignalled ones before it.
fn selective_signalling(dev: &Device) -> Result {
    let pair = dev.pair()?;
    let depth = pair.requester.cap().max_send_wr as usize;
    for round in 0..5 {
        let source = pattern::bytes(depth * 8, round);
        pair.local.write(0, &source);
        let write = |slot| {
            pair.wr(
                Op::Write(pair.remote.at(slot * 8)),
                pair.local.sge(slot * 8, 8),
            )
        };
        let mut requests: Vec<_> = (1..depth)
            .map(|slot| write(slot).id(99).unsignalled())
            .collect();
        requests.push(write(0).id(round));
        pair.post(&requests)?;
        expect_success(&pair.send_cq, round);
        assert_same_bytes(&pair.remote.read(0, source.len()), &source);
    }
    expect_no_completion(&pair.send_cq);
    Ok(())
}

fn signal_all(dev: &Device) -> Result {
    let pair = dev.pair_with(Setup {
        signal_all: true,
        ..Setup::default()
    })?;
    for id in 0..3 {
        pair.receive(id)?;
        pair.post(&[pair.send_wr(id, 8).unsignalled()])?;
        expect_success(&pair.send_cq, id);
    }
    Ok(())
}

fn unsignalled_error_completes(dev: &Device) -> Result {
    let pair = dev.pair()?;
    let write = |id, at| {
        pair.wr(Op::Write(at), pair.local.sge(0, 8))
            .id(id)
            .unsignalled()
    };
    let beyond = pair.remote.at(pair.remote.size());
    pair.post(&[
        write(1, pair.remote.at(0)),
        write(2, beyond),
        write(3, pair.remote.at(0)),
    ])?;
    expect(&pair.send_cq, 2, Status::REM_ACCESS_ERR);
    expect(&pair.send_cq, 3, Status::WR_FLUSH_ERR);
    Ok(())
}

/// The fenced write forwards the last bytes that the read brings, and overwrites their source.
fn fence_waits_for_read(dev: &Device) -> Result {
    const LEN: usize = 512 << 10;
    let pair = dev.pair_with(Setup {
        bytes: LEN + 16,
        ..Setup::default()
    })?;
    for round in 0..4 {
        let original = pattern::bytes(LEN, round);
        pair.remote.write(0, &original);
        pair.post(&[
            pair.wr(Op::Read(pair.remote.at(0)), pair.local.sge(0, LEN))
                .unsignalled(),
            pair.wr(
                Op::Write(pair.remote.at(LEN - 8)),
                pair.local.sge(LEN - 16, 16),
            )
            .with(SendFlags::FENCE),
        ])?;
        expect_success(&pair.send_cq, 0);
        assert_same_bytes(&pair.local.read(0, LEN), &original);
        assert_same_bytes(&pair.remote.read(LEN - 8, 16), &original[LEN - 16..]);
    }
    Ok(())
}

fn read_sees_earlier_write(dev: &Device) -> Result {
    const LEN: usize = 16_000;
    let pair = dev.pair()?;
    let source = dev.region(LEN, FULL_ACCESS)?;
    let at = pair.remote.at(0);
    pair.post(&[
        pair.wr(Op::Write(at), source.sge(0, LEN)).unsignalled(),
        pair.wr(Op::Read(at), pair.local.sge(0, LEN)),
    ])?;
    expect_success(&pair.send_cq, 0);
    assert_same_bytes(&pair.local.read(0, LEN), &source.to_vec());
    Ok(())
}

/// Batches of three never line up with the end of a small ring.
fn ring_wrap(dev: &Device) -> Result {
    let cq = || dev.context.create_cq(3).map(Some);
    let pair = dev.pair_with(Setup {
        depth: 3,
        send_cq: cq()?,
        recv_cq: cq()?,
        ..Setup::default()
    })?;
    for round in 0..100 {
        let source = pattern::bytes(3 * 16, round);
        pair.local.write(0, &source);
        let ids = 3 * round..3 * round + 3;
        for (id, offset) in ids.clone().zip([0, 16, 32]) {
            pair.receive_into(id, &[pair.remote.sge(offset, 16)])?;
            pair.post(&[pair.wr(Op::Send, pair.local.sge(offset, 16)).id(id)])?;
        }
        for id in ids {
            expect_success(&pair.send_cq, id);
            expect_success(&pair.recv_cq, id);
        }
        assert_same_bytes(&pair.remote.read(0, source.len()), &source);
    }
    Ok(())
}

/// The PSN wraps before, inside and after a message of five packets.
fn psn_wrap(dev: &Device) -> Result {
    let mut pair = dev.unconnected_pair(Setup::default())?;
    for &transfer in pair.transfers() {
        for before_wrap in [1, 3, 5] {
            pair.attr.sq_psn = (1 << 24) - before_wrap;
            pair.attr.rq_psn = pair.attr.sq_psn;
            pair.reconnect()?;
            pair.check(transfer, 5000);
            pair.check(transfer, 5000);
        }
    }
    Ok(())
}

/// With no receive posted, nothing leaves the send queue.
fn full_send_queue(dev: &Device) -> Result {
    let pair = dev.pair()?;
    let depth = u64::from(pair.requester.cap().max_send_wr);
    let requests: Vec<_> = (0..=depth).map(|id| pair.send_wr(id, 8)).collect();
    assert_eq!(
        expect_errno(pair.post(&requests), ENOMEM).bad_request,
        Some(depth as usize)
    );
    for id in 0..depth {
        pair.receive(id)?;
        expect_success(&pair.send_cq, id);
        expect_success(&pair.recv_cq, id);
    }
    pair.check_traffic();
    Ok(())
}

fn full_receive_queue(dev: &Device) -> Result {
    let pair = dev.pair()?;
    let depth = match &pair.srq {
        Some(srq) => srq.query()?.max_wr,
        None => pair.responder.cap().max_recv_wr,
    };
    let requests: Vec<_> = (0..=depth)
        .map(|id| RecvWr::new(id.into(), pair.remote.sge(0, 8)))
        .collect();
    assert_eq!(
        expect_errno(pair.post_receives(&requests), ENOMEM).bad_request,
        Some(depth as usize)
    );
    for id in 0..depth {
        pair.send(8);
        expect_success(&pair.recv_cq, id.into());
    }
    pair.check_traffic();
    Ok(())
}

/// Expects a list of WRs to be posted up to `bad`, and no further.
fn check_posted_until(pair: &QpPair, bad: Data<'_>) -> Result {
    let good = |id| {
        pair.wr(Op::Write(pair.remote.at(0)), pair.local.sge(0, 8))
            .id(id)
    };
    let error = expect_errno(
        pair.post(&[
            good(1),
            SendWr {
                data: bad,
                ..good(2)
            },
            good(3),
        ]),
        EINVAL,
    );
    assert_eq!(error.bad_request, Some(1));
    expect_success(&pair.send_cq, 1);
    pair.check_traffic();
    Ok(())
}

fn too_many_sges(dev: &Device) -> Result {
    let pair = dev.pair()?;
    let list = |max: u32| vec![pair.local.sge(0, 1); max as usize + 1];
    let max = match &pair.srq {
        Some(srq) => srq.query()?.max_sge,
        None => pair.responder.cap().max_recv_sge,
    };
    assert_eq!(
        expect_errno(pair.receive_into(1, &list(max)), EINVAL).bad_request,
        Some(0)
    );
    check_posted_until(&pair, list(pair.requester.cap().max_send_sge).into())
}

fn too_much_inline(dev: &Device) -> Result {
    let pair = dev.pair_with(Setup {
        inline: 32,
        sges: 2,
        ..Setup::default()
    })?;
    let max = vec![0; pair.requester.cap().max_inline_data as usize];
    check_posted_until(&pair, Data::Inline(vec![&max, &[0]]))
}

fn send_before_rts(dev: &Device) -> Result {
    let pair = dev.unconnected_pair(Setup::default())?;
    for state in [State::RESET, State::INIT, State::RTR] {
        pair.requester.bring_up(pair.requester_attr(), state)?;
        assert_eq!(
            expect_errno(pair.post(&[pair.send_wr(1, 8)]), EINVAL).bad_request,
            Some(0)
        );
        pair.requester.set_state(State::RESET)?;
    }
    pair.connect()?;
    pair.check_traffic();
    Ok(())
}

fn receive_in_reset(dev: &Device) -> Result {
    let pair = dev.unconnected_pair(Setup::default())?;
    assert_eq!(expect_errno(pair.receive(1), EINVAL).bad_request, Some(0));
    pair.connect()?;
    pair.check_traffic();
    Ok(())
}

fn receive_in_init(dev: &Device) -> Result {
    let pair = dev.unconnected_pair(Setup::default())?;
    pair.connect_up_to(State::RTS, State::INIT)?;
    pair.receive(1)?;
    pair.responder.modify(
        pair.responder_attr().to(State::RTR),
        Mask::required(dev.kind, State::RTR),
    )?;
    pair.send(8);
    expect_success(&pair.recv_cq, 1);
    Ok(())
}

fn poll_in_batches(dev: &Device) -> Result {
    let pair = dev.pair()?;
    for id in 0..10 {
        pair.receive(id)?;
        pair.send(8);
    }
    assert_eq!(pair.recv_cq.poll_many(0)?, []);
    let mut ids = Vec::new();
    while ids.len() < 10 {
        let batch = wait_for("completions", || {
            Some(pair.recv_cq.poll_many(4).unwrap()).filter(|batch| !batch.is_empty())
        });
        ids.extend(batch.iter().map(|wc| wc.id));
    }
    assert_eq!(ids, Vec::from_iter(0..10));
    Ok(())
}

fn many_qps_on_one_cq(dev: &Device) -> Result {
    const LEN: usize = 20_000;
    let cq = dev.context.create_cq(64)?;
    let setup = Setup {
        bytes: LEN,
        send_cq: Some(cq.clone()),
        ..Setup::default()
    };
    let pairs = (0..8)
        .map(|_| dev.pair_with(setup.clone()))
        .collect::<Result<Vec<_>>>()?;
    for (id, pair) in (0..).zip(&pairs) {
        pair.local.write(0, &pattern::bytes(LEN, id));
        pair.post(&[pair
            .wr(Op::Write(pair.remote.at(0)), pair.local.sge(0, LEN))
            .id(id)])?;
    }
    let mut completions: Vec<_> = pairs.iter().map(|_| next_completion(&cq)).collect();
    completions.sort_by_key(|wc| wc.id);
    for ((id, pair), wc) in (0..).zip(&pairs).zip(completions) {
        assert_eq!(
            (wc.id, wc.status, wc.qp_num),
            (id, Status::SUCCESS, pair.requester.number())
        );
        assert_same_bytes(&pair.remote.to_vec(), &pattern::bytes(LEN, id));
    }
    Ok(())
}
