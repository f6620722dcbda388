// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A fresh cluster for one part, and the checks that make its figures valid.

use crate::device::Device;
use anyhow::{ensure, Result};
use ferro_cluster::{ClockReading, Cluster, Config, Node, SubnetManager};

/// How far the rate of a guest's clock may differ from the host's.
const CLOCK_TOLERANCE: f64 = 0.02;

pub struct Testbed {
    pub cluster: Cluster,
    clocks: Vec<ClockReading>,
}

impl Testbed {
    pub fn start(nodes: usize, devices: &[Device]) -> Result<Self> {
        let config = Config {
            nodes,
            subnet_manager: SubnetManager::Static,
            test_programs: true,
            ..Config::default()
        };
        let cluster = Cluster::start(&config)?;
        for device in devices {
            device.set_up(&cluster.nodes[0])?;
        }
        let clocks = cluster.on_each(ClockReading::take)?;
        Ok(Self { cluster, clocks })
    }

    pub fn first(&self) -> &Node {
        &self.cluster.nodes[0]
    }

    /// Calls `work`, during which the nodes' devices must together receive at least `bytes`.
    pub fn receiving<T>(
        &self,
        device: Device,
        bytes: u64,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let each = || self.cluster.nodes.iter().map(|node| device.received(node));
        let (before, result) = (each().sum::<Result<u64>>()?, work()?);
        let counted = each().sum::<Result<u64>>()?.saturating_sub(before);
        let name = device.name();
        ensure!(
            counted >= bytes,
            "{name} received {counted} bytes of {bytes}"
        );
        Ok(result)
    }

    /// Fails if a kernel reported a bug or its clock was wrong, which would falsify the figures.
    pub fn finish(self) -> Result<()> {
        self.cluster.check()?;
        let check = |node: &Node| self.clocks[node.index].check_rate(node, CLOCK_TOLERANCE);
        self.cluster.on_each(check).map(drop)
    }
}
