// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Draining a send queue in SQD.

use super::prelude::*;

tests! {
    holds_new_sends: ALL_TYPES,
    event_only_if_asked: ALL_TYPES,
    waits_for_a_started_send: RELIABLE,
    still_receives: CONNECTED,
    attributes_change_when_drained,
    error_flushes_held_sends: RELIABLE,
}

fn drain(qp: &Qp, notify: bool) -> Result {
    let attr = QpAttr {
        en_sqd_async_notify: notify.into(),
        ..QpAttr::default()
    };
    Ok(qp.modify(attr.to(State::SQD), Mask::STATE | Mask::EN_SQD_ASYNC_NOTIFY)?)
}

/// A QP pair whose requester is in SQD and has raised SQ_DRAINED.
fn drained(dev: &Device) -> Result<QpPair> {
    let pair = dev.pair()?;
    pair.check_traffic();
    drain(&pair.requester, true)?;
    dev.expect_events(&[(EventType::SQ_DRAINED, pair.requester.element())]);
    Ok(pair)
}

fn holds_new_sends(dev: &Device) -> Result {
    let pair = drained(dev)?;
    pair.receive(1)?;
    pair.post(&[pair.send_wr(1, 8)])?;
    expect_no_completion(&pair.recv_cq);
    pair.requester.set_state(State::RTS)?;
    expect_success(&pair.send_cq, 1);
    expect_success(&pair.recv_cq, 1);
    pair.check_traffic();
    Ok(())
}

fn event_only_if_asked(dev: &Device) -> Result {
    let pair = drained(dev)?;
    pair.requester.set_state(State::RTS)?;
    pair.requester.set_state(State::SQD)?;
    pair.requester.set_state(State::RTS)?;
    drain(&pair.requester, false)?;
    dev.expect_events(&[]);
    Ok(())
}

/// The write has been executed, but its ACK goes to the wrong QP until the responder reconnects.
fn waits_for_a_started_send(dev: &Device) -> Result {
    let pair = dev.unconnected_pair(Setup::default())?;
    pair.connect_up_to(State::RTS, State::RESET)?;
    pair.responder.bring_up(
        QpAttr {
            dest_qp_num: pair.responder.number(),
            ..pair.attr
        },
        State::RTS,
    )?;
    pair.local.write(0, &[1]);
    pair.post(&[pair
        .wr(Op::Write(pair.remote.at(0)), pair.local.sge(0, 8))
        .id(1)])?;
    wait_for("the write", || (pair.remote.watch(0) == 1).then_some(()));
    drain(&pair.requester, true)?;
    dev.expect_events(&[]);
    assert_eq!(pair.requester.query()?.sq_draining, 1);

    pair.responder.set_state(State::RESET)?;
    pair.responder.bring_up(pair.responder_attr(), State::RTS)?;
    dev.expect_events(&[(EventType::SQ_DRAINED, pair.requester.element())]);
    expect_success(&pair.send_cq, 1);
    let attr = pair.requester.query()?;
    assert_eq!((attr.state, attr.sq_draining), (State::SQD, 0));
    Ok(())
}

fn still_receives(dev: &Device) -> Result {
    let pair = dev.pair()?;
    drain(&pair.responder, false)?;
    pair.check_traffic();
    Ok(())
}

fn attributes_change_when_drained(dev: &Device) -> Result {
    let pair = drained(dev)?;
    let attr = QpAttr {
        rnr_retry: 0,
        timeout: 20,
        ..pair.attr
    };
    pair.requester.modify(
        attr.to(State::SQD),
        Mask::STATE | Mask::RNR_RETRY | Mask::TIMEOUT | Mask::AV,
    )?;
    pair.requester.set_state(State::RTS)?;
    assert_eq!(pair.requester.query()?.timeout, 20);
    pair.check_traffic();
    pair.post_and_expect(Op::Send, vec![], Status::RNR_RETRY_EXC_ERR);
    Ok(())
}

fn error_flushes_held_sends(dev: &Device) -> Result {
    let pair = drained(dev)?;
    pair.post(&[pair.send_wr(1, 8)])?;
    pair.requester.set_state(State::ERR)?;
    expect(&pair.send_cq, 1, Status::WR_FLUSH_ERR);
    Ok(())
}
