// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Cables and switches fail, the tools find them, and OpenSM routes around them.

use super::routing::route;
use crate::support::probe::{nodes, Printout};
use crate::support::{ensure_eq, eventually, traffic::Pair};
use anyhow::{ensure, Result};
use ferro_cluster::{Cluster, Node};
use ferro_control::Request;

/// The spine that node1's packets for node0 take, and the port by which they leave it.
fn spine(cluster: &Cluster) -> Result<(String, u64)> {
    let (guid, port) = route(cluster)?[1];
    Ok((format!("{guid:#x}"), port))
}

/// The ports with errors, each as a line of `ibqueryerrors` without its first word.
fn errors(node: &Node, options: &str) -> Result<Vec<String>> {
    let report = Printout::of(node, &format!("ibqueryerrors {options} 2>&1 || :"))?;
    ensure_eq(report.values("ibwarn:"), Vec::new())?;
    let ports = report.shows(&["24 nodes checked"])?.values("GUID");
    Ok(ports
        .into_iter()
        .filter(|it| !it.contains("ALL"))
        .map(Into::into)
        .collect())
}

/// Ends the faults, waits until all 64 ports are active, and clears their counters.
fn repair(cluster: &Cluster) -> Result<()> {
    cluster.emulator()?.ask(&Request::clear())?;
    let node = &cluster.nodes[0];
    eventually(|| {
        ensure_eq(
            node.shell("iblinkinfo | grep -c ' 4X .* Active/'")?.trim(),
            "64",
        )
    })?;
    errors(node, "--clear-errors --details")?;
    ensure_eq(errors(node, "")?, Vec::new())
}

pub fn bad_cable(cluster: &Cluster) -> Result<()> {
    repair(cluster)?;
    let ((guid, port), leaf) = (spine(cluster)?, route(cluster)?[2].0);
    cluster.inject(&format!(
        "drop switch={guid} port={port} opcode=write every=100"
    ))?;
    Pair::perftest("ib_write_bw", "RC", 20, 64 << 10).run(cluster)?;
    let found = errors(&cluster.nodes[1], "--details")?;
    let peer = Printout::of(
        &cluster.nodes[0],
        &format!(
            "iblinkinfo --line | grep '^0x0*{leaf:x} .* 0x0*{} '",
            &guid[2..]
        ),
    )?;
    let [only] = &found[..] else {
        anyhow::bail!("these ports have errors: {found:?}");
    };
    let number = only.split([' ', ':']).nth(2).unwrap_or_default();
    peer.shows(&[&format!(" {number}[ ] ==(")])?;
    let says = [
        &format!("{leaf:#x} port"),
        "[SymbolErrorCounter ==",
        "[PortRcvErrors ==",
    ];
    ensure!(says.iter().all(|it| only.contains(it)), "{only}");
    Ok(())
}

pub fn counters(cluster: &Cluster) -> Result<()> {
    repair(cluster)?;
    let [first, second] = nodes(cluster);
    first.shell(
        "ferro-fault counter adapter='host7 ferro0' name=SymbolErrorCounter value=70000 \
         counter node=1 name=PortXmitDiscards rate=1000",
    )?;
    let lid = first.shell("saquery -L 'host7 ferro0'")?;
    let both = Printout::of(
        second,
        &format!("perfquery {0}; perfquery -x {0}", lid.trim()),
    )?;
    ensure_eq(both.values("SymbolErrorCounter:"), vec!["65535", "70000"])?;
    let discards = || -> Result<u64> {
        let file = "/sys/class/infiniband/ferro0/ports/1/counters/port_xmit_discards";
        Ok(second.run(["cat", file])?.trim().parse()?)
    };
    let before = discards()?;
    eventually(|| ensure_eq(discards()? > before, true))?;
    ensure_eq(errors(first, "--details")?.len(), 2)
}

/// The slow link holds up the two that feed it.
pub fn degraded(cluster: &Cluster) -> Result<()> {
    repair(cluster)?;
    let [first, second] = nodes(cluster);
    second.shell("ferro-fault degrade node=0 width=1x speed=ddr")?;
    let slow_links = "iblinkinfo | grep -c ' 1X *5.0 Gbps Active/'";
    eventually(|| ensure_eq(second.shell(slow_links)?.trim(), "2"))?;
    Printout::of(first, "ibstat")?.shows(&["Rate: 5\n"])?;
    Pair::perftest("ib_write_bw", "RC", 40, 64 << 10).run(cluster)?;
    let waiting = errors(second, "")?
        .into_iter()
        .filter(|it| it.contains("[PortXmitWait =="));
    ensure_eq(waiting.count(), 3)
}

/// A checked transfer is under way when `fault` fires, and has to finish by another spine.
fn survives(cluster: &Cluster, fault: impl Fn(&str, u64) -> String) -> Result<()> {
    repair(cluster)?;
    let before @ (guid, port) = &spine(cluster)?;
    cluster.inject(&format!("{} nth=300", fault(guid, *port)))?;
    Pair::checked("rc", 2, &[1 << 20]).run(cluster)?;
    cluster.emulator()?.ask(&Request::CheckFired)?;
    ensure!(spine(cluster)? != *before, "the route has not changed");
    repair(cluster)
}

pub fn pulled_cable(cluster: &Cluster) -> Result<()> {
    survives(cluster, |guid, port| {
        format!("link-down switch={guid} port={port}")
    })
}

pub fn dead_switch(cluster: &Cluster) -> Result<()> {
    survives(cluster, |guid, _| format!("switch-down switch={guid}"))
}
