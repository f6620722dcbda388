// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Runs servers and clients on a managed subnet or on RoCE, and checks that their data went by RDMA.

use crate::support::traffic::{self, Flow};
use anyhow::{bail, ensure, Result};
use ferro_cluster::{Cluster, Counters, Node, Output};

/// The servers' address, on IPoIB or RoCE.
pub const SERVER: &str = "198.51.100.1";

/// Calls `work` with the faults that the script `inject` gives, and also returns their report.
pub fn with_faults<T>(
    node: &Node,
    inject: &str,
    work: impl FnOnce() -> Result<T>,
) -> Result<(T, String)> {
    node.shell(inject)?;
    let value = work()?;
    Ok((value, node.run(["ferro-fault", "--clear", "--report"])?))
}

pub const COUNTERS: &str = "/sys/class/infiniband/ferro0/ports/1/hw_counters";

/// Reads files that hold a number each, relative to `directory`.
pub fn numbers<const N: usize>(node: &Node, directory: &str, files: [&str; N]) -> Result<[u64; N]> {
    let files = files.join(" ");
    let text = node.shell(&format!(
        "cd {directory}; for file in {files}; do read n <$file; echo $n; done"
    ))?;
    let values: Result<Vec<u64>, _> = text.lines().map(str::parse).collect();
    match values.map(<[u64; N]>::try_from) {
        Ok(Ok(values)) => Ok(values),
        _ => bail!("{files} in {directory} read as {text:?}"),
    }
}

/// IPoIB's counters, and the number of requests that the HCA has answered with a fatal NAK.
fn sample(cluster: &Cluster, node: &Node) -> Result<(Counters, u64)> {
    const DEVICE: &str = "/sys/class/infiniband/ferro0";
    const REFUSALS: [&str; 3] = [
        "ports/1/hw_counters/tx_invalid_request_naks",
        "ports/1/hw_counters/tx_access_naks",
        "ports/1/hw_counters/tx_operation_naks",
    ];
    if cluster.config().is_roce() {
        return Ok((
            Counters::default(),
            numbers(node, DEVICE, REFUSALS)?.iter().sum(),
        ));
    }
    let [tx_packets, tx_bytes, rx_packets, rx_bytes, refusals @ ..] = numbers(
        node,
        DEVICE,
        [
            "device/net/ib0/statistics/tx_packets",
            "device/net/ib0/statistics/tx_bytes",
            "device/net/ib0/statistics/rx_packets",
            "device/net/ib0/statistics/rx_bytes",
            REFUSALS[0],
            REFUSALS[1],
            REFUSALS[2],
        ],
    )?;
    let ipoib = Counters {
        tx_packets,
        tx_bytes,
        rx_packets,
        rx_bytes,
    };
    Ok((ipoib, refusals.iter().sum()))
}

/// Runs `work`, which must move the flows by RDMA: TCP over IPoIB crosses the HCA too, and does not
/// count. No HCA may refuse a request, since some programs ignore their completions' status.
pub fn by_rdma<T>(
    cluster: &Cluster,
    [to_server, to_client]: [Flow; 2],
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    // Read the HCA's counters first and last, so that they include every packet that IPoIB's do.
    let read = |node: &Node| Ok((Counters::read(node)?, sample(cluster, node)?));
    let before = cluster.on_each(read)?;
    let value = work()?;
    let after = cluster.on_each(|node| Ok((sample(cluster, node)?, Counters::read(node)?)))?;
    let mut counted = Vec::new();
    for (before, after) in before.into_iter().zip(after) {
        let (hca_before, (ipoib_before, refused_before)) = before;
        let ((ipoib, refused), hca) = after;
        ensure!(refused == refused_before, "an HCA refused a request");
        counted.push(hca.since(hca_before).since(ipoib.since(ipoib_before)));
    }
    traffic::check(&counted, to_server, to_client).map(|()| value)
}

/// A server on node0 and its client on node1, each a line of shell.
pub struct Service {
    pub server: String,
    /// Returns on node0 once the client may start.
    pub ready: String,
    pub client: String,
    /// To the server, and to the client.
    pub flows: [Flow; 2],
}

impl Service {
    /// Returns the server's output and the client's.
    pub fn run(&self, cluster: &Cluster) -> Result<(Output, Output)> {
        let [server, ready, client] =
            [&self.server, &self.ready, &self.client].map(|line| ["sh", "-ec", line]);
        by_rdma(cluster, self.flows, || {
            cluster.client_server(server, ready, client)
        })
    }
}
