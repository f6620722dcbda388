// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The time that it takes to create and destroy objects.

use crate::device::{timed, Device};
use crate::report;
use anyhow::Result;
use ferro_verbs::Memory;

/// perftest's depth of a send queue.
const DEPTH: u32 = 128;

pub fn domains(device: &Device, count: usize) -> Result<()> {
    drop(device.context.alloc_pd()?);
    let allocate = || (0..count).map(|_| Ok(device.context.alloc_pd()?)).collect();
    let (domains, allocate): (Vec<_>, _) = timed(allocate)?;
    report_each(
        count,
        [("allocate", allocate), ("free", time_to_drop(domains)?)],
    );
    Ok(())
}

pub fn queue_pairs(device: &Device, count: usize) -> Result<()> {
    let cq = device.context.create_cq(1)?;
    let cycle = |count: usize| -> Result<[f64; 3]> {
        let create = || (0..count).map(|_| device.create_qp(&cq, DEPTH)).collect();
        let (qps, create): (Vec<_>, _) = timed(create)?;
        let mut ends = qps.iter().zip(qps.iter().rev());
        let ((), connect) = timed(|| ends.try_for_each(|(qp, peer)| device.connect(qp, peer)))?;
        Ok([create, connect, time_to_drop(qps)?])
    };
    // An emulated processor first has to translate the code.
    cycle(2)?;
    report_each(
        count,
        ["create", "connect", "destroy"]
            .into_iter()
            .zip(cycle(count)?),
    );
    Ok(())
}

pub fn regions(device: &Device, bytes: usize, count: usize) -> Result<()> {
    let memory = Memory::new(bytes)?;
    // The first registration faults the pages in, which is not the device's work.
    drop(device.register(&memory)?);
    let register = || (0..count).map(|_| device.register(&memory)).collect();
    let (regions, register): (Vec<_>, _) = timed(register)?;
    report_each(
        count,
        [
            ("register", register),
            ("deregister", time_to_drop(regions)?),
        ],
    );
    Ok(())
}

/// Comes after all the timing, since output keeps the guest's agent and the host busy for a while.
fn report_each<'a>(count: usize, totals: impl IntoIterator<Item = (&'a str, f64)>) {
    for (name, total) in totals {
        report(name, total / count as f64, "us");
    }
}

fn time_to_drop<T>(objects: Vec<T>) -> Result<f64> {
    let destroy = || {
        drop(objects);
        Ok(())
    };
    Ok(timed(destroy)?.1)
}
