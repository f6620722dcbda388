// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Asynchronous events of queues: their causes, their owners, and their end.

use super::{cq::overrun_link, prelude::*, srq::with_srq};
use std::{sync::mpsc, thread};

tests! {
    none_in_normal_use: EVERY,
    access_error: RELIABLE,
    request_error: RELIABLE,
    communication_established: CONNECTED,
    last_wqe_after_modify: OWN_QUEUE,
    last_wqe_after_failure,
    only_to_the_owner,
    destroy_qp_waits: RELIABLE,
    destroy_srq_waits: RELIABLE,
    destroy_cq_waits,
    none_for_a_successor: RELIABLE,
    no_completion_for_a_successor: RELIABLE,
}

/// Fails the connection with a write that the responder must turn down.
#[track_caller]
pub fn violate_access(link: &Link) {
    let beyond = link.remote.at(link.remote.size());
    link.perform(
        Op::Write(beyond),
        link.local.sge(0, 8),
        Status::REM_ACCESS_ERR,
    );
}

fn none_in_normal_use(rig: &Rig) -> Result {
    let link = rig.link()?;
    link.check_alive();
    link.requester.set_state(State::ERR)?;
    link.responder.set_state(State::ERR)?;
    link.reconnect()?;
    rig.expect_events(&[]);
    Ok(())
}

fn access_error(rig: &Rig) -> Result {
    let (link, _bystander) = (rig.link()?, rig.link()?);
    for _ in 0..2 {
        violate_access(&link);
        rig.expect_events(&[(EventType::QP_ACCESS_ERR, link.responder.element())]);
        link.reconnect()?;
    }
    Ok(())
}

fn request_error(rig: &Rig) -> Result {
    let link = rig.tuned(Setup::default(), |attr| attr.access = Access::empty())?;
    link.perform(
        Op::Read(link.remote.at(0)),
        link.local.sge(0, 8),
        Status::REM_INV_REQ_ERR,
    );
    rig.expect_events(&[(EventType::QP_REQ_ERR, link.responder.element())]);
    Ok(())
}

/// The first packet in RTR causes it, once in each of the queue pair's lives.
fn communication_established(rig: &Rig) -> Result {
    let link = rig.unconnected(Setup::default())?;
    for _ in 0..2 {
        link.connect_up_to(State::RTS, State::RTR)?;
        rig.expect_events(&[]);
        link.check_alive();
        rig.expect_events(&[(EventType::COMM_EST, link.responder.element())]);
        link.requester.set_state(State::RESET)?;
        link.responder.set_state(State::RESET)?;
    }
    Ok(())
}

fn last_wqe_after_modify(rig: &Rig) -> Result {
    let (link, _) = with_srq(rig)?;
    link.responder.set_state(State::ERR)?;
    link.responder.set_state(State::ERR)?;
    rig.expect_events(&[(EventType::QP_LAST_WQE_REACHED, link.responder.element())]);
    Ok(())
}

fn last_wqe_after_failure(rig: &Rig) -> Result {
    let (link, _) = with_srq(rig)?;
    violate_access(&link);
    let qp = link.responder.element();
    rig.expect_events(&[
        (EventType::QP_ACCESS_ERR, qp),
        (EventType::QP_LAST_WQE_REACHED, qp),
    ]);
    Ok(())
}

fn only_to_the_owner(rig: &Rig) -> Result {
    let other = Rig::open(&rig.context.name(), rig.kind)?;
    let (link, _theirs) = (rig.link()?, other.link()?);
    violate_access(&link);
    rig.expect_events(&[(EventType::QP_ACCESS_ERR, link.responder.element())]);
    other.expect_events(&[]);
    Ok(())
}

/// Fetches an event of `kind`, and expects dropping `owner` to last until it is acknowledged.
fn check_destroy_waits<T>(rig: &Rig, kind: EventType, owner: T) -> Result {
    let event = loop {
        let event = rig.context.next_event(deadline())?.ok_or("no event came")?;
        if event.kind() == kind {
            break event;
        }
    };
    let (destroyed, news) = mpsc::channel();
    let holder = thread::spawn(move || {
        let too_soon = news.recv_timeout(4 * QUIET).is_ok();
        if too_soon {
            // Its object is gone.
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

fn destroy_qp_waits(rig: &Rig) -> Result {
    let link = rig.link()?;
    violate_access(&link);
    check_destroy_waits(rig, EventType::QP_ACCESS_ERR, link.responder)
}

/// A link whose SRQ has just fallen below its limit.
fn below_limit(rig: &Rig) -> Result<Link> {
    let (link, srq) = with_srq(rig)?;
    (0..2).try_for_each(|id| link.receive(id))?;
    srq.arm(2)?;
    link.send(8);
    Ok(link)
}

fn destroy_srq_waits(rig: &Rig) -> Result {
    check_destroy_waits(rig, EventType::SRQ_LIMIT_REACHED, below_limit(rig)?)
}

fn destroy_cq_waits(rig: &Rig) -> Result {
    check_destroy_waits(rig, EventType::CQ_ERR, overrun_link(rig)?)
}

/// Objects die while their events are still on the way, and new ones take their place.
fn none_for_a_successor(rig: &Rig) -> Result {
    for _ in 0..15 {
        violate_access(&below_limit(rig)?);
        drop(overrun_link(rig)?);
        let (successor, _) = with_srq(rig)?;
        successor.settle();
        assert!(
            !rig.context.event_pending(Default::default())?,
            "an event outlived its object"
        );
    }
    rig.expect_events(&[]);
    Ok(())
}

/// Queue pairs die with completions unpolled and work under way, on queues that live on.
fn no_completion_for_a_successor(rig: &Rig) -> Result {
    let cq = || rig.context.create_cq(64).map(Some);
    let setup = Setup {
        send_cq: cq()?,
        recv_cq: cq()?,
        ..Setup::default()
    };
    for _ in 0..20 {
        let link = rig.link_with(setup.clone())?;
        link.check_alive();
        (1..8).try_for_each(|id| link.receive(id))?;
        link.send(8);
        link.post(&vec![link.send_wr(1, 30_000); 8])?;
    }
    Ok(())
}
