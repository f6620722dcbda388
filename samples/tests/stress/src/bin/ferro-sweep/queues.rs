// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Completion queues and shared receive queues.

use crate::{qp::Connection, trial::Trial, verb, Verb};
use anyhow::{ensure, Result};
use ferro_stress::loopback::{Loopback, TIME_LIMIT};
use ferro_verbs::{Channel, Cq, CqInit, Destination, Qp, QpInit, QpType, Srq};

pub fn verbs() -> Vec<Verb> {
    vec![
        verb("channel", |loopback, trial| {
            let channel = trial.create(|| loopback.context.create_channel())?;
            check_notifies(
                loopback,
                &loopback.context.create_cq_with(on(&channel))?,
                &channel,
            )
        })
        .without_commands(),
        verb("cq", |loopback, trial| {
            let channel = loopback.context.create_channel()?;
            let cq = trial.create(|| loopback.context.create_cq_with(on(&channel)))?;
            check_notifies(loopback, &cq, &channel)
        }),
        verb("cq/resize", resize_cq),
        verb("srq", |loopback, trial| {
            let srq = trial.create(|| loopback.pd.create_srq(4, 1))?;
            loopback.echo(&qp_on_srq(loopback, &srq)?, Some(&srq))
        }),
        verb("srq/xrc", |loopback, trial| {
            let xrcd = loopback.context.private_xrcd()?;
            let srq = trial.create(|| loopback.pd.create_xrc_srq(&xrcd, &loopback.cq, 4, 1))?;
            let sender = loopback.pd.create_qp(loopback.init(QpType::XRC_SEND))?;
            Connection::xrc(sender, xrcd.create_target()?, srq).check_traffic(loopback)
        }),
        verb("srq/resize", |loopback, trial| {
            let (depth, _) = modify_srq(loopback, trial, |srq| srq.resize(256))?;
            ensure!(depth == 256, "the SRQ holds {depth}");
            Ok(())
        }),
        verb("srq/limit", |loopback, trial| {
            let (_, limit) = modify_srq(loopback, trial, |srq| srq.arm(1))?;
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

fn completing_on(loopback: &Loopback, cq: &Cq) -> Result<Qp> {
    loopback.connect_to_self(loopback.pd.create_qp(QpInit::new(QpType::UC, cq, 4))?)
}

fn send(loopback: &Loopback, qp: &Qp) -> Result<Vec<u8>> {
    qp.post_recv(&loopback.receive())?;
    loopback.send(qp, &Destination::Connected)
}

fn check_notifies(loopback: &Loopback, cq: &Cq, channel: &Channel) -> Result<()> {
    let qp = completing_on(loopback, cq)?;
    cq.arm(false)?;
    let message = send(loopback, &qp)?;
    ensure!(channel.wait(TIME_LIMIT)? == Some(cq.element()), "no event");
    loopback.check_arrival(cq, &message, &Destination::Connected)
}

/// The CQ holds CQEs during the resize, and takes more afterwards.
fn resize_cq(loopback: &Loopback, trial: &Trial) -> Result<()> {
    let cq = loopback.context.create_cq(4)?;
    let qp = completing_on(loopback, &cq)?;
    let message = send(loopback, &qp)?;
    let wanted = trial.verb(|| cq.resize(256))?.map_or(4, |()| 256);
    ensure!(cq.capacity() == wanted, "the CQ holds {}", cq.capacity());
    loopback.check_arrival(&cq, &message, &Destination::Connected)?;
    loopback.check_arrival(&cq, &send(loopback, &qp)?, &Destination::Connected)
}

fn qp_on_srq(loopback: &Loopback, srq: &Srq) -> Result<Qp> {
    let init = QpInit {
        srq: Some(srq),
        ..loopback.init(QpType::RC)
    };
    loopback.connect_to_self(loopback.pd.create_qp(init)?)
}

/// Changes an SRQ that has a request in it, and returns its new depth and limit.
fn modify_srq(
    loopback: &Loopback,
    trial: &Trial,
    change: impl Fn(&Srq) -> ferro_verbs::Result,
) -> Result<(u32, u32)> {
    let srq = loopback.pd.create_srq(4, 1)?;
    let qp = qp_on_srq(loopback, &srq)?;
    let query = || srq.query().map(|attr| (attr.max_wr, attr.srq_limit));
    let before = query()?;
    srq.post_recv(&loopback.receive())?;
    let unchanged = || {
        ensure!(query()? == before, "the SRQ is now {:?}", query()?);
        loopback.echo(&qp, Some(&srq))
    };
    trial.change(|| change(&srq), unchanged)?;
    let after = query()?;
    loopback.echo(&qp, Some(&srq))?;
    loopback.deliver(&qp, &Destination::Connected)?;
    Ok(after)
}
