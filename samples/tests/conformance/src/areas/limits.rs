// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Each advertised limit works, and one more is rejected.

use super::prelude::*;

tests! {
    max_qp_wr,
    max_srq_wr,
    max_cqe,
    max_sge: RELIABLE,
    max_sge_past: ALL_TYPES,
    max_srq_sge,
    max_inline: ALL_TYPES,
    max_rd_atom: RELIABLE,
    no_rd_atom: RELIABLE,
    max_msg_sz_past: RELIABLE,
    datagram_mtu: UD,
    port_tables,
}

/// Tries to create a QP with minimal capacities, except for what `enlarge` sets.
fn create(dev: &Device, enlarge: impl FnOnce(&mut QpCap)) -> ferro_verbs::Result<Qp> {
    let cq = dev.context.create_cq(1)?;
    let mut init = QpInit::new(dev.kind, &cq, 1);
    enlarge(&mut init.cap);
    dev.pd.create_qp(init)
}

/// Fills the SQ and the RQ or SRQ to `depth`, and checks that every WR completes.
fn check_depth(dev: &Device, depth: u32, srq: bool) -> Result {
    let cq = || dev.context.create_cq(depth).map(Some);
    let bytes = depth as usize;
    let pair = dev.pair_with(Setup {
        bytes,
        depth,
        srq,
        send_cq: cq()?,
        recv_cq: cq()?,
        ..Setup::default()
    })?;
    pair.local.write(0, &pattern::bytes(bytes, 1));
    let receives = (0..bytes).map(|at| RecvWr::new(at as u64, pair.remote.sge(at, 1)));
    pair.post_receives(&Vec::from_iter(receives))?;
    let sends = (0..bytes).map(|at| pair.wr(Op::Send, pair.local.sge(at, 1)).id(at as u64));
    pair.post(&Vec::from_iter(sends))?;
    for id in 0..depth.into() {
        expect_success(&pair.send_cq, id);
        expect_success(&pair.recv_cq, id);
    }
    assert_same_bytes(&pair.remote.to_vec(), &pair.local.to_vec());
    Ok(())
}

fn max_qp_wr(dev: &Device) -> Result {
    let max = dev.limits.max_qp_wr as u32;
    expect_errno(create(dev, |cap| cap.max_send_wr = max + 1), EINVAL);
    expect_errno(create(dev, |cap| cap.max_recv_wr = max + 1), EINVAL);
    create(dev, |cap| (cap.max_send_wr, cap.max_recv_wr) = (max, max))?;
    check_depth(dev, max.min(dev.limits.max_cqe as u32), false)
}

fn max_srq_wr(dev: &Device) -> Result {
    let max = dev.limits.max_srq_wr as u32;
    expect_errno(dev.pd.create_srq(max + 1, 1), EINVAL);
    dev.pd.create_srq(max, 1)?;
    check_depth(dev, max.min(dev.limits.max_cqe as u32), true)
}

/// Flushed receives fill the CQ exactly, without an overrun.
fn max_cqe(dev: &Device) -> Result {
    let max = dev.limits.max_cqe as u32;
    expect_errno(dev.context.create_cq(max + 1), EINVAL);
    let cq = dev.context.create_cq(max)?;
    let depth = max.min(dev.limits.max_qp_wr as u32);
    let mut qps = Vec::new();
    for first in (0..max).step_by(depth as usize) {
        let qp = dev.pd.create_qp(QpInit::new(dev.kind, &cq, depth))?;
        qp.bring_up(QpAttr::towards(dev.address.loopback(), 0), State::INIT)?;
        let ids = first..max.min(first + depth);
        qp.post_recv(&Vec::from_iter(ids.map(|id| RecvWr {
            id: id.into(),
            sges: vec![],
        })))?;
        qp.set_state(State::ERR)?;
        qps.push(qp);
    }
    dev.expect_events(&[]);
    let mut seen = vec![false; max as usize];
    for _ in 0..max {
        let wc = next_completion(&cq);
        assert!(
            wc.status == Status::WR_FLUSH_ERR && !seen[wc.id as usize],
            "{wc:?}"
        );
        seen[wc.id as usize] = true;
    }
    Ok(())
}

/// Segments of different lengths, with gaps between them.
fn spaced_segments(count: i32) -> Vec<Segment> {
    (0..count as usize)
        .map(|index| (index * 500, 150 + index))
        .collect()
}

fn whole(segments: &[Segment]) -> [Segment; 1] {
    [(1, segments.iter().map(|segment| segment.1).sum())]
}

fn max_sge(dev: &Device) -> Result {
    let pair = dev.pair_with(Setup {
        sges: dev.limits.max_sge as u32,
        ..Setup::default()
    })?;
    let (list, read_list) = (
        spaced_segments(dev.limits.max_sge),
        spaced_segments(dev.limits.max_sge_rd),
    );
    pair.check_segments(
        Transfer::Send,
        &list,
        &Vec::from_iter(list.iter().copied().rev()),
    );
    pair.check_segments(Transfer::Write, &list, &whole(&list));
    pair.check_segments(Transfer::Read, &read_list, &whole(&read_list));
    Ok(())
}

fn max_sge_past(dev: &Device) -> Result {
    let past = dev.limits.max_sge as u32 + 1;
    expect_errno(create(dev, |cap| cap.max_send_sge = past), EINVAL);
    if dev.kind != QpType::XRC_SEND {
        expect_errno(create(dev, |cap| cap.max_recv_sge = past), EINVAL);
    }
    Ok(())
}

fn max_srq_sge(dev: &Device) -> Result {
    let max = dev.limits.max_srq_sge;
    expect_errno(dev.pd.create_srq(1, max as u32 + 1), EINVAL);
    let pair = super::srq::pair_on_srq(dev, &dev.pd.create_srq(1, max as u32)?)?;
    pair.check_segments(
        Transfer::Send,
        &whole(&spaced_segments(max)),
        &spaced_segments(max),
    );
    Ok(())
}

/// No attribute states this limit, so programs find it by trying, as this does.
fn max_inline(dev: &Device) -> Result {
    let sizes = Vec::from_iter(0..=1024);
    let past = sizes.partition_point(|&size| create(dev, |cap| cap.max_inline_data = size).is_ok());
    expect_errno(create(dev, |cap| cap.max_inline_data = past as u32), EINVAL);
    expect_errno(create(dev, |cap| cap.max_inline_data = u32::MAX), EINVAL);
    let pair = dev.pair_with(Setup {
        inline: past as u32 - 1,
        ..Setup::default()
    })?;
    pair.check_inline(Transfer::Send, &[(0, past - 1)], &[(0, past - 1)]);
    Ok(())
}

/// The `mask` tests check that one more is rejected.
fn max_rd_atom(dev: &Device) -> Result {
    const LEN: usize = 2500;
    let max = dev
        .limits
        .max_qp_rd_atom
        .min(dev.limits.max_qp_init_rd_atom) as u8;
    for allowed in [1, max] {
        let count = 2 * usize::from(max);
        let setup = Setup {
            bytes: count * LEN,
            depth: count as u32,
            ..Setup::default()
        };
        let pair = dev.pair_with_attr(setup, |attr| {
            (attr.max_rd_atomic, attr.max_dest_rd_atomic) = (allowed, allowed)
        })?;
        pair.remote.write(0, &pattern::bytes(count * LEN, 1));
        let read = |slot| {
            pair.wr(
                Op::Read(pair.remote.at(slot * LEN)),
                pair.local.sge(slot * LEN, LEN),
            )
        };
        pair.post(&Vec::from_iter((0..count).map(read)))?;
        (0..count).for_each(|_| _ = expect_success(&pair.send_cq, 0));
        assert_same_bytes(&pair.local.to_vec(), &pair.remote.to_vec());
    }
    Ok(())
}

/// A responder with `max_dest_rd_atomic` 0 rejects the first read.
fn no_rd_atom(dev: &Device) -> Result {
    let pair = dev.pair_with_attr(Setup::default(), |attr| attr.max_dest_rd_atomic = 0)?;
    pair.check(Transfer::Write, 100);
    pair.post_and_expect(
        Op::Read(pair.remote.at(0)),
        pair.local.sge(0, 8),
        Status::REM_INV_REQ_ERR,
    );
    Ok(())
}

/// One byte too many, and lengths whose sum wraps to one byte.
fn max_msg_sz_past(dev: &Device) -> Result {
    let max = dev.context.port(1)?.max_msg_sz as usize;
    let pair = dev.pair_with(Setup {
        sges: 2,
        ..Setup::default()
    })?;
    for lengths in [[max, 1], [u32::MAX as usize, 2]] {
        let sges = lengths.map(|len| pair.local.sge(0, len)).to_vec();
        pair.expect_rejected(Op::Send, sges, Status::LOC_LEN_ERR);
    }
    pair.check_traffic();
    Ok(())
}

/// A longer datagram is never sent. Devices differ on whether its sender is told.
fn datagram_mtu(dev: &Device) -> Result {
    let (pair, mtu) = (dev.pair()?, 128 << dev.context.port(1)?.active_mtu);
    pair.check(Transfer::Send, mtu);
    pair.receive(1)?;
    if pair.post(&[pair.send_wr(1, mtu + 1)]).is_ok() {
        let status = next_completion(&pair.send_cq).status;
        assert!(
            [Status::LOC_LEN_ERR, Status::SUCCESS].contains(&status),
            "{status:?}"
        );
    }
    expect_no_completion(&pair.recv_cq);
    Ok(())
}

fn port_tables(dev: &Device) -> Result {
    let (context, ports) = (&dev.context, dev.limits.phys_port_cnt);
    expect_errno(context.port(0), EINVAL);
    expect_errno(context.port(ports + 1), EINVAL);
    let PortAttr {
        gid_tbl_len,
        pkey_tbl_len,
        ..
    } = context.port(ports)?;
    context.gid(ports, gid_tbl_len - 1)?;
    assert!(context.gid(ports, gid_tbl_len).is_err());
    context.pkey(ports, pkey_tbl_len - 1)?;
    assert!(context.pkey(ports, pkey_tbl_len).is_err());
    assert!(pkey_tbl_len <= dev.limits.max_pkeys);

    let qp = create(dev, |_| {})?;
    let init = |pkey_index| {
        qp.bring_up(
            QpAttr {
                pkey_index,
                ..QpAttr::towards(dev.address.loopback(), 0)
            },
            State::INIT,
        )
    };
    expect_errno(init(pkey_tbl_len), EINVAL);
    Ok(init(pkey_tbl_len - 1)?)
}
