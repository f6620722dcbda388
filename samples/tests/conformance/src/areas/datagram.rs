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

/// Aims the link's sends along `path`, with `qkey`.
fn aim(rig: &Rig, link: &mut Link, path: Path, qkey: u32) -> Result {
    link.to = Destination::Datagram {
        ah: rig.pd.create_ah(path)?,
        qp_num: link.responder.number(),
        qkey,
    };
    Ok(())
}

fn global(rig: &Rig) -> Path {
    rig.address.global_path_to(rig.address.lid, rig.address.gid)
}

/// Sends a datagram, and returns its completion at the responder.
fn deliver(link: &Link, len: usize) -> Result<Completion> {
    link.receive(1)?;
    link.send(len);
    Ok(succeed(&link.recv_cq, 1))
}

fn header(link: &Link) -> Result<&Mr> {
    Ok(link.header.as_ref().ok_or("not a datagram link")?)
}

fn names_its_source(rig: &Rig) -> Result {
    let mut link = rig.link()?;
    aim(
        rig,
        &mut link,
        Path {
            sl: 5,
            ..rig.address.loopback()
        },
        QKEY,
    )?;
    let wc = deliver(&link, 8)?;
    assert_eq!(
        (wc.src_qp, wc.grh),
        (link.requester.number(), rig.address.ethernet)
    );
    if !rig.address.ethernet {
        assert_eq!((wc.slid, wc.sl), (rig.address.lid, 5));
    }
    Ok(())
}

fn grh_is_delivered(rig: &Rig) -> Result {
    require(
        !rig.address.ethernet,
        "Ethernet carries an IP header instead",
    )?;
    let mut link = rig.link()?;
    let mut path = global(rig);
    path.grh = path.grh.map(|grh| Grh {
        traffic_class: 0xa4,
        flow_label: 0xb_cdef,
        ..grh
    });
    aim(rig, &mut link, path, QKEY)?;
    assert!(deliver(&link, 101)?.grh);

    // The length covers the BTH, the DETH, the padded payload and the invariant CRC.
    let fixed = [0x6a, 0x4b, 0xcd, 0xef, 0, 12 + 8 + 104 + 4, 0x1b, 64];
    same_bytes(
        &header(&link)?.to_vec(),
        &[&fixed[..], &rig.address.gid, &rig.address.gid].concat(),
    );
    link.check_alive();
    Ok(())
}

fn reply_to_sender(rig: &Rig) -> Result {
    let mut link = rig.link()?;
    for path in [rig.address.loopback(), global(rig)] {
        aim(rig, &mut link, path, QKEY)?;
        let wc = deliver(&link, 8)?;
        let ah = rig.pd.reply_ah(&wc, header(&link)?, 1)?;
        let back = Destination::Datagram {
            ah,
            qp_num: wc.src_qp,
            qkey: QKEY,
        };
        let answer = rig.region(100, FULL)?;
        link.requester
            .post_recv(&[RecvWr::new(2, link.local.sge(0, GRH + 100))])?;
        link.responder
            .post_send(&[SendWr::new(Op::Send, answer.sge(0, 100), &back)])?;
        succeed(&link.recv_cq, 0);
        assert_eq!(succeed(&link.send_cq, 2).grh, path.grh.is_some());
        same_bytes(&link.local.read(GRH, 100), &answer.to_vec());
    }
    Ok(())
}

fn one_to_many(rig: &Rig) -> Result {
    let sender = rig.link()?;
    let receivers = (0..4).map(|_| rig.link()).collect::<Result<Vec<_>>>()?;
    let source = rig.region(400, FULL)?;
    let mut requests = Vec::new();
    for (index, link) in receivers.iter().enumerate() {
        link.receive(1)?;
        requests.push(link.wr(Op::Send, source.sge(index * 100, 100)));
    }
    sender.post(&requests)?;
    for (index, link) in receivers.iter().enumerate() {
        assert_eq!(succeed(&link.recv_cq, 1).src_qp, sender.requester.number());
        same_bytes(&link.remote.read(0, 100), &source.read(index * 100, 100));
    }
    Ok(())
}

/// Sends with `bad` and then with `good`, and expects only the second to arrive.
fn check_qkeys(rig: &Rig, link: &mut Link, bad: u32, good: u32) -> Result {
    link.receive(1)?;
    for (qkey, len) in [(bad, 1), (good, 2)] {
        aim(rig, link, rig.address.loopback(), qkey)?;
        link.send(len);
    }
    assert_eq!(succeed(&link.recv_cq, 1).byte_len as usize, GRH + 2);
    Ok(())
}

fn wrong_qkey_is_dropped(rig: &Rig) -> Result {
    let before = rig.context.port(1)?.qkey_viol_cntr;
    check_qkeys(rig, &mut rig.link()?, QKEY + 1, QKEY)?;
    if rig
        .context
        .capabilities()?
        .contains(DeviceCaps::BAD_QKEY_CNTR)
    {
        assert_eq!(rig.context.port(1)?.qkey_viol_cntr, before + 1);
    }
    Ok(())
}

fn qkey_top_bit_means_own(rig: &Rig) -> Result {
    check_qkeys(rig, &mut rig.link()?, 0, 1 << 31)
}

fn qkey_changes_while_live(rig: &Rig) -> Result {
    let mut link = rig.link()?;
    link.responder.modify(
        QpAttr {
            qkey: 77,
            ..link.attr
        },
        Mask::QKEY,
    )?;
    assert_eq!(link.responder.query()?.qkey, 77);
    check_qkeys(rig, &mut link, QKEY, 77)
}

fn default_pkey(rig: &Rig) -> Result {
    for port in 1..=rig.limits.phys_port_cnt {
        assert_eq!(rig.context.pkey(port, 0)?, 0xffff);
    }
    Ok(())
}

fn invalid_pkey_is_dropped(rig: &Rig) -> Result {
    let port = rig.context.port(1)?;
    let unused = (0..port.pkey_tbl_len).find(|&index| {
        rig.context
            .pkey(1, index)
            .is_ok_and(|pkey| pkey & 0x7fff == 0)
    });
    require(unused.is_some(), "the P_Key table has no unused entry")?;
    let link = rig.unconnected(Setup::default())?;
    link.requester.bring_up(link.attr, State::RTS)?;
    link.responder.bring_up(
        QpAttr {
            pkey_index: unused.unwrap_or(0),
            ..link.attr
        },
        State::RTS,
    )?;
    link.receive(1)?;
    link.send(8);
    if rig
        .context
        .capabilities()?
        .contains(DeviceCaps::BAD_PKEY_CNTR)
    {
        let counted = || rig.context.port(1).unwrap().bad_pkey_cntr == port.bad_pkey_cntr + 1;
        eventually("the violation to be counted", || counted().then_some(()));
    }
    expect_quiet(&link.recv_cq);
    Ok(())
}

fn receive_too_short(rig: &Rig) -> Result {
    let link = rig.link()?;
    link.local.write(0, &[0xff; 101]);
    link.receive_into(1, &[link.remote.sge(0, 100)])?;
    link.send(101);
    expect(&link.recv_cq, 1, Status::LOC_LEN_ERR);
    assert_eq!(link.remote.watch(100), 0);
    assert_eq!(link.requester.state()?, State::RTS);
    Ok(())
}

fn bad_address_handles(rig: &Rig) -> Result {
    let good = global(rig);
    for port in [0, rig.limits.phys_port_cnt + 1] {
        refused(rig.pd.create_ah(Path { port, ..good }), EINVAL);
    }
    // Other adapters take an entry that is in the table, but empty.
    let empty = (rig.context.port(1)?.gid_tbl_len - 1) as u8;
    for sgid_index in [u8::MAX].into_iter().chain(rig.is_ferro().then_some(empty)) {
        let grh = good.grh.map(|grh| Grh { sgid_index, ..grh });
        assert!(
            rig.pd.create_ah(Path { grh, ..good }).is_err(),
            "took source GID {sgid_index}, which is not there"
        );
    }
    Ok(())
}
