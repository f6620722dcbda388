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

/// Returns once the responder has processed the sends so far, without consuming a receive WR.
fn sync_without_receive(dev: &Device, pair: &QpPair) -> Result {
    if dev.kind == QpType::UD {
        let other = dev.pair()?;
        other.receive(1)?;
        pair.post(&[other.wr(Op::Send, vec![]).unsignalled()])?;
        expect_success(&other.recv_cq, 1);
    } else {
        let flag = dev.pd.register(&Memory::new(1)?, FULL_ACCESS)?;
        pair.local.write(0, &[1]);
        pair.post_and_expect(Op::Write(flag.at(0)), pair.local.sge(0, 1), Status::SUCCESS);
        wait_for("a later write", || (flag.watch(0) == 1).then_some(()));
    }
    Ok(())
}

fn dropped_without_a_receive(dev: &Device) -> Result {
    let pair = dev.pair()?;
    pair.send(if dev.kind == QpType::UD { 100 } else { 5000 });
    sync_without_receive(dev, &pair)?;
    pair.check_traffic();
    pair.expect_states(State::RTS, State::RTS);
    Ok(())
}

fn completes_without_a_responder(dev: &Device) -> Result {
    let pair = dev.pair()?;
    pair.responder.set_state(State::ERR)?;
    pair.send(100);
    pair.expect_states(State::RTS, State::ERR);
    Ok(())
}

fn forbidden_write_is_dropped(dev: &Device) -> Result {
    let pair = dev.pair()?;
    let closed = dev.region(5000, Access::LOCAL_WRITE)?;
    let before = closed.to_vec();
    pair.post_and_expect(
        Op::Write(closed.at(0)),
        pair.local.sge(0, 5000),
        Status::SUCCESS,
    );
    pair.check_traffic();
    assert_same_bytes(&closed.to_vec(), &before);
    Ok(())
}

fn any_psn_starts_a_message(dev: &Device) -> Result {
    let pair = dev.pair_with_attr(Setup::default(), |attr| attr.sq_psn = 1000)?;
    pair.check(Transfer::Send, 5000);
    pair.check_traffic();
    Ok(())
}

fn missing_operations(dev: &Device) -> Result {
    let pair = dev.pair()?;
    let at = pair.remote.at(0);
    let write = (dev.kind == QpType::UD).then_some(Op::Write(at));
    for op in [Op::Read(at), Op::FetchAdd(at, 1)].into_iter().chain(write) {
        pair.expect_rejected(op, pair.local.sge(0, 8), Status::LOC_QP_OP_ERR);
    }
    Ok(())
}

/// A failed send stops only the send queue, until the program restarts it.
fn send_queue_error(dev: &Device) -> Result {
    let pair = dev.pair()?;
    let beyond = pair.local.sge(pair.local.size(), 8);
    pair.requester
        .post_recv(&[RecvWr::new(9, pair.local.sge(0, 100))])?;
    pair.post(&[pair.wr(Op::Send, beyond).id(1), pair.send_wr(2, 8)])?;
    expect(&pair.send_cq, 1, Status::LOC_PROT_ERR);
    expect(&pair.send_cq, 2, Status::WR_FLUSH_ERR);
    pair.expect_states(State::SQE, State::RTS);
    pair.post_and_expect(Op::Send, vec![], Status::WR_FLUSH_ERR);

    let mut back = pair.to.clone();
    if let Destination::Datagram { qp_num, .. } = &mut back {
        *qp_num = pair.requester.number();
    }
    pair.responder
        .post_send(&[SendWr::new(Op::Send, pair.remote.sge(0, 8), &back)])?;
    expect_success(&pair.recv_cq, 0);
    expect_success(&pair.send_cq, 9);

    pair.requester.set_state(State::RTS)?;
    pair.check_traffic();
    Ok(())
}
