// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Subnet administration over QP 1: tables, records, subscriptions, and OpenSM's own test.

use super::links::{recovered, set_link};
use super::topology::{PORTS, SWITCH_GUID, SWITCH_LID};
use crate::support::probe::{nodes, Printout};
use crate::support::TIMEOUT;
use anyhow::{ensure, Result};
use ferro_cluster::{Cluster, Counters};

/// What one packet of a table holds, in bytes.
const SEGMENT: u64 = 200;
const PATH_RECORD: u64 = 64;

/// The LID, port GUID and name of every port that has an address.
fn addressed(lid: impl Fn(u64) -> String) -> Vec<String> {
    let adapters = PORTS.map(|port| (port.lid(), port.guid(), port.name()));
    let switch = (SWITCH_LID, SWITCH_GUID, "Ferro switch".into());
    let all = adapters.into_iter().chain([switch]);
    all.map(|(number, guid, name)| format!("{} {guid:#018x} {name}", lid(number)))
        .collect()
}

pub fn saquery(cluster: &Cluster) -> Result<()> {
    let node = &cluster.nodes[1];
    let query = |arguments: &str| Printout::of(node, &format!("saquery {arguments}"));
    let labels = ["lid", "port_guid", "NodeDescription"];
    let everyone = addressed(|lid| lid.to_string());
    query("NodeRecord")?.lists(&labels, &everyone)?;
    query("NodeRecord 2")?.lists(&labels, &everyone[2..3])?;
    query("NodeRecord 999")?.lists(&labels, &everyone[..0])?;

    let links = PORTS.map(|port| {
        let (lid, near, far) = (port.lid(), port.number, port.switch_port());
        [
            format!("{lid} {near} {far} {SWITCH_LID}"),
            format!("{SWITCH_LID} {far} {near} {lid}"),
        ]
    });
    let labels = ["FromLID", "FromPort", "ToPort", "ToLID"];
    query("LinkRecord")?.lists(&labels, links.as_flattened())?;

    let lids = PORTS.map(|port| port.lid()).into_iter().chain([SWITCH_LID]);
    let from = |source| lids.clone().map(move |lid| format!("{source} {lid}"));
    let paths: Vec<_> = lids.clone().flat_map(from).collect();
    let before = Counters::read(node)?;
    query("PathRecord")?.lists(&["slid", "dlid"], &paths)?;
    let packets = Counters::read(node)?.since(before).rx_packets;
    let segments = (paths.len() as u64 * PATH_RECORD).div_ceil(SEGMENT);
    ensure!(
        packets >= segments,
        "{segments} segments in {packets} packets"
    );

    // Selector "exactly", then MTU 4096 and 40 Gb/s.
    let path = format!("{} {} 0x85 0x87", PORTS[2].gid(), PORTS[1].gid());
    query("--src-to-dst 2:257")?.lists(&["sgid", "dgid", "mtu", "rate"], &[path])?;
    // The answer to a Get is one datagram, and no table.
    query("ClassPortInfo")?.shows(&["Base version 1\nClass version 2\n"])?;
    Ok(())
}

pub fn osmtest(cluster: &Cluster) -> Result<()> {
    // One after the other, since each counts the services and groups that it makes.
    for node in &cluster.nodes {
        Printout::of(node, "rm -f osmtest.dat; osmtest -f c")?
            .shows(&["TEST \"Create Inventory\" PASS"])?;
        let records = "sed -n '/^DEFINE_NODE/,/^END/p' osmtest.dat";
        Printout::of(node, records)?.lists(
            &["lid", "port_guid", "# node_desc"],
            &addressed(|lid| format!("{lid:#X}")),
        )?;
        Printout::of(node, "osmtest -f a")?.shows(&["TEST \"All Validations\" PASS"])?;
    }
    Ok(())
}

pub fn reports(cluster: &Cluster) -> Result<()> {
    let [first, second] = nodes(cluster);
    // Each fails unless all 36 bytes of its InformInfo come back.
    let mut ports = second.start("subnet_watch --port 1 --count 2 64 65".split(' '))?;
    let mut links = second.start("subnet_watch --port 2 --count 1 128".split(' '))?;
    ports.wait_for_output(&["subscribed\n"], TIMEOUT)?;
    links.wait_for_output(&["subscribed\n"], TIMEOUT)?;
    // Producer type is InformInfo's last field.
    let labels = ["SubscriberGID", "trap_num", "node_type"];
    let subscriptions = [(PORTS[2], 64), (PORTS[2], 65), (PORTS[3], 128)]
        .map(|(port, trap)| format!("{} {trap} 0xFFFFFF", port.gid()));
    Printout::of(second, "saquery InformInfoRecord")?.lists(&labels, &subscriptions)?;

    let watched = PORTS[1].gid();
    let gone = format!("subscribed\ntrap 65 from LID 1: port {watched} is out of service\n");
    let back = format!("{gone}trap 64 from LID 1: port {watched} is in service\n");
    set_link(first, "2 down")?;
    links.wait_for_output(&[&format!("trap 128 from LID {SWITCH_LID}: ")], TIMEOUT)?;
    ports.wait_for_output(&[&gone], TIMEOUT)?;
    set_link(first, "2 up")?;
    ports.wait_for_output(&[&back], TIMEOUT)?;
    for watch in [ports, links] {
        watch.wait(TIMEOUT)?.success()?;
    }
    Printout::of(second, "saquery InformInfoRecord")?.lists(&labels, &subscriptions[..0])?;
    recovered(cluster)
}
