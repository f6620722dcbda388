// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Shared receive queues.

use super::prelude::*;

tests! {
    transfers: OWN_QUEUE,
    shared_by_several_qps,
    qp_takes_no_receives,
    receives_outlive_a_failed_qp: RELIABLE,
    uses_its_own_pd,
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
