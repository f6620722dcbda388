// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The part `scale`: whether other QPs, idle or busy, slow one down.

use crate::args::Part;
use crate::device::Device;
use crate::each_round;
use crate::measure::Measurement;
use crate::results::Target::{AtLeast, AtMost};
use crate::results::{Section, FERRO};
use crate::testbed::Testbed;
use anyhow::Result;

const ALONE: &str = "latency, no other QP";
const WITH_IDLE: &str = "latency, 10000 idle QPs";
const ONE: &str = "bandwidth, one QP";
const MANY: &str = "bandwidth, 1000 QPs";
const LEAST_SHARE: &str = "slowest of them, to the mean";
const P99: &str = "64 B write beside 1 GiB, p99";
const WORST: &str = "64 B write beside 1 GiB, worst";

/// The name that `ferro-measure` prints, its unit, and the case that it becomes.
type Figure = (&'static str, &'static str, &'static str);

const RUNS: [(&str, &[Figure]); 3] = [
    (
        "idle-qps 10000",
        &[("alone", "us", ALONE), ("with-idle", "us", WITH_IDLE)],
    ),
    (
        "active-qps 1000",
        &[
            ("one", "MiB/s", ONE),
            ("many", "MiB/s", MANY),
            ("least-share", "%", LEAST_SHARE),
        ],
    ),
    (
        "behind-bulk",
        &[
            ("alone", "us", "64 B write alone"),
            ("median", "us", "64 B write beside 1 GiB, median"),
            ("p99", "us", P99),
            ("worst", "us", WORST),
            ("stall", "us", "80 us of spinning beside 1 GiB, worst"),
        ],
    ),
];

pub fn measure(rounds: usize) -> Result<Section> {
    let testbed = Testbed::start(1, &[Device::Ferro])?;
    let mut section = Section::new(Part::Scale);
    for _ in each_round(Part::Scale, rounds) {
        for (arguments, figures) in RUNS {
            let take = || Measurement::take(&testbed, Device::Ferro, arguments);
            let measurement = testbed.receiving(Device::Ferro, 1, take)?;
            for (name, unit, case) in figures {
                measurement.record(name, unit, &mut section, case)?;
            }
        }
    }
    testbed.finish()?;

    let one_qp = |section: &Section, case| Some(("one QP", section.median(case, FERRO)));
    section.compare(WITH_IDLE, one_qp(&section, ALONE), Some(AtMost(1.1)));
    section.compare(MANY, one_qp(&section, ONE), Some(AtLeast(0.75)));
    section.compare(LEAST_SHARE, None, Some(AtLeast(50.0)));
    let limit = Some(("1 ms", 1000.0));
    section.compare(P99, limit, Some(AtMost(1.0)));
    // The worst case includes every time that the host ran something else.
    section.compare(WORST, limit, None);
    Ok(section)
}
