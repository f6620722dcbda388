// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ibnetdiscover` gives back the file that went in.

use crate::support::{probe::Printout, traffic::Pair};
use anyhow::{ensure, Context, Result};
use ferro_cluster::Cluster;
use ferro_topology::Topology;
use std::collections::BTreeSet;

/// A file for ibsim, in `ibnetdiscover`'s format.
fn as_discovered(text: &str) -> Result<String> {
    Ok(Topology::parse("test", text)?.to_string())
}

/// Five switches, each with an adapter.
pub fn ring() -> Result<String> {
    let station = |number: usize| {
        format!(
            "Switch 8 \"s{number}\"\n[1] \"s{}\"[2]\n[5] \"h{number}\"\nHca 1 \"h{number}\"\n",
            (number + 1) % 5
        )
    };
    as_discovered(&format!(
        "devid=1\n{}",
        String::from_iter((0..5).map(station))
    ))
}

/// Switches of 65 ports with parallel cables, every speed, and a guest that has only its port 2.
pub fn site() -> Result<String> {
    let parallel = (61..=64).map(|port| format!("[{port}] \"b\"[{}] # 4xNDR\n", port - 60));
    let speeds = "1xSDR 4xDDR 8xQDR 4xFDR10 12xFDR 4xEDR 2xHDR 4xXDR".split(' ');
    let hosts = speeds.zip(20..).map(|(speed, port)| {
        format!("Ca 1 \"{speed}\" # \"old mlx4_0\"\n[1] \"b\"[{port}] # {speed}\n")
    });
    as_discovered(&format!(
        r#"vendid=0x2c9
        devid=0xd2f0
        sysimgguid=0x200000000000fe0
        switchguid=0x200000000000a00(200000000000a01)
        Switch 65 "a" # "MF0;rack-a:MQM9700/U1" enhanced port 0
        {}
        switchguid=0x200000000000b00
        Switch 65 "b" # "Quantum-2 Mellanox Technologies"
        devid=0x101b
        caguid=0x200000000001000
        Ca 1 "sharp" # "Mellanox Technologies Aggregation Node"
        [1](200000000001000) "a"[65] # 4xNDR
        Ca 1 "gpu-0" # "gpu1 mlx5_0"
        [1] "a"[33] # 4xXDR
        Ca 1 "gpu-1" # "gpu1 mlx5_1"
        [1] "a"[34] # 4xNDR
        Ca 2 "store" # "store $(id) 'x' \"
        [2](2000000000010f7) "b"[65] # 2xHDR
        {}
        Rt 2 "router"
        [1] "b"[40]
        "#,
        String::from_iter(parallel),
        String::from_iter(hosts)
    ))
}

/// Each node's lines, without LIDs.
fn records(text: &str) -> BTreeSet<String> {
    let without_lids = |record: &str| {
        let mut parts = record.trim().split("lid ");
        let first = parts.next().unwrap_or_default().to_owned();
        parts.fold(first, |all, part| {
            all + part.trim_start_matches(char::is_numeric)
        })
    };
    let records = text.split("\n\n").filter(|it| it.contains("vendid="));
    records.map(without_lids).collect()
}

pub fn comes_back(cluster: &Cluster) -> Result<()> {
    let file = cluster.config().fabric.topology.as_ref();
    let expected = records(file.context("there is no topology")?.text()?);
    let output = cluster.nodes[1].shell("ibnetdiscover 2>&1")?;
    let found = records(&output);
    let differing = Vec::from_iter(expected.symmetric_difference(&found).cloned());
    ensure!(expected.len() > 2 && !output.contains("ibwarn"), output);
    ensure!(
        differing.is_empty(),
        "these differ:\n{}",
        differing.join("\n")
    );
    Ok(())
}

pub fn site_works(cluster: &Cluster) -> Result<()> {
    comes_back(cluster)?;
    let [first, second] = [0, 1].map(|node| &cluster.nodes[node]);
    let rates = "cat /sys/class/infiniband/ferro0/ports/*/rate";
    Printout::of(first, rates)?.shows(&["800 Gb/sec (4X XDR)"])?;
    Printout::of(second, "ibstat ferro0 2")?.shows(&[
        "State: Active",
        "Rate: 100\n",
        "Base lid: 258\n",
    ])?;
    // Every node answers at its LID, for QP 1 too.
    Printout::of(second, "ibqueryerrors --skip-sl 2>&1 || :")?
        .shows(&["\n## Summary: 15 nodes checked, 0 bad"])?;
    let mut pair = Pair::pingpong("ibv_rc_pingpong", 10, 5000);
    pair.command += " -c";
    let argv = |port| pair.command.split(' ').chain(["-i", port]);
    let ready = ["ferro-await", "listener", "18515"];
    let (_, counted) = cluster
        .count_traffic(|| cluster.client_server(argv("1"), ready, argv("2").chain(["node0"])))?;
    ensure!(counted[0].rx_bytes >= pair.to_server.bytes, "{counted:?}");
    Ok(())
}
