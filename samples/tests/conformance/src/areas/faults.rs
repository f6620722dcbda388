// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Statuses and events that need a corrupted ring or a misconfigured peer.

use super::{domains::with_allocator, prelude::*, srq::pair_on_srq};

tests! {
    bad_response,
    corrupt_request: RELIABLE,
    corrupt_receive_queue,
    corrupt_srq: RELIABLE,
}

/// A requester that is waiting for the ACK of a write gets another QP's read response.
fn bad_response(dev: &Device) -> Result {
    let (waiting, other) = (
        dev.unconnected_pair(Setup::default())?,
        dev.unconnected_pair(Setup::default())?,
    );
    waiting.requester.bring_up(
        QpAttr {
            timeout: 0,
            ..waiting.requester_attr()
        },
        State::RTS,
    )?;
    waiting
        .responder
        .bring_up(other.responder_attr(), State::RTS)?;
    other
        .responder
        .bring_up(waiting.responder_attr(), State::RTS)?;

    // The ACK goes to the other requester, which is still in RESET and drops it.
    waiting.local.write(0, &[1]);
    waiting.post(&[waiting
        .wr(Op::Write(waiting.remote.at(0)), waiting.local.sge(0, 8))
        .id(1)])?;
    wait_for("the write", || (waiting.remote.watch(0) == 1).then_some(()));
    other
        .requester
        .bring_up(other.requester_attr(), State::RTS)?;
    other.post(&[other.wr(Op::Read(other.remote.at(0)), other.local.sge(0, 8))])?;
    expect(&waiting.send_cq, 1, Status::BAD_RESP_ERR);
    Ok(())
}

/// The device with an allocator that exposes the rings. Only Ferro is known to survive this.
fn with_exposed_rings(dev: &Device) -> Result<(Device, Allocator)> {
    dev.require_ferro()?;
    with_allocator(dev)
}

fn corrupt(buffers: &[Memory]) {
    assert!(!buffers.is_empty(), "the allocator was not used");
    for buffer in buffers {
        buffer.write(0, &vec![0x7f; buffer.size()]);
    }
}

/// The bytes after a WQE's `wr_id` are corrupted while it waits in SQD.
fn corrupt_request(dev: &Device) -> Result {
    const ID: u64 = 0x1bad_c0de_1bad_c0de;
    let (exposed, allocator) = with_exposed_rings(dev)?;
    let pair = exposed.pair()?;
    pair.requester.set_state(State::SQD)?;
    pair.post(&[pair.send_wr(ID, 8)])?;
    for buffer in allocator.buffers() {
        if let Some(offset) = (0..buffer.size() - 16)
            .step_by(8)
            .find(|&offset| buffer.read_u64(offset) == ID)
        {
            buffer.write(offset + 8, &[0x7f; 8]);
        }
    }
    pair.requester.set_state(State::RTS)?;
    expect(&pair.send_cq, ID, Status::LOC_QP_OP_ERR);
    dev.pair()?.check_traffic();
    Ok(())
}

/// Expects a send to fail, with a NAK or by timing out.
fn expect_failed_send(pair: &QpPair) -> Result {
    pair.post(&[pair.send_wr(1, 8)])?;
    let status = next_completion(&pair.send_cq).status;
    assert!(
        [Status::REM_OP_ERR, Status::RETRY_EXC_ERR].contains(&status),
        "{status:?}"
    );
    Ok(())
}

fn corrupt_receive_queue(dev: &Device) -> Result {
    let (exposed, allocator) = with_exposed_rings(dev)?;
    let mut pair = dev.unconnected_pair(Setup::default())?;
    pair.responder = exposed
        .pd
        .create_qp(QpInit::new(dev.kind, &pair.recv_cq, 4))?;
    pair.connect()?;
    corrupt(&allocator.buffers());
    expect_failed_send(&pair)?;
    dev.expect_events(&[(EventType::QP_FATAL, pair.responder.element())]);
    assert_eq!(pair.responder.state()?, State::ERR);
    dev.pair()?.check_traffic();
    Ok(())
}

fn corrupt_srq(dev: &Device) -> Result {
    let (exposed, allocator) = with_exposed_rings(dev)?;
    let mut pair = dev.pair()?;
    let srq = match &pair.xrcd {
        Some(xrcd) => exposed.pd.create_xrc_srq(xrcd, &pair.recv_cq, 4, 1)?,
        None => exposed.pd.create_srq(4, 1)?,
    };
    match pair.xrcd {
        Some(_) => pair.to = Destination::Srq(srq.number()?),
        None => pair = pair_on_srq(dev, &srq)?,
    }
    corrupt(&allocator.buffers());
    expect_failed_send(&pair)?;

    // A target serves other SRQs too, so it need not fail with this one.
    let qp = pair.responder.element();
    let failed = [
        (EventType::QP_FATAL, qp),
        (EventType::QP_LAST_WQE_REACHED, qp),
    ];
    let (due, allowed) = failed.split_at(if pair.xrcd.is_some() { 0 } else { 2 });
    dev.expect_events_allowing(
        &[&[(EventType::SRQ_ERR, srq.element())], due].concat(),
        allowed,
    );
    dev.pair()?.check_traffic();
    Ok(())
}
