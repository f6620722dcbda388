// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Completion queues and shared receive queues.

use crate::{qp::Connection, trial::Trial, verb, Verb};
use anyhow::{ensure, Result};
use ferro_stress::loopback::{Loopback, PATIENCE};
use ferro_verbs::{Channel, Cq, CqInit, Destination, Qp, QpInit, QpType, Srq};

pub fn verbs() -> Vec<Verb> {
    vec![
        verb("channel", |rig, trial| {
            let channel = trial.create(|| rig.context.create_channel())?;
            notifies(rig, &rig.context.create_cq_with(on(&channel))?, &channel)
        })
        .without_commands(),
        verb("cq", |rig, trial| {
            let channel = rig.context.create_channel()?;
            let cq = trial.create(|| rig.context.create_cq_with(on(&channel)))?;
            notifies(rig, &cq, &channel)
        }),
        verb("cq/resize", resize_cq),
        verb("srq", |rig, trial| {
            let srq = trial.create(|| rig.pd.create_srq(4, 1))?;
            rig.echo(&user_of(rig, &srq)?, Some(&srq))
        }),
        verb("srq/xrc", |rig, trial| {
            let xrcd = rig.context.private_xrcd()?;
            let srq = trial.create(|| rig.pd.create_xrc_srq(&xrcd, &rig.cq, 4, 1))?;
            let sender = rig.pd.create_qp(rig.init(QpType::XRC_SEND))?;
            Connection::xrc(sender, xrcd.create_target()?, srq).works(rig)
        }),
        verb("srq/resize", |rig, trial| {
            let (depth, _) = modify_srq(rig, trial, |srq| srq.resize(256))?;
            ensure!(depth == 256, "the SRQ holds {depth}");
            Ok(())
        }),
        verb("srq/limit", |rig, trial| {
            let (_, limit) = modify_srq(rig, trial, |srq| srq.arm(1))?;
            ensure!(limit == 1, "the SRQ's limit is {limit}");
            Ok(())
        }),
    ]
}

fn on(channel: &Channel) -> CqInit<'_> {
    CqInit {
        entries: 4,
        channel: Some(channel),
        ..CqInit::default()
    }
}

fn completing_on(rig: &Loopback, cq: &Cq) -> Result<Qp> {
    rig.looped(rig.pd.create_qp(QpInit::new(QpType::UC, cq, 4))?)
}

fn send(rig: &Loopback, qp: &Qp) -> Result<Vec<u8>> {
    qp.post_recv(&rig.receive())?;
    rig.send(qp, &Destination::Connected)
}

fn notifies(rig: &Loopback, cq: &Cq, channel: &Channel) -> Result<()> {
    let qp = completing_on(rig, cq)?;
    cq.arm(false)?;
    let message = send(rig, &qp)?;
    ensure!(channel.wait(PATIENCE)? == Some(cq.element()), "no event");
    rig.arrived(cq, &message, &Destination::Connected)
}

/// The queue has completions in it, and takes more afterwards.
fn resize_cq(rig: &Loopback, trial: &Trial) -> Result<()> {
    let cq = rig.context.create_cq(4)?;
    let qp = completing_on(rig, &cq)?;
    let message = send(rig, &qp)?;
    let wanted = trial.verb(|| cq.resize(256))?.map_or(4, |()| 256);
    ensure!(cq.capacity() == wanted, "the CQ holds {}", cq.capacity());
    rig.arrived(&cq, &message, &Destination::Connected)?;
    rig.arrived(&cq, &send(rig, &qp)?, &Destination::Connected)
}

fn user_of(rig: &Loopback, srq: &Srq) -> Result<Qp> {
    let init = QpInit {
        srq: Some(srq),
        ..rig.init(QpType::RC)
    };
    rig.looped(rig.pd.create_qp(init)?)
}

/// Changes an SRQ that has a request in it, and returns its new depth and limit.
fn modify_srq(
    rig: &Loopback,
    trial: &Trial,
    change: impl Fn(&Srq) -> ferro_verbs::Result,
) -> Result<(u32, u32)> {
    let srq = rig.pd.create_srq(4, 1)?;
    let qp = user_of(rig, &srq)?;
    let query = || srq.query().map(|attr| (attr.max_wr, attr.srq_limit));
    let before = query()?;
    srq.post_recv(&rig.receive())?;
    let unchanged = || {
        ensure!(query()? == before, "the SRQ is now {:?}", query()?);
        rig.echo(&qp, Some(&srq))
    };
    trial.change(|| change(&srq), unchanged)?;
    let after = query()?;
    rig.echo(&qp, Some(&srq))?;
    rig.deliver(&qp, &Destination::Connected)?;
    Ok(after)
}
