// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What UC and UD drop, what they refuse, and how they come back from SQE.

use super::prelude::*;

const UNRELIABLE: &[QpType] = &[QpType::UC, QpType::UD];

tests! {
    dropped_without_a_receive: UNRELIABLE,
    completes_without_a_responder: UNRELIABLE,
    forbidden_write_is_dropped: UC,
    any_psn_starts_a_message: UC,
    missing_operations: UNRELIABLE,
    send_queue_error: UNRELIABLE,
}

/// Returns once the responder has dealt with the sends so far, without using a receive of its own.
fn overtake(rig: &Rig, link: &Link) -> Result {
    if rig.kind == QpType::UD {
        let other = rig.link()?;
        other.receive(1)?;
        link.post(&[other.wr(Op::Send, vec![]).unsignalled()])?;
        succeed(&other.recv_cq, 1);
    } else {
        let flag = rig.pd.register(&Memory::new(1)?, FULL)?;
        link.local.write(0, &[1]);
        link.perform(Op::Write(flag.at(0)), link.local.sge(0, 1), Status::SUCCESS);
        eventually("a later write", || (flag.watch(0) == 1).then_some(()));
    }
    Ok(())
}

fn dropped_without_a_receive(rig: &Rig) -> Result {
    let link = rig.link()?;
    link.send(if rig.kind == QpType::UD { 100 } else { 5000 });
    overtake(rig, &link)?;
    link.check_alive();
    link.expect_states(State::RTS, State::RTS);
    Ok(())
}

fn completes_without_a_responder(rig: &Rig) -> Result {
    let link = rig.link()?;
    link.responder.set_state(State::ERR)?;
    link.send(100);
    link.expect_states(State::RTS, State::ERR);
    Ok(())
}

fn forbidden_write_is_dropped(rig: &Rig) -> Result {
    let link = rig.link()?;
    let closed = rig.region(5000, Access::LOCAL_WRITE)?;
    let before = closed.to_vec();
    link.perform(
        Op::Write(closed.at(0)),
        link.local.sge(0, 5000),
        Status::SUCCESS,
    );
    link.check_alive();
    same_bytes(&closed.to_vec(), &before);
    Ok(())
}

fn any_psn_starts_a_message(rig: &Rig) -> Result {
    let link = rig.tuned(Setup::default(), |attr| attr.sq_psn = 1000)?;
    link.check(Verb::Send, 5000);
    link.check_alive();
    Ok(())
}

fn missing_operations(rig: &Rig) -> Result {
    let link = rig.link()?;
    let at = link.remote.at(0);
    let write = (rig.kind == QpType::UD).then_some(Op::Write(at));
    for op in [Op::Read(at), Op::FetchAdd(at, 1)].into_iter().chain(write) {
        link.expect_rejected(op, link.local.sge(0, 8), Status::LOC_QP_OP_ERR);
    }
    Ok(())
}

/// A failed send stops only the send queue, until the program restarts it.
fn send_queue_error(rig: &Rig) -> Result {
    let link = rig.link()?;
    let beyond = link.local.sge(link.local.size(), 8);
    link.requester
        .post_recv(&[RecvWr::new(9, link.local.sge(0, 100))])?;
    link.post(&[link.wr(Op::Send, beyond).id(1), link.send_wr(2, 8)])?;
    expect(&link.send_cq, 1, Status::LOC_PROT_ERR);
    expect(&link.send_cq, 2, Status::WR_FLUSH_ERR);
    link.expect_states(State::SQE, State::RTS);
    link.perform(Op::Send, vec![], Status::WR_FLUSH_ERR);

    let mut back = link.to.clone();
    if let Destination::Datagram { qp_num, .. } = &mut back {
        *qp_num = link.requester.number();
    }
    link.responder
        .post_send(&[SendWr::new(Op::Send, link.remote.sge(0, 8), &back)])?;
    succeed(&link.recv_cq, 0);
    succeed(&link.send_cq, 9);

    link.requester.set_state(State::RTS)?;
    link.check_alive();
    Ok(())
}
