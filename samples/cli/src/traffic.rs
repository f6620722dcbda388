// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Runs a server and its client, and checks their traffic against the HCAs' own counters.

use crate::cluster::{Cluster, Node, Output};
use anyhow::{bail, ensure, Result};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

const LIMIT: Duration = Duration::from_secs(240);
/// How long a server may outlast a client that failed, to say what it saw.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// A port's counters. Bytes are payload.
#[derive(Clone, Copy, Debug)]
pub struct Counters {
    pub tx_packets: u64,
    pub tx_bytes: u64,
    pub rx_packets: u64,
    pub rx_bytes: u64,
}

impl Counters {
    pub fn read(node: &Node) -> Result<Self> {
        let text = node.shell(
            "cd /sys/class/infiniband/ferro0/ports/1/hw_counters; echo 0 >lifespan
             for name in tx_packets tx_bytes rx_packets rx_bytes; do read n <$name; echo $n; done",
        )?;
        let values = text
            .lines()
            .map(str::parse)
            .collect::<Result<Vec<u64>, _>>()?;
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

    pub fn since(self, before: Self) -> Self {
        Self {
            tx_packets: self.tx_packets.saturating_sub(before.tx_packets),
            tx_bytes: self.tx_bytes.saturating_sub(before.tx_bytes),
            rx_packets: self.rx_packets.saturating_sub(before.rx_packets),
            rx_bytes: self.rx_bytes.saturating_sub(before.rx_bytes),
        }
    }
}

/// The least that must cross in one direction.
#[derive(Clone, Copy, Default)]
pub struct Flow {
    messages: u64,
    bytes: u64,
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

/// A program that is a server as it stands, and a client when given the server's name.
pub struct Pair {
    /// The words of the command, with no quoting. `--port` is added.
    pub command: String,
    pub to_server: Flow,
    pub to_client: Flow,
}

/// What a pair left behind.
pub struct Exchange {
    pub server: Output,
    pub client: Output,
    /// How each node's counters moved.
    pub counted: Vec<Counters>,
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

    /// `checked_transfer`, which moves each size both ways in four manners, comparing every byte.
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
    pub fn run(&self, cluster: &Cluster) -> Result<Exchange> {
        static NEXT_PORT: AtomicU16 = AtomicU16::new(20000);
        let port = NEXT_PORT.fetch_add(1, Ordering::Relaxed).to_string();
        let argv = || self.command.split(' ').chain(["--port", &port]);
        let nodes = &cluster.nodes;
        let before = nodes
            .iter()
            .map(Counters::read)
            .collect::<Result<Vec<_>>>()?;

        let (server, client) = meet(
            cluster,
            argv(),
            ["ferro-await", "listener", &port],
            argv().chain([nodes[0].name.as_str()]),
        )?;

        let moved = |(node, before)| Ok(Counters::read(node)?.since(before));
        let counted = nodes
            .iter()
            .zip(before)
            .map(moved)
            .collect::<Result<Vec<_>>>()?;
        check(&counted, self.to_server, self.to_client)?;
        Ok(Exchange {
            server,
            client,
            counted,
        })
    }
}

/// Runs `server` on the first node and, once `ready` has returned there, `client` on the last.
/// All must succeed.
pub fn meet<'a>(
    cluster: &Cluster,
    server: impl IntoIterator<Item = &'a str>,
    ready: impl IntoIterator<Item = &'a str>,
    client: impl IntoIterator<Item = &'a str>,
) -> Result<(Output, Output)> {
    let (first, last) = (&cluster.nodes[0], &cluster.nodes[cluster.nodes.len() - 1]);
    let mut server = first.start(server)?;
    let mut listening = first.start(ready)?;
    if server.ends_before(&mut listening, LIMIT)? {
        server.wait(LIMIT)?.success()?;
        bail!("the server ended before it listened");
    }
    listening.wait(Duration::ZERO)?.success()?;
    let mut client = last.start(client)?;
    // When one end fails the other usually waits for ever, so it gets little time.
    let server_first = server.ends_before(&mut client, LIMIT)?;
    let (early, late) = if server_first {
        (server, client)
    } else {
        (client, server)
    };
    let early = early.wait(Duration::ZERO).and_then(Output::success);
    let late = late
        .wait(if early.is_ok() { LIMIT } else { LAST_WORDS })
        .and_then(Output::success);
    Ok(match (early, late) {
        (Err(early), Err(late)) => bail!("{early}\n{late}"),
        (early, late) if server_first => (early?, late?),
        (early, late) => (late?, early?),
    })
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
