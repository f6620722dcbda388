// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Loading, using and unloading the driver leaves the debug kernel's checkers nothing to report.

use crate::harness::Harness;
use crate::support::checked;
use crate::support::traffic::Pair;
use anyhow::{ensure, Context, Result};
use ferro_cluster::Cluster;

/// Four rounds have each kind of traffic once.
pub fn cases(harness: &mut Harness) -> Result<()> {
    harness.guest_case("four-rounds", &checked::static_pair(), |c| rounds(c, 4));
    Ok(())
}

pub fn soak(harness: &mut Harness) -> Result<()> {
    harness.guest_case("twenty-rounds", &checked::static_pair(), |c| rounds(c, 20));
    Ok(())
}

fn rounds(cluster: &Cluster, count: usize) -> Result<()> {
    let kind = "/sys/class/infiniband/ferro0/device/iommu_group/type";
    let domain = cluster.nodes[1].run(["cat", kind])?;
    ensure!(
        domain == "DMA\n",
        "node1's HCA is not behind a strict IOMMU: {domain}"
    );
    (0..count)
        .try_for_each(|number| round(cluster, number).with_context(|| format!("round {number}")))
}

fn round(cluster: &Cluster, number: usize) -> Result<()> {
    // An open debugfs file outlives the module. It must refuse a write, and close quietly.
    let reload = "cd /sys/kernel/debug; exec 3>$(echo ferro-*/reset); rmmod ferro
                  echo 1 2>&1 >&3 | grep 'I/O error\\|Input/output error'; exec 3>&-
                  insmod /opt/ferro/ferro.ko";
    cluster.on_each(|node| node.shell(reload))?;
    let pair = match number % 4 {
        0 => Pair::checked("rc", 1, &[2, 4097, 1 << 17]),
        1 => Pair::checked("xrc", 1, &[2, 4097, 1 << 17]),
        2 => Pair::pingpong("ibv_rc_pingpong -e", 20, 8192),
        _ => Pair::pingpong("ibv_srq_pingpong -q 4", 20, 8192),
    };
    pair.run(cluster).map(drop)
}
