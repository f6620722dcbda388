// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The part `sizes`: latency and bandwidth against message size.

use crate::args::Part;
use crate::device::Device;
use crate::each_round;
use crate::perftest::{Metric, Perftest};
use crate::plot::Chart;
use crate::results::Section;
use crate::testbed::Testbed;
use anyhow::Result;

const SIZES: [u64; 8] = [64, 256, 1024, 4096, 16 << 10, 64 << 10, 256 << 10, 1 << 20];

/// One program at every size, and its plot.
pub struct Sweep {
    program: &'static str,
    metric: Metric,
    title: &'static str,
    pub file: &'static str,
}

pub const SWEEPS: [Sweep; 2] = [
    Sweep {
        program: "ib_send_lat",
        metric: Metric::Latency,
        title: "ib_send_lat, microseconds (lower is better)",
        file: "latency.svg",
    },
    Sweep {
        program: "ib_write_bw",
        metric: Metric::Bandwidth,
        title: "ib_write_bw, MiB/s (higher is better)",
        file: "bandwidth.svg",
    },
];

impl Sweep {
    fn tests(&self) -> [Perftest; SIZES.len()] {
        SIZES.map(|size| Perftest::new(self.program, size, self.metric))
    }

    pub fn chart(&self, section: &Section) -> Chart {
        let curve = |device: Device| {
            let median = |test: Perftest| section.median(&test.name(), device.name());
            (device.name(), self.tests().map(median).into())
        };
        Chart {
            title: self.title,
            sizes: &SIZES,
            curves: Device::ALL.map(curve).into(),
        }
    }
}

pub fn measure(rounds: usize) -> Result<Section> {
    let testbed = Testbed::start(1, &Device::ALL)?;
    let mut section = Section::new(Part::Sizes);
    for _ in each_round(Part::Sizes, rounds) {
        for test in SWEEPS.iter().flat_map(Sweep::tests) {
            eprintln!("ferro: sizes: {}", test.name());
            for device in Device::ALL {
                let figure = test.run(&testbed, device)?;
                section.record(&test.name(), test.metric.unit(), device.name(), figure);
            }
        }
    }
    testbed.finish().map(|()| section)
}
