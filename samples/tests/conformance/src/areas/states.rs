// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Flushing in ERR, and reuse through RESET.

use super::prelude::*;

tests! {
    error_flushes_sends: RELIABLE,
    error_flushes_receives: OWN_QUEUE,
    late_sends_are_flushed: EVERY,
    late_receives_are_flushed: OWN_QUEUE,
    posts_racing_with_failure_complete: RELIABLE,
    error_from_init_and_rtr: OWN_QUEUE,
    reset_to_reset: EVERY,
    reuse_after_error: EVERY,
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

/// The sends are stuck for want of a receive. Unsignalled ones are flushed too.
fn error_flushes_sends(rig: &Rig) -> Result {
    let link = rig.link()?;
    link.post(&[
        link.send_wr(0, 8),
        link.send_wr(1, 8).unsignalled(),
        link.send_wr(2, 8),
    ])?;
    link.requester.set_state(State::ERR)?;
    expect_flushed(&link.send_cq, &link.requester, 0..3);
    expect_quiet(&link.send_cq);
    Ok(())
}

fn error_flushes_receives(rig: &Rig) -> Result {
    let link = rig.link()?;
    (0..16).try_for_each(|id| link.receive(id))?;
    link.send(8);
    succeed(&link.recv_cq, 0);
    link.responder.set_state(State::ERR)?;
    expect_flushed(&link.recv_cq, &link.responder, 1..16);
    expect_quiet(&link.recv_cq);
    Ok(())
}

/// More of them than the queue holds, so flushing must free their slots.
fn late_sends_are_flushed(rig: &Rig) -> Result {
    let link = rig.link()?;
    link.requester.set_state(State::ERR)?;
    for id in 0..40 {
        link.post(&[link.send_wr(id, 8).unsignalled()])?;
        expect_flushed(&link.send_cq, &link.requester, id..id + 1);
    }
    Ok(())
}

fn late_receives_are_flushed(rig: &Rig) -> Result {
    let link = rig.link()?;
    link.responder.set_state(State::ERR)?;
    for id in 0..40 {
        link.receive(id)?;
        expect_flushed(&link.recv_cq, &link.responder, id..id + 1);
    }
    Ok(())
}

/// The device fails the QP by itself while the program goes on posting to both queues.
fn posts_racing_with_failure_complete(rig: &Rig) -> Result {
    let link = rig.link()?;
    let receives = if link.srq.is_some() { 0 } else { 12 };
    for _ in 0..20 {
        let beyond = link.remote.at(link.remote.size());
        link.post(&[link.wr(Op::Write(beyond), link.local.sge(0, 8)).id(99)])?;
        (0..receives).try_for_each(|id| link.receive(id))?;
        (0..12).try_for_each(|id| link.post(&[link.send_wr(id, 8)]))?;
        expect(&link.send_cq, 99, Status::REM_ACCESS_ERR);
        expect_flushed(&link.send_cq, &link.requester, 0..12);
        expect_flushed(&link.recv_cq, &link.responder, 0..receives);
        link.reconnect()?;
    }
    Ok(())
}

fn error_from_init_and_rtr(rig: &Rig) -> Result {
    let link = rig.unconnected(Setup::default())?;
    for state in [State::INIT, State::RTR] {
        link.responder.bring_up(link.responder_attr(), state)?;
        link.receive(0)?;
        link.responder.set_state(State::ERR)?;
        link.responder.set_state(State::ERR)?;
        expect_flushed(&link.recv_cq, &link.responder, 0..1);
        link.responder.set_state(State::RESET)?;
    }
    Ok(())
}

fn reset_to_reset(rig: &Rig) -> Result {
    let link = rig.unconnected(Setup::default())?;
    for _ in 0..2 {
        link.reconnect()?;
        link.check_alive();
        link.requester.set_state(State::RESET)?;
        link.responder.set_state(State::RESET)?;
        link.expect_states(State::RESET, State::RESET);
    }
    Ok(())
}

fn reuse_after_error(rig: &Rig) -> Result {
    let mut link = rig.link()?;
    for round in 1..=5 {
        link.check_alive();
        link.requester.set_state(State::ERR)?;
        link.responder.set_state(State::ERR)?;
        link.expect_states(State::ERR, State::ERR);
        (link.attr.sq_psn, link.attr.rq_psn) = (round * 4321, round * 4321);
        link.reconnect()?;
    }
    link.check_alive();
    Ok(())
}

/// Neither a stuck send nor a posted receive turns up in the queue pair's next life.
fn reset_discards_work(rig: &Rig) -> Result {
    let link = rig.link()?;
    link.post(&[link.send_wr(1, 8), link.send_wr(2, 8)])?;
    link.requester.set_state(State::RESET)?;
    if link.srq.is_none() {
        link.responder.set_state(State::RESET)?;
        link.responder
            .bring_up(link.responder_attr(), State::INIT)?;
        link.receive(3)?;
    }
    link.reconnect()?;
    link.check_alive();
    expect_quiet(&link.send_cq);
    Ok(())
}

/// RESET removes a queue pair's completions from a shared queue, and only those.
fn reset_spares_other_completions(rig: &Rig) -> Result {
    let cq = rig.context.create_cq(16)?;
    let setup = Setup {
        recv_cq: Some(cq.clone()),
        ..Setup::default()
    };
    let links = [rig.link_with(setup.clone())?, rig.link_with(setup)?];
    for (id, link) in (0..6).zip(links.iter().cycle()) {
        link.receive(id)?;
        link.send(8);
    }
    links[0].reconnect()?;
    for id in [1, 3, 5] {
        succeed(&cq, id);
    }
    links.iter().for_each(Link::check_alive);
    Ok(())
}

const FLOOD: usize = 256 << 10;

/// A link with sixteen long writes under way.
fn flooded(rig: &Rig) -> Result<Link> {
    let link = rig.link_with(Setup {
        bytes: FLOOD,
        ..Setup::default()
    })?;
    link.local.write(0, &vec![0xff; FLOOD]);
    let write = |id| {
        link.wr(Op::Write(link.remote.at(0)), link.local.sge(0, FLOOD))
            .id(id)
    };
    link.post(&Vec::from_iter((0..16).map(write)))?;
    Ok(link)
}

/// Expects the device to have let go of `memory`.
#[track_caller]
fn expect_untouched(memory: &Memory) {
    memory.write(0, &vec![0; FLOOD]);
    std::thread::sleep(QUIET);
    same_bytes(&memory.to_vec(), &vec![0; FLOOD]);
}

fn destroy_under_traffic(rig: &Rig) -> Result {
    for _ in 0..3 {
        let Link {
            responder,
            remote,
            requester: _requester,
            local: _local,
            ..
        } = flooded(rig)?;
        drop(responder);
        expect_untouched(&remote);
        drop(flooded(rig)?);
    }
    rig.link()?.check_alive();
    Ok(())
}

fn deregister_under_traffic(rig: &Rig) -> Result {
    for _ in 0..3 {
        let link = flooded(rig)?;
        let memory = Memory::clone(&link.remote);
        drop(link.remote);
        expect_untouched(&memory);
        let statuses = (0..16).map(|_| next(&link.send_cq).status);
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
