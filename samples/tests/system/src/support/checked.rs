// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Clusters on the debug kernel with all of its checkers on, and the final leak check.

use super::static_subnet;
use anyhow::{ensure, Context, Result};
use ferro_cluster::{Cluster, Config, Kernel, Node, SubnetManager};

const KMEMLEAK: &str = "kmemleak=on";

/// Two nodes with a static subnet. node1's HCA is behind the IOMMU, which exposes late DMA.
///
/// Booting these is slow, so suites share them: a case leaves the driver loaded and the ports up,
/// or calls `Harness::shut_down`.
pub fn static_pair() -> Config {
    // Each load would otherwise map five thousand buffers, which the checkers make slow.
    let short_queues = ["ib_core", "ib_ipoib"].map(|module| format!("{module}.recv_queue_size=64"));
    Config {
        iommu_nodes: 1..2,
        kernel: Kernel::Debug,
        kernel_args: [&short_queues[..], &[KMEMLEAK.into()]].concat(),
        ..static_subnet(2)
    }
}

/// The same with OpenSM and IPoIB.
pub fn managed_pair() -> Config {
    Config {
        subnet_manager: SubnetManager::OpenSm,
        ..static_pair()
    }
}

pub fn is_checked(config: &Config) -> bool {
    config
        .kernel_args
        .iter()
        .any(|argument| argument == KMEMLEAK)
}

/// Unloads the driver, and fails if anything of it is left or a checker has turned itself off.
pub fn nothing_is_left(cluster: &Cluster) -> Result<()> {
    cluster.on_each(|node| {
        node.shell("[ ! -e /sys/module/ferro ] || rmmod ferro")?;
        node.shell("grep 'debug_locks: *1' /proc/lockdep_stats")
            .context("lockdep is off")?;
        no_mapping_is_left(node)?;
        // kmemleak reports an object that is 5 s old, and unchanged since the scan before.
        let leaks = node.shell(
            "cd /sys/kernel/debug; echo scan >kmemleak; sleep 5; echo scan >kmemleak; cat kmemleak",
        )?;
        ensure!(leaks.is_empty(), "{} leaked:\n{leaks}", node.name);
        node.check_kernel()
    })?;
    Ok(())
}

fn no_mapping_is_left(node: &Node) -> Result<()> {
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
