// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The subnet that `run` sets up works at once, and again after a link or a driver has been down.

use super::topology::{PORTS, SWITCH_LID};
use crate::support::probe::{nodes, port, Printout};
use crate::support::traffic::Pair;
use crate::support::{eventually, load_driver};
use anyhow::Result;
use ferro_cluster::{Cluster, Node};

pub fn ready(cluster: &Cluster) -> Result<()> {
    for (node, host) in cluster.nodes.iter().zip(1..) {
        let script = "ip -4 -brief address; ls /dev/infiniband; echo opensm $(pgrep -c opensm)";
        Printout::of(node, script)?.shows(&[
            &format!("ib0 UP 198.51.100.{host}/24\n"),
            &format!("ib1 UP 203.0.113.{host}/24\n"),
            "\nrdma_cm\numad0\numad1\n",
            &format!("opensm {}\n", u8::from(host == 1)),
        ])?;
    }
    // The peers are known before any ping. A hardware address ends in its port's GUID.
    Printout::of(
        &cluster.nodes[1],
        "ip -4 neighbour | sed 's/lladdr.*:00:00:0/at /'",
    )?
    .shows(&[
        "198.51.100.1 dev ib0 at 1:01",
        "203.0.113.1 dev ib1 at 1:02",
    ])?;
    reachable(cluster)
}

fn reachable(cluster: &Cluster) -> Result<()> {
    let pings = "for peer in node0-ib node0-ib2; do ping -c 1 -i 0.2 -w 100 $peer; done";
    cluster.nodes[1].shell(pings).map(drop)
}

/// Waits for IPoIB on every port, and finds each port at its old LID.
pub fn recovered(cluster: &Cluster) -> Result<()> {
    cluster.on_each(|node| node.shell("ferro-await port; ferro-await ipoib"))?;
    reachable(cluster)?;
    await_lids(&cluster.nodes[1], &PORTS.map(|port| port.lid()))
}

/// Waits until the manager knows of just these ports, besides the switch.
fn await_lids(node: &Node, lids: &[u64]) -> Result<()> {
    let lids: Vec<_> = lids
        .iter()
        .chain(&[SWITCH_LID])
        .map(u64::to_string)
        .collect();
    eventually(|| {
        let records = Printout::of(node, "saquery NodeRecord")?;
        records.lists(&["lid"], &lids).map(drop)
    })
}

/// `change` is a port's number, and "down" or "up".
pub fn set_link(node: &Node, change: &str) -> Result<()> {
    node.shell(&format!(
        "echo {change} | tee /sys/kernel/debug/ferro-*/link"
    ))
    .map(drop)
}

/// Takes node1's first link down and up. The other two arguments are the ends' physical states.
fn outage(
    cluster: &Cluster,
    set: impl Fn(bool) -> Result<()>,
    at_adapter: &str,
    at_switch: &str,
) -> Result<()> {
    let [first, second] = nodes(cluster);
    let far = format!("{SWITCH_LID} {}", PORTS[2].switch_port());
    first.shell(&format!("perfquery --Reset_only {far}"))?;
    set(false)?;
    port(second)?.shows(&["state 1: DOWN", at_adapter])?;
    Printout::of(first, &format!("smpquery portinfo {far}; perfquery {far}"))?.shows(&[
        "\nLinkState: Down\n",
        &format!("PhysLinkState: {at_switch}\n"),
        "LinkDownedCounter: 1\n",
    ])?;
    await_lids(first, &[0, 1, 3].map(|index| PORTS[index].lid()))?;
    eventually(|| {
        let interfaces = Printout::of(second, "ip -4 -brief address")?;
        interfaces.shows(&["ib0 DOWN", "ib1 UP"]).map(drop)
    })?;
    set(true)?;
    recovered(cluster)?;
    Pair::checked("rc", 1, &[4097]).run(cluster).map(drop)
}

pub fn down_at_adapter(cluster: &Cluster) -> Result<()> {
    let set = |up| set_link(&cluster.nodes[1], if up { "1 up" } else { "1 down" });
    outage(cluster, set, "Disabled", "Polling")
}

pub fn down_at_switch(cluster: &Cluster) -> Result<()> {
    let set = |up| {
        let (port, verb) = (
            PORTS[2].switch_port(),
            if up { "enable" } else { "disable" },
        );
        let command = format!("ibportstate {SWITCH_LID} {port} {verb}");
        cluster.nodes[0].shell(&command).map(drop)
    };
    outage(cluster, set, "Polling", "Disabled")
}

/// The manager's own node loses its adapter, and `modprobe` alone brings everything back.
pub fn driver_reload(cluster: &Cluster) -> Result<()> {
    let [first, second] = nodes(cluster);
    first.run(["rmmod", "ferro"])?;
    Printout::of(second, "smpquery -D portinfo 0,1 1")?.shows(&["\nLinkState: Down\n"])?;
    eventually(|| first.shell("! pgrep opensm"))?;
    load_driver(first)?;
    recovered(cluster)?;
    Printout::of(second, "smpquery nodedesc 1")?.shows(&["node0 ferro0"])?;
    Ok(())
}
