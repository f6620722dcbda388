// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Processes, memory, objects and devices go away under user and kernel traffic.

pub mod load;

use super::service::{managed, says};
use super::{checked, storage};
use crate::cluster::{Cluster, Node};
use crate::commands::test::Harness;
use crate::options::Options;
use anyhow::{Context, Result};
use load::Load;
use std::time::Duration;

/// All the orders in which six objects can be destroyed.
const ORDERS: u64 = 720;
const FEW_ORDERS: u64 = 6;

/// A way for a node to lose its device, and the way back. Both are shell, run in [`in_sysfs`].
struct Upheaval {
    name: &'static str,
    strike: &'static str,
    recover: &'static str,
}

const UPHEAVALS: [Upheaval; 4] = [
    Upheaval {
        name: "unbind",
        strike: "echo $hca >drivers/ferro/unbind",
        recover: "echo $hca >drivers/ferro/bind",
    },
    Upheaval {
        name: "remove",
        strike: "echo 1 >devices/$hca/remove",
        recover: "echo 1 >rescan",
    },
    Upheaval {
        name: "function-reset",
        strike: "echo 1 >devices/$hca/reset",
        recover: "echo $hca >drivers/ferro/unbind; echo $hca >drivers/ferro/bind",
    },
    // What is above a dead device must come apart while the driver is still bound.
    Upheaval {
        name: "driver-gives-up",
        strike: "echo 1 >/sys/kernel/debug/ferro-$hca/reset",
        recover:
            "nvme disconnect-all; ! ls /sys/class/nvme/* || exit; rmmod ferro; ferro-up driver",
    },
];

fn in_sysfs(node: &Node, script: &str) -> Result<()> {
    let script = format!("cd /sys/bus/pci; hca=0000:01:00.0; {script}");
    node.shell(&script).map(drop)
}

/// No context may outlive its process. Some go a moment after it.
fn no_context_is_left(cluster: &Cluster) -> Result<()> {
    let wait = "until rdma resource show | grep -q 'ctx 0 '; do sleep 0.1; done";
    cluster.on_each(|node| node.shell(wait)).map(drop)
}

/// A program mistreats its own memory, objects and children, and the load next to it goes on. Then
/// that load is killed.
fn processes(cluster: &Cluster, victim: usize, seed: u32, orders: u64) -> Result<()> {
    let mut load = Load::start(cluster, victim)?;
    let command = format!("ferro-teardown within {seed} {orders}");
    let limit = Duration::from_secs(300 + 5 * orders);
    let output = cluster.nodes[victim]
        .start(command.split(' '))?
        .wait(limit)?;
    says(&output.success()?.stdout, &["orders: ok"])?;
    load.goes_on()?;

    load.kill_victim()?;
    load.survivor.ask("lose-peer")?;
    load.survivor.ask("disk")?;
    load.survivor.finish()?;
    no_context_is_left(cluster)
}

/// The same processes use the device again once it is back.
fn lose_device(cluster: &Cluster, victim: usize, upheaval: &Upheaval) -> Result<()> {
    let node = &cluster.nodes[victim];
    let mut load = Load::start(cluster, victim)?;
    in_sysfs(node, upheaval.strike)?;
    load.victim.ask("lose-device")?;
    load.survivor.ask("lose-peer")?;

    in_sysfs(node, upheaval.recover)?;
    node.shell("ferro-up subnet")?;
    load.resume()?;
    load.victim.ask("bury")?;
    load.goes_on()?;
    load.finish()
}

/// Every device is gone for good, and every guest lives on.
fn end_emulator(cluster: &Cluster) -> Result<()> {
    let mut load = Load::start(cluster, 1)?;
    cluster.end_emulator()?;
    load.both("lose-device")?;
    cluster
        .on_each(|node| storage::disconnect(node).and_then(|()| node.run(["rmmod", "ferro"])))?;
    load.both("bury")?;
    load.finish()
}

fn on_node(harness: &mut Harness, prefix: &str, shape: &Options, victim: usize, orders: u64) {
    let seed = harness.seed;
    harness.guest_case(&format!("{prefix}processes"), shape, |cluster| {
        processes(cluster, victim, seed, orders).with_context(|| format!("seed {seed}"))
    });
    for upheaval in &UPHEAVALS {
        harness.guest_case(&format!("{prefix}{}", upheaval.name), shape, |cluster| {
            lose_device(cluster, victim, upheaval)
        });
    }
}

fn end(harness: &mut Harness, shape: &Options) {
    let name = format!("{}/end-emulator", shape.kernel.name());
    harness.guest_case(&name, shape, end_emulator);
    harness.shut_down();
}

pub fn cases(harness: &mut Harness) -> Result<()> {
    on_node(harness, "stock/", &managed(2), 1, FEW_ORDERS);
    end(harness, &managed(2));
    Ok(())
}

/// node0 has the subnet manager, and on the debug kernel node1 has the IOMMU. The stock kernel is
/// so much faster that it meets other races.
pub fn soak(harness: &mut Harness) -> Result<()> {
    for (shape, rounds) in [(managed(2), 3), (checked::managed(), 1)] {
        for round in 0..rounds {
            for victim in [1, 0] {
                let orders = match (round, victim) {
                    (0, 0) => ORDERS,
                    _ => FEW_ORDERS,
                };
                let prefix = format!("{}/node{victim}/round{round}/", shape.kernel.name());
                on_node(harness, &prefix, &shape, victim, orders);
            }
        }
        end(harness, &shape);
    }
    Ok(())
}
