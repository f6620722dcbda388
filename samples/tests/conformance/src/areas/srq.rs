// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Shared receive queues.

use super::prelude::*;

tests! {
    transfers: WITH_RQ,
    shared_by_several_qps,
    qp_takes_no_receives,
    receives_outlive_a_failed_qp: RELIABLE,
    uses_its_own_pd,
    limit: RELIABLE,
    limit_out_of_range,
    resize_keeps_receives: RELIABLE,
    resize_out_of_range,
}

pub fn with_srq(dev: &Device) -> Result<(QpPair, Srq)> {
    let pair = dev.pair_with(Setup {
        srq: true,
        sges: 3,
        ..Setup::default()
    })?;
    let srq = pair.srq.clone().ok_or("the link has no SRQ")?;
    Ok((pair, srq))
}

/// A connected QP pair whose responder takes its receives from `srq`.
pub fn pair_on_srq(dev: &Device, srq: &Srq) -> Result<QpPair> {
    let mut pair = dev.unconnected_pair(Setup::default())?;
    pair.responder = dev.pd.create_qp(QpInit {
        srq: Some(srq),
        ..QpInit::new(dev.kind, &pair.recv_cq, 1)
    })?;
    pair.srq = Some(srq.clone());
    pair.connect()?;
    Ok(pair)
}

fn transfers(dev: &Device) -> Result {
    let (pair, _) = with_srq(dev)?;
    (0..20).for_each(|_| pair.check_traffic());
    pair.check_segments(
        Transfer::Send,
        &[(0, 1000)],
        &[(3000, 1), (2000, 499), (0, 500)],
    );
    Ok(())
}

/// Multi-packet messages arrive on several QPs at once, and each stays in one receive WR.
fn shared_by_several_qps(dev: &Device) -> Result {
    const LEN: usize = 30_000;
    let srq = dev.pd.create_srq(4, 1)?;
    let pairs = (0..4)
        .map(|_| pair_on_srq(dev, &srq))
        .collect::<Result<Vec<_>>>()?;
    let pool = dev.region(4 * LEN, FULL_ACCESS)?;
    for (id, pair) in (0..).zip(&pairs) {
        pair.local.write(0, &pattern::bytes(LEN, id));
        srq.post_recv(&[RecvWr::new(id, pool.sge(id as usize * LEN, LEN))])?;
    }
    pairs
        .iter()
        .try_for_each(|pair| pair.post(&[pair.send_wr(0, LEN)]))?;
    for pair in &pairs {
        let wc = next_completion(&pair.recv_cq);
        assert_eq!(
            (wc.status, wc.qp_num),
            (Status::SUCCESS, pair.responder.number())
        );
        assert_same_bytes(
            &pool.read(wc.id as usize * LEN, LEN),
            &pair.local.read(0, LEN),
        );
    }
    Ok(())
}

fn qp_takes_no_receives(dev: &Device) -> Result {
    let (pair, _) = with_srq(dev)?;
    expect_errno(
        pair.responder
            .post_recv(&[RecvWr::new(1, pair.remote.sge(0, 8))]),
        EINVAL,
    );
    pair.check_traffic();
    Ok(())
}

fn receives_outlive_a_failed_qp(dev: &Device) -> Result {
    let (pair, _) = with_srq(dev)?;
    pair.receive(1)?;
    pair.responder.set_state(State::ERR)?;
    expect_no_completion(&pair.recv_cq);
    pair.reconnect()?;
    pair.send(8);
    expect_success(&pair.recv_cq, 1);
    Ok(())
}

fn uses_its_own_pd(dev: &Device) -> Result {
    let pd = dev.context.alloc_pd()?;
    let mut pair = pair_on_srq(dev, &pd.create_srq(4, 1)?)?;
    pair.remote = pd.register(&pair.remote, FULL_ACCESS)?;
    pair.check(Transfer::Send, 3000);
    Ok(())
}

/// The event comes once, when fewer receives than the limit are left, and disarms the limit.
fn limit(dev: &Device) -> Result {
    let (pair, srq) = with_srq(dev)?;
    (0..8).try_for_each(|id| pair.receive(id))?;
    for (limit, sends_down_to_it) in [(6, 2), (3, 1)] {
        srq.arm(limit)?;
        (0..sends_down_to_it).for_each(|_| pair.send(8));
        dev.expect_events(&[]);
        assert_eq!(srq.query()?.srq_limit, limit);
        pair.send(8);
        dev.expect_events(&[(EventType::SRQ_LIMIT_REACHED, srq.element())]);
        assert_eq!(srq.query()?.srq_limit, 0);
        pair.send(8);
    }
    dev.expect_events(&[]);
    Ok(())
}

fn limit_out_of_range(dev: &Device) -> Result {
    let srq = dev.pd.create_srq(16, 1)?;
    expect_errno(srq.arm(srq.query()?.max_wr + 1), EINVAL);
    assert_eq!(srq.query()?.srq_limit, 0);
    Ok(())
}

/// The SRQ grows and shrinks while its WQEs wrap around the end of the ring.
fn resize_keeps_receives(dev: &Device) -> Result {
    dev.require_cap(DeviceCaps::SRQ_RESIZE)?;
    let (pair, srq) = with_srq(dev)?;
    (0..11).for_each(|_| pair.sync_responder());
    let post = |id: u64| pair.receive_into(id, &[pair.remote.sge(id as usize * 8, 8)]);
    let consume = |id| {
        pair.local.write(0, &pattern::bytes(8, id));
        pair.send(8);
        expect_success(&pair.recv_cq, id);
        assert_same_bytes(
            &pair.remote.read(id as usize * 8, 8),
            &pattern::bytes(8, id),
        );
    };
    (0..14).try_for_each(post)?;
    srq.resize(100)?;
    assert!(srq.query()?.max_wr >= 100);
    (14..100).try_for_each(post)?;
    (0..95).for_each(consume);
    srq.resize(8)?;
    (95..100).for_each(consume);
    pair.check_traffic();
    Ok(())
}

fn resize_out_of_range(dev: &Device) -> Result {
    dev.require_cap(DeviceCaps::SRQ_RESIZE)?;
    let (pair, srq) = with_srq(dev)?;
    let before = srq.query()?.max_wr;
    (0..10).try_for_each(|id| pair.receive(id))?;
    expect_errno(srq.resize(dev.limits.max_srq_wr as u32 + 1), EINVAL);
    expect_errno(srq.resize(2), EINVAL);
    assert_eq!(srq.query()?.max_wr, before);
    for id in 0..10 {
        pair.send(8);
        expect_success(&pair.recv_cq, id);
    }
    Ok(())
}
