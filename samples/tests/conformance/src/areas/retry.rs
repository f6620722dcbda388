// SPDX-License-Identifier: GPL-2.0 OR MIT

//! RNR and transport retries last as long as the QP's attributes say, and no longer.

use super::prelude::*;

tests! {
    rnr_waits_for_a_receive: RELIABLE,
    rnr_exhausted: RELIABLE,
    resent_until_responder_is_ready: RELIABLE,
    exhausted_by_dead_responder: RELIABLE,
    exhausted_by_unknown_qp: RELIABLE,
    exhausted_by_wrong_psn: RELIABLE,
}

/// An ACK timeout of about 4 ms, and two retries.
pub fn short_retries(attr: &mut QpAttr) {
    attr.timeout = 10;
    attr.retry_cnt = 2;
}

fn rnr_waits_for_a_receive(dev: &Device) -> Result {
    let pair = dev.pair()?;
    for (id, op) in [(1, Op::Send), (2, Op::WriteImm(pair.remote.at(0), 7))] {
        let source = pattern::bytes(5000, id);
        pair.local.write(0, &source);
        pair.post(&[
            pair.wr(op, pair.local.sge(0, 5000)).id(id),
            pair.wr(Op::Read(pair.remote.at(0)), pair.local.sge(5000, 5000)),
        ])?;
        expect_no_completion(&pair.send_cq);
        pair.receive(id)?;
        expect_success(&pair.send_cq, id);
        expect_success(&pair.send_cq, 0);
        assert_eq!(expect_success(&pair.recv_cq, id).byte_len, 5000);
        assert_same_bytes(&pair.local.read(5000, 5000), &source);
    }
    pair.check_traffic();
    Ok(())
}

fn rnr_exhausted(dev: &Device) -> Result {
    for retries in [0, 3, 6] {
        let pair = dev.pair_with_attr(Setup::default(), |attr| attr.rnr_retry = retries)?;
        pair.post(&[pair.send_wr(1, 8), pair.send_wr(2, 8)])?;
        expect(&pair.send_cq, 1, Status::RNR_RETRY_EXC_ERR);
        expect(&pair.send_cq, 2, Status::WR_FLUSH_ERR);
        pair.expect_states(State::ERR, State::RTS);
    }
    Ok(())
}

fn resent_until_responder_is_ready(dev: &Device) -> Result {
    let pair = dev.unconnected_pair(Setup::default())?;
    pair.connect_up_to(State::RTS, State::RESET)?;
    let source = dev.region(5000, FULL_ACCESS)?;
    pair.post(&[pair.wr(Op::Write(pair.remote.at(0)), source.sge(0, 5000))])?;
    expect_no_completion(&pair.send_cq);
    pair.responder.bring_up(pair.responder_attr(), State::RTS)?;
    expect_success(&pair.send_cq, 0);
    assert_same_bytes(&pair.remote.read(0, 5000), &source.to_vec());
    Ok(())
}

/// Expects a write to run out of retries, having changed nothing.
fn check_exhausted(dev: &Device, pair: &QpPair) -> Result {
    let source = dev.region(8, FULL_ACCESS)?;
    let write = |id| {
        pair.wr(Op::Write(pair.remote.at(0)), source.sge(0, 8))
            .id(id)
    };
    pair.post(&[write(1), write(2)])?;
    expect(&pair.send_cq, 1, Status::RETRY_EXC_ERR);
    expect(&pair.send_cq, 2, Status::WR_FLUSH_ERR);
    assert_eq!(pair.requester.state()?, State::ERR);
    assert_same_bytes(&pair.remote.read(0, 8), &[0; 8]);
    Ok(())
}

fn exhausted_by_dead_responder(dev: &Device) -> Result {
    for state in [State::ERR, State::RESET] {
        let pair = dev.pair_with_attr(Setup::default(), short_retries)?;
        pair.responder.set_state(state)?;
        check_exhausted(dev, &pair)?;
    }
    Ok(())
}

fn exhausted_by_unknown_qp(dev: &Device) -> Result {
    let mut pair = dev.pair_with_attr(Setup::default(), short_retries)?;
    pair.responder = dev.unconnected_pair(Setup::default())?.responder;
    check_exhausted(dev, &pair)
}

fn exhausted_by_wrong_psn(dev: &Device) -> Result {
    let pair = dev.pair_with_attr(Setup::default(), |attr| {
        short_retries(attr);
        attr.sq_psn = 1000;
    })?;
    check_exhausted(dev, &pair)
}
