// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Completion queues: resizing, extended polling, timestamps and overrun.

use super::prelude::*;

tests! {
    resize_keeps_entries,
    resize_below_contents,
    resize_under_traffic,
    resize_keeps_arming,
    extended_fields: EVERY,
    extended_batches_skip_nothing,
    extended_errors,
    single_threaded,
    timestamps,
    overrun: RELIABLE,
}

/// Leaves the completions of receives with these ids in the responder's queue.
fn fill(link: &Link, ids: std::ops::Range<u64>) -> Result {
    for id in ids {
        link.receive(id)?;
        link.send(8);
    }
    Ok(())
}

fn drain(cq: &Cq, ids: std::ops::Range<u64>) {
    ids.for_each(|id| _ = succeed(cq, id));
}

fn receiving_on(rig: &Rig, init: CqInit<'_>) -> Result<Link> {
    let recv_cq = Some(rig.optional(rig.context.create_cq_with(init))?);
    rig.link_with(Setup {
        recv_cq,
        ..Setup::default()
    })
}

fn sized(entries: u32) -> CqInit<'static> {
    CqInit {
        entries,
        ..CqInit::default()
    }
}

fn extended() -> CqInit<'static> {
    CqInit {
        extended: true,
        ..sized(64)
    }
}

/// The entries lie across the end of the ring both when it grows and when it shrinks.
fn resize_keeps_entries(rig: &Rig) -> Result {
    let link = receiving_on(rig, sized(8))?;
    let cq = &link.recv_cq;
    (0..5).for_each(|_| link.settle());
    fill(&link, 0..7)?;
    rig.optional(cq.resize(60))?;
    assert!(cq.capacity() >= 60);
    fill(&link, 7..60)?;
    drain(cq, 0..56);
    fill(&link, 60..62)?;
    cq.resize(7)?;
    drain(cq, 56..62);
    (0..5).for_each(|_| link.check_alive());
    Ok(())
}

fn resize_below_contents(rig: &Rig) -> Result {
    let link = receiving_on(rig, sized(32))?;
    let (cq, before) = (&link.recv_cq, link.recv_cq.capacity());
    fill(&link, 0..20)?;
    refused(cq.resize(4), EINVAL);
    refused(cq.resize(rig.limits.max_cqe as u32 + 1), EINVAL);
    assert_eq!(cq.capacity(), before);
    drain(cq, 0..20);
    Ok(())
}

fn resize_under_traffic(rig: &Rig) -> Result {
    let link = rig.link()?;
    for round in 0..40 {
        let ids = round * 13..(round + 1) * 13;
        let write = |id| {
            link.wr(Op::Write(link.remote.at(0)), link.local.sge(0, 30_000))
                .id(id)
        };
        link.post(&Vec::from_iter(ids.clone().map(write)))?;
        rig.optional(link.send_cq.resize([16, 300, 50][round as usize % 3]))?;
        drain(&link.send_cq, ids);
    }
    Ok(())
}

fn resize_keeps_arming(rig: &Rig) -> Result {
    let channel = rig.context.create_channel()?;
    let link = receiving_on(
        rig,
        CqInit {
            channel: Some(&channel),
            ..sized(8)
        },
    )?;
    link.recv_cq.arm(false)?;
    rig.optional(link.recv_cq.resize(100))?;
    link.settle();
    assert_eq!(channel.wait(deadline())?, Some(link.recv_cq.element()));
    link.recv_cq.resize(8)?;
    link.settle();
    assert_eq!(channel.wait(QUIET)?, None, "resizing armed the queue");
    Ok(())
}

#[track_caller]
fn next_batch(cq: &Cq, most: usize) -> Vec<Completion> {
    eventually("completions", || {
        Some(cq.poll_extended(most).unwrap()).filter(|batch| !batch.is_empty())
    })
}

/// The same message reads the same through both interfaces.
fn extended_fields(rig: &Rig) -> Result {
    let link = receiving_on(rig, extended())?;
    for op in [Op::Send, Op::SendImm(0x0102_0304)] {
        for _ in 0..2 {
            link.receive(5)?;
            link.perform(op, link.local.sge(0, 123), Status::SUCCESS);
        }
        let plain = succeed(&link.recv_cq, 5);
        assert_eq!(next_batch(&link.recv_cq, 1), [plain]);
    }
    Ok(())
}

/// Batches end both by choice and by running dry.
fn extended_batches_skip_nothing(rig: &Rig) -> Result {
    let link = receiving_on(rig, extended())?;
    let mut ids = Vec::new();
    for (round, most) in (0..).zip([1, 2, 3, 5, 100, 100, 4]) {
        assert_eq!(link.recv_cq.poll_extended(most)?, []);
        fill(&link, round * 5..(round + 1) * 5)?;
        while ids.len() < (round as usize + 1) * 5 {
            ids.extend(next_batch(&link.recv_cq, most).iter().map(|wc| wc.id));
        }
    }
    assert_eq!(ids, Vec::from_iter(0..35));
    Ok(())
}

fn extended_errors(rig: &Rig) -> Result {
    let link = receiving_on(rig, extended())?;
    link.receive(3)?;
    link.responder.set_state(State::ERR)?;
    let wc = next_batch(&link.recv_cq, 1)[0];
    assert_eq!(
        (wc.id, wc.status, wc.qp_num),
        (3, Status::WR_FLUSH_ERR, link.responder.number())
    );
    Ok(())
}

fn single_threaded(rig: &Rig) -> Result {
    let link = receiving_on(
        rig,
        CqInit {
            single_threaded: true,
            ..extended()
        },
    )?;
    link.check_alive();
    fill(&link, 0..2)?;
    assert_eq!(next_batch(&link.recv_cq, 1)[0].id, 0);
    drain(&link.recv_cq, 1..2);
    Ok(())
}

/// The device's clock agrees with the program's, within what the program can know.
fn timestamps(rig: &Rig) -> Result {
    let device = rig.context.query()?;
    require(
        device.completion_timestamp_mask != 0,
        "the device has no timestamps",
    )?;
    let link = receiving_on(
        rig,
        CqInit {
            timestamps: true,
            ..extended()
        },
    )?;
    let stamp = || -> Result<_> {
        let before = std::time::Instant::now();
        let earliest = rig.optional(rig.context.clock())?;
        fill(&link, 0..1)?;
        let ticks = next_batch(&link.recv_cq, 1)[0]
            .timestamp
            .ok_or("no timestamp")?;
        let latest = rig.context.clock()?;
        assert!(
            (earliest..=latest).contains(&ticks),
            "{ticks} is not in {earliest}..={latest}"
        );
        Ok((before, ticks, std::time::Instant::now()))
    };
    let first = stamp()?;
    std::thread::sleep(QUIET);
    let second = stamp()?;
    let ticks = second.1.wrapping_sub(first.1) & device.completion_timestamp_mask;
    let seconds = ticks as f64 / (device.hca_core_clock as f64 * 1000.0);
    let possible =
        (second.0 - first.2).as_secs_f64() * 0.9..(second.2 - first.0).as_secs_f64() * 1.1;
    assert!(
        possible.contains(&seconds),
        "{seconds} s is not in {possible:?}"
    );
    Ok(())
}

/// A link whose requester has just made one completion more than its queue holds.
pub fn overrun_link(rig: &Rig) -> Result<Link> {
    let cq = rig.context.create_cq(4)?;
    let count = cq.capacity() + 1;
    let link = rig.link_with(Setup {
        send_cq: Some(cq),
        depth: count,
        ..Setup::default()
    })?;
    link.post(&vec![
        link.wr(Op::Write(link.remote.at(0)), vec![]);
        count as usize
    ])?;
    Ok(link)
}

/// The queue stays in error with its queue pair, and the others go on.
fn overrun(rig: &Rig) -> Result {
    let bystander = rig.link()?;
    let link = overrun_link(rig)?;
    rig.expect_events(&[
        (EventType::CQ_ERR, link.send_cq.element()),
        (EventType::QP_FATAL, link.requester.element()),
    ]);
    assert_eq!(link.requester.state()?, State::ERR);

    // Whether the entries from before can still be polled is up to the device.
    while let Ok(Some(_)) = link.send_cq.poll() {}
    link.post(&[link.send_wr(1, 8)])?;
    bystander.check_alive();
    rig.expect_events(&[]);
    assert!(
        !matches!(link.send_cq.poll(), Ok(Some(_))),
        "the queue came back to life"
    );
    Ok(())
}
