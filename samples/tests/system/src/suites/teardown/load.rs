// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Checked traffic both ways between two nodes: an RC stream, and I/O on each other's disks.

use crate::suites::storage;
use crate::support::traffic::{self, Flow};
use anyhow::{Context, Result};
use ferro_cluster::{Cluster, Node, Running};

const PROGRAM: [&str; 2] = ["ferro-teardown", "load"];

/// A host notices a dead target only when a request times out. Long queues would take the debug
/// kernel seconds to set up and take down.
const PREPARE: &str = "modprobe nvme-rdma; echo 3 >/sys/module/nvme_core/parameters/io_timeout";
const OPTIONS: &str = "--queue-size 16 --reconnect-delay 1";

/// A host that comes back reuses its QP numbers. If the target never saw the old connection end, it
/// rejects the new one as stale and only then drops the old, so this tries again.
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
            victim: cluster.nodes[victim].start_interactive(PROGRAM)?,
            survivor: cluster.nodes[1 - victim].start_interactive(PROGRAM)?,
        };
        load.resume().map(|()| load)
    }

    /// Connects a new stream, and each node that has lost its disk. The others reconnect by
    /// themselves.
    pub fn resume(&mut self) -> Result<()> {
        self.cluster.on_each(|node| {
            node.run(["ferro-await", "ipoib"])?;
            // The wildcard address also covers a device that is added later.
            storage::export_disk(node, "0.0.0.0")
        })?;
        self.cluster.on_each(|node| {
            if node.shell("echo /sys/class/nvme/*")?.contains('*') {
                node.shell(PREPARE)?;
                connect(node)?;
            }
            Ok(())
        })?;
        let [first, second] = self.both("open")?;
        self.victim.request(&format!("connect {second}"))?;
        self.survivor.request(&format!("connect {first}"))?;
        self.both("start")?;
        self.check_progress()
    }

    /// Sends a request to both ends, and returns the replies.
    pub fn both(&mut self, request: &str) -> Result<[String; 2]> {
        self.victim.write_line(request);
        let second = self.survivor.request(request)?;
        Ok([self.victim.read_line()?, second])
    }

    /// Waits for more checked traffic of each kind, in both directions.
    pub fn check_progress(&mut self) -> Result<()> {
        let two_rounds = Flow::new(120, 64 << 10);
        traffic::carrying(self.cluster, two_rounds, two_rounds, || {
            self.both("stream")?;
            self.both("disk").map(drop)
        })
    }

    pub fn replace_victim(&mut self) -> Result<()> {
        self.victim = self.cluster.nodes[self.index].start_interactive(PROGRAM)?;
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        self.victim.finish()?;
        self.survivor.finish()
    }
}
