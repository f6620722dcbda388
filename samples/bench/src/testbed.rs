// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A fresh cluster for one part, and the checks that make its figures valid.

use crate::device::Device;
use anyhow::{ensure, Result};
use ferro_cluster::{ClockReading, Cluster, Config, LinkArgs, Node, SubnetManager};

/// How far the rate of a guest's clock may differ from the host's.
const CLOCK_TOLERANCE: f64 = 0.02;

pub struct Testbed {
    /// One, or two that are joined by their uplinks.
    pub clusters: Vec<Cluster>,
    clocks: Vec<ClockReading>,
}

impl Testbed {
    pub fn start(nodes: usize, devices: &[Device]) -> Result<Self> {
        let testbed = Self::start_all(&[Config {
            nodes,
            subnet_manager: SubnetManager::Static,
            test_programs: true,
            ..Config::default()
        }])?;
        devices
            .iter()
            .try_for_each(|device| device.set_up(testbed.first()))?;
        Ok(testbed)
    }

    /// RoCE nodes with one CPU each.
    pub fn roce(nodes: usize) -> Config {
        Config {
            nodes,
            cpus: Some(1),
            link: LinkArgs::ROCE,
            test_programs: true,
            ..Config::default()
        }
    }

    pub fn start_all(configs: &[Config]) -> Result<Self> {
        let clusters: Vec<_> = configs.iter().map(Cluster::start).collect::<Result<_>>()?;
        let nodes = clusters.iter().flat_map(|cluster| &cluster.nodes);
        let clocks = nodes.map(ClockReading::take).collect::<Result<_>>()?;
        Ok(Self { clusters, clocks })
    }

    pub fn nodes(&self) -> Vec<&Node> {
        self.clusters
            .iter()
            .flat_map(|cluster| &cluster.nodes)
            .collect()
    }

    pub fn first(&self) -> &Node {
        self.nodes()[0]
    }

    /// Calls `work`, during which the nodes' devices must together receive at least `bytes`.
    pub fn receiving<T>(
        &self,
        device: Device,
        bytes: u64,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let each = || self.nodes().into_iter().map(|node| device.received(node));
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
        self.clusters.iter().try_for_each(Cluster::check)?;
        let mut clocks = self.clocks.iter().zip(self.nodes());
        clocks.try_for_each(|(clock, node)| clock.check_rate(node, CLOCK_TOLERANCE))
    }
}
