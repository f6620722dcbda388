// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Posting: signalling, fences, wrapping, and the requests that a post refuses.

use super::prelude::*;

tests! {
    selective_signalling: RELIABLE,
    signal_all: EVERY,
    unsignalled_error_completes: RELIABLE,
    fence_waits_for_read: RELIABLE,
    read_sees_earlier_write: RELIABLE,
    ring_wrap: EVERY,
    psn_wrap: CONNECTED,
    full_send_queue: RELIABLE,
    full_receive_queue: RELIABLE,
    too_many_sges: RELIABLE,
    too_much_inline: RELIABLE,
    send_before_rts: EVERY,
    receive_in_reset: OWN_QUEUE,
    receive_in_init: OWN_QUEUE,
    poll_in_batches,
    many_qps_on_one_cq: RELIABLE,
}

/// A signalled request frees the slots of the unsignalled ones before it.
fn selective_signalling(rig: &Rig) -> Result {
    let link = rig.link()?;
    let depth = link.requester.cap().max_send_wr as usize;
    for round in 0..5 {
        let source = pattern::bytes(depth * 8, round);
        link.local.write(0, &source);
        let write = |slot| {
            link.wr(
                Op::Write(link.remote.at(slot * 8)),
                link.local.sge(slot * 8, 8),
            )
        };
        let mut requests: Vec<_> = (1..depth)
            .map(|slot| write(slot).id(99).unsignalled())
            .collect();
        requests.push(write(0).id(round));
        link.post(&requests)?;
        succeed(&link.send_cq, round);
        same_bytes(&link.remote.read(0, source.len()), &source);
    }
    expect_quiet(&link.send_cq);
    Ok(())
}

fn signal_all(rig: &Rig) -> Result {
    let link = rig.link_with(Setup {
        signal_all: true,
        ..Setup::default()
    })?;
    for id in 0..3 {
        link.receive(id)?;
        link.post(&[link.send_wr(id, 8).unsignalled()])?;
        succeed(&link.send_cq, id);
    }
    Ok(())
}

fn unsignalled_error_completes(rig: &Rig) -> Result {
    let link = rig.link()?;
    let write = |id, at| {
        link.wr(Op::Write(at), link.local.sge(0, 8))
            .id(id)
            .unsignalled()
    };
    let beyond = link.remote.at(link.remote.size());
    link.post(&[
        write(1, link.remote.at(0)),
        write(2, beyond),
        write(3, link.remote.at(0)),
    ])?;
    expect(&link.send_cq, 2, Status::REM_ACCESS_ERR);
    expect(&link.send_cq, 3, Status::WR_FLUSH_ERR);
    Ok(())
}

/// The fenced write forwards the last bytes that the read brings, and overwrites their source.
fn fence_waits_for_read(rig: &Rig) -> Result {
    const LEN: usize = 512 << 10;
    let link = rig.link_with(Setup {
        bytes: LEN + 16,
        ..Setup::default()
    })?;
    for round in 0..4 {
        let original = pattern::bytes(LEN, round);
        link.remote.write(0, &original);
        link.post(&[
            link.wr(Op::Read(link.remote.at(0)), link.local.sge(0, LEN))
                .unsignalled(),
            link.wr(
                Op::Write(link.remote.at(LEN - 8)),
                link.local.sge(LEN - 16, 16),
            )
            .with(SendFlags::FENCE),
        ])?;
        succeed(&link.send_cq, 0);
        same_bytes(&link.local.read(0, LEN), &original);
        same_bytes(&link.remote.read(LEN - 8, 16), &original[LEN - 16..]);
    }
    Ok(())
}

fn read_sees_earlier_write(rig: &Rig) -> Result {
    const LEN: usize = 16_000;
    let link = rig.link()?;
    let source = rig.region(LEN, FULL)?;
    let at = link.remote.at(0);
    link.post(&[
        link.wr(Op::Write(at), source.sge(0, LEN)).unsignalled(),
        link.wr(Op::Read(at), link.local.sge(0, LEN)),
    ])?;
    succeed(&link.send_cq, 0);
    same_bytes(&link.local.read(0, LEN), &source.to_vec());
    Ok(())
}

/// Batches of three never line up with the end of a small ring.
fn ring_wrap(rig: &Rig) -> Result {
    let cq = || rig.context.create_cq(3).map(Some);
    let link = rig.link_with(Setup {
        depth: 3,
        send_cq: cq()?,
        recv_cq: cq()?,
        ..Setup::default()
    })?;
    for round in 0..100 {
        let source = pattern::bytes(3 * 16, round);
        link.local.write(0, &source);
        let ids = 3 * round..3 * round + 3;
        for (id, offset) in ids.clone().zip([0, 16, 32]) {
            link.receive_into(id, &[link.remote.sge(offset, 16)])?;
            link.post(&[link.wr(Op::Send, link.local.sge(offset, 16)).id(id)])?;
        }
        for id in ids {
            succeed(&link.send_cq, id);
            succeed(&link.recv_cq, id);
        }
        same_bytes(&link.remote.read(0, source.len()), &source);
    }
    Ok(())
}

/// The PSN wraps before, inside and after a message of five packets.
fn psn_wrap(rig: &Rig) -> Result {
    let mut link = rig.unconnected(Setup::default())?;
    for &verb in link.verbs() {
        for before_wrap in [1, 3, 5] {
            link.attr.sq_psn = (1 << 24) - before_wrap;
            link.attr.rq_psn = link.attr.sq_psn;
            link.reconnect()?;
            link.check(verb, 5000);
            link.check(verb, 5000);
        }
    }
    Ok(())
}

/// With no receive posted, nothing leaves the send queue.
fn full_send_queue(rig: &Rig) -> Result {
    let link = rig.link()?;
    let depth = u64::from(link.requester.cap().max_send_wr);
    let requests: Vec<_> = (0..=depth).map(|id| link.send_wr(id, 8)).collect();
    assert_eq!(
        refused(link.post(&requests), ENOMEM).bad_request,
        Some(depth as usize)
    );
    for id in 0..depth {
        link.receive(id)?;
        succeed(&link.send_cq, id);
        succeed(&link.recv_cq, id);
    }
    link.check_alive();
    Ok(())
}

fn full_receive_queue(rig: &Rig) -> Result {
    let link = rig.link()?;
    let depth = match &link.srq {
        Some(srq) => srq.query()?.max_wr,
        None => link.responder.cap().max_recv_wr,
    };
    let requests: Vec<_> = (0..=depth)
        .map(|id| RecvWr::new(id.into(), link.remote.sge(0, 8)))
        .collect();
    assert_eq!(
        refused(link.post_receives(&requests), ENOMEM).bad_request,
        Some(depth as usize)
    );
    for id in 0..depth {
        link.send(8);
        succeed(&link.recv_cq, id.into());
    }
    link.check_alive();
    Ok(())
}

/// Expects a list to be accepted up to `bad`, and no further.
fn check_cut_short(link: &Link, bad: Data<'_>) -> Result {
    let good = |id| {
        link.wr(Op::Write(link.remote.at(0)), link.local.sge(0, 8))
            .id(id)
    };
    let error = refused(
        link.post(&[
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
    succeed(&link.send_cq, 1);
    link.check_alive();
    Ok(())
}

fn too_many_sges(rig: &Rig) -> Result {
    let link = rig.link()?;
    let list = |most: u32| vec![link.local.sge(0, 1); most as usize + 1];
    let most = match &link.srq {
        Some(srq) => srq.query()?.max_sge,
        None => link.responder.cap().max_recv_sge,
    };
    assert_eq!(
        refused(link.receive_into(1, &list(most)), EINVAL).bad_request,
        Some(0)
    );
    check_cut_short(&link, list(link.requester.cap().max_send_sge).into())
}

fn too_much_inline(rig: &Rig) -> Result {
    let link = rig.link_with(Setup {
        inline: 32,
        sges: 2,
        ..Setup::default()
    })?;
    let most = vec![0; link.requester.cap().max_inline_data as usize];
    check_cut_short(&link, Data::Inline(vec![&most, &[0]]))
}

fn send_before_rts(rig: &Rig) -> Result {
    let link = rig.unconnected(Setup::default())?;
    for state in [State::RESET, State::INIT, State::RTR] {
        link.requester.bring_up(link.requester_attr(), state)?;
        assert_eq!(
            refused(link.post(&[link.send_wr(1, 8)]), EINVAL).bad_request,
            Some(0)
        );
        link.requester.set_state(State::RESET)?;
    }
    link.connect()?;
    link.check_alive();
    Ok(())
}

fn receive_in_reset(rig: &Rig) -> Result {
    let link = rig.unconnected(Setup::default())?;
    assert_eq!(refused(link.receive(1), EINVAL).bad_request, Some(0));
    link.connect()?;
    link.check_alive();
    Ok(())
}

fn receive_in_init(rig: &Rig) -> Result {
    let link = rig.unconnected(Setup::default())?;
    link.connect_up_to(State::RTS, State::INIT)?;
    link.receive(1)?;
    link.responder.modify(
        link.responder_attr().to(State::RTR),
        Mask::required(rig.kind, State::RTR),
    )?;
    link.send(8);
    succeed(&link.recv_cq, 1);
    Ok(())
}

fn poll_in_batches(rig: &Rig) -> Result {
    let link = rig.link()?;
    for id in 0..10 {
        link.receive(id)?;
        link.send(8);
    }
    assert_eq!(link.recv_cq.poll_many(0)?, []);
    let mut ids = Vec::new();
    while ids.len() < 10 {
        let batch = eventually("completions", || {
            Some(link.recv_cq.poll_many(4).unwrap()).filter(|batch| !batch.is_empty())
        });
        ids.extend(batch.iter().map(|wc| wc.id));
    }
    assert_eq!(ids, Vec::from_iter(0..10));
    Ok(())
}

fn many_qps_on_one_cq(rig: &Rig) -> Result {
    const LEN: usize = 20_000;
    let cq = rig.context.create_cq(64)?;
    let setup = Setup {
        bytes: LEN,
        send_cq: Some(cq.clone()),
        ..Setup::default()
    };
    let links = (0..8)
        .map(|_| rig.link_with(setup.clone()))
        .collect::<Result<Vec<_>>>()?;
    for (id, link) in (0..).zip(&links) {
        link.local.write(0, &pattern::bytes(LEN, id));
        link.post(&[link
            .wr(Op::Write(link.remote.at(0)), link.local.sge(0, LEN))
            .id(id)])?;
    }
    let mut completions: Vec<_> = links.iter().map(|_| next(&cq)).collect();
    completions.sort_by_key(|wc| wc.id);
    for ((id, link), wc) in (0..).zip(&links).zip(completions) {
        assert_eq!(
            (wc.id, wc.status, wc.qp_num),
            (id, Status::SUCCESS, link.requester.number())
        );
        same_bytes(&link.remote.to_vec(), &pattern::bytes(LEN, id));
    }
    Ok(())
}
