// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The part `control`: creating and destroying objects, beside rxe and in growing numbers.

use crate::args::Part;
use crate::device::Device::{self, Ferro, Rxe};
use crate::measure::Measurement;
use crate::results::Target::AtMost;
use crate::results::{Comparison, Section, FERRO};
use crate::testbed::Testbed;
use crate::{each_round, size_name};
use anyhow::Result;

#[derive(Clone, Copy, PartialEq)]
enum Object {
    Pd,
    Qp,
    Region(u64),
}

/// A number of objects that are all alive at the peak.
#[derive(Clone, Copy, PartialEq)]
struct Batch(Object, u32);

/// The batches that run on both devices.
const BESIDE_RXE: [Batch; 4] = [
    Batch(Object::Qp, 100),
    Batch(Object::Region(4 << 10), 100),
    Batch(Object::Region(1 << 20), 20),
    Batch(Object::Region(256 << 20), 2),
];

/// The batches that Ferro also runs with ten times the objects.
const SCALED_UP: [Batch; 2] = [BESIDE_RXE[0], BESIDE_RXE[1]];

impl Batch {
    fn tenfold(self) -> Self {
        Self(self.0, self.1 * 10)
    }

    /// Allocating or freeing a PD is one command and nothing else, so what that costs beyond rxe is
    /// the round trip to the device. The count is the same, since the first command of a batch wakes
    /// the emulator.
    fn floor(self) -> Option<Self> {
        matches!(self.0, Object::Region(_)).then_some(Self(Object::Pd, self.1))
    }

    fn steps(self) -> &'static [&'static str] {
        match self.0 {
            Object::Pd => &["allocate", "free"],
            Object::Qp => &["create", "connect", "destroy"],
            Object::Region(_) => &["register", "deregister"],
        }
    }

    fn case(self, step: &str) -> String {
        match self {
            Self(Object::Pd, count) => format!("{step} PD, of {count}"),
            Self(Object::Qp, count) => format!("{step} QP, of {count}"),
            Self(Object::Region(size), count) => format!("{step} {}, of {count}", size_name(size)),
        }
    }

    fn measure(self, testbed: &Testbed, device: Device, section: &mut Section) -> Result<()> {
        let arguments = match self {
            Self(Object::Pd, count) => format!("pd {count}"),
            Self(Object::Qp, count) => format!("qp {count}"),
            Self(Object::Region(size), count) => format!("register {size} {count}"),
        };
        let measurement = Measurement::take(testbed, device, &arguments)?;
        let record = |step: &&str| measurement.record(step, "us", section, &self.case(step));
        self.steps().iter().try_for_each(record)
    }

    /// Ferro's time for all the objects, in milliseconds.
    fn total(self, step: &str, section: &Section) -> f64 {
        section.median(&self.case(step), FERRO) * f64::from(self.1) / 1000.0
    }
}

pub fn measure(rounds: usize) -> Result<Section> {
    let testbed = Testbed::start(1, &[Ferro, Rxe])?;
    let mut section = Section::new(Part::Control);
    for _ in each_round(Part::Control, rounds) {
        for batch in BESIDE_RXE {
            batch.measure(&testbed, Ferro, &mut section)?;
            batch.measure(&testbed, Rxe, &mut section)?;
            if let Some(floor) = batch.floor() {
                floor.measure(&testbed, Ferro, &mut section)?;
                floor.measure(&testbed, Rxe, &mut section)?;
            }
            if SCALED_UP.contains(&batch) {
                batch.tenfold().measure(&testbed, Ferro, &mut section)?;
            }
        }
    }
    testbed.finish()?;

    for batch in BESIDE_RXE {
        for (index, &step) in batch.steps().iter().enumerate() {
            let case = batch.case(step);
            let rxe = (Rxe.name(), section.median(&case, Rxe.name()));
            let target = if step == "create" { 0.5 } else { 1.25 };
            section.compare(&case, Some(rxe), Some(AtMost(target)));
            if let Some(floor) = batch.floor() {
                let bare = floor.case(floor.steps()[index]);
                let [ours, theirs] =
                    [FERRO, Rxe.name()].map(|device| section.median(&bare, device));
                section.comparisons.push(Comparison {
                    case: case.clone() + ", floor",
                    unit: "us",
                    value: section.median(&case, FERRO),
                    reference: Some(("rxe and a round trip", rxe.1 + ours - theirs)),
                    target: None,
                });
            }
        }
    }
    for batch in SCALED_UP {
        for step in batch.steps() {
            section.comparisons.push(Comparison {
                case: batch.tenfold().case(step) + ", in all",
                unit: "ms",
                value: batch.tenfold().total(step, &section),
                reference: Some(("a tenth as many", batch.total(step, &section))),
                target: Some(AtMost(12.0)),
            });
        }
    }
    Ok(section)
}
