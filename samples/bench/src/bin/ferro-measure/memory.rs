// SPDX-License-Identifier: GPL-2.0 OR MIT

//! How the kind of a region affects its traffic.

use crate::device::{next_completion, quantile, timed, Device};
use crate::report;
use crate::scale::{write_across, MIB, SMALL};
use anyhow::Result;
use clap::ValueEnum;
use ferro_verbs::{Access, Destination, DmaBuf, Memory, Mr, Op, SendWr, PAGE};

const WRITABLE: Access = Access::LOCAL_WRITE.union(Access::REMOTE_WRITE);
/// The writes in one sample, which are all posted at once.
const WRITES: usize = 256;
const SAMPLES: usize = 25;
const FAULTS: usize = 500;

#[derive(Clone, Copy, ValueEnum)]
pub enum Ordering {
    Relaxed,
    Ordinary,
}

/// The regions take turns, so that a drift in the host's speed affects them alike.
pub fn regions(device: &Device, ordering: Ordering) -> Result<()> {
    let access = match ordering {
        Ordering::Relaxed => WRITABLE | Access::RELAXED_ORDERING,
        Ordering::Ordinary => WRITABLE,
    };
    let mut pages = Vec::from_iter(0..2 * MIB / PAGE);
    fastrand::Rng::with_seed(1).shuffle(&mut pages);
    let (scattered, pd) = (DmaBuf::udmabuf(&pages)?, &device.pd);
    let regions = [
        ("contiguous", pd.register(&Memory::new(2 * MIB)?, access)?),
        ("pinned", pd.register(&scattered, access)?),
        ("ODP", pd.register(&scattered, access | Access::ON_DEMAND)?),
        (
            "dma-buf",
            pd.register_dmabuf(&scattered, (0, 2 * MIB), 0, access)?,
        ),
    ];
    let cq = device.context.create_cq(WRITES as u32)?;
    let ends = device.pair(&cq, WRITES as u32)?;
    let sample = |region: &Mr| -> Result<f64> {
        let [write] = write_across(region, MIB, 0);
        let writes = vec![write; WRITES];
        let ((), microseconds) = timed(|| {
            ends[0].post_send(&writes)?;
            (0..WRITES).try_for_each(|_| next_completion(&cq).map(drop))
        })?;
        Ok(WRITES as f64 * 1e6 / microseconds)
    };
    let mut rates = regions.each_ref().map(|_| Vec::new());
    for _ in 0..SAMPLES {
        for ((_, region), rates) in regions.iter().zip(&mut rates) {
            rates.push(sample(region)?);
        }
    }
    for ((name, _), rates) in regions.iter().zip(&mut rates) {
        report(name, quantile(rates, 0.5), "MiB/s");
    }
    Ok(())
}

/// The process has each page already, so only the device lacks it.
pub fn page_faults(device: &Device) -> Result<()> {
    let memory = Memory::sparse(2 * FAULTS * PAGE)?;
    let region = device.pd.register(&memory, WRITABLE | Access::ON_DEMAND)?;
    // rxe would take the pages that were there at the registration.
    (0..2 * FAULTS).for_each(|page| memory.write(page * PAGE, &[1]));
    let cq = device.context.create_cq(1)?;
    let ends = device.pair(&cq, 1)?;
    let write = |from: usize, to: usize| {
        let (op, data) = (
            Op::Write(region.at(to * PAGE)),
            region.sge(from * PAGE, SMALL),
        );
        ends[0].post_send(&[SendWr::new(op, data, &Destination::Connected)])?;
        next_completion(&cq)
    };
    // How far each write moves on from the one before, at its source and at its target.
    for (name, from, to) in [
        ("no fault", 0, 0),
        ("local fault", 2, 0),
        ("remote fault", 0, 2),
    ] {
        let time = |index| Ok(timed(|| write(from * index, to * index + 1))?.1);
        let mut times = (0..FAULTS).map(time).collect::<Result<Vec<_>>>()?;
        report(name, quantile(&mut times, 0.5), "us");
    }
    Ok(())
}
