// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Draining a send queue in SQD.

use super::prelude::*;

tests! {
    holds_new_sends: EVERY,
    event_only_if_asked: EVERY,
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

/// A link whose requester has drained, and has said so.
fn drained(rig: &Rig) -> Result<Link> {
    let link = rig.link()?;
    link.check_alive();
    drain(&link.requester, true)?;
    rig.expect_events(&[(EventType::SQ_DRAINED, link.requester.element())]);
    Ok(link)
}

fn holds_new_sends(rig: &Rig) -> Result {
    let link = drained(rig)?;
    link.receive(1)?;
    link.post(&[link.send_wr(1, 8)])?;
    expect_quiet(&link.recv_cq);
    link.requester.set_state(State::RTS)?;
    succeed(&link.send_cq, 1);
    succeed(&link.recv_cq, 1);
    link.check_alive();
    Ok(())
}

fn event_only_if_asked(rig: &Rig) -> Result {
    let link = drained(rig)?;
    link.requester.set_state(State::RTS)?;
    link.requester.set_state(State::SQD)?;
    link.requester.set_state(State::RTS)?;
    drain(&link.requester, false)?;
    rig.expect_events(&[]);
    Ok(())
}

/// The write has landed, but its acknowledgement goes astray until the responder is reconnected.
fn waits_for_a_started_send(rig: &Rig) -> Result {
    let link = rig.unconnected(Setup::default())?;
    link.connect_up_to(State::RTS, State::RESET)?;
    link.responder.bring_up(
        QpAttr {
            dest_qp_num: link.responder.number(),
            ..link.attr
        },
        State::RTS,
    )?;
    link.local.write(0, &[1]);
    link.post(&[link
        .wr(Op::Write(link.remote.at(0)), link.local.sge(0, 8))
        .id(1)])?;
    eventually("the write", || (link.remote.watch(0) == 1).then_some(()));
    drain(&link.requester, true)?;
    rig.expect_events(&[]);
    assert_eq!(link.requester.query()?.sq_draining, 1);

    link.responder.set_state(State::RESET)?;
    link.responder.bring_up(link.responder_attr(), State::RTS)?;
    rig.expect_events(&[(EventType::SQ_DRAINED, link.requester.element())]);
    succeed(&link.send_cq, 1);
    let attr = link.requester.query()?;
    assert_eq!((attr.state, attr.sq_draining), (State::SQD, 0));
    Ok(())
}

fn still_receives(rig: &Rig) -> Result {
    let link = rig.link()?;
    drain(&link.responder, false)?;
    link.check_alive();
    Ok(())
}

fn attributes_change_when_drained(rig: &Rig) -> Result {
    let link = drained(rig)?;
    let attr = QpAttr {
        rnr_retry: 0,
        timeout: 20,
        ..link.attr
    };
    link.requester.modify(
        attr.to(State::SQD),
        Mask::STATE | Mask::RNR_RETRY | Mask::TIMEOUT | Mask::AV,
    )?;
    link.requester.set_state(State::RTS)?;
    assert_eq!(link.requester.query()?.timeout, 20);
    link.check_alive();
    link.perform(Op::Send, vec![], Status::RNR_RETRY_EXC_ERR);
    Ok(())
}

fn error_flushes_held_sends(rig: &Rig) -> Result {
    let link = drained(rig)?;
    link.post(&[link.send_wr(1, 8)])?;
    link.requester.set_state(State::ERR)?;
    expect(&link.send_cq, 1, Status::WR_FLUSH_ERR);
    Ok(())
}
