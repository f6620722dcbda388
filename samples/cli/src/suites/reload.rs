// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Loading, using and unloading the driver leaves the debug kernel's checkers nothing to report.

use crate::cluster::{Cluster, Node};
use crate::commands::test::Harness;
use crate::options::{Hca, Kernel, Options};
use crate::traffic::Pair;
use anyhow::{ensure, Context, Result};

pub fn cases(harness: &mut Harness) -> Result<()> {
    let shape = Options {
        nodes: 2,
        iommu_nodes: 1..2,
        kernel: Kernel::Debug,
        // Each load would otherwise map a thousand MAD buffers, which the checkers make slow.
        kernel_args: vec!["kmemleak=on".into(), "ib_core.recv_queue_size=64".into()],
        hca: Hca::Unbound,
        ..Options::default()
    };
    let run = |cluster: &Cluster, rounds: usize| {
        for number in 0..rounds {
            round(cluster, number).with_context(|| format!("round {number}"))?;
        }
        cluster.on_each(nothing_is_left).map(drop)
    };
    // Four have each kind of traffic once. Twenty take a quarter of an hour, so they need a filter.
    harness.guest_case("four-rounds", &shape, |cluster| run(cluster, 4));
    if harness.is_filtered() {
        harness.guest_case("twenty-rounds", &shape, |cluster| run(cluster, 20));
    }
    Ok(())
}

fn round(cluster: &Cluster, number: usize) -> Result<()> {
    if number != 0 {
        cluster.on_each(|node| node.run(["insmod", "/opt/ferro/ferro.ko"]))?;
    } else {
        // This also loads the modules that the driver needs.
        cluster.on_each(Node::load_driver)?;
        let domain = cluster.nodes[1].run([
            "cat",
            "/sys/class/infiniband/ferro0/device/iommu_group/type",
        ])?;
        ensure!(
            domain == "DMA\n",
            "node1's HCA is not behind a strict IOMMU: {domain}"
        );
    }
    let pair = match number % 4 {
        0 => Pair::checked("rc", 1, &[2, 4097, 1 << 17]),
        1 => Pair::checked("xrc", 1, &[2, 4097, 1 << 17]),
        2 => Pair::pingpong("ibv_rc_pingpong -e", 20, 8192),
        _ => Pair::pingpong("ibv_srq_pingpong -q 4", 20, 8192),
    };
    pair.run(cluster)?;
    cluster
        .on_each(|node| node.run(["rmmod", "ferro"]))
        .map(drop)
}

/// Some checkers turn themselves off without a warning.
pub fn lockdep_is_on(node: &Node) -> Result<()> {
    node.shell("grep 'debug_locks: *1' /proc/lockdep_stats")
        .context("lockdep is off")
        .map(drop)
}

/// Also checks that the DMA checker is still on.
pub fn no_mapping_is_left(node: &Node) -> Result<()> {
    let dma = node.shell(
        "cd /sys/kernel/debug/dma-api; cat disabled error_count; sed -n '/ 0000:01:00.0 /p' dump",
    )?;
    ensure!(
        dma == "N\n0\n",
        "{}'s DMA checker (disabled, errors, live mappings):\n{dma}",
        node.name
    );
    Ok(())
}

fn nothing_is_left(node: &Node) -> Result<()> {
    lockdep_is_on(node)?;
    no_mapping_is_left(node)?;
    // kmemleak reports an object that is 5 s old, and unchanged since the scan before.
    let leaks = node.shell(
        "cd /sys/kernel/debug; echo scan >kmemleak; sleep 5; echo scan >kmemleak; cat kmemleak",
    )?;
    ensure!(leaks.is_empty(), "{} leaked:\n{leaks}", node.name);
    Ok(())
}
