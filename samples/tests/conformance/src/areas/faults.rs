// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Statuses and events that need a broken ring or a confused peer.

use super::{domains::allocating, prelude::*, srq::joining};

tests! {
    bad_response,
    corrupt_request: RELIABLE,
    corrupt_receive_queue,
    corrupt_srq: RELIABLE,
}

/// A requester that waits for the acknowledgement of a write gets another one's read response.
fn bad_response(rig: &Rig) -> Result {
    let (victim, other) = (
        rig.unconnected(Setup::default())?,
        rig.unconnected(Setup::default())?,
    );
    victim.requester.bring_up(
        QpAttr {
            timeout: 0,
            ..victim.requester_attr()
        },
        State::RTS,
    )?;
    victim
        .responder
        .bring_up(other.responder_attr(), State::RTS)?;
    other
        .responder
        .bring_up(victim.responder_attr(), State::RTS)?;

    // The acknowledgement is lost on the other requester, which is still in RESET.
    victim.local.write(0, &[1]);
    victim.post(&[victim
        .wr(Op::Write(victim.remote.at(0)), victim.local.sge(0, 8))
        .id(1)])?;
    eventually("the write", || (victim.remote.watch(0) == 1).then_some(()));
    other
        .requester
        .bring_up(other.requester_attr(), State::RTS)?;
    other.post(&[other.wr(Op::Read(other.remote.at(0)), other.local.sge(0, 8))])?;
    expect(&victim.send_cq, 1, Status::BAD_RESP_ERR);
    Ok(())
}

/// The rig with an allocator, on a device that is known to survive what the tests do with it.
fn exposed(rig: &Rig) -> Result<(Rig, Allocator)> {
    rig.require_ferro()?;
    allocating(rig)
}

fn ruin(buffers: &[Memory]) {
    assert!(!buffers.is_empty(), "the allocator was not used");
    for buffer in buffers {
        buffer.write(0, &vec![0x7f; buffer.size()]);
    }
}

/// The bytes after a request's id are spoilt while it waits in SQD.
fn corrupt_request(rig: &Rig) -> Result {
    const ID: u64 = 0x1bad_c0de_1bad_c0de;
    let (exposed, allocator) = exposed(rig)?;
    let link = exposed.link()?;
    link.requester.set_state(State::SQD)?;
    link.post(&[link.send_wr(ID, 8)])?;
    for buffer in allocator.buffers() {
        if let Some(offset) = (0..buffer.size() - 16)
            .step_by(8)
            .find(|&offset| buffer.read_u64(offset) == ID)
        {
            buffer.write(offset + 8, &[0x7f; 8]);
        }
    }
    link.requester.set_state(State::RTS)?;
    expect(&link.send_cq, ID, Status::LOC_QP_OP_ERR);
    rig.link()?.check_alive();
    Ok(())
}

/// Expects a send to fail, by a refusal or by silence.
fn send_in_vain(link: &Link) -> Result {
    link.post(&[link.send_wr(1, 8)])?;
    let status = next(&link.send_cq).status;
    assert!(
        [Status::REM_OP_ERR, Status::RETRY_EXC_ERR].contains(&status),
        "{status:?}"
    );
    Ok(())
}

fn corrupt_receive_queue(rig: &Rig) -> Result {
    let (exposed, allocator) = exposed(rig)?;
    let mut link = rig.unconnected(Setup::default())?;
    link.responder = exposed
        .pd
        .create_qp(QpInit::new(rig.kind, &link.recv_cq, 4))?;
    link.connect()?;
    ruin(&allocator.buffers());
    send_in_vain(&link)?;
    rig.expect_events(&[(EventType::QP_FATAL, link.responder.element())]);
    assert_eq!(link.responder.state()?, State::ERR);
    rig.link()?.check_alive();
    Ok(())
}

fn corrupt_srq(rig: &Rig) -> Result {
    let (exposed, allocator) = exposed(rig)?;
    let mut link = rig.link()?;
    let srq = match &link.xrcd {
        Some(xrcd) => exposed.pd.create_xrc_srq(xrcd, &link.recv_cq, 4, 1)?,
        None => exposed.pd.create_srq(4, 1)?,
    };
    match link.xrcd {
        Some(_) => link.to = Destination::Srq(srq.number()?),
        None => link = joining(rig, &srq)?,
    }
    ruin(&allocator.buffers());
    send_in_vain(&link)?;

    // A target serves other SRQs too, so it need not fail with this one.
    let qp = link.responder.element();
    let failed = [
        (EventType::QP_FATAL, qp),
        (EventType::QP_LAST_WQE_REACHED, qp),
    ];
    let (due, allowed) = failed.split_at(if link.xrcd.is_some() { 0 } else { 2 });
    rig.expect_events_allowing(
        &[&[(EventType::SRQ_ERR, srq.element())], due].concat(),
        allowed,
    );
    rig.link()?.check_alive();
    Ok(())
}
