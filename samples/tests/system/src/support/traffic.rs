// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Runs a server and its client, and checks their traffic against the HCAs' own counters.

use anyhow::{ensure, Result};
use ferro_cluster::{Cluster, Counters, Output};
use std::sync::atomic::{AtomicU16, Ordering};

/// The minimum traffic in one direction.
#[derive(Clone, Copy, Default)]
pub struct Flow {
    pub messages: u64,
    pub bytes: u64,
}

impl Flow {
    pub fn new(messages: u64, size: u64) -> Self {
        Self {
            messages,
            bytes: messages * size,
        }
    }

    fn and(self, other: Self) -> Self {
        Self {
            messages: self.messages + other.messages,
            bytes: self.bytes + other.bytes,
        }
    }
}

/// A program that is a server by default, and a client when given the server's name.
pub struct Pair {
    /// The words of the command, with no quoting. `--port` is added.
    pub command: String,
    pub to_server: Flow,
    pub to_client: Flow,
}

impl Pair {
    /// `ibv_*_pingpong`, with its options.
    pub fn pingpong(program: &str, messages: u64, size: u64) -> Self {
        let flow = Flow::new(messages, size);
        Self {
            command: format!("{program} -d ferro0 -n {messages} -s {size}"),
            to_server: flow,
            to_client: flow,
        }
    }

    /// A program of perftest.
    pub fn perftest(program: &str, transport: &str, messages: u64, size: u64) -> Self {
        let (flow, none) = (Flow::new(messages, size), Flow::default());
        let (to_server, to_client) = match program {
            "ib_read_bw" | "ib_read_lat" => (none, flow),
            "ib_send_bw" | "ib_write_bw" => (flow, none),
            _ => (flow, flow),
        };
        let command = format!("{program} -F -d ferro0 -c {transport} -n {messages} -s {size}");
        Self {
            command,
            to_server,
            to_client,
        }
    }

    /// `checked_transfer`, which moves and compares each size both ways, with four kinds of request.
    pub fn checked(transport: &str, iterations: u64, sizes: &[u64]) -> Self {
        let flow = sizes.iter().fold(Flow::default(), |sum, &size| {
            sum.and(Flow::new(4 * iterations, size))
        });
        let sizes = sizes
            .iter()
            .map(u64::to_string)
            .collect::<Vec<_>>()
            .join(",");
        let command = format!(
            "checked_transfer --transport {transport} --iterations {iterations} --sizes {sizes}"
        );
        Self {
            command,
            to_server: flow,
            to_client: flow,
        }
    }

    /// Runs the server on the first node and the client on the last, which may be the same.
    /// Returns the server's output and the client's.
    pub fn run(&self, cluster: &Cluster) -> Result<(Output, Output)> {
        self.run_to(cluster, "node0")
    }

    /// The same, with the name by which the client finds the server.
    pub fn run_to(&self, cluster: &Cluster, server: &str) -> Result<(Output, Output)> {
        let port = fresh_port().to_string();
        let argv = || self.command.split(' ').chain(["--port", &port]);
        let ready = ["ferro-await", "listener", &port];
        carrying(cluster, self.to_server, self.to_client, || {
            cluster.client_server(argv(), ready, argv().chain([server]))
        })
    }
}

/// A port that no earlier case has used.
pub fn fresh_port() -> u16 {
    static NEXT_PORT: AtomicU16 = AtomicU16::new(20000);
    NEXT_PORT.fetch_add(1, Ordering::Relaxed)
}

/// Calls `work`, during which the HCAs must count at least these flows.
pub fn carrying<T>(
    cluster: &Cluster,
    to_server: Flow,
    to_client: Flow,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let (value, counted) = cluster.count_traffic(work)?;
    check(&counted, to_server, to_client).map(|()| value)
}

/// Fails unless each node has counted its flows. The first is the server, and the others clients.
pub fn check(counted: &[Counters], to_server: Flow, to_client: Flow) -> Result<()> {
    let both = to_server.and(to_client);
    for (index, moved) in counted.iter().enumerate() {
        let (sent, received) = match (index, counted.len()) {
            (_, 1) => (both, both),
            (0, _) => (to_client, to_server),
            _ => (to_server, to_client),
        };
        ensure!(
                moved.tx_packets >= sent.messages
                    && moved.tx_bytes >= sent.bytes
                    && moved.rx_packets >= received.messages
                    && moved.rx_bytes >= received.bytes,
                "an HCA should have sent {} bytes in {} messages and received {} in {}, but counted {moved:?}",
                sent.bytes, sent.messages, received.bytes, received.messages
            );
    }
    Ok(())
}
