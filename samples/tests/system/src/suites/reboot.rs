// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A node loses power under user and kernel traffic, and boots again.

use super::storage;
use super::teardown::load::Load;
use crate::harness::Harness;
use crate::support::{checked, managed};
use anyhow::Result;
use ferro_cluster::Cluster;

/// The victim disconnects nothing, and comes back with the same addresses.
fn reboot(cluster: &Cluster, victim: usize) -> Result<()> {
    let mut load = Load::start(cluster, victim)?;
    cluster.nodes[victim].power_off()?;
    load.survivor.request("lose-peer")?;
    // The victim's RAM disk is lost, so the survivor must not reconnect to the new one.
    let survivor = &cluster.nodes[1 - victim];
    survivor.shell("while grep -qx live /sys/class/nvme/*/state; do sleep 0.1; done")?;
    storage::disconnect(survivor)?;

    cluster.power_on(&cluster.nodes[victim])?;
    load.replace_victim()?;
    load.resume()?;
    load.finish()?;
    cluster.on_each(storage::disconnect).map(drop)
}

pub fn cases(harness: &mut Harness) -> Result<()> {
    harness.guest_case("stock/node1", &managed(2), |cluster| reboot(cluster, 1));
    Ok(())
}

/// node0 takes the subnet manager with it. A reboot resets the kernel's checkers, so each case has
/// guests of its own.
pub fn soak(harness: &mut Harness) -> Result<()> {
    for victim in [1, 0] {
        let name = format!("debug/node{victim}");
        harness.guest_case(&name, &checked::managed_pair(), |cluster| {
            reboot(cluster, victim)
        });
        harness.shut_down();
    }
    Ok(())
}
