// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Completion channels.

use super::prelude::*;
use crate::rdma_tool::rdma;
use std::time::{Duration, Instant};

tests! {
    once_per_arming: ALL_TYPES,
    send_side: RELIABLE,
    no_lost_wakeup: RELIABLE,
    solicited_only: ALL_TYPES,
    solicited_only_wakes_on_error,
    any_overrides_solicited,
    every_vector,
    moderated,
    kernel_moderates_adaptively,
}

/// A QP pair whose receive CQ has a completion channel.
fn pair_with_channel(dev: &Device, vector: u32) -> Result<(QpPair, Channel)> {
    let channel = dev.context.create_channel()?;
    let cq = dev.context.create_cq_with(CqInit {
        entries: 16,
        channel: Some(&channel),
        vector,
        ..CqInit::default()
    })?;
    Ok((
        dev.pair_with(Setup {
            recv_cq: Some(cq),
            ..Setup::default()
        })?,
        channel,
    ))
}

/// Expects a notification, with the completion of `id` already there to be polled.
#[track_caller]
fn expect_wakeup(channel: &Channel, cq: &Cq, id: u64) {
    assert_eq!(channel.wait(deadline()).unwrap(), Some(cq.element()));
    assert_eq!(cq.poll().unwrap().map(|wc| wc.id), Some(id));
}

fn once_per_arming(dev: &Device) -> Result {
    let (pair, channel) = pair_with_channel(dev, 0)?;
    pair.sync_responder();
    assert_eq!(channel.wait(QUIET_TIME)?, None, "notified without arming");
    pair.recv_cq.arm(false)?;
    pair.recv_cq.arm(false)?;
    pair.receive(1)?;
    pair.send(8);
    expect_wakeup(&channel, &pair.recv_cq, 1);
    pair.sync_responder();
    assert_eq!(channel.wait(QUIET_TIME)?, None, "notified twice");
    Ok(())
}

fn send_side(dev: &Device) -> Result {
    let (other, channel) = pair_with_channel(dev, 0)?;
    let cq = dev.context.create_cq_with(CqInit {
        entries: 16,
        channel: Some(&channel),
        ..CqInit::default()
    })?;
    let pair = dev.pair_with(Setup {
        send_cq: Some(cq.clone()),
        ..Setup::default()
    })?;
    other.recv_cq.arm(false)?;
    for (id, op) in [
        (1, Op::Write(pair.remote.at(0))),
        (2, Op::Read(pair.remote.at(0))),
    ] {
        cq.arm(false)?;
        pair.post(&[pair.wr(op, pair.local.sge(0, 5000)).id(id)])?;
        expect_wakeup(&channel, &cq, id);
    }
    Ok(())
}

/// Arming races with the completion: the next poll or the CQ event must report it.
fn no_lost_wakeup(dev: &Device) -> Result {
    let (pair, channel) = pair_with_channel(dev, 0)?;
    for id in 0..300 {
        pair.receive(id)?;
        pair.post(&[pair.send_wr(id, 8)])?;
        (0..id * 20).for_each(|spin| _ = std::hint::black_box(spin));
        let wc = loop {
            pair.recv_cq.arm(false)?;
            match pair.recv_cq.poll()? {
                Some(wc) => break wc,
                None => assert!(
                    channel.wait(deadline())?.is_some(),
                    "message {id} woke nobody"
                ),
            }
        };
        assert_eq!((wc.id, wc.status), (id, Status::SUCCESS));
        expect_success(&pair.send_cq, id);
    }
    Ok(())
}

fn solicited_only(dev: &Device) -> Result {
    let (pair, channel) = pair_with_channel(dev, 0)?;
    let mut ops = vec![(Op::Send, 8)];
    if dev.kind != QpType::UD {
        ops.extend([
            (Op::SendImm(1), 3000),
            (Op::WriteImm(pair.remote.at(0), 1), 3000),
        ]);
    }
    for (op, len) in ops {
        pair.recv_cq.arm(true)?;
        pair.sync_responder();
        assert_eq!(
            channel.wait(QUIET_TIME)?,
            None,
            "notified of an unsolicited message"
        );
        pair.receive(1)?;
        pair.post(&[pair
            .wr(op, pair.local.sge(0, len))
            .with(SendFlags::SOLICITED)])?;
        expect_wakeup(&channel, &pair.recv_cq, 1);
        expect_success(&pair.send_cq, 0);
    }
    Ok(())
}

fn solicited_only_wakes_on_error(dev: &Device) -> Result {
    let (pair, channel) = pair_with_channel(dev, 0)?;
    pair.receive(1)?;
    pair.recv_cq.arm(true)?;
    pair.responder.set_state(State::ERR)?;
    expect_wakeup(&channel, &pair.recv_cq, 1);
    Ok(())
}

fn any_overrides_solicited(dev: &Device) -> Result {
    let (pair, channel) = pair_with_channel(dev, 0)?;
    for first in [true, false] {
        pair.recv_cq.arm(first)?;
        pair.recv_cq.arm(!first)?;
        pair.receive(1)?;
        pair.send(8);
        expect_wakeup(&channel, &pair.recv_cq, 1);
    }
    Ok(())
}

fn every_vector(dev: &Device) -> Result {
    let vectors = dev.context.completion_vectors();
    assert!(vectors > 0);
    for vector in 0..vectors {
        let (pair, channel) = pair_with_channel(dev, vector)?;
        pair.recv_cq.arm(false)?;
        pair.receive(1)?;
        pair.send(8);
        expect_wakeup(&channel, &pair.recv_cq, 1);
    }
    expect_errno(
        dev.context.create_cq_with(CqInit {
            entries: 1,
            vector: vectors,
            ..CqInit::default()
        }),
        EINVAL,
    );
    Ok(())
}

/// Only lower bounds on time are checked, which a slow machine cannot break.
fn moderated(dev: &Device) -> Result {
    let (pair, channel) = pair_with_channel(dev, 0)?;
    let limits = dev.context.query()?.cq_mod_caps;
    dev.skip_if_unsupported(
        pair.recv_cq
            .moderate(limits.max_cq_count, limits.max_cq_period),
    )?;
    let start = Instant::now();
    pair.recv_cq.arm(false)?;
    pair.receive(1)?;
    pair.send(8);
    expect_wakeup(&channel, &pair.recv_cq, 1);
    let period = Duration::from_micros(limits.max_cq_period.into());
    // The guest's clock and the device's run at slightly different rates.
    assert!(
        !period.is_zero() && start.elapsed() >= period.mul_f32(0.9),
        "{:?}",
        start.elapsed()
    );

    pair.recv_cq.moderate(3, limits.max_cq_period)?;
    pair.recv_cq.arm(false)?;
    (0..3).for_each(|_| pair.sync_responder());
    assert_eq!(channel.wait(deadline())?, Some(pair.recv_cq.element()));
    assert_eq!(channel.wait(2 * period)?, None, "notified twice");
    Ok(())
}

fn kernel_moderates_adaptively(dev: &Device) -> Result {
    dev.require_ferro()?;
    let text = rdma(&format!("resource show cq dev {}", dev.context.name()))?;
    assert!(text.contains("adaptive-moderation on"), "{text}");
    Ok(())
}
