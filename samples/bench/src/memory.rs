// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The part `memory`: bandwidth with each kind of region, and what a page fault costs.

use crate::args::Part;
use crate::device::Device::{Ferro, Rxe};
use crate::each_round;
use crate::floors::Floor;
use crate::measure::Measurement;
use crate::results::Target::AtLeast;
use crate::results::{Comparison, Section, FERRO};
use crate::testbed::Testbed;
use anyhow::Result;

const ORDERINGS: [&str; 2] = ["relaxed", "ordinary"];
/// All but the first are the same scattered pages.
const REGIONS: [&str; 4] = ["contiguous", "pinned", "ODP", "dma-buf"];
const WRITES: [&str; 3] = ["no fault", "local fault", "remote fault"];

pub fn measure(rounds: usize) -> Result<Section> {
    let testbed = Testbed::start(1, &[Ferro, Rxe])?;
    let (mut section, mut floors) = (Section::new(Part::Memory), Section::new(Part::Floors));
    for _ in each_round(Part::Memory, rounds) {
        for ordering in ORDERINGS {
            Floor::Memcpy.measure(&mut floors)?;
            Floor::PageCopies.measure(&mut floors)?;
            let measurement = Measurement::take(&testbed, Ferro, &format!("regions {ordering}"))?;
            for region in REGIONS {
                let case = format!("{region}, {ordering}");
                measurement.record(region, "MiB/s", &mut section, &case)?;
            }
        }
        for device in [Ferro, Rxe] {
            let measurement = Measurement::take(&testbed, device, "page-faults")?;
            for write in WRITES {
                measurement.record(write, "us", &mut section, &format!("64 B, {write}"))?;
            }
        }
    }
    testbed.finish()?;

    for ordering in ORDERINGS {
        let [contiguous, pinned, others @ ..] = REGIONS.map(|kind| format!("{kind}, {ordering}"));
        // A shared host slows one core for seconds on end, which is more than the gap in question.
        for (case, floor, target) in [
            (&contiguous, Floor::Memcpy, None),
            (&pinned, Floor::Memcpy, None),
            (&pinned, Floor::PageCopies, Some(AtLeast(0.9))),
        ] {
            section.comparisons.push(Comparison {
                case: format!("{case}, best round"),
                unit: "MiB/s",
                value: section.samples(case, FERRO).max(),
                reference: Some(floor.highest(&floors)),
                target,
            });
        }
        let reference = ("pinned", section.median(&pinned, FERRO));
        for case in others {
            section.compare(&case, Some(reference), Some(AtLeast(0.85)));
        }
    }
    for case in WRITES.map(|write| format!("64 B, {write}")) {
        let reference = (Rxe.name(), section.median(&case, Rxe.name()));
        section.compare(&case, Some(reference), None);
    }
    Ok(section)
}
