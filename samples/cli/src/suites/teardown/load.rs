// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Checked traffic both ways between two nodes: an RC stream, and I/O on each other's disks.

use crate::cluster::{Cluster, Node, Running};
use crate::suites::storage;
use crate::traffic::{self, Counters, Flow};
use anyhow::{Context, Result};
use std::time::Duration;

const PROGRAM: [&str; 2] = ["ferro-teardown", "load"];
const LIMIT: Duration = Duration::from_secs(300);

/// A host notices a dead target only when a request times out. Long queues would take the debug
/// kernel seconds to set up and take down.
const PREPARE: &str = "modprobe nvme-rdma; echo 3 >/sys/module/nvme_core/parameters/io_timeout";
const OPTIONS: &str = "--queue-size 16 --reconnect-delay 1";

/// A target that was never told of a connection's end rejects a request from the same QP number as
/// stale, and only then drops that connection. A host has two, and numbers them as it did before.
fn connect(host: &Node) -> Result<()> {
    const STALE: &str = "stale conn";
    for _ in 0..8 {
        host.shell("dmesg --clear")?;
        let Err(error) = storage::connect(host, 1 - host.index, OPTIONS) else {
            return Ok(());
        };
        let log = host.run(["dmesg"])?;
        if !log.contains(STALE) {
            return Err(error).context(log);
        }
    }
    anyhow::bail!("the target keeps finding a {STALE}ection")
}

/// `ferro-teardown load` on both nodes.
pub struct Load<'a> {
    cluster: &'a Cluster,
    index: usize,
    pub victim: Running<'a>,
    pub survivor: Running<'a>,
}

impl<'a> Load<'a> {
    /// Returns once all of the traffic flows.
    pub fn start(cluster: &'a Cluster, victim: usize) -> Result<Self> {
        let mut load = Self {
            cluster,
            index: victim,
            victim: cluster.nodes[victim].converse(PROGRAM)?,
            survivor: cluster.nodes[1 - victim].converse(PROGRAM)?,
        };
        load.resume().map(|()| load)
    }

    /// Connects a new stream, and each node that has lost its disk. The others reconnect by
    /// themselves.
    pub fn resume(&mut self) -> Result<()> {
        self.cluster.on_each(|node| {
            node.run(["ferro-await", "ipoib"])?;
            // This address is that of whichever device the node has or will have.
            storage::offer_disk(node, "0.0.0.0")
        })?;
        self.cluster.on_each(|node| {
            if node.shell("echo /sys/class/nvme/*")?.contains('*') {
                node.shell(PREPARE)?;
                connect(node)?;
            }
            Ok(())
        })?;
        let [first, second] = self.both("open")?;
        self.victim.ask(&format!("connect {second}"))?;
        self.survivor.ask(&format!("connect {first}"))?;
        self.both("start")?;
        self.goes_on()
    }

    pub fn both(&mut self, order: &str) -> Result<[String; 2]> {
        self.victim.tell(order);
        let second = self.survivor.ask(order)?;
        Ok([self.victim.answer()?, second])
    }

    /// Waits until each kind of traffic has been checked some more, in both directions.
    pub fn goes_on(&mut self) -> Result<()> {
        let before = self.cluster.on_each(Counters::read)?;
        self.both("stream")?;
        self.both("disk")?;
        let after = self.cluster.on_each(Counters::read)?.into_iter();
        let counted = Vec::from_iter(after.zip(before).map(|(after, before)| after.since(before)));
        let two_rounds = Flow::new(120, 64 << 10);
        traffic::check(&counted, two_rounds, two_rounds)
    }

    pub fn kill_victim(&mut self) -> Result<()> {
        self.victim.kill(LIMIT)
    }

    pub fn replace_victim(&mut self) -> Result<()> {
        self.victim = self.cluster.nodes[self.index].converse(PROGRAM)?;
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        self.victim.finish()?;
        self.survivor.finish()
    }
}
