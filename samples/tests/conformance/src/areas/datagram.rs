// SPDX-License-Identifier: GPL-2.0 OR MIT

//! UD: addressing, the GRH, Q_Keys, P_Keys, and what is dropped.

use super::prelude::*;

tests! {
    names_its_source: UD,
    grh_is_delivered: UD,
    reply_to_sender: UD,
    one_to_many: UD,
    wrong_qkey_is_dropped: UD,
    qkey_top_bit_means_own: UD,
    qkey_changes_while_live: UD,
    default_pkey,
    invalid_pkey_is_dropped: UD,
    receive_too_short: UD,
    bad_address_handles: UD,
}

/// Addresses the pair's sends along `path`, with `qkey`.
fn set_destination(dev: &Device, pair: &mut QpPair, path: Path, qkey: u32) -> Result {
    pair.to = Destination::Datagram {
        ah: dev.pd.create_ah(path)?,
        qp_num: pair.responder.number(),
        qkey,
    };
    Ok(())
}

fn global(dev: &Device) -> Path {
    dev.address.global_path_to(dev.address.lid, dev.address.gid)
}

/// Sends a datagram, and returns its completion at the responder.
fn deliver(pair: &QpPair, len: usize) -> Result<Completion> {
    pair.receive(1)?;
    pair.send(len);
    Ok(expect_success(&pair.recv_cq, 1))
}

fn grh_mr(pair: &QpPair) -> Result<&Mr> {
    Ok(pair.grh_mr.as_ref().ok_or("not a datagram link")?)
}

fn names_its_source(dev: &Device) -> Result {
    let mut pair = dev.pair()?;
    set_destination(
        dev,
        &mut pair,
        Path {
            sl: 5,
            ..dev.address.loopback()
        },
        QKEY,
    )?;
    let wc = deliver(&pair, 8)?;
    assert_eq!(
        (wc.src_qp, wc.grh),
        (pair.requester.number(), dev.address.ethernet)
    );
    if dev.address.ethernet {
        assert_eq!(wc.sl, 2, "the packet type of IPv4");
    } else {
        assert_eq!((wc.slid, wc.sl), (dev.address.lid, 5));
    }
    Ok(())
}

fn grh_is_delivered(dev: &Device) -> Result {
    let mut pair = dev.pair()?;
    let mut path = global(dev);
    path.grh = path.grh.map(|grh| Grh {
        traffic_class: 0xa4,
        flow_label: 0xb_cdef,
        ..grh
    });
    set_destination(dev, &mut pair, path, QKEY)?;
    assert!(deliver(&pair, 101)?.grh);

    if dev.address.ethernet {
        // An IPv4 header ends the 40 bytes. Its length adds IP and UDP to the one below.
        let (header, own) = (grh_mr(&pair)?.read(20, 20), &dev.address.gid[12..]);
        assert_same_bytes(&header[..4], &[0x45, 0xa4, 0, 20 + 8 + 12 + 8 + 104 + 4]);
        assert_same_bytes(&header[12..], &own.repeat(2));
        return Ok(());
    }
    // The length covers the BTH, the DETH, the padded payload and the invariant CRC.
    let fixed = [0x6a, 0x4b, 0xcd, 0xef, 0, 12 + 8 + 104 + 4, 0x1b, 64];
    assert_same_bytes(
        &grh_mr(&pair)?.to_vec(),
        &[&fixed[..], &dev.address.gid, &dev.address.gid].concat(),
    );
    pair.check_traffic();
    Ok(())
}

fn reply_to_sender(dev: &Device) -> Result {
    let mut pair = dev.pair()?;
    for path in [dev.address.loopback(), global(dev)] {
        set_destination(dev, &mut pair, path, QKEY)?;
        let wc = deliver(&pair, 8)?;
        let ah = dev.pd.reply_ah(&wc, grh_mr(&pair)?, 1)?;
        let back = Destination::Datagram {
            ah,
            qp_num: wc.src_qp,
            qkey: QKEY,
        };
        let answer = dev.region(100, FULL_ACCESS)?;
        pair.requester
            .post_recv(&[RecvWr::new(2, pair.local.sge(0, GRH + 100))])?;
        pair.responder
            .post_send(&[SendWr::new(Op::Send, answer.sge(0, 100), &back)])?;
        expect_success(&pair.recv_cq, 0);
        assert_eq!(expect_success(&pair.send_cq, 2).grh, path.grh.is_some());
        assert_same_bytes(&pair.local.read(GRH, 100), &answer.to_vec());
    }
    Ok(())
}

fn one_to_many(dev: &Device) -> Result {
    let sender = dev.pair()?;
    let receivers = (0..4).map(|_| dev.pair()).collect::<Result<Vec<_>>>()?;
    let source = dev.region(400, FULL_ACCESS)?;
    let mut requests = Vec::new();
    for (index, pair) in receivers.iter().enumerate() {
        pair.receive(1)?;
        requests.push(pair.wr(Op::Send, source.sge(index * 100, 100)));
    }
    sender.post(&requests)?;
    for (index, pair) in receivers.iter().enumerate() {
        assert_eq!(
            expect_success(&pair.recv_cq, 1).src_qp,
            sender.requester.number()
        );
        assert_same_bytes(&pair.remote.read(0, 100), &source.read(index * 100, 100));
    }
    Ok(())
}

/// Sends with `bad` and then with `good`, and expects only the second to arrive.
fn check_qkeys(dev: &Device, pair: &mut QpPair, bad: u32, good: u32) -> Result {
    pair.receive(1)?;
    for (qkey, len) in [(bad, 1), (good, 2)] {
        set_destination(dev, pair, dev.address.loopback(), qkey)?;
        pair.send(len);
    }
    assert_eq!(expect_success(&pair.recv_cq, 1).byte_len as usize, GRH + 2);
    Ok(())
}

fn wrong_qkey_is_dropped(dev: &Device) -> Result {
    let before = dev.context.port(1)?.qkey_viol_cntr;
    check_qkeys(dev, &mut dev.pair()?, QKEY + 1, QKEY)?;
    if dev
        .context
        .capabilities()?
        .contains(DeviceCaps::BAD_QKEY_CNTR)
    {
        assert_eq!(dev.context.port(1)?.qkey_viol_cntr, before + 1);
    }
    Ok(())
}

fn qkey_top_bit_means_own(dev: &Device) -> Result {
    check_qkeys(dev, &mut dev.pair()?, 0, 1 << 31)
}

fn qkey_changes_while_live(dev: &Device) -> Result {
    let mut pair = dev.pair()?;
    pair.responder.modify(
        QpAttr {
            qkey: 77,
            ..pair.attr
        },
        Mask::QKEY,
    )?;
    assert_eq!(pair.responder.query()?.qkey, 77);
    check_qkeys(dev, &mut pair, QKEY, 77)
}

fn default_pkey(dev: &Device) -> Result {
    for port in 1..=dev.limits.phys_port_cnt {
        assert_eq!(dev.context.pkey(port, 0)?, 0xffff);
    }
    Ok(())
}

fn invalid_pkey_is_dropped(dev: &Device) -> Result {
    let port = dev.context.port(1)?;
    let unused = (0..port.pkey_tbl_len).find(|&index| {
        dev.context
            .pkey(1, index)
            .is_ok_and(|pkey| pkey & 0x7fff == 0)
    });
    require(unused.is_some(), "the P_Key table has no unused entry")?;
    let pair = dev.unconnected_pair(Setup::default())?;
    pair.requester.bring_up(pair.attr, State::RTS)?;
    pair.responder.bring_up(
        QpAttr {
            pkey_index: unused.unwrap_or(0),
            ..pair.attr
        },
        State::RTS,
    )?;
    pair.receive(1)?;
    pair.send(8);
    if dev
        .context
        .capabilities()?
        .contains(DeviceCaps::BAD_PKEY_CNTR)
    {
        let counted = || dev.context.port(1).unwrap().bad_pkey_cntr == port.bad_pkey_cntr + 1;
        wait_for("the violation to be counted", || counted().then_some(()));
    }
    expect_no_completion(&pair.recv_cq);
    Ok(())
}

fn receive_too_short(dev: &Device) -> Result {
    let pair = dev.pair()?;
    pair.local.write(0, &[0xff; 101]);
    pair.receive_into(1, &[pair.remote.sge(0, 100)])?;
    pair.send(101);
    expect(&pair.recv_cq, 1, Status::LOC_LEN_ERR);
    assert_eq!(pair.remote.watch(100), 0);
    assert_eq!(pair.requester.state()?, State::RTS);
    Ok(())
}

fn bad_address_handles(dev: &Device) -> Result {
    let good = global(dev);
    for port in [0, dev.limits.phys_port_cnt + 1] {
        expect_errno(dev.pd.create_ah(Path { port, ..good }), EINVAL);
    }
    // Other HCAs accept an index that is inside the GID table but empty.
    let empty = (dev.context.port(1)?.gid_tbl_len - 1) as u8;
    for sgid_index in [u8::MAX].into_iter().chain(dev.is_ferro().then_some(empty)) {
        let grh = good.grh.map(|grh| Grh { sgid_index, ..grh });
        assert!(
            dev.pd.create_ah(Path { grh, ..good }).is_err(),
            "took source GID {sgid_index}, which is not there"
        );
    }
    Ok(())
}
