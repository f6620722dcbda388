// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Shared receive queues.

use super::prelude::*;

tests! {
    transfers: OWN_QUEUE,
    shared_by_several_qps,
    qp_takes_no_receives,
    receives_outlive_a_failed_qp: RELIABLE,
    uses_its_own_pd,
    limit: RELIABLE,
    limit_out_of_range,
    resize_keeps_receives: RELIABLE,
    resize_out_of_range,
}

pub fn with_srq(rig: &Rig) -> Result<(Link, Srq)> {
    let link = rig.link_with(Setup {
        srq: true,
        sges: 3,
        ..Setup::default()
    })?;
    let srq = link.srq.clone().ok_or("the link has no SRQ")?;
    Ok((link, srq))
}

/// A connected link whose responder takes its receives from `srq`.
pub fn joining(rig: &Rig, srq: &Srq) -> Result<Link> {
    let mut link = rig.unconnected(Setup::default())?;
    link.responder = rig.pd.create_qp(QpInit {
        srq: Some(srq),
        ..QpInit::new(rig.kind, &link.recv_cq, 1)
    })?;
    link.srq = Some(srq.clone());
    link.connect()?;
    Ok(link)
}

fn transfers(rig: &Rig) -> Result {
    let (link, _) = with_srq(rig)?;
    (0..20).for_each(|_| link.check_alive());
    link.check_pieces(
        Verb::Send,
        &[(0, 1000)],
        &[(3000, 1), (2000, 499), (0, 500)],
    );
    Ok(())
}

/// Messages of many packets arrive on several QPs at once, and each keeps to one receive.
fn shared_by_several_qps(rig: &Rig) -> Result {
    const LEN: usize = 30_000;
    let srq = rig.pd.create_srq(4, 1)?;
    let links = (0..4)
        .map(|_| joining(rig, &srq))
        .collect::<Result<Vec<_>>>()?;
    let pool = rig.region(4 * LEN, FULL)?;
    for (id, link) in (0..).zip(&links) {
        link.local.write(0, &pattern::bytes(LEN, id));
        srq.post_recv(&[RecvWr::new(id, pool.sge(id as usize * LEN, LEN))])?;
    }
    links
        .iter()
        .try_for_each(|link| link.post(&[link.send_wr(0, LEN)]))?;
    for link in &links {
        let wc = next(&link.recv_cq);
        assert_eq!(
            (wc.status, wc.qp_num),
            (Status::SUCCESS, link.responder.number())
        );
        same_bytes(
            &pool.read(wc.id as usize * LEN, LEN),
            &link.local.read(0, LEN),
        );
    }
    Ok(())
}

fn qp_takes_no_receives(rig: &Rig) -> Result {
    let (link, _) = with_srq(rig)?;
    refused(
        link.responder
            .post_recv(&[RecvWr::new(1, link.remote.sge(0, 8))]),
        EINVAL,
    );
    link.check_alive();
    Ok(())
}

fn receives_outlive_a_failed_qp(rig: &Rig) -> Result {
    let (link, _) = with_srq(rig)?;
    link.receive(1)?;
    link.responder.set_state(State::ERR)?;
    expect_quiet(&link.recv_cq);
    link.reconnect()?;
    link.send(8);
    succeed(&link.recv_cq, 1);
    Ok(())
}

fn uses_its_own_pd(rig: &Rig) -> Result {
    let pd = rig.context.alloc_pd()?;
    let mut link = joining(rig, &pd.create_srq(4, 1)?)?;
    link.remote = pd.register(&link.remote, FULL)?;
    link.check(Verb::Send, 3000);
    Ok(())
}

/// The event comes once, when fewer receives than the limit are left, and disarms the limit.
fn limit(rig: &Rig) -> Result {
    let (link, srq) = with_srq(rig)?;
    (0..8).try_for_each(|id| link.receive(id))?;
    for (limit, sends_down_to_it) in [(6, 2), (3, 1)] {
        srq.arm(limit)?;
        (0..sends_down_to_it).for_each(|_| link.send(8));
        rig.expect_events(&[]);
        assert_eq!(srq.query()?.srq_limit, limit);
        link.send(8);
        rig.expect_events(&[(EventType::SRQ_LIMIT_REACHED, srq.element())]);
        assert_eq!(srq.query()?.srq_limit, 0);
        link.send(8);
    }
    rig.expect_events(&[]);
    Ok(())
}

fn limit_out_of_range(rig: &Rig) -> Result {
    let srq = rig.pd.create_srq(16, 1)?;
    refused(srq.arm(srq.query()?.max_wr + 1), EINVAL);
    assert_eq!(srq.query()?.srq_limit, 0);
    Ok(())
}

/// The queue grows and shrinks while its receives lie across the end of the ring.
fn resize_keeps_receives(rig: &Rig) -> Result {
    rig.require_cap(DeviceCaps::SRQ_RESIZE)?;
    let (link, srq) = with_srq(rig)?;
    (0..11).for_each(|_| link.settle());
    let post = |id: u64| link.receive_into(id, &[link.remote.sge(id as usize * 8, 8)]);
    let consume = |id| {
        link.local.write(0, &pattern::bytes(8, id));
        link.send(8);
        succeed(&link.recv_cq, id);
        same_bytes(
            &link.remote.read(id as usize * 8, 8),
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
    link.check_alive();
    Ok(())
}

fn resize_out_of_range(rig: &Rig) -> Result {
    rig.require_cap(DeviceCaps::SRQ_RESIZE)?;
    let (link, srq) = with_srq(rig)?;
    let before = srq.query()?.max_wr;
    (0..10).try_for_each(|id| link.receive(id))?;
    refused(srq.resize(rig.limits.max_srq_wr as u32 + 1), EINVAL);
    refused(srq.resize(2), EINVAL);
    assert_eq!(srq.query()?.max_wr, before);
    for id in 0..10 {
        link.send(8);
        succeed(&link.recv_cq, id);
    }
    Ok(())
}
