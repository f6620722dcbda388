// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Processes, memory, objects and devices go away under user and kernel traffic.

pub mod load;

use super::storage;
use crate::harness::Harness;
use crate::support::{checked, contains_in_order, managed};
use anyhow::{Context, Result};
use ferro_cluster::{Cluster, Config, Node};
use load::Load;
use std::time::Duration;

/// All the orders in which six objects can be destroyed.
const ORDERS: u64 = 720;
const FEW_ORDERS: u64 = 6;

/// A way for a node to lose its device, and to get it back. Both are scripts for [`in_sysfs`].
struct DeviceLoss {
    name: &'static str,
    trigger: &'static str,
    recover: &'static str,
}

const DEVICE_LOSSES: [DeviceLoss; 4] = [
    DeviceLoss {
        name: "unbind",
        trigger: "echo $hca >drivers/ferro/unbind",
        recover: "echo $hca >drivers/ferro/bind",
    },
    DeviceLoss {
        name: "remove",
        trigger: "echo 1 >devices/$hca/remove",
        recover: "echo 1 >rescan",
    },
    DeviceLoss {
        name: "function-reset",
        trigger: "echo 1 >devices/$hca/reset",
        recover: "echo $hca >drivers/ferro/unbind; echo $hca >drivers/ferro/bind",
    },
    // A dead device's consumers must shut down while the driver is still bound.
    DeviceLoss {
        name: "driver-gives-up",
        trigger: "echo 1 >/sys/kernel/debug/ferro-$hca/reset",
        recover:
            "nvme disconnect-all; ! ls /sys/class/nvme/* || exit; rmmod ferro; ferro-up driver",
    },
];

fn in_sysfs(node: &Node, script: &str) -> Result<()> {
    let script = format!("cd /sys/bus/pci; hca=0000:01:00.0; {script}");
    node.shell(&script).map(drop)
}

/// No context may outlive its process. Some are released a moment later.
pub fn no_context_is_left(cluster: &Cluster) -> Result<()> {
    let wait = "until rdma resource show | grep -q 'ctx 0 '; do sleep 0.1; done";
    cluster.on_each(|node| node.shell(wait)).map(drop)
}

/// A program unmaps memory, destroys objects and forks under traffic, while the load goes on. Then
/// that load is killed.
fn processes(cluster: &Cluster, victim: usize, seed: u32, orders: u64) -> Result<()> {
    let mut load = Load::start(cluster, victim)?;
    let command = format!("ferro-teardown within {seed} {orders}");
    let timeout = Duration::from_secs(300 + 5 * orders);
    let output = cluster.nodes[victim]
        .start(command.split(' '))?
        .wait(timeout)?;
    contains_in_order(&output.success()?.stdout, &["orders: ok"])?;
    load.check_progress()?;

    load.victim.kill()?;
    load.survivor.request("lose-peer")?;
    load.survivor.request("disk")?;
    load.survivor.finish()?;
    no_context_is_left(cluster)
}

/// The same processes use the device again once it is back.
fn lose_device(cluster: &Cluster, victim: usize, loss: &DeviceLoss) -> Result<()> {
    let node = &cluster.nodes[victim];
    let mut load = Load::start(cluster, victim)?;
    in_sysfs(node, loss.trigger)?;
    load.victim.request("lose-device")?;
    load.survivor.request("lose-peer")?;

    in_sysfs(node, loss.recover)?;
    node.shell("ferro-up subnet")?;
    load.resume()?;
    load.victim.request("free-rings")?;
    load.check_progress()?;
    load.finish()
}

/// Every device is gone for good, and every guest keeps running.
fn end_emulator(cluster: &Cluster) -> Result<()> {
    let mut load = Load::start(cluster, 1)?;
    cluster.emulator()?.stop()?;
    load.both("lose-device")?;
    cluster
        .on_each(|node| storage::disconnect(node).and_then(|()| node.run(["rmmod", "ferro"])))?;
    load.both("free-rings")?;
    load.finish()
}

fn on_node(harness: &mut Harness, prefix: &str, config: &Config, victim: usize, orders: u64) {
    let seed = harness.seed;
    harness.guest_case(&format!("{prefix}processes"), config, |cluster| {
        processes(cluster, victim, seed, orders).with_context(|| format!("seed {seed}"))
    });
    for loss in &DEVICE_LOSSES {
        harness.guest_case(&format!("{prefix}{}", loss.name), config, |cluster| {
            lose_device(cluster, victim, loss)
        });
    }
}

fn end(harness: &mut Harness, config: &Config) {
    let name = format!("{}/end-emulator", config.kernel);
    harness.guest_case(&name, config, end_emulator);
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
    for (config, rounds) in [(managed(2), 3), (checked::managed_pair(), 1)] {
        for round in 0..rounds {
            for victim in [1, 0] {
                let orders = match (round, victim) {
                    (0, 0) => ORDERS,
                    _ => FEW_ORDERS,
                };
                let prefix = format!("{}/node{victim}/round{round}/", config.kernel);
                on_node(harness, &prefix, &config, victim, orders);
            }
        }
        end(harness, &config);
    }
    Ok(())
}
