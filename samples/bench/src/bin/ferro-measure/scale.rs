// SPDX-License-Identifier: GPL-2.0 OR MIT

//! How queue pairs affect each other.

use crate::device::{check_status, next_completion, quantile, timed, Device};
use crate::report;
use anyhow::Result;
use ferro_verbs::{Cq, Destination, Memory, Mr, Op, Qp, RecvWr, SendWr};
use std::io;
use std::time::{Duration, Instant};

pub const MIB: usize = 1 << 20;
pub const SMALL: usize = 64;
/// Large enough that the device, and not this thread, sets the pace.
const BLOCK: usize = 256 << 10;
const SHORT_WAIT: Duration = Duration::from_micros(80);
const STREAM_TIME: Duration = Duration::from_secs(1);

/// A write from the first half of a region to its second.
pub fn write_across(region: &Mr, bytes: usize, id: usize) -> [SendWr<'static>; 1] {
    let (op, data) = (Op::Write(region.at(bytes)), region.sge(0, bytes));
    [SendWr::new(op, data, &Destination::Connected).id(id as u64)]
}

pub fn idle_qps(device: &Device, count: usize) -> Result<()> {
    let cq = device.context.create_cq(4)?;
    let region = device.register(&Memory::new(2 * SMALL)?)?;
    let ends = device.pair(&cq, 1)?;
    let receive = [RecvWr::new(0, region.sge(SMALL, SMALL))];
    let data = region.sge(0, SMALL);
    let send = [SendWr::new(Op::Send, data, &Destination::Connected)];
    let round_trip = || {
        [(0, 1), (1, 0)].into_iter().try_for_each(|(from, to)| {
            ends[to].post_recv(&receive)?;
            ends[from].post_send(&send)?;
            (0..2).try_for_each(|_| next_completion(&cq).map(drop))
        })
    };
    let sample = || -> Result<Vec<_>> {
        (0..50_000)
            .map(|_| Ok(timed(round_trip)?.1 / 2.0))
            .collect()
    };
    // Sample before and after the idle QPs exist, so that a drift in the host's speed cancels out.
    let mut alone = sample()?;
    let idle = device.pairs(&cq, 1, count)?;
    let mut with_idle = [sample()?, sample()?].concat();
    drop(idle);
    alone.extend(sample()?);
    report("alone", quantile(&mut alone, 0.5), "us");
    report("with-idle", quantile(&mut with_idle, 0.5), "us");
    Ok(())
}

/// Keeps `depth` writes posted on each sender. Returns MiB/s, and how many each one completed.
fn stream(cq: &Cq, region: &Mr, senders: &[&Qp], depth: usize) -> Result<(f64, Vec<usize>)> {
    let post = |index: usize| senders[index].post_send(&write_across(region, BLOCK, index));
    let start = Instant::now();
    (0..depth * senders.len()).try_for_each(|turn| post(turn % senders.len()))?;
    let mut counts = vec![0; senders.len()];
    while start.elapsed() < STREAM_TIME {
        for _ in 0..100 {
            let index = next_completion(cq)?.id as usize;
            counts[index] += 1;
            post(index)?;
        }
    }
    (0..depth * senders.len()).try_for_each(|_| next_completion(cq).map(drop))?;
    let blocks = counts.iter().sum::<usize>() + depth * senders.len();
    let mib = (blocks * BLOCK) as f64 / MIB as f64;
    Ok((mib / start.elapsed().as_secs_f64(), counts))
}

pub fn active_qps(device: &Device, count: usize) -> Result<()> {
    const DEPTH: usize = 4;
    const SINGLE_DEPTH: usize = 128;
    let cq = (device.context).create_cq((count * DEPTH + SINGLE_DEPTH) as u32)?;
    let region = device.register(&Memory::new(2 * BLOCK)?)?;
    let single = device.pair(&cq, SINGLE_DEPTH as u32)?;
    let pairs = device.pairs(&cq, DEPTH as u32, count)?;
    let senders: Vec<_> = pairs.iter().flatten().take(count).collect();
    let (one, _) = stream(&cq, &region, &[&single[0]], SINGLE_DEPTH)?;
    report("one", one, "MiB/s");
    let (many, counts) = stream(&cq, &region, &senders, DEPTH)?;
    report("many", many, "MiB/s");
    let mean = counts.iter().sum::<usize>() as f64 / count as f64;
    let least = counts.into_iter().min().unwrap_or(0);
    report("least-share", 100.0 * least as f64 / mean, "%");
    Ok(())
}

pub fn behind_bulk(device: &Device) -> Result<()> {
    const MESSAGE: usize = 1 << 30;
    const MESSAGES: usize = 8;
    const PIECE: usize = 32 * MIB;
    let (small_cq, bulk_cq) = (device.context.create_cq(1)?, device.context.create_cq(2)?);
    let (small, bulk) = (device.pair(&small_cq, 1)?, device.pair(&bulk_cq, 2)?);
    let small_region = device.register(&Memory::new(2 * SMALL)?)?;
    // Each half of the region is one piece of memory, mapped again and again.
    let order = [[0; MESSAGE / PIECE], [1; MESSAGE / PIECE]].concat();
    let bulk_region = device.register(&Memory::from_pieces(PIECE, &order)?)?;

    let small_write = write_across(&small_region, SMALL, 0);
    let probe = || {
        let write = || {
            small[0].post_send(&small_write)?;
            next_completion(&small_cq)
        };
        timed(write).map(|(_, time)| time)
    };
    let mut alone = (0..10_000).map(|_| probe()).collect::<Result<Vec<_>>>()?;
    let post_bulk = || bulk[0].post_send(&write_across(&bulk_region, MESSAGE, 0));
    // The first transfer faults the pages in on the host.
    post_bulk()?;
    next_completion(&bulk_cq)?;

    let beside_bulk = |sample: &mut dyn FnMut() -> Result<f64>| -> Result<Vec<f64>> {
        let mut samples = Vec::with_capacity(MIB);
        post_bulk()?;
        for _ in 0..MESSAGES {
            post_bulk()?;
            loop {
                samples.push(sample()?);
                if let Some(completion) = bulk_cq.poll()? {
                    check_status(completion)?;
                    break;
                }
            }
        }
        next_completion(&bulk_cq).map(|_| samples)
    };
    let mut times = beside_bulk(&mut { probe })?;
    // A wait that needs no device shows how long the host keeps this thread from running.
    let mut stalls = beside_bulk(&mut || {
        let start = Instant::now();
        while start.elapsed() < SHORT_WAIT {}
        Ok(start.elapsed().as_secs_f64() * 1e6)
    })?;
    report("stall", quantile(&mut stalls, 1.0), "us");
    report("alone", quantile(&mut alone, 0.5), "us");
    for (name, share) in [("median", 0.5), ("p99", 0.99), ("worst", 1.0)] {
        report(name, quantile(&mut times, share), "us");
    }
    Ok(())
}

pub fn hold(device: &Device, count: usize) -> Result<()> {
    let _pairs = device.pairs(&device.context.create_cq(1)?, 1, count)?;
    println!("ready\t{count}\tQPs");
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}
