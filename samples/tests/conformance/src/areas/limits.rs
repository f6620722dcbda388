// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Each advertised size works, and one more is refused.

use super::prelude::*;

tests! {
    max_qp_wr,
    max_srq_wr,
    max_cqe,
    max_sge: RELIABLE,
    max_sge_past: EVERY,
    max_srq_sge,
    max_inline: EVERY,
    max_rd_atom: RELIABLE,
    no_rd_atom: RELIABLE,
    max_msg_sz_past: RELIABLE,
    datagram_mtu: UD,
    port_tables,
}

/// Tries to make a queue pair that is small but for what `enlarge` asks.
fn create(rig: &Rig, enlarge: impl FnOnce(&mut QpCap)) -> ferro_verbs::Result<Qp> {
    let cq = rig.context.create_cq(1)?;
    let mut init = QpInit::new(rig.kind, &cq, 1);
    enlarge(&mut init.cap);
    rig.pd.create_qp(init)
}

/// Fills the send and receive queues to `depth`, then lets it all go.
fn check_depth(rig: &Rig, depth: u32, srq: bool) -> Result {
    let cq = || rig.context.create_cq(depth).map(Some);
    let bytes = depth as usize;
    let link = rig.link_with(Setup {
        bytes,
        depth,
        srq,
        send_cq: cq()?,
        recv_cq: cq()?,
        ..Setup::default()
    })?;
    link.local.write(0, &pattern::bytes(bytes, 1));
    let receives = (0..bytes).map(|at| RecvWr::new(at as u64, link.remote.sge(at, 1)));
    link.post_receives(&Vec::from_iter(receives))?;
    let sends = (0..bytes).map(|at| link.wr(Op::Send, link.local.sge(at, 1)).id(at as u64));
    link.post(&Vec::from_iter(sends))?;
    for id in 0..depth.into() {
        succeed(&link.send_cq, id);
        succeed(&link.recv_cq, id);
    }
    same_bytes(&link.remote.to_vec(), &link.local.to_vec());
    Ok(())
}

fn max_qp_wr(rig: &Rig) -> Result {
    let most = rig.limits.max_qp_wr as u32;
    refused(create(rig, |cap| cap.max_send_wr = most + 1), EINVAL);
    refused(create(rig, |cap| cap.max_recv_wr = most + 1), EINVAL);
    create(rig, |cap| (cap.max_send_wr, cap.max_recv_wr) = (most, most))?;
    check_depth(rig, most.min(rig.limits.max_cqe as u32), false)
}

fn max_srq_wr(rig: &Rig) -> Result {
    let most = rig.limits.max_srq_wr as u32;
    refused(rig.pd.create_srq(most + 1, 1), EINVAL);
    rig.pd.create_srq(most, 1)?;
    check_depth(rig, most.min(rig.limits.max_cqe as u32), true)
}

/// Flushed receives fill the queue to the brim, without an overrun.
fn max_cqe(rig: &Rig) -> Result {
    let most = rig.limits.max_cqe as u32;
    refused(rig.context.create_cq(most + 1), EINVAL);
    let cq = rig.context.create_cq(most)?;
    let depth = most.min(rig.limits.max_qp_wr as u32);
    let mut qps = Vec::new();
    for first in (0..most).step_by(depth as usize) {
        let qp = rig.pd.create_qp(QpInit::new(rig.kind, &cq, depth))?;
        qp.bring_up(QpAttr::towards(rig.address.loopback(), 0), State::INIT)?;
        let ids = first..most.min(first + depth);
        qp.post_recv(&Vec::from_iter(ids.map(|id| RecvWr {
            id: id.into(),
            sges: vec![],
        })))?;
        qp.set_state(State::ERR)?;
        qps.push(qp);
    }
    rig.expect_events(&[]);
    let mut seen = vec![false; most as usize];
    for _ in 0..most {
        let wc = next(&cq);
        assert!(
            wc.status == Status::WR_FLUSH_ERR && !seen[wc.id as usize],
            "{wc:?}"
        );
        seen[wc.id as usize] = true;
    }
    Ok(())
}

/// Pieces of different lengths, with gaps between.
fn comb(teeth: i32) -> Vec<Piece> {
    (0..teeth as usize)
        .map(|tooth| (tooth * 500, 150 + tooth))
        .collect()
}

fn whole(pieces: &[Piece]) -> [Piece; 1] {
    [(1, pieces.iter().map(|piece| piece.1).sum())]
}

fn max_sge(rig: &Rig) -> Result {
    let link = rig.link_with(Setup {
        sges: rig.limits.max_sge as u32,
        ..Setup::default()
    })?;
    let (list, read_list) = (comb(rig.limits.max_sge), comb(rig.limits.max_sge_rd));
    link.check_pieces(
        Verb::Send,
        &list,
        &Vec::from_iter(list.iter().copied().rev()),
    );
    link.check_pieces(Verb::Write, &list, &whole(&list));
    link.check_pieces(Verb::Read, &read_list, &whole(&read_list));
    Ok(())
}

fn max_sge_past(rig: &Rig) -> Result {
    let past = rig.limits.max_sge as u32 + 1;
    refused(create(rig, |cap| cap.max_send_sge = past), EINVAL);
    if rig.kind != QpType::XRC_SEND {
        refused(create(rig, |cap| cap.max_recv_sge = past), EINVAL);
    }
    Ok(())
}

fn max_srq_sge(rig: &Rig) -> Result {
    let most = rig.limits.max_srq_sge;
    refused(rig.pd.create_srq(1, most as u32 + 1), EINVAL);
    let link = super::srq::joining(rig, &rig.pd.create_srq(1, most as u32)?)?;
    link.check_pieces(Verb::Send, &whole(&comb(most)), &comb(most));
    Ok(())
}

/// No attribute states this limit, so programs find it by trying, as this does.
fn max_inline(rig: &Rig) -> Result {
    let sizes = Vec::from_iter(0..=1024);
    let past = sizes.partition_point(|&size| create(rig, |cap| cap.max_inline_data = size).is_ok());
    refused(create(rig, |cap| cap.max_inline_data = past as u32), EINVAL);
    refused(create(rig, |cap| cap.max_inline_data = u32::MAX), EINVAL);
    let link = rig.link_with(Setup {
        inline: past as u32 - 1,
        ..Setup::default()
    })?;
    link.check_inline(Verb::Send, &[(0, past - 1)], &[(0, past - 1)]);
    Ok(())
}

/// The tests of the mask refuse one more.
fn max_rd_atom(rig: &Rig) -> Result {
    const LEN: usize = 2500;
    let most = rig
        .limits
        .max_qp_rd_atom
        .min(rig.limits.max_qp_init_rd_atom) as u8;
    for allowed in [1, most] {
        let count = 2 * usize::from(most);
        let setup = Setup {
            bytes: count * LEN,
            depth: count as u32,
            ..Setup::default()
        };
        let link = rig.tuned(setup, |attr| {
            (attr.max_rd_atomic, attr.max_dest_rd_atomic) = (allowed, allowed)
        })?;
        link.remote.write(0, &pattern::bytes(count * LEN, 1));
        let read = |slot| {
            link.wr(
                Op::Read(link.remote.at(slot * LEN)),
                link.local.sge(slot * LEN, LEN),
            )
        };
        link.post(&Vec::from_iter((0..count).map(read)))?;
        (0..count).for_each(|_| _ = succeed(&link.send_cq, 0));
        same_bytes(&link.local.to_vec(), &link.remote.to_vec());
    }
    Ok(())
}

/// One read is one too many for a responder that has room for none.
fn no_rd_atom(rig: &Rig) -> Result {
    let link = rig.tuned(Setup::default(), |attr| attr.max_dest_rd_atomic = 0)?;
    link.check(Verb::Write, 100);
    link.perform(
        Op::Read(link.remote.at(0)),
        link.local.sge(0, 8),
        Status::REM_INV_REQ_ERR,
    );
    Ok(())
}

/// One byte too many, and lengths whose sum wraps to one byte.
fn max_msg_sz_past(rig: &Rig) -> Result {
    let most = rig.context.port(1)?.max_msg_sz as usize;
    let link = rig.link_with(Setup {
        sges: 2,
        ..Setup::default()
    })?;
    for lengths in [[most, 1], [u32::MAX as usize, 2]] {
        let sges = lengths.map(|len| link.local.sge(0, len)).to_vec();
        link.expect_rejected(Op::Send, sges, Status::LOC_LEN_ERR);
    }
    link.check_alive();
    Ok(())
}

/// A longer datagram is never sent. Devices differ on whether its sender is told.
fn datagram_mtu(rig: &Rig) -> Result {
    let (link, mtu) = (rig.link()?, 128 << rig.context.port(1)?.active_mtu);
    link.check(Verb::Send, mtu);
    link.receive(1)?;
    if link.post(&[link.send_wr(1, mtu + 1)]).is_ok() {
        let status = next(&link.send_cq).status;
        assert!(
            [Status::LOC_LEN_ERR, Status::SUCCESS].contains(&status),
            "{status:?}"
        );
    }
    expect_quiet(&link.recv_cq);
    Ok(())
}

fn port_tables(rig: &Rig) -> Result {
    let (context, ports) = (&rig.context, rig.limits.phys_port_cnt);
    refused(context.port(0), EINVAL);
    refused(context.port(ports + 1), EINVAL);
    let PortAttr {
        gid_tbl_len,
        pkey_tbl_len,
        ..
    } = context.port(ports)?;
    context.gid(ports, gid_tbl_len - 1)?;
    assert!(context.gid(ports, gid_tbl_len).is_err());
    context.pkey(ports, pkey_tbl_len - 1)?;
    assert!(context.pkey(ports, pkey_tbl_len).is_err());
    assert!(pkey_tbl_len <= rig.limits.max_pkeys);

    let qp = create(rig, |_| {})?;
    let init = |pkey_index| {
        qp.bring_up(
            QpAttr {
                pkey_index,
                ..QpAttr::towards(rig.address.loopback(), 0)
            },
            State::INIT,
        )
    };
    refused(init(pkey_tbl_len), EINVAL);
    Ok(init(pkey_tbl_len - 1)?)
}
