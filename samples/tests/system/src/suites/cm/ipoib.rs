// SPDX-License-Identifier: GPL-2.0 OR MIT

//! IP over InfiniBand in both its modes: checked pings and a checked TCP stream.

use super::with_messages;
use crate::support::contains_in_order;
use crate::support::service::SERVER;
use crate::support::traffic::{self, Flow};
use anyhow::{ensure, Result};
use ferro_cluster::{Cluster, Node};

const PINGS: u64 = 3;
const STREAM_BYTES: u64 = 2 << 20;
/// The IPv4 and ICMP headers.
const HEADER_BYTES: u64 = 28;

/// The MTU of OpenSM's default broadcast group.
const DATAGRAM_MTU: u64 = 2044;
const CONNECTED_MTU: u64 = 65520;

fn set_mode(cluster: &Cluster, mode: &str, mtu: u64) -> Result<()> {
    let script = format!("cd /sys/class/net/ib0; echo {mode} >mode; echo {mtu} >mtu");
    cluster.on_each(|node| node.shell(&script)).map(drop)
}

/// Sends packets of the full MTU, and then a stream that the server checksums.
fn carries_data(cluster: &Cluster, mtu: u64) -> Result<()> {
    let size = mtu - HEADER_BYTES;
    let (stream, pings) = (Flow::new(1, STREAM_BYTES), Flow::new(PINGS, size));
    traffic::carrying(cluster, stream, pings, || ping_and_stream(cluster, size))
}

fn ping_and_stream(cluster: &Cluster, size: u64) -> Result<()> {
    // One at a time, since IPoIB queues only three packets while it finds a path and connects.
    let pings = cluster.nodes[1].shell(&format!(
        "for n in $(seq {PINGS}); do ping -M do -s {size} -c 1 -W 60 {SERVER}; done"
    ))?;
    ensure!(!pings.contains("wrong data"), "{pings}");

    let client = format!(
        "head -c {STREAM_BYTES} /dev/urandom >stream; md5sum <stream
         busybox nc {SERVER} 7100 <stream; rm stream"
    );
    let (_, client) = cluster.client_server(
        "busybox nc -l -p 7100 -e md5sum".split(' '),
        ["ferro-await", "listener", "7100"],
        ["sh", "-ec", &client],
    )?;
    let sums: Vec<_> = client.stdout.lines().collect();
    ensure!(
        matches!(sums[..], [sent, received] if sent == received),
        "the checksums of what was sent and received are {sums:?}"
    );
    Ok(())
}

fn has_connections(node: &Node) -> Result<bool> {
    let qps = node.run(["rdma", "resource", "show", "qp"])?;
    let connected = |line: &str| line.contains("type RC state RTS") && line.contains("ib_ipoib");
    Ok(qps.lines().any(connected))
}

pub fn datagram(cluster: &Cluster) -> Result<()> {
    contains_in_order(
        &cluster.nodes[1].run(["cat", "/sys/class/net/ib0/mode"])?,
        &["datagram"],
    )?;
    carries_data(cluster, DATAGRAM_MTU)
}

pub fn connected(cluster: &Cluster) -> Result<()> {
    set_mode(cluster, "connected", CONNECTED_MTU)?;
    // Each direction has a connection of its own.
    let requests = [("cm_rx_msgs/req", 1), ("cm_tx_msgs/req", 1)];
    with_messages(cluster, requests, || carries_data(cluster, CONNECTED_MTU))?;
    let connected = cluster.on_each(has_connections)?;
    ensure!(
        connected == [true; 2],
        "nodes where IPoIB has an RC queue pair: {connected:?}"
    );
    set_mode(cluster, "datagram", DATAGRAM_MTU)
}
