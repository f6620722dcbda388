// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A reliable request waits for its responder for as long as it was told to, and no longer.

use super::prelude::*;

tests! {
    rnr_waits_for_a_receive: RELIABLE,
    rnr_exhausted: RELIABLE,
    resent_until_responder_is_ready: RELIABLE,
    exhausted_by_dead_responder: RELIABLE,
    exhausted_by_unknown_qp: RELIABLE,
    exhausted_by_wrong_psn: RELIABLE,
}

/// About 4 ms, and two more tries.
pub fn impatient(attr: &mut QpAttr) {
    attr.timeout = 10;
    attr.retry_cnt = 2;
}

fn rnr_waits_for_a_receive(rig: &Rig) -> Result {
    let link = rig.link()?;
    for (id, op) in [(1, Op::Send), (2, Op::WriteImm(link.remote.at(0), 7))] {
        let source = pattern::bytes(5000, id);
        link.local.write(0, &source);
        link.post(&[
            link.wr(op, link.local.sge(0, 5000)).id(id),
            link.wr(Op::Read(link.remote.at(0)), link.local.sge(5000, 5000)),
        ])?;
        expect_quiet(&link.send_cq);
        link.receive(id)?;
        succeed(&link.send_cq, id);
        succeed(&link.send_cq, 0);
        assert_eq!(succeed(&link.recv_cq, id).byte_len, 5000);
        same_bytes(&link.local.read(5000, 5000), &source);
    }
    link.check_alive();
    Ok(())
}

fn rnr_exhausted(rig: &Rig) -> Result {
    for retries in [0, 3, 6] {
        let link = rig.tuned(Setup::default(), |attr| attr.rnr_retry = retries)?;
        link.post(&[link.send_wr(1, 8), link.send_wr(2, 8)])?;
        expect(&link.send_cq, 1, Status::RNR_RETRY_EXC_ERR);
        expect(&link.send_cq, 2, Status::WR_FLUSH_ERR);
        link.expect_states(State::ERR, State::RTS);
    }
    Ok(())
}

fn resent_until_responder_is_ready(rig: &Rig) -> Result {
    let link = rig.unconnected(Setup::default())?;
    link.connect_up_to(State::RTS, State::RESET)?;
    let source = rig.region(5000, FULL)?;
    link.post(&[link.wr(Op::Write(link.remote.at(0)), source.sge(0, 5000))])?;
    expect_quiet(&link.send_cq);
    link.responder.bring_up(link.responder_attr(), State::RTS)?;
    succeed(&link.send_cq, 0);
    same_bytes(&link.remote.read(0, 5000), &source.to_vec());
    Ok(())
}

/// Expects a write to run out of retries, having changed nothing.
fn check_exhausted(rig: &Rig, link: &Link) -> Result {
    let source = rig.region(8, FULL)?;
    let write = |id| {
        link.wr(Op::Write(link.remote.at(0)), source.sge(0, 8))
            .id(id)
    };
    link.post(&[write(1), write(2)])?;
    expect(&link.send_cq, 1, Status::RETRY_EXC_ERR);
    expect(&link.send_cq, 2, Status::WR_FLUSH_ERR);
    assert_eq!(link.requester.state()?, State::ERR);
    same_bytes(&link.remote.read(0, 8), &[0; 8]);
    Ok(())
}

fn exhausted_by_dead_responder(rig: &Rig) -> Result {
    for state in [State::ERR, State::RESET] {
        let link = rig.tuned(Setup::default(), impatient)?;
        link.responder.set_state(state)?;
        check_exhausted(rig, &link)?;
    }
    Ok(())
}

fn exhausted_by_unknown_qp(rig: &Rig) -> Result {
    let mut link = rig.tuned(Setup::default(), impatient)?;
    link.responder = rig.unconnected(Setup::default())?.responder;
    check_exhausted(rig, &link)
}

fn exhausted_by_wrong_psn(rig: &Rig) -> Result {
    let link = rig.tuned(Setup::default(), |attr| {
        impatient(attr);
        attr.sq_psn = 1000;
    })?;
    check_exhausted(rig, &link)
}
