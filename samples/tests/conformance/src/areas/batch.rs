// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ibv_wr_*` behaves as `ibv_post_send` does. Both are checked against the same model.

use super::{
    atomics::check_atomic,
    prelude::*,
    transfer::{check_random_lists, LIST},
};

tests! {
    unequal_sges: ALL_TYPES,
    inline_lists: ALL_TYPES,
    inline_lists_by_post_send: ALL_TYPES,
    atomics: RELIABLE,
    bind_and_invalidate,
    flags_and_order: RELIABLE,
    mixes_with_post_send: RELIABLE,
    abort_posts_nothing: ALL_TYPES,
    one_bad_request_fails_all: RELIABLE,
    overfull_batch_fails_whole: RELIABLE,
    unsupported_operations: ALL_TYPES,
}

fn large_caps() -> Setup {
    Setup {
        sges: LIST as u32,
        inline: 200,
        ..Setup::default()
    }
}

/// A QP pair that posts its transport's opcodes, and `extra`, through `ibv_wr_*`.
fn batch_pair(dev: &Device, extra: SendOps) -> Result<QpPair> {
    let mut send_ops = SendOps::SEND | SendOps::SEND_WITH_IMM | extra;
    send_ops.set(
        SendOps::RDMA_WRITE | SendOps::RDMA_WRITE_WITH_IMM,
        dev.kind != QpType::UD,
    );
    send_ops.set(SendOps::RDMA_READ, RELIABLE.contains(&dev.kind));
    dev.pair_with(Setup {
        send_ops,
        ..large_caps()
    })
}

fn unequal_sges(dev: &Device) -> Result {
    check_random_lists(&batch_pair(dev, SendOps::empty())?, false);
    Ok(())
}

fn inline_lists(dev: &Device) -> Result {
    check_random_lists(&batch_pair(dev, SendOps::empty())?, true);
    Ok(())
}

fn inline_lists_by_post_send(dev: &Device) -> Result {
    check_random_lists(&dev.pair_with(large_caps())?, true);
    Ok(())
}

fn atomics(dev: &Device) -> Result {
    let pair = batch_pair(
        dev,
        SendOps::ATOMIC_CMP_AND_SWP | SendOps::ATOMIC_FETCH_AND_ADD,
    )?;
    let at = pair.remote.at(8);
    check_atomic(&pair, Op::FetchAdd(at, 5 << 40), 0, 5 << 40);
    check_atomic(
        &pair,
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

/// Each end in turn binds the MW, and the requester invalidates it: locally, then remotely.
fn bind_and_invalidate(dev: &Device) -> Result {
    dev.require_cap(DeviceCaps::MEM_WINDOW_TYPE_2B)?;
    let pair = batch_pair(
        dev,
        SendOps::BIND_MW | SendOps::LOCAL_INV | SendOps::SEND_WITH_INV,
    )?;
    let mr = &dev.region(PAGE, Access::LOCAL_WRITE | Access::MW_BIND)?;
    let mw = &dev.pd.alloc_mw(MwType::TYPE_2)?;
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

    pair.post_and_expect(bind, vec![], Status::SUCCESS);
    mw.set_rkey(rkey);
    pair.responder.post_send(&[pair.wr(
        Op::Read(Remote { rkey, ..mr.at(8) }),
        pair.remote.sge(0, 100),
    )])?;
    expect_success(&pair.recv_cq, 0);
    assert_same_bytes(&pair.remote.read(0, 100), &mr.read(8, 100));
    pair.post_and_expect(Op::LocalInv(rkey), vec![], Status::SUCCESS);

    pair.responder.post_send(&[pair.wr(bind, vec![])])?;
    expect_success(&pair.recv_cq, 0);
    pair.receive(1)?;
    pair.post_and_expect(Op::SendInv(rkey), pair.local.sge(0, 8), Status::SUCCESS);
    assert_eq!(expect_success(&pair.recv_cq, 1).invalidated, Some(rkey));
    Ok(())
}

/// An inline write of `id` at offset `id` of the remote buffer.
fn marker<'a>(pair: &QpPair, id: &'a [u8; 1]) -> SendWr<'a> {
    pair.wr(
        Op::Write(pair.remote.at(id[0].into())),
        Data::Inline(vec![id]),
    )
    .id(id[0].into())
}

fn flags_and_order(dev: &Device) -> Result {
    let pair = batch_pair(dev, SendOps::empty())?;
    for _ in 0..20 {
        pair.remote.write(0, &[0; 4]);
        pair.post(&[
            marker(&pair, &[1]),
            marker(&pair, &[2]).unsignalled(),
            marker(&pair, &[3]),
        ])?;
        expect_success(&pair.send_cq, 1);
        expect_success(&pair.send_cq, 3);
        assert_same_bytes(&pair.remote.read(0, 4), &[0, 1, 2, 3]);
    }
    Ok(())
}

fn mixes_with_post_send(dev: &Device) -> Result {
    let pair = batch_pair(dev, SendOps::empty())?;
    pair.post(&[marker(&pair, &[1])])?;
    pair.requester.post_send(&[marker(&pair, &[2])])?;
    pair.post(&[marker(&pair, &[3])])?;
    (1..=3).for_each(|id| _ = expect_success(&pair.send_cq, id));
    assert_same_bytes(&pair.remote.read(0, 4), &[0, 1, 2, 3]);
    Ok(())
}

fn abort_posts_nothing(dev: &Device) -> Result {
    let pair = batch_pair(dev, SendOps::empty())?;
    for _ in 0..10 {
        pair.requester
            .abort_batch(&[pair.send_wr(1, 8), pair.send_wr(2, 8)]);
        pair.sync_responder();
    }
    pair.check_traffic();
    Ok(())
}

/// Expects the whole batch to be rejected, and the QP to stay usable.
fn check_refused(pair: &QpPair, requests: &[SendWr<'_>]) {
    assert!(pair.post(requests).is_err(), "the batch was accepted");
    pair.sync_responder();
    assert_same_bytes(&pair.remote.read(0, 4), &[0; 4]);
}

fn one_bad_request_fails_all(dev: &Device) -> Result {
    let pair = batch_pair(dev, SendOps::empty())?;
    let cap = pair.requester.cap();
    let long = vec![0; cap.max_inline_data as usize + 1];
    let many = vec![pair.local.sge(0, 1); cap.max_send_sge as usize + 1];
    for data in [
        Data::Inline(vec![&long]),
        Data::Inline(vec![&long[1..], &[0]]),
        many.into(),
    ] {
        check_refused(
            &pair,
            &[
                marker(&pair, &[1]),
                SendWr {
                    data,
                    ..marker(&pair, &[2])
                },
                marker(&pair, &[3]),
            ],
        );
    }
    Ok(())
}

fn overfull_batch_fails_whole(dev: &Device) -> Result {
    let pair = batch_pair(dev, SendOps::empty())?;
    check_refused(
        &pair,
        &vec![marker(&pair, &[1]); pair.requester.cap().max_send_wr as usize + 1],
    );
    Ok(())
}

/// ibv_wr_post(3): creation fails if the transport lacks one of the operations.
fn unsupported_operations(dev: &Device) -> Result {
    let pair = batch_pair(dev, SendOps::empty())?;
    let send_ops = match dev.kind {
        QpType::UD => SendOps::RDMA_WRITE,
        QpType::UC => SendOps::RDMA_READ,
        _ => SendOps::TSO,
    };
    expect_errno(
        dev.pd.create_qp(QpInit {
            send_ops,
            ..QpInit::new(dev.kind, &pair.send_cq, 1)
        }),
        EOPNOTSUPP,
    );
    Ok(())
}
