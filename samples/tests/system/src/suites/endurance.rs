// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Many connections with checked traffic, which must leak nothing in the guests or the emulator.

mod footprint;

use crate::harness::Harness;
use crate::support::managed;
use crate::support::service::{by_rdma, SERVER};
use crate::support::traffic::{self, Flow};
use anyhow::{bail, ensure, Context, Result};
use ferro_cluster::{Cluster, Running};
use ferro_control::{fault::Faults, Request};
use footprint::Footprint;
use std::time::{Duration, Instant};

const PROGRAM: &str = "ferro-endure";
/// malloc counts the blocks in its per-thread cache as in use.
const NO_MALLOC_CACHE: &str = "GLIBC_TUNABLES=glibc.malloc.tcache_count=0";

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
/// Each link flap is a new fault, and a run may have at most 256.
const FLAP_INTERVAL: Duration = Duration::from_secs(15);
/// One connection of each transport.
const CONNECTIONS_PER_STEP: u64 = 5;
/// How long each fault may take to fire, and each kind of request to succeed once.
const COVERAGE_TIMEOUT: Duration = Duration::from_secs(300);

/// The program's server on node0, and its client on node1.
struct Ends<'a>([Running<'a>; 2]);

impl<'a> Ends<'a> {
    fn start(cluster: &'a Cluster, workload: &str, server: &str, seed: u32) -> Result<Self> {
        let seed = seed.to_string();
        let start = |node: usize, side| -> Result<_> {
            let argv = [
                "env",
                NO_MALLOC_CACHE,
                PROGRAM,
                workload,
                side,
                server,
                &seed,
            ];
            let mut end = cluster.nodes[node].start_interactive(argv)?;
            end.request("0").map(|_| end)
        };
        Ok(Self([start(0, "server")?, start(1, "client")?]))
    }

    /// Makes that many connections, and returns each end's totals.
    fn run(&mut self, connections: u64) -> Result<[String; 2]> {
        let [server, client] = &mut self.0;
        server.write_line(&connections.to_string());
        // When one end fails, so does the other, and either may have the cause.
        let client = client.request(&connections.to_string());
        match (server.read_line(), client) {
            (Err(server), Err(client)) => bail!("{server:#}\n{client:#}"),
            (server, client) => Ok([server?, client?]),
        }
    }

    fn finish(self) -> Result<()> {
        self.0.into_iter().try_for_each(Running::finish)
    }
}

/// The mixed workload, with a link that flaps now and then.
struct Mixed<'a> {
    cluster: &'a Cluster,
    ends: Ends<'a>,
    flaps: usize,
    next_flap: Instant,
}

impl Mixed<'_> {
    /// Runs for `time`, and then until each fault has fired and each total is above zero.
    fn run(&mut self, time: Duration) -> Result<[String; 2]> {
        let end = Instant::now() + time;
        loop {
            if Instant::now() >= self.next_flap {
                let flap = format!("link-flap node={} time=200ms cycles=1", self.flaps % 2);
                self.cluster.inject(&flap)?;
                (self.flaps, self.next_flap) = (self.flaps + 1, Instant::now() + FLAP_INTERVAL);
            }
            let totals = self.ends.run(CONNECTIONS_PER_STEP)?;
            if Instant::now() < end {
                continue;
            }
            let report = self.cluster.emulator()?.ask(&Request::Report)?;
            let has_zero = |line: &String| line.split(' ').any(|total| total.ends_with("=0"));
            if !report.contains("never fired") && !totals.iter().any(has_zero) {
                return Ok(totals);
            }
            ensure!(
                end.elapsed() < COVERAGE_TIMEOUT,
                "a fault never fired, or a kind of request never succeeded:\n{report}{totals:#?}"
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

/// Returns a summary of the faults, the traffic and the growth.
fn mixed(cluster: &Cluster, seed: u32, [warm_up, time]: [Duration; 2]) -> Result<String> {
    let emulator = cluster.emulator()?;
    let ends = Ends::start(cluster, "mixed", "192.0.2.1:7200", seed)?;
    let mut mixed = Mixed {
        cluster,
        ends,
        flaps: 0,
        next_flap: Instant::now(),
    };
    let faults = Faults {
        seed: Some(seed.into()),
        ..Faults::from_specs(FAULTS)
    };
    let ((totals, growth), counted) = cluster.count_traffic(|| {
        emulator.ask(&Request::Inject {
            faults,
            clear: false,
        })?;
        mixed.run(warm_up)?;
        let before = Footprint::take(cluster, &mut mixed.ends.0)?;
        let totals = mixed.run(time)?;
        let after = Footprint::take(cluster, &mut mixed.ends.0)?;
        Ok((totals, after.check_growth(&before)?))
    })?;
    mixed.ends.finish()?;
    let report = emulator.ask(&Request::Report)?;
    emulator.ask(&Request::clear())?;
    cluster.on_each(|node| node.run(["ferro-await", "ipoib"]))?;

    // A read's bytes go the other way, so only the sum of both directions is known.
    let checked = total(&totals[0], "bytes")? + total(&totals[1], "bytes")?;
    let quarter = Flow::new(1, checked / 4);
    traffic::check(&counted, quarter, quarter)?;
    let fired = report.lines().filter(|line| !line.contains("link-flap"));
    let flaps = format!("{} link flaps", mixed.flaps);
    let lines = fired.chain([&flaps, &totals[0], &totals[1], &growth].map(String::as_str));
    Ok(Vec::from_iter(lines).join("\n"))
}

/// Returns a summary of the growth.
fn rounds(cluster: &Cluster, seed: u32, [warm_up, count]: [u64; 2]) -> Result<String> {
    let mut ends = Ends::start(cluster, "rounds", &format!("{SERVER}:7201"), seed)?;
    let mut run = |count: u64| {
        by_rdma(cluster, [Flow::new(count, 8193); 2], || {
            // In steps, since each reply has a timeout.
            let mut steps = (0..count).step_by(100).map(|done| (count - done).min(100));
            steps.try_for_each(|step| ends.run(step).map(drop))
        })?;
        Footprint::take(cluster, &mut ends.0)
    };
    let before = run(warm_up)?;
    let growth = run(count)?.check_growth(&before)?;
    ends.finish().map(|()| growth)
}

/// Each pair of numbers is the warm-up, and then the part that must not leak.
fn declare(
    harness: &mut Harness,
    form: &str,
    connections: [u64; 2],
    seconds: [u64; 2],
    show: fn(String),
) {
    let seed = harness.seed;
    let end = |result: Result<String>| result.map(show).with_context(|| format!("seed {seed}"));
    harness.guest_case(&format!("{form}/rounds"), &managed(2), |cluster| {
        end(rounds(cluster, seed, connections))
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
    declare(harness, "long", [500, 10_000], [60, 30 * 60], |summary| {
        println!("{summary}")
    });
    Ok(())
}
