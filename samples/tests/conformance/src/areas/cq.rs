// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Completion queues: resizing, extended polling, timestamps and overrun.

use super::prelude::*;

tests! {
    resize_keeps_entries,
    resize_below_contents,
    resize_under_traffic,
    resize_keeps_arming,
    extended_fields: ALL_TYPES,
    extended_batches_skip_nothing,
    extended_errors,
    single_threaded,
    timestamps,
    overrun: RELIABLE,
}

/// Leaves receive completions with these `wr_id`s in the responder's CQ.
fn fill(pair: &QpPair, ids: std::ops::Range<u64>) -> Result {
    for id in ids {
        pair.receive(id)?;
        pair.send(8);
    }
    Ok(())
}

fn drain(cq: &Cq, ids: std::ops::Range<u64>) {
    ids.for_each(|id| _ = expect_success(cq, id));
}

fn pair_with_recv_cq(dev: &Device, init: CqInit<'_>) -> Result<QpPair> {
    let recv_cq = Some(dev.skip_if_unsupported(dev.context.create_cq_with(init))?);
    dev.pair_with(Setup {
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

/// The CQEs wrap around the end of the ring both when it grows and when it shrinks.
fn resize_keeps_entries(dev: &Device) -> Result {
    let pair = pair_with_recv_cq(dev, sized(8))?;
    let cq = &pair.recv_cq;
    (0..5).for_each(|_| pair.sync_responder());
    fill(&pair, 0..7)?;
    dev.skip_if_unsupported(cq.resize(60))?;
    assert!(cq.capacity() >= 60);
    fill(&pair, 7..60)?;
    drain(cq, 0..56);
    fill(&pair, 60..62)?;
    cq.resize(7)?;
    drain(cq, 56..62);
    (0..5).for_each(|_| pair.check_traffic());
    Ok(())
}

fn resize_below_contents(dev: &Device) -> Result {
    let pair = pair_with_recv_cq(dev, sized(32))?;
    let (cq, before) = (&pair.recv_cq, pair.recv_cq.capacity());
    fill(&pair, 0..20)?;
    expect_errno(cq.resize(4), EINVAL);
    expect_errno(cq.resize(dev.limits.max_cqe as u32 + 1), EINVAL);
    assert_eq!(cq.capacity(), before);
    drain(cq, 0..20);
    Ok(())
}

fn resize_under_traffic(dev: &Device) -> Result {
    let pair = dev.pair()?;
    for round in 0..40 {
        let ids = round * 13..(round + 1) * 13;
        let write = |id| {
            pair.wr(Op::Write(pair.remote.at(0)), pair.local.sge(0, 30_000))
                .id(id)
        };
        pair.post(&Vec::from_iter(ids.clone().map(write)))?;
        dev.skip_if_unsupported(pair.send_cq.resize([16, 300, 50][round as usize % 3]))?;
        drain(&pair.send_cq, ids);
    }
    Ok(())
}

fn resize_keeps_arming(dev: &Device) -> Result {
    let channel = dev.context.create_channel()?;
    let pair = pair_with_recv_cq(
        dev,
        CqInit {
            channel: Some(&channel),
            ..sized(8)
        },
    )?;
    pair.recv_cq.arm(false)?;
    dev.skip_if_unsupported(pair.recv_cq.resize(100))?;
    pair.sync_responder();
    assert_eq!(channel.wait(deadline())?, Some(pair.recv_cq.element()));
    pair.recv_cq.resize(8)?;
    pair.sync_responder();
    assert_eq!(channel.wait(QUIET_TIME)?, None, "resizing armed the queue");
    Ok(())
}

#[track_caller]
fn next_batch(cq: &Cq, max: usize) -> Vec<Completion> {
    wait_for("completions", || {
        Some(cq.poll_extended(max).unwrap()).filter(|batch| !batch.is_empty())
    })
}

/// The same message reads the same through both interfaces.
fn extended_fields(dev: &Device) -> Result {
    let pair = pair_with_recv_cq(dev, extended())?;
    for op in [Op::Send, Op::SendImm(0x0102_0304)] {
        for _ in 0..2 {
            pair.receive(5)?;
            pair.post_and_expect(op, pair.local.sge(0, 123), Status::SUCCESS);
        }
        let plain = expect_success(&pair.recv_cq, 5);
        assert_eq!(next_batch(&pair.recv_cq, 1), [plain]);
    }
    Ok(())
}

/// Some batches end at their maximum, and some on an empty CQ.
fn extended_batches_skip_nothing(dev: &Device) -> Result {
    let pair = pair_with_recv_cq(dev, extended())?;
    let mut ids = Vec::new();
    for (round, max) in (0..).zip([1, 2, 3, 5, 100, 100, 4]) {
        assert_eq!(pair.recv_cq.poll_extended(max)?, []);
        fill(&pair, round * 5..(round + 1) * 5)?;
        while ids.len() < (round as usize + 1) * 5 {
            ids.extend(next_batch(&pair.recv_cq, max).iter().map(|wc| wc.id));
        }
    }
    assert_eq!(ids, Vec::from_iter(0..35));
    Ok(())
}

fn extended_errors(dev: &Device) -> Result {
    let pair = pair_with_recv_cq(dev, extended())?;
    pair.receive(3)?;
    pair.responder.set_state(State::ERR)?;
    let wc = next_batch(&pair.recv_cq, 1)[0];
    assert_eq!(
        (wc.id, wc.status, wc.qp_num),
        (3, Status::WR_FLUSH_ERR, pair.responder.number())
    );
    Ok(())
}

fn single_threaded(dev: &Device) -> Result {
    let pair = pair_with_recv_cq(
        dev,
        CqInit {
            single_threaded: true,
            ..extended()
        },
    )?;
    pair.check_traffic();
    fill(&pair, 0..2)?;
    assert_eq!(next_batch(&pair.recv_cq, 1)[0].id, 0);
    drain(&pair.recv_cq, 1..2);
    Ok(())
}

/// Timestamps agree with the host's clock, within the uncertainty of the measurement.
fn timestamps(dev: &Device) -> Result {
    let device = dev.context.query()?;
    require(
        device.completion_timestamp_mask != 0,
        "the device has no timestamps",
    )?;
    let pair = pair_with_recv_cq(
        dev,
        CqInit {
            timestamps: true,
            ..extended()
        },
    )?;
    let stamp = || -> Result<_> {
        let before = std::time::Instant::now();
        let earliest = dev.skip_if_unsupported(dev.context.clock())?;
        fill(&pair, 0..1)?;
        let ticks = next_batch(&pair.recv_cq, 1)[0]
            .timestamp
            .ok_or("no timestamp")?;
        let latest = dev.context.clock()?;
        assert!(
            (earliest..=latest).contains(&ticks),
            "{ticks} is not in {earliest}..={latest}"
        );
        Ok((before, ticks, std::time::Instant::now()))
    };
    let first = stamp()?;
    std::thread::sleep(QUIET_TIME);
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

/// A QP pair whose requester has just produced one CQE more than its CQ holds.
pub fn overrun_pair(dev: &Device) -> Result<QpPair> {
    let cq = dev.context.create_cq(4)?;
    let count = cq.capacity() + 1;
    let pair = dev.pair_with(Setup {
        send_cq: Some(cq),
        depth: count,
        ..Setup::default()
    })?;
    pair.post(&vec![
        pair.wr(Op::Write(pair.remote.at(0)), vec![]);
        count as usize
    ])?;
    Ok(pair)
}

/// The CQ and its QP stay in error, and other QPs are unaffected.
fn overrun(dev: &Device) -> Result {
    let unrelated = dev.pair()?;
    let pair = overrun_pair(dev)?;
    dev.expect_events(&[
        (EventType::CQ_ERR, pair.send_cq.element()),
        (EventType::QP_FATAL, pair.requester.element()),
    ]);
    assert_eq!(pair.requester.state()?, State::ERR);

    // Whether earlier CQEs can still be polled depends on the device.
    while let Ok(Some(_)) = pair.send_cq.poll() {}
    pair.post(&[pair.send_wr(1, 8)])?;
    unrelated.check_traffic();
    dev.expect_events(&[]);
    assert!(
        !matches!(pair.send_cq.poll(), Ok(Some(_))),
        "the queue came back to life"
    );
    Ok(())
}
