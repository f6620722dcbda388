// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Flushing in ERR, and reuse through RESET.

use super::prelude::*;

tests! {
    error_flushes_sends: RELIABLE,
    error_flushes_receives: WITH_RQ,
    late_sends_are_flushed: ALL_TYPES,
    late_receives_are_flushed: WITH_RQ,
    posts_racing_with_failure_complete: RELIABLE,
    error_from_init_and_rtr: WITH_RQ,
    reset_to_reset: ALL_TYPES,
    reuse_after_error: ALL_TYPES,
    reset_discards_work: RELIABLE,
    reset_spares_other_completions,
    destroy_under_traffic: RELIABLE,
    deregister_under_traffic: RELIABLE,
}

#[track_caller]
fn expect_flushed(cq: &Cq, qp: &Qp, ids: std::ops::Range<u64>) {
    for id in ids {
        assert_eq!(expect(cq, id, Status::WR_FLUSH_ERR).qp_num, qp.number());
    }
}

/// The sends wait in RNR retry. Unsignalled ones are flushed too.
fn error_flushes_sends(dev: &Device) -> Result {
    let pair = dev.pair()?;
    pair.post(&[
        pair.send_wr(0, 8),
        pair.send_wr(1, 8).unsignalled(),
        pair.send_wr(2, 8),
    ])?;
    pair.requester.set_state(State::ERR)?;
    expect_flushed(&pair.send_cq, &pair.requester, 0..3);
    expect_no_completion(&pair.send_cq);
    Ok(())
}

fn error_flushes_receives(dev: &Device) -> Result {
    let pair = dev.pair()?;
    (0..16).try_for_each(|id| pair.receive(id))?;
    pair.send(8);
    expect_success(&pair.recv_cq, 0);
    pair.responder.set_state(State::ERR)?;
    expect_flushed(&pair.recv_cq, &pair.responder, 1..16);
    expect_no_completion(&pair.recv_cq);
    Ok(())
}

/// More WRs than the SQ holds, so flushing must free their slots.
fn late_sends_are_flushed(dev: &Device) -> Result {
    let pair = dev.pair()?;
    pair.requester.set_state(State::ERR)?;
    for id in 0..40 {
        pair.post(&[pair.send_wr(id, 8).unsignalled()])?;
        expect_flushed(&pair.send_cq, &pair.requester, id..id + 1);
    }
    Ok(())
}

fn late_receives_are_flushed(dev: &Device) -> Result {
    let pair = dev.pair()?;
    pair.responder.set_state(State::ERR)?;
    for id in 0..40 {
        pair.receive(id)?;
        expect_flushed(&pair.recv_cq, &pair.responder, id..id + 1);
    }
    Ok(())
}

/// The device moves the QPs to ERR while the program keeps posting to both.
fn posts_racing_with_failure_complete(dev: &Device) -> Result {
    let pair = dev.pair()?;
    let receives = if pair.srq.is_some() { 0 } else { 12 };
    for _ in 0..20 {
        let beyond = pair.remote.at(pair.remote.size());
        pair.post(&[pair.wr(Op::Write(beyond), pair.local.sge(0, 8)).id(99)])?;
        (0..receives).try_for_each(|id| pair.receive(id))?;
        (0..12).try_for_each(|id| pair.post(&[pair.send_wr(id, 8)]))?;
        expect(&pair.send_cq, 99, Status::REM_ACCESS_ERR);
        expect_flushed(&pair.send_cq, &pair.requester, 0..12);
        expect_flushed(&pair.recv_cq, &pair.responder, 0..receives);
        pair.reconnect()?;
    }
    Ok(())
}

fn error_from_init_and_rtr(dev: &Device) -> Result {
    let pair = dev.unconnected_pair(Setup::default())?;
    for state in [State::INIT, State::RTR] {
        pair.responder.bring_up(pair.responder_attr(), state)?;
        pair.receive(0)?;
        pair.responder.set_state(State::ERR)?;
        pair.responder.set_state(State::ERR)?;
        expect_flushed(&pair.recv_cq, &pair.responder, 0..1);
        pair.responder.set_state(State::RESET)?;
    }
    Ok(())
}

fn reset_to_reset(dev: &Device) -> Result {
    let pair = dev.unconnected_pair(Setup::default())?;
    for _ in 0..2 {
        pair.reconnect()?;
        pair.check_traffic();
        pair.requester.set_state(State::RESET)?;
        pair.responder.set_state(State::RESET)?;
        pair.expect_states(State::RESET, State::RESET);
    }
    Ok(())
}

fn reuse_after_error(dev: &Device) -> Result {
    let mut pair = dev.pair()?;
    for round in 1..=5 {
        pair.check_traffic();
        pair.requester.set_state(State::ERR)?;
        pair.responder.set_state(State::ERR)?;
        pair.expect_states(State::ERR, State::ERR);
        (pair.attr.sq_psn, pair.attr.rq_psn) = (round * 4321, round * 4321);
        pair.reconnect()?;
    }
    pair.check_traffic();
    Ok(())
}

/// Neither an outstanding send nor a posted receive survives RESET.
fn reset_discards_work(dev: &Device) -> Result {
    let pair = dev.pair()?;
    pair.post(&[pair.send_wr(1, 8), pair.send_wr(2, 8)])?;
    pair.requester.set_state(State::RESET)?;
    if pair.srq.is_none() {
        pair.responder.set_state(State::RESET)?;
        pair.responder
            .bring_up(pair.responder_attr(), State::INIT)?;
        pair.receive(3)?;
    }
    pair.reconnect()?;
    pair.check_traffic();
    expect_no_completion(&pair.send_cq);
    Ok(())
}

/// RESET removes a QP's CQEs from a shared CQ, and only those.
fn reset_spares_other_completions(dev: &Device) -> Result {
    let cq = dev.context.create_cq(16)?;
    let setup = Setup {
        recv_cq: Some(cq.clone()),
        ..Setup::default()
    };
    let pairs = [dev.pair_with(setup.clone())?, dev.pair_with(setup)?];
    for (id, pair) in (0..6).zip(pairs.iter().cycle()) {
        pair.receive(id)?;
        pair.send(8);
    }
    pairs[0].reconnect()?;
    for id in [1, 3, 5] {
        expect_success(&cq, id);
    }
    pairs.iter().for_each(QpPair::check_traffic);
    Ok(())
}

const WRITE_BYTES: usize = 256 << 10;

/// A QP pair with sixteen long writes outstanding.
fn busy_pair(dev: &Device) -> Result<QpPair> {
    let pair = dev.pair_with(Setup {
        bytes: WRITE_BYTES,
        ..Setup::default()
    })?;
    pair.local.write(0, &vec![0xff; WRITE_BYTES]);
    let write = |id| {
        pair.wr(Op::Write(pair.remote.at(0)), pair.local.sge(0, WRITE_BYTES))
            .id(id)
    };
    pair.post(&Vec::from_iter((0..16).map(write)))?;
    Ok(pair)
}

/// Expects the device to have stopped writing to `memory`.
#[track_caller]
fn expect_untouched(memory: &Memory) {
    memory.write(0, &vec![0; WRITE_BYTES]);
    std::thread::sleep(QUIET_TIME);
    assert_same_bytes(&memory.to_vec(), &vec![0; WRITE_BYTES]);
}

fn destroy_under_traffic(dev: &Device) -> Result {
    for _ in 0..3 {
        let QpPair {
            responder,
            remote,
            requester: _requester,
            local: _local,
            ..
        } = busy_pair(dev)?;
        drop(responder);
        expect_untouched(&remote);
        drop(busy_pair(dev)?);
    }
    dev.pair()?.check_traffic();
    Ok(())
}

fn deregister_under_traffic(dev: &Device) -> Result {
    for _ in 0..3 {
        let pair = busy_pair(dev)?;
        let memory = Memory::clone(&pair.remote);
        drop(pair.remote);
        expect_untouched(&memory);
        let statuses = (0..16).map(|_| next_completion(&pair.send_cq).status);
        let failed: Vec<_> = statuses
            .skip_while(|&status| status == Status::SUCCESS)
            .collect();
        if let [first, rest @ ..] = &failed[..] {
            assert_eq!(*first, Status::REM_ACCESS_ERR);
            assert!(
                rest.iter().all(|&status| status == Status::WR_FLUSH_ERR),
                "{rest:?}"
            );
        }
    }
    Ok(())
}
