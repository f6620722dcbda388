// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The parts `peers`, `guests` and `roce`: perftest's main cases, and Ferro's targets in them.

use crate::args::Part;
use crate::device::Device;
use crate::each_round;
use crate::floors::Floor;
use crate::perftest::Metric::{Bandwidth, Latency, MessageRate};
use crate::perftest::Perftest;
use crate::results::Target::{self, AtLeast, AtMost};
use crate::results::{Reference, Section, FERRO};
use crate::testbed::Testbed;
use anyhow::Result;

struct Case {
    test: Perftest,
    /// The target for the ratio to the best peer.
    to_peers: Option<Target>,
    floor: Option<Floor>,
    /// The target for the ratio to the floor, within one guest.
    to_floor: Option<Target>,
}

const fn latency(program: &'static str) -> Case {
    Case {
        test: Perftest::new(program, 64, Latency),
        to_peers: Some(AtMost(0.5)),
        floor: Some(Floor::Doorbell),
        to_floor: None,
    }
}

const fn stream(test: Perftest, times_best_peer: f64) -> Case {
    Case {
        test,
        to_peers: Some(AtLeast(times_best_peer)),
        floor: None,
        to_floor: None,
    }
}

const fn bulk(test: Perftest, share_of_memcpy: f64) -> Case {
    Case {
        test,
        to_peers: None,
        floor: Some(Floor::Memcpy),
        to_floor: Some(AtLeast(share_of_memcpy)),
    }
}

const LARGE_WRITES: Perftest = Perftest::new("ib_write_bw", 1 << 20, Bandwidth);

const CASES: [Case; 8] = [
    latency("ib_send_lat"),
    latency("ib_write_lat"),
    latency("ib_read_lat"),
    stream(Perftest::new("ib_write_bw", 64, MessageRate), 20.0),
    stream(Perftest::new("ib_write_bw", 64 << 10, Bandwidth), 50.0),
    stream(Perftest::new("ib_read_bw", 64 << 10, Bandwidth), 50.0),
    bulk(LARGE_WRITES, 0.7),
    bulk(LARGE_WRITES.ordinary(), 0.5),
];

/// Leaves in `floors` the samples that were taken between the runs.
pub fn peers(rounds: usize, floors: &mut Section) -> Result<Section> {
    let mut section = measure(Part::Peers, 1, &Device::ALL, rounds, floors)?;
    for case in &CASES {
        let name = case.test.name();
        if !case.test.ordinary {
            section.compare(&name, Some(best_peer(&section, &case.test)), case.to_peers);
        }
        if let Some(floor) = case.floor {
            section.compare(&name, Some(floor.reference(floors)), case.to_floor);
        }
    }
    Ok(section)
}

pub fn guests(rounds: usize) -> Result<Section> {
    let mut floors = Section::new(Part::Floors);
    let mut section = measure(Part::Guests, 2, &[Device::Ferro], rounds, &mut floors)?;
    for case in &CASES {
        if let Some(floor) = case.floor {
            section.compare(&case.test.name(), Some(floor.reference(&floors)), None);
        }
    }
    Ok(section)
}

pub fn roce(rounds: usize) -> Result<Section> {
    const INFINIBAND: &str = "infiniband";
    let testbeds = [
        (FERRO, Testbed::start_all(&[Testbed::roce(2)])?),
        (INFINIBAND, Testbed::start(2, &[])?),
    ];
    let mut section = Section::new(Part::Roce);
    for _ in each_round(Part::Roce, rounds) {
        for Case { test, .. } in &CASES {
            for (subject, testbed) in &testbeds {
                section.record(
                    &test.name(),
                    test.metric.unit(),
                    subject,
                    test.run(testbed, Device::Ferro)?,
                );
            }
        }
    }
    for Case { test, .. } in &CASES {
        let reference = (INFINIBAND, section.median(&test.name(), INFINIBAND));
        let target = if test.metric == Latency {
            AtMost(1.1)
        } else {
            AtLeast(0.9)
        };
        section.compare(&test.name(), Some(reference), Some(target));
    }
    testbeds
        .into_iter()
        .try_for_each(|(_, testbed)| testbed.finish())?;
    Ok(section)
}

/// Figures that will be compared are taken one after the other, since the host's speed drifts.
fn measure(
    part: Part,
    nodes: usize,
    devices: &[Device],
    rounds: usize,
    floors: &mut Section,
) -> Result<Section> {
    let testbed = Testbed::start(nodes, devices)?;
    let mut section = Section::new(part);
    for _ in each_round(part, rounds) {
        for Case { test, floor, .. } in &CASES {
            if let Some(floor) = floor {
                floor.measure(floors)?;
            }
            // The peers treat both kinds of region alike.
            let differs = |device: &&Device| !test.ordinary || **device == Device::Ferro;
            for &device in devices.iter().filter(differs) {
                let figure = test.run(&testbed, device)?;
                section.record(&test.name(), test.metric.unit(), device.name(), figure);
            }
        }
    }
    testbed.finish().map(|()| section)
}

fn best_peer(section: &Section, test: &Perftest) -> Reference {
    let median = |peer: Device| (peer.name(), section.median(&test.name(), peer.name()));
    let (rxe, siw) = (median(Device::Rxe), median(Device::Siw));
    match (test.metric, rxe.1 < siw.1) {
        (Latency, true) | (MessageRate | Bandwidth, false) => rxe,
        _ => siw,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_peer_has_the_least_latency_or_the_most_bandwidth() {
        let mut section = Section::new(Part::Peers);
        for (test, best) in [
            (CASES[0].test, ("siw", 40.0)),
            (LARGE_WRITES, ("rxe", 70.0)),
        ] {
            for (subject, figure) in [("ferro", 1.0), ("rxe", 70.0), ("siw", 40.0)] {
                section.record(&test.name(), test.metric.unit(), subject, figure);
            }
            assert_eq!(best_peer(&section, &test), best);
        }
    }
}
