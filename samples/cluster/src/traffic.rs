// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Runs a server and its client, and counts the traffic between them.

use crate::{Cluster, Node, Output};
use anyhow::{bail, Result};
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(240);
/// How long one end may run on after the other has failed, to report what it saw.
const GRACE_PERIOD: Duration = Duration::from_secs(2);

/// The traffic of a node's port 1.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    /// Packets sent.
    pub tx_packets: u64,
    /// Bytes of payload sent.
    pub tx_bytes: u64,
    /// Packets received.
    pub rx_packets: u64,
    /// Bytes of payload received.
    pub rx_bytes: u64,
}

impl Counters {
    /// Reads the totals since the HCA was reset.
    pub fn read(node: &Node) -> Result<Self> {
        let text = node.shell(
            "cd /sys/class/infiniband/ferro0/ports/1/hw_counters; echo 0 >lifespan
             for name in tx_packets tx_bytes rx_packets rx_bytes; do read n <$name; echo $n; done",
        )?;
        let values = Vec::from_iter(text.lines().flat_map(str::parse));
        let [tx_packets, tx_bytes, rx_packets, rx_bytes] = values[..] else {
            bail!("unreadable counters: {text:?}");
        };
        Ok(Self {
            tx_packets,
            tx_bytes,
            rx_packets,
            rx_bytes,
        })
    }

    /// The increase from `before`.
    pub fn since(self, before: Self) -> Self {
        Self {
            tx_packets: self.tx_packets.saturating_sub(before.tx_packets),
            tx_bytes: self.tx_bytes.saturating_sub(before.tx_bytes),
            rx_packets: self.rx_packets.saturating_sub(before.rx_packets),
            rx_bytes: self.rx_bytes.saturating_sub(before.rx_bytes),
        }
    }
}

impl Cluster {
    /// Calls `work`, and also returns each node's traffic during the call.
    pub fn count_traffic<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, Vec<Counters>)> {
        let (before, value) = (self.on_each(Counters::read)?, work()?);
        let traffic = self.on_each(|node| Ok(Counters::read(node)?.since(before[node.index])))?;
        Ok((value, traffic))
    }

    /// Runs `server` on the first node and, once `ready` has returned there, `client` on the last.
    /// All three must succeed within four minutes. Returns the server's output and the client's.
    pub fn client_server<'a>(
        &self,
        server: impl IntoIterator<Item = &'a str>,
        ready: impl IntoIterator<Item = &'a str>,
        client: impl IntoIterator<Item = &'a str>,
    ) -> Result<(Output, Output)> {
        self.nodes[0].serve(server, ready, &self.nodes[self.nodes.len() - 1], client)
    }
}

impl Node {
    /// As [`Cluster::client_server`], with the server here and the client on `other`.
    pub fn serve<'a>(
        &self,
        server: impl IntoIterator<Item = &'a str>,
        ready: impl IntoIterator<Item = &'a str>,
        other: &Node,
        client: impl IntoIterator<Item = &'a str>,
    ) -> Result<(Output, Output)> {
        let mut server = self.start(server)?;
        let mut ready = self.start(ready)?;
        if server.exits_before(&mut ready, TIMEOUT)? {
            server.wait(TIMEOUT)?.success()?;
            bail!("the server ended before it listened");
        }
        ready.wait(Duration::ZERO)?.success()?;
        let mut client = other.start(client)?;
        let server_first = server.exits_before(&mut client, TIMEOUT)?;
        let (first, second) = match server_first {
            true => (server, client),
            false => (client, server),
        };
        let first = first.wait(Duration::ZERO).and_then(Output::success);
        // When one end fails, the other usually waits for ever.
        let timeout = if first.is_ok() { TIMEOUT } else { GRACE_PERIOD };
        match (first, second.wait(timeout).and_then(Output::success)) {
            (Err(first), Err(second)) => bail!("{first}\n{second}"),
            (first, second) if server_first => Ok((first?, second?)),
            (first, second) => Ok((second?, first?)),
        }
    }
}
