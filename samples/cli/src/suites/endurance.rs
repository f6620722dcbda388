// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Long runs of checked traffic, after which neither the guests nor the emulator may have grown.

mod footprint;

use super::service::{by_rdma, managed, SERVER};
use crate::cluster::{Cluster, Running};
use crate::commands::test::Harness;
use crate::traffic::{self, Counters, Flow};
use anyhow::{ensure, Context, Result};
use ferro_control::{fault::Faults, Request};
use footprint::Footprint;
use std::time::{Duration, Instant};

const PROGRAM: &str = "ferro-endure";

const FAULTS: [&str; 9] = [
    "drop probability=1%",
    "duplicate probability=1%",
    "reorder probability=1%",
    "delay probability=0.5%",
    "corrupt probability=0.5% crc=bad",
    "rnr probability=1%",
    "complete queue=send probability=0.2%",
    "complete queue=receive probability=0.3%",
    "fail-qp probability=0.02%",
];
/// It ends up in a long run's list of faults, which may have 256 entries.
const FLAP_INTERVAL: Duration = Duration::from_secs(15);
/// Connections between two looks at the clock: one of each transport.
const STINT: u64 = 5;
/// How long a fault may take to fire, and each kind of request to succeed.
const PATIENCE: Duration = Duration::from_secs(300);

/// The program on both nodes.
struct Ends<'a>([Running<'a>; 2]);

impl<'a> Ends<'a> {
    fn start(cluster: &'a Cluster, work: &str, server: &str, seed: u32) -> Result<Self> {
        let start = |node: usize, side| -> Result<_> {
            let argv = [PROGRAM, work, side, server, &seed.to_string()];
            let mut end = cluster.nodes[node].converse(argv)?;
            end.ask("0").map(|_| end)
        };
        Ok(Self([start(0, "server")?, start(1, "client")?]))
    }

    /// Returns each end's totals.
    fn run(&mut self, connections: u64) -> Result<[String; 2]> {
        let [server, client] = &mut self.0;
        server.tell(&connections.to_string());
        // One that fails leaves the other waiting, or complaining of that.
        let [client, server] = [client.ask(&connections.to_string()), server.answer()];
        match (server, client) {
            (Err(server), Err(client)) => anyhow::bail!("{server}\n{client}"),
            (server, client) => Ok([server?, client?]),
        }
    }

    fn finish(self) -> Result<()> {
        self.0.into_iter().try_for_each(Running::finish)
    }
}

/// The mixed traffic, and the faults that it runs under.
struct Storm<'a> {
    cluster: &'a Cluster,
    ends: Ends<'a>,
    flaps: usize,
    next_flap: Instant,
}

impl Storm<'_> {
    /// Goes on for `time`, and until each fault has fired and each of the totals is above zero.
    fn rage(&mut self, time: Duration) -> Result<[String; 2]> {
        let (emulator, end) = (self.cluster.emulator()?, Instant::now() + time);
        loop {
            if Instant::now() >= self.next_flap {
                let flap = format!("link-flap node={} time=200ms cycles=1", self.flaps % 2);
                emulator.ask(&Request::inject(flap))?;
                (self.flaps, self.next_flap) = (self.flaps + 1, Instant::now() + FLAP_INTERVAL);
            }
            let totals = self.ends.run(STINT)?;
            if Instant::now() < end {
                continue;
            }
            let report = emulator.ask(&Request::Report)?;
            let has_zero = |line: &String| line.split(' ').any(|total| total.ends_with("=0"));
            if !report.contains("never fired") && !totals.iter().any(has_zero) {
                return Ok(totals);
            }
            ensure!(
                end.elapsed() < PATIENCE,
                "something never happened:\n{report}{totals:#?}"
            );
        }
    }
}

fn total(line: &str, name: &str) -> Result<u64> {
    let value = (line.split(' ')).find_map(|total| total.strip_prefix(name)?.strip_prefix('='));
    Ok(value
        .with_context(|| format!("{line:?} has no {name}"))?
        .parse()?)
}

/// Returns what was done, and what it cost in memory.
fn mixed(cluster: &Cluster, seed: u32, [warm_up, time]: [Duration; 2]) -> Result<String> {
    let emulator = cluster.emulator()?;
    let counters = cluster.on_each(Counters::read)?;
    let mut storm = Storm {
        cluster,
        ends: Ends::start(cluster, "mixed", "192.0.2.1:7200", seed)?,
        flaps: 0,
        next_flap: Instant::now(),
    };
    let faults = Faults {
        seed: Some(seed.into()),
        ..Faults::from_specs(FAULTS)
    };
    emulator.ask(&Request::Inject {
        faults,
        clear: false,
    })?;
    storm.rage(warm_up)?;
    let before = Footprint::settled(cluster, PROGRAM)?;
    let totals = storm.rage(time)?;
    let growth = Footprint::settled(cluster, PROGRAM)?.is_no_larger_than(&before)?;
    storm.ends.finish()?;
    let report = emulator.ask(&Request::Report)?;
    emulator.ask(&Request::clear())?;
    cluster.on_each(|node| node.run(["ferro-await", "ipoib"]))?;

    // A read's bytes go the other way, so only the sum of both directions is known.
    let checked = total(&totals[0], "bytes")? + total(&totals[1], "bytes")?;
    let now = cluster.on_each(Counters::read)?.into_iter();
    let counted = Vec::from_iter(now.zip(counters).map(|(now, then)| now.since(then)));
    let quarter = Flow::new(1, checked / 4);
    traffic::check(&counted, quarter, quarter)?;
    let hits = report.lines().filter(|line| !line.contains("link-flap"));
    let flaps = format!("{} link flaps", storm.flaps);
    let lines = hits.chain([&flaps, &totals[0], &totals[1], &growth].map(String::as_str));
    Ok(Vec::from_iter(lines).join("\n"))
}

fn rounds(cluster: &Cluster, seed: u32, [warm_up, count]: [u64; 2]) -> Result<String> {
    let mut ends = Ends::start(cluster, "rounds", &format!("{SERVER}:7201"), seed)?;
    let mut run = |count: u64| {
        by_rdma(cluster, [Flow::new(count, 8193); 2], || {
            let mut stints = (0..count).step_by(100).map(|done| (count - done).min(100));
            stints.try_for_each(|stint| ends.run(stint).map(drop))
        })
    };
    run(warm_up)?;
    let before = Footprint::settled(cluster, PROGRAM)?;
    run(count)?;
    let growth = Footprint::settled(cluster, PROGRAM)?.is_no_larger_than(&before)?;
    ends.finish().map(|()| growth)
}

fn declare(
    harness: &mut Harness,
    form: &str,
    counts: [u64; 2],
    seconds: [u64; 2],
    show: fn(String),
) {
    let seed = harness.seed;
    let end = |result: Result<String>| result.map(show).with_context(|| format!("seed {seed}"));
    harness.guest_case(&format!("{form}/rounds"), &managed(2), |cluster| {
        end(rounds(cluster, seed, counts))
    });
    harness.guest_case(&format!("{form}/mixed"), &managed(2), |cluster| {
        end(mixed(cluster, seed, seconds.map(Duration::from_secs)))
    });
    // The ports' error counters are no longer those of a healthy subnet.
    harness.shut_down();
}

pub fn cases(harness: &mut Harness) -> Result<()> {
    declare(harness, "short", [10, 50], [3, 7], drop);
    Ok(())
}

pub fn soak(harness: &mut Harness) -> Result<()> {
    declare(harness, "long", [500, 10_000], [60, 30 * 60], |figures| {
        println!("{figures}")
    });
    Ok(())
}
