// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The part `links`: whether links keep their rate and delay, and what more switches cost.

use crate::args::Part;
use crate::device::Device::Ferro;
use crate::each_round;
use crate::perftest::{Metric, Perftest};
use crate::results::Target::{AtLeast, Within};
use crate::results::{Comparison, Section, FERRO};
use crate::testbed::Testbed;
use anyhow::{Context, Result};
use ferro_cluster::{Config, FabricArgs, FatTree, Node, SubnetManager, TopologyFile};
use std::{num::NonZeroU64, thread};

const GIGABIT: u64 = 1_000_000_000;
const DELAY_NANOS: u64 = 1_000_000;
const MESSAGE: u64 = 64 << 10;
const RATED: [&str; 3] = ["ib_write_bw", "ib_read_bw", "ib_send_bw"];
const LATENCY: Perftest = Perftest::new("ib_send_lat", 64, Metric::Latency);
const UNLIMITED: Perftest = Perftest::new("ib_write_bw", 1 << 20, Metric::Bandwidth);

pub fn measure(rounds: usize) -> Result<Section> {
    let mut section = Section::new(Part::Links);
    for is_roce in [false, true] {
        for gigabits in [1, 10] {
            at_rate(gigabits, is_roce, rounds, &mut section)?;
        }
        with_delay(is_roce, rounds, &mut section)?;
    }
    for gigabits in [1, 10] {
        shared(gigabits, rounds, &mut section)?;
    }
    across_switches(3 * rounds, &mut section)?;
    Ok(section)
}

fn config(nodes: usize, is_roce: bool, fabric: FabricArgs) -> Config {
    let infiniband = Config {
        nodes,
        subnet_manager: SubnetManager::Static,
        ..Config::default()
    };
    let base = if is_roce {
        Testbed::roce(nodes)
    } else {
        infiniband
    };
    Config { fabric, ..base }
}

fn rated(gigabits: u64) -> FabricArgs {
    FabricArgs {
        rate: NonZeroU64::new(gigabits * GIGABIT),
        ..FabricArgs::default()
    }
}

fn layer(is_roce: bool) -> &'static str {
    ["InfiniBand", "RoCE"][usize::from(is_roce)]
}

/// The MiB/s that the headers of 4096-byte packets leave of a rate.
fn payload_rate(gigabits: u64, is_roce: bool) -> f64 {
    let headers = if is_roce { 58.0 } else { 24.0 };
    (gigabits * GIGABIT / 8) as f64 * 4096.0 / (4096.0 + headers) / f64::from(1 << 20)
}

fn at_rate(gigabits: u64, is_roce: bool, rounds: usize, section: &mut Section) -> Result<()> {
    let testbed = Testbed::start_all(&[config(2, is_roce, rated(gigabits))])?;
    let case = |program| format!("{}, {gigabits} Gb/s, {program}", layer(is_roce));
    for _ in each_round(Part::Links, rounds) {
        for program in RATED {
            let figure = Perftest::new(program, MESSAGE, Metric::Bandwidth).run(&testbed, Ferro)?;
            section.record(&case(program), "MiB/s", FERRO, figure);
        }
    }
    let reference = ("payload rate", payload_rate(gigabits, is_roce));
    for program in RATED {
        section.compare(&case(program), Some(reference), Some(Within(0.05)));
    }
    testbed.finish()
}

fn with_delay(is_roce: bool, rounds: usize, section: &mut Section) -> Result<()> {
    let fabric = FabricArgs {
        delay: Some(DELAY_NANOS),
        ..FabricArgs::default()
    };
    let testbed = Testbed::start_all(&[config(2, is_roce, fabric)])?;
    let case = format!("{}, 1 ms a link, {}", layer(is_roce), LATENCY.name());
    for _ in each_round(Part::Links, rounds) {
        section.record(&case, "us", FERRO, LATENCY.run(&testbed, Ferro)?);
    }
    let reference = ("two links", 2.0 * DELAY_NANOS as f64 / 1000.0);
    section.compare(&case, Some(reference), Some(Within(0.05)));
    testbed.finish()
}

/// Two nodes write to a third at once.
fn shared(gigabits: u64, rounds: usize, section: &mut Section) -> Result<()> {
    let testbed = Testbed::start_all(&[config(3, false, rated(gigabits))])?;
    let case = |flow: usize| format!("{gigabits} Gb/s, flow {flow} of two on a link");
    for round in each_round(Part::Links, rounds) {
        let nodes = testbed.nodes();
        let figures = testbed.receiving(Ferro, gigabits * GIGABIT / 8, || {
            thread::scope(|scope| {
                let (nodes, port) = (&nodes, |flow| 9000 + 2 * round + flow);
                let flows =
                    [1, 2].map(|it| scope.spawn(move || flow(nodes[it], nodes[0], port(it))));
                Vec::from_iter(flows.map(|flow| flow.join().expect("a flow's thread panicked")))
            })
            .into_iter()
            .collect::<Result<Vec<f64>>>()
        })?;
        for (flow, figure) in (1..).zip(figures) {
            section.record(&case(flow), "MiB/s", FERRO, figure);
        }
    }
    let reference = ("half the payload rate", payload_rate(gigabits, false) / 2.0);
    for flow in [1, 2] {
        section.compare(&case(flow), Some(reference), Some(Within(0.1)));
    }
    testbed.finish()
}

/// It runs for four seconds and measures the middle two, when the other flow runs too.
fn flow(client: &Node, server: &Node, port: usize) -> Result<f64> {
    let command =
        format!("ib_write_bw -F -m 4096 -s {MESSAGE} -D 4 -f 1 --output bandwidth -p {port}");
    let (port, argv) = (port.to_string(), || command.split(' '));
    let ready = ["ferro-await", "listener", &port];
    let (_, report) = server.serve(argv(), ready, client, argv().chain(["node0"]))?;
    let figure = report.stdout.split_whitespace().last();
    (figure.and_then(|it| it.parse().ok()))
        .with_context(|| format!("no figure in {:?}", report.stdout))
}

/// Both clusters are up together and take turns, so that a host's slow spell hits them alike.
fn across_switches(rounds: usize, section: &mut Section) -> Result<()> {
    let three = FabricArgs {
        topology: Some(TopologyFile::with_text(FatTree::new(2, 2, 1).build()?)),
        ..FabricArgs::default()
    };
    let [one, three] = [FabricArgs::default(), three].map(|it| config(2, false, it));
    let testbeds = [Testbed::start_all(&[one])?, Testbed::start_all(&[three])?];
    let cases = ["one switch", "three switches"].map(|it| format!("{it}, {}", UNLIMITED.name()));
    for _ in each_round(Part::Links, rounds) {
        for (testbed, case) in testbeds.iter().zip(&cases) {
            section.record(case, "MiB/s", FERRO, UNLIMITED.run(testbed, Ferro)?);
        }
    }
    let [one, three] = cases.each_ref().map(|it| section.samples(it, FERRO).max());
    section.comparisons.push(Comparison {
        case: format!("{}, best round", cases[1]),
        unit: "MiB/s",
        value: three,
        reference: Some(("one switch", one)),
        target: Some(AtLeast(0.9)),
    });
    testbeds.into_iter().try_for_each(Testbed::finish)
}
