// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Completion channels.

use super::prelude::*;

tests! {
    once_per_arming: EVERY,
    send_side: RELIABLE,
    no_lost_wakeup: RELIABLE,
    solicited_only: EVERY,
    solicited_only_wakes_on_error,
    any_overrides_solicited,
    every_vector,
}

/// A link whose receive completions notify the channel.
fn notifying(rig: &Rig, vector: u32) -> Result<(Link, Channel)> {
    let channel = rig.context.create_channel()?;
    let cq = rig.context.create_cq_with(CqInit {
        entries: 16,
        channel: Some(&channel),
        vector,
        ..CqInit::default()
    })?;
    Ok((
        rig.link_with(Setup {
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

fn once_per_arming(rig: &Rig) -> Result {
    let (link, channel) = notifying(rig, 0)?;
    link.settle();
    assert_eq!(channel.wait(QUIET)?, None, "notified without arming");
    link.recv_cq.arm(false)?;
    link.recv_cq.arm(false)?;
    link.receive(1)?;
    link.send(8);
    expect_wakeup(&channel, &link.recv_cq, 1);
    link.settle();
    assert_eq!(channel.wait(QUIET)?, None, "notified twice");
    Ok(())
}

fn send_side(rig: &Rig) -> Result {
    let (other, channel) = notifying(rig, 0)?;
    let cq = rig.context.create_cq_with(CqInit {
        entries: 16,
        channel: Some(&channel),
        ..CqInit::default()
    })?;
    let link = rig.link_with(Setup {
        send_cq: Some(cq.clone()),
        ..Setup::default()
    })?;
    other.recv_cq.arm(false)?;
    for (id, op) in [
        (1, Op::Write(link.remote.at(0))),
        (2, Op::Read(link.remote.at(0))),
    ] {
        cq.arm(false)?;
        link.post(&[link.wr(op, link.local.sge(0, 5000)).id(id)])?;
        expect_wakeup(&channel, &cq, id);
    }
    Ok(())
}

/// Arming races with the completion: one of the poll after it and the notification must see it.
fn no_lost_wakeup(rig: &Rig) -> Result {
    let (link, channel) = notifying(rig, 0)?;
    for id in 0..300 {
        link.receive(id)?;
        link.post(&[link.send_wr(id, 8)])?;
        (0..id * 20).for_each(|spin| _ = std::hint::black_box(spin));
        let wc = loop {
            link.recv_cq.arm(false)?;
            match link.recv_cq.poll()? {
                Some(wc) => break wc,
                None => assert!(
                    channel.wait(deadline())?.is_some(),
                    "message {id} woke nobody"
                ),
            }
        };
        assert_eq!((wc.id, wc.status), (id, Status::SUCCESS));
        succeed(&link.send_cq, id);
    }
    Ok(())
}

fn solicited_only(rig: &Rig) -> Result {
    let (link, channel) = notifying(rig, 0)?;
    let mut ops = vec![(Op::Send, 8)];
    if rig.kind != QpType::UD {
        ops.extend([
            (Op::SendImm(1), 3000),
            (Op::WriteImm(link.remote.at(0), 1), 3000),
        ]);
    }
    for (op, len) in ops {
        link.recv_cq.arm(true)?;
        link.settle();
        assert_eq!(
            channel.wait(QUIET)?,
            None,
            "notified of an unsolicited message"
        );
        link.receive(1)?;
        link.post(&[link
            .wr(op, link.local.sge(0, len))
            .with(SendFlags::SOLICITED)])?;
        expect_wakeup(&channel, &link.recv_cq, 1);
        succeed(&link.send_cq, 0);
    }
    Ok(())
}

fn solicited_only_wakes_on_error(rig: &Rig) -> Result {
    let (link, channel) = notifying(rig, 0)?;
    link.receive(1)?;
    link.recv_cq.arm(true)?;
    link.responder.set_state(State::ERR)?;
    expect_wakeup(&channel, &link.recv_cq, 1);
    Ok(())
}

fn any_overrides_solicited(rig: &Rig) -> Result {
    let (link, channel) = notifying(rig, 0)?;
    for first in [true, false] {
        link.recv_cq.arm(first)?;
        link.recv_cq.arm(!first)?;
        link.receive(1)?;
        link.send(8);
        expect_wakeup(&channel, &link.recv_cq, 1);
    }
    Ok(())
}

fn every_vector(rig: &Rig) -> Result {
    let vectors = rig.context.completion_vectors();
    assert!(vectors > 0);
    for vector in 0..vectors {
        let (link, channel) = notifying(rig, vector)?;
        link.recv_cq.arm(false)?;
        link.receive(1)?;
        link.send(8);
        expect_wakeup(&channel, &link.recv_cq, 1);
    }
    refused(
        rig.context.create_cq_with(CqInit {
            entries: 1,
            vector: vectors,
            ..CqInit::default()
        }),
        EINVAL,
    );
    Ok(())
}
