// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Asynchronous events of QPs, CQs and SRQs: what raises them, who gets them, and their lifetime.

use super::{cq::overrun_pair, prelude::*, srq::with_srq};
use std::{sync::mpsc, thread};

tests! {
    none_in_normal_use: ALL_TYPES,
    access_error: RELIABLE,
    request_error: RELIABLE,
    communication_established: CONNECTED,
    last_wqe_after_modify: WITH_RQ,
    last_wqe_after_failure,
    only_to_the_owner,
    destroy_qp_waits: RELIABLE,
    destroy_srq_waits: RELIABLE,
    destroy_cq_waits,
    none_for_a_successor: RELIABLE,
    no_completion_for_a_successor: RELIABLE,
}

/// Fails the connection with a write past the end of the remote MR.
#[track_caller]
pub fn violate_access(pair: &QpPair) {
    let beyond = pair.remote.at(pair.remote.size());
    pair.post_and_expect(
        Op::Write(beyond),
        pair.local.sge(0, 8),
        Status::REM_ACCESS_ERR,
    );
}

fn none_in_normal_use(dev: &Device) -> Result {
    let pair = dev.pair()?;
    pair.check_traffic();
    pair.requester.set_state(State::ERR)?;
    pair.responder.set_state(State::ERR)?;
    pair.reconnect()?;
    dev.expect_events(&[]);
    Ok(())
}

fn access_error(dev: &Device) -> Result {
    let (pair, _unrelated) = (dev.pair()?, dev.pair()?);
    for _ in 0..2 {
        violate_access(&pair);
        dev.expect_events(&[(EventType::QP_ACCESS_ERR, pair.responder.element())]);
        pair.reconnect()?;
    }
    Ok(())
}

fn request_error(dev: &Device) -> Result {
    let pair = dev.pair_with_attr(Setup::default(), |attr| attr.access = Access::empty())?;
    pair.post_and_expect(
        Op::Read(pair.remote.at(0)),
        pair.local.sge(0, 8),
        Status::REM_INV_REQ_ERR,
    );
    dev.expect_events(&[(EventType::QP_REQ_ERR, pair.responder.element())]);
    Ok(())
}

/// The first packet in RTR raises COMM_EST, once after each RESET.
fn communication_established(dev: &Device) -> Result {
    let pair = dev.unconnected_pair(Setup::default())?;
    for _ in 0..2 {
        pair.connect_up_to(State::RTS, State::RTR)?;
        dev.expect_events(&[]);
        pair.check_traffic();
        dev.expect_events(&[(EventType::COMM_EST, pair.responder.element())]);
        pair.requester.set_state(State::RESET)?;
        pair.responder.set_state(State::RESET)?;
    }
    Ok(())
}

fn last_wqe_after_modify(dev: &Device) -> Result {
    let (pair, _) = with_srq(dev)?;
    pair.responder.set_state(State::ERR)?;
    pair.responder.set_state(State::ERR)?;
    dev.expect_events(&[(EventType::QP_LAST_WQE_REACHED, pair.responder.element())]);
    Ok(())
}

fn last_wqe_after_failure(dev: &Device) -> Result {
    let (pair, _) = with_srq(dev)?;
    violate_access(&pair);
    let qp = pair.responder.element();
    dev.expect_events(&[
        (EventType::QP_ACCESS_ERR, qp),
        (EventType::QP_LAST_WQE_REACHED, qp),
    ]);
    Ok(())
}

fn only_to_the_owner(dev: &Device) -> Result {
    let other = Device::open(&dev.context.name(), dev.kind)?;
    let (pair, _theirs) = (dev.pair()?, other.pair()?);
    violate_access(&pair);
    dev.expect_events(&[(EventType::QP_ACCESS_ERR, pair.responder.element())]);
    other.expect_events(&[]);
    Ok(())
}

/// Fetches an event of `kind`, and expects dropping `owner` to last until it is acknowledged.
fn check_destroy_waits<T>(dev: &Device, kind: EventType, owner: T) -> Result {
    let event = loop {
        let event = dev.context.next_event(deadline())?.ok_or("no event came")?;
        if event.kind() == kind {
            break event;
        }
    };
    let (destroyed, destroyed_rx) = mpsc::channel();
    let holder = thread::spawn(move || {
        let too_soon = destroyed_rx.recv_timeout(4 * QUIET_TIME).is_ok();
        if too_soon {
            // Acknowledging it would touch the destroyed object.
            std::mem::forget(event);
        }
        too_soon
    });
    drop(owner);
    let _ = destroyed.send(());
    assert!(
        !holder.join().unwrap(),
        "destroyed with an event unacknowledged"
    );
    Ok(())
}

fn destroy_qp_waits(dev: &Device) -> Result {
    let pair = dev.pair()?;
    violate_access(&pair);
    check_destroy_waits(dev, EventType::QP_ACCESS_ERR, pair.responder)
}

/// A QP pair whose SRQ has just fallen below its limit.
fn below_limit(dev: &Device) -> Result<QpPair> {
    let (pair, srq) = with_srq(dev)?;
    (0..2).try_for_each(|id| pair.receive(id))?;
    srq.arm(2)?;
    pair.send(8);
    Ok(pair)
}

fn destroy_srq_waits(dev: &Device) -> Result {
    check_destroy_waits(dev, EventType::SRQ_LIMIT_REACHED, below_limit(dev)?)
}

fn destroy_cq_waits(dev: &Device) -> Result {
    check_destroy_waits(dev, EventType::CQ_ERR, overrun_pair(dev)?)
}

/// Objects are destroyed with events in flight, and new objects reuse their numbers.
fn none_for_a_successor(dev: &Device) -> Result {
    for _ in 0..15 {
        violate_access(&below_limit(dev)?);
        drop(overrun_pair(dev)?);
        let (successor, _) = with_srq(dev)?;
        successor.sync_responder();
        assert!(
            !dev.context.event_pending(Default::default())?,
            "an event outlived its object"
        );
    }
    dev.expect_events(&[]);
    Ok(())
}

/// QPs are destroyed with CQEs unpolled and WRs outstanding, and new QPs use the same CQs.
fn no_completion_for_a_successor(dev: &Device) -> Result {
    let cq = || dev.context.create_cq(64).map(Some);
    let setup = Setup {
        send_cq: cq()?,
        recv_cq: cq()?,
        ..Setup::default()
    };
    for _ in 0..20 {
        let pair = dev.pair_with(setup.clone())?;
        pair.check_traffic();
        (1..8).try_for_each(|id| pair.receive(id))?;
        pair.send(8);
        pair.post(&vec![pair.send_wr(1, 30_000); 8])?;
    }
    Ok(())
}
