// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ibv_wr_*` does what `ibv_post_send` does. Both are held to the same model of the bytes.

use super::{
    atomics::check_atomic,
    prelude::*,
    transfer::{check_random_lists, LIST},
};

tests! {
    unequal_sges: EVERY,
    inline_lists: EVERY,
    inline_lists_by_post_send: EVERY,
    atomics: RELIABLE,
    bind_and_invalidate,
    flags_and_order: RELIABLE,
    mixes_with_post_send: RELIABLE,
    abort_posts_nothing: EVERY,
    one_bad_request_fails_all: RELIABLE,
    overfull_batch_fails_whole: RELIABLE,
    unsupported_operations: EVERY,
}

fn roomy() -> Setup {
    Setup {
        sges: LIST as u32,
        inline: 200,
        ..Setup::default()
    }
}

/// A link that posts its transport's verbs, and `extra`, through `ibv_wr_*`.
fn batching(rig: &Rig, extra: SendOps) -> Result<Link> {
    let mut send_ops = SendOps::SEND | SendOps::SEND_WITH_IMM | extra;
    send_ops.set(
        SendOps::RDMA_WRITE | SendOps::RDMA_WRITE_WITH_IMM,
        rig.kind != QpType::UD,
    );
    send_ops.set(SendOps::RDMA_READ, RELIABLE.contains(&rig.kind));
    rig.link_with(Setup {
        send_ops,
        ..roomy()
    })
}

fn unequal_sges(rig: &Rig) -> Result {
    check_random_lists(&batching(rig, SendOps::empty())?, false);
    Ok(())
}

fn inline_lists(rig: &Rig) -> Result {
    check_random_lists(&batching(rig, SendOps::empty())?, true);
    Ok(())
}

fn inline_lists_by_post_send(rig: &Rig) -> Result {
    check_random_lists(&rig.link_with(roomy())?, true);
    Ok(())
}

fn atomics(rig: &Rig) -> Result {
    let link = batching(
        rig,
        SendOps::ATOMIC_CMP_AND_SWP | SendOps::ATOMIC_FETCH_AND_ADD,
    )?;
    let at = link.remote.at(8);
    check_atomic(&link, Op::FetchAdd(at, 5 << 40), 0, 5 << 40);
    check_atomic(
        &link,
        Op::CompareSwap {
            at,
            compare: 5 << 40,
            swap: 3,
        },
        5 << 40,
        3,
    );
    Ok(())
}

/// The requester opens a window to its responder, and each in turn closes it.
fn bind_and_invalidate(rig: &Rig) -> Result {
    rig.require_cap(DeviceCaps::MEM_WINDOW_TYPE_2B)?;
    let link = batching(
        rig,
        SendOps::BIND_MW | SendOps::LOCAL_INV | SendOps::SEND_WITH_INV,
    )?;
    let mr = &rig.region(PAGE, Access::LOCAL_WRITE | Access::MW_BIND)?;
    let mw = &rig.pd.alloc_mw(MwType::TYPE_2)?;
    let rkey = mw.rkey() ^ 1;
    let bind = Op::Bind {
        mw,
        rkey,
        binding: Binding {
            mr,
            offset: 8,
            len: 100,
            access: Access::REMOTE_READ,
        },
    };

    link.perform(bind, vec![], Status::SUCCESS);
    mw.set_rkey(rkey);
    link.responder.post_send(&[link.wr(
        Op::Read(Remote { rkey, ..mr.at(8) }),
        link.remote.sge(0, 100),
    )])?;
    succeed(&link.recv_cq, 0);
    same_bytes(&link.remote.read(0, 100), &mr.read(8, 100));
    link.perform(Op::LocalInv(rkey), vec![], Status::SUCCESS);

    link.responder.post_send(&[link.wr(bind, vec![])])?;
    succeed(&link.recv_cq, 0);
    link.receive(1)?;
    link.perform(Op::SendInv(rkey), link.local.sge(0, 8), Status::SUCCESS);
    assert_eq!(succeed(&link.recv_cq, 1).invalidated, Some(rkey));
    Ok(())
}

/// An inline write of `id` to its own word of the remote buffer.
fn marker<'a>(link: &Link, id: &'a [u8; 1]) -> SendWr<'a> {
    link.wr(
        Op::Write(link.remote.at(id[0].into())),
        Data::Inline(vec![id]),
    )
    .id(id[0].into())
}

fn flags_and_order(rig: &Rig) -> Result {
    let link = batching(rig, SendOps::empty())?;
    for _ in 0..20 {
        link.remote.write(0, &[0; 4]);
        link.post(&[
            marker(&link, &[1]),
            marker(&link, &[2]).unsignalled(),
            marker(&link, &[3]),
        ])?;
        succeed(&link.send_cq, 1);
        succeed(&link.send_cq, 3);
        same_bytes(&link.remote.read(0, 4), &[0, 1, 2, 3]);
    }
    Ok(())
}

fn mixes_with_post_send(rig: &Rig) -> Result {
    let link = batching(rig, SendOps::empty())?;
    link.post(&[marker(&link, &[1])])?;
    link.requester.post_send(&[marker(&link, &[2])])?;
    link.post(&[marker(&link, &[3])])?;
    (1..=3).for_each(|id| _ = succeed(&link.send_cq, id));
    same_bytes(&link.remote.read(0, 4), &[0, 1, 2, 3]);
    Ok(())
}

fn abort_posts_nothing(rig: &Rig) -> Result {
    let link = batching(rig, SendOps::empty())?;
    for _ in 0..10 {
        link.requester
            .abort_batch(&[link.send_wr(1, 8), link.send_wr(2, 8)]);
        link.settle();
    }
    link.check_alive();
    Ok(())
}

/// Expects `requests` to be refused as a whole, and the queue pair to work on.
fn check_refused(link: &Link, requests: &[SendWr<'_>]) {
    assert!(link.post(requests).is_err(), "the batch was accepted");
    link.settle();
    same_bytes(&link.remote.read(0, 4), &[0; 4]);
}

fn one_bad_request_fails_all(rig: &Rig) -> Result {
    let link = batching(rig, SendOps::empty())?;
    let cap = link.requester.cap();
    let long = vec![0; cap.max_inline_data as usize + 1];
    let many = vec![link.local.sge(0, 1); cap.max_send_sge as usize + 1];
    for data in [
        Data::Inline(vec![&long]),
        Data::Inline(vec![&long[1..], &[0]]),
        many.into(),
    ] {
        check_refused(
            &link,
            &[
                marker(&link, &[1]),
                SendWr {
                    data,
                    ..marker(&link, &[2])
                },
                marker(&link, &[3]),
            ],
        );
    }
    Ok(())
}

fn overfull_batch_fails_whole(rig: &Rig) -> Result {
    let link = batching(rig, SendOps::empty())?;
    check_refused(
        &link,
        &vec![marker(&link, &[1]); link.requester.cap().max_send_wr as usize + 1],
    );
    Ok(())
}

/// ibv_wr_post(3): creation fails if the transport lacks one of the operations.
fn unsupported_operations(rig: &Rig) -> Result {
    let link = batching(rig, SendOps::empty())?;
    let send_ops = match rig.kind {
        QpType::UD => SendOps::RDMA_WRITE,
        QpType::UC => SendOps::RDMA_READ,
        _ => SendOps::TSO,
    };
    refused(
        rig.pd.create_qp(QpInit {
            send_ops,
            ..QpInit::new(rig.kind, &link.send_cq, 1)
        }),
        EOPNOTSUPP,
    );
    Ok(())
}
