// SPDX-License-Identifier: GPL-2.0 OR MIT

//! OpenSM's routing engines and QoS decide where packets go.

use crate::support::opensm::OpenSm;
use crate::support::probe::{lid, nodes, Printout};
use crate::support::{ensure_eq, traffic::Pair};
use anyhow::{bail, ensure, Context, Result};
use ferro_cluster::{Cluster, Node};
use std::collections::BTreeMap;

const MESSAGES: u64 = 50;
const MESSAGE_BYTES: u64 = 64 << 10;

/// A port's GUID, which is the switch's at a switch, and its number.
pub type Port = (u64, u64);

fn between<'a>(text: &'a str, before: &str, after: &str) -> Option<&'a str> {
    Some(text.split_once(before)?.1.split_once(after)?.0)
}

/// The ports by which a packet from node1 to node0 leaves the switches, as `ibtracert` has them.
pub fn route(cluster: &Cluster) -> Result<Vec<Port>> {
    let [first, second] = nodes(cluster);
    let trace = second.shell(&format!("ibtracert {} {}", lid(second)?, lid(first)?))?;
    let hops = Vec::from_iter(trace.lines().filter(|line| line.starts_with('[')));
    let port = |pair: &[&str]| {
        let guid = u64::from_str_radix(between(pair[0], "{0x", "}")?, 16).ok()?;
        Some((guid, between(pair[1], "[", "]")?.parse().ok()?))
    };
    hops.windows(2)
        .map(port)
        .collect::<Option<_>>()
        .context(trace)
}

/// The bytes that each of the switches' ports has sent.
fn sent_bytes(node: &Node) -> Result<BTreeMap<Port, u64>> {
    let report = node.shell("ibqueryerrors --counters --switch")?;
    let count = |line: &str| {
        let guid = u64::from_str_radix(between(line, "GUID 0x", " ")?, 16).ok()?;
        let words: u64 = between(line, "PortXmitData == ", " ")?.parse().ok()?;
        Some((
            (guid, between(line, " port ", ":")?.parse().ok()?),
            4 * words,
        ))
    };
    Ok(report.lines().filter_map(count).collect())
}

pub fn engine(cluster: &Cluster, engine: &str) -> Result<()> {
    let [first, _] = nodes(cluster);
    let mut settings = vec![format!("routing_engine {engine},no_fallback")];
    settings.extend((engine == "dfsssp").then(|| "qos TRUE".into()));
    // A ring has no natural root. This is its first switch.
    if cluster.config().fabric.adapters[0] == "h0" && engine == "updn" {
        first.shell("echo 0x0000000000200000 >roots")?;
        settings.push("root_guid_file /tmp/roots".into());
    }
    let mut manager = OpenSm::master(first, &Vec::from_iter(settings.iter().map(String::as_str)))?;
    manager.await_log(&format!("{engine} tables configured on all switches"))?;
    ensure_eq(first.shell("grep ERR opensm.log || :")?.as_str(), "")?;

    let (mut expected, before) = (route(cluster)?, sent_bytes(first)?);
    ensure!(expected.len() == 3, "the route is {expected:x?}");
    Pair::perftest("ib_write_bw", "RC", MESSAGES, MESSAGE_BYTES).run(cluster)?;
    let mut used = Vec::new();
    for (port, bytes) in sent_bytes(first)? {
        // The queries and the ACKs are traffic too.
        match (bytes - before[&port]) * 100 / (MESSAGES * MESSAGE_BYTES) {
            0..=2 => {}
            100..=103 => used.push(port),
            percent => bail!("{port:x?} sent {percent}% of the transfer"),
        }
    }
    expected.sort_unstable();
    ensure_eq(used, expected)
}

/// SL 1 is mapped to VL 3, and SL 2 to none.
pub fn qos(cluster: &Cluster) -> Result<()> {
    let [first, second] = nodes(cluster);
    let settings = [
        "qos TRUE",
        "qos_swe_sl2vl 0,3,15,0,0,0,0,0,0,0,0,0,0,0,0,0",
        "qos_swe_vlarb_low 0:10,3:30",
        "qos_swe_vlarb_high 0:0",
    ];
    let _manager = OpenSm::master(first, &settings)?;
    let tables = Printout::of(second, "smpquery -D sl2vl 0,1 5; smpquery -D vlarb 0,1 5")?;
    tables.shows(&[
        "in 4, out 5: | 0| 3|15| 0|",
        "VL : |0x0 |0x3 |",
        "WEIGHT: |0xA |0x1E|",
    ])?;
    let write = |level| {
        let mut pair = Pair::perftest("ib_write_bw", "RC", 5, 4096);
        pair.command += &format!(" --sl={level} --qp-timeout=8");
        pair.run(cluster)
    };
    write(1)?;
    ensure!(write(2).is_err(), "SL 2 got through");
    let leaf = Printout::of(second, "smpquery -D portinfo 0,1 0")?.number("Lid:")?;
    let errors = Printout::of(second, &format!("perfquery --rcverr {leaf} 255"))?;
    ensure!(
        errors.number("PortVLMappingErrors:")? > 0,
        "nothing was counted"
    );
    Ok(())
}

/// Tables from a file send the LID of host4 round two other leaves and two spines.
pub fn wrong_tables(cluster: &Cluster) -> Result<()> {
    let [first, second] = nodes(cluster);
    let manager = OpenSm::master(first, &[])?;
    let tables = first.shell("dump_fts")?;
    let lid: u16 = first.shell("saquery -L 'host4 ferro0'")?.trim().parse()?;
    drop(manager);
    let (lid, mut switch, mut wrong) = (format!("{:#06x} ", lid), "", String::new());
    for line in tables.lines() {
        switch = between(line, " (", "):").unwrap_or(switch);
        let port = match switch {
            "leaf3" | "leaf2" if line.starts_with(&lid) => {
                Some(if switch == "leaf3" { 5 } else { 6 })
            }
            "spine0" if line.starts_with(&lid) => Some(3),
            "spine1" if line.starts_with(&lid) => Some(4),
            _ => None,
        };
        wrong += &port.map_or(format!("{line}\n"), |port| {
            format!("{lid}{port:03}{}\n", &line[10..])
        });
    }
    first.run(["sh", "-c", "printf %s \"$0\" >tables", &wrong])?;
    let _manager = OpenSm::master(
        first,
        &["routing_engine file,no_fallback", "lfts_file /tmp/tables"],
    )?;
    let script =
        format!("! smpquery -t 20 nodedesc {lid} && ibqueryerrors -t 50 --switch 2>&1 || :");
    Printout::of(second, &script)?.shows(&["[PortRcvSwitchRelayErrors == "])?;
    Ok(())
}
