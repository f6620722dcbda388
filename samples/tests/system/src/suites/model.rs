// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Random verbs from several threads agree with the model in `ferro-model`.

use crate::harness::Harness;
use crate::support::{checked, static_subnet};
use anyhow::{ensure, Context, Result};
use ferro_cluster::{Cluster, Config};
use std::time::Duration;

const THREADS: u32 = 4;
const TIMEOUT: Duration = Duration::from_secs(3600);
/// A run that lacks one of these outcomes has not tested much.
const OUTCOMES: [&str; 10] = [
    "RECV",
    "RDMA_READ",
    "BIND_MW",
    "REM_ACCESS_ERR",
    "WR_FLUSH_ERR",
    "post_send refused",
    "resize_cq done",
    "destroy_qp done",
    "sent to another thread",
    "add to the shared counter done",
];

pub fn cases(harness: &mut Harness) -> Result<()> {
    declare(harness, "debug", &checked::static_pair(), 2, 100);
    Ok(())
}

pub fn soak(harness: &mut Harness) -> Result<()> {
    declare(harness, "debug", &checked::static_pair(), 10, 500);
    // A single node has two processors, so that the threads really race.
    declare(harness, "stock", &static_subnet(1), 10, 2000);
    Ok(())
}

fn declare(harness: &mut Harness, name: &str, config: &Config, rounds: u32, steps: u32) {
    let seed = harness.seed;
    harness.guest_case(name, config, |cluster| {
        run(cluster, [seed, THREADS, rounds, steps]).with_context(|| format!("seed {seed}"))
    });
}

fn run(cluster: &Cluster, numbers: [u32; 4]) -> Result<()> {
    let arguments = numbers.map(|number| number.to_string());
    let argv = ["ferro-model".into()].into_iter().chain(arguments);
    // On two nodes, the last is behind the IOMMU.
    let node = &cluster.nodes[cluster.nodes.len() - 1];
    let counts = node.start(argv)?.wait(TIMEOUT)?.success()?.stdout;
    for outcome in OUTCOMES {
        let was_seen = counts.contains(&format!(" {outcome}\n"));
        ensure!(was_seen, "no step ended with {outcome}:\n{counts}");
    }
    Ok(())
}
