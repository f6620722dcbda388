// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A fresh cluster for one part, and the checks that make its figures count.

use super::device::Device;
use crate::cluster::{Cluster, Node};
use crate::options::Options;
use anyhow::{ensure, Context, Result};
use std::time::Instant;

/// How far a guest's clock may stray from the host's, as a share of the time that passed.
const CLOCK_TOLERANCE: f64 = 0.02;

pub struct Testbed {
    pub cluster: Cluster,
    clocks: Vec<Reading>,
}

impl Testbed {
    pub fn start(nodes: usize, devices: &[Device]) -> Result<Self> {
        let options = Options {
            nodes,
            ..Options::default()
        };
        let cluster = Cluster::start(&options, Vec::new())?;
        for device in devices {
            device.set_up(&cluster.nodes[0])?;
        }
        let clocks = cluster.on_each(Reading::take)?;
        Ok(Self { cluster, clocks })
    }

    pub fn first(&self) -> &Node {
        &self.cluster.nodes[0]
    }

    /// Does `work`, during which the nodes' devices must together receive at least `bytes`.
    pub fn counted<T>(
        &self,
        device: Device,
        bytes: u64,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let received = || -> Result<u64> {
            self.cluster
                .nodes
                .iter()
                .map(|node| device.received(node))
                .sum()
        };
        let before = received()?;
        let result = work()?;
        let counted = received()?.saturating_sub(before);
        ensure!(
            counted >= bytes,
            "{} should have received {bytes} bytes, but counted {counted}",
            device.name()
        );
        Ok(result)
    }

    /// Fails if a kernel reported a bug, or kept bad time, which would spoil the figures.
    pub fn finish(self) -> Result<()> {
        self.cluster.check()?;
        for (node, start) in self.cluster.nodes.iter().zip(&self.clocks) {
            let end = Reading::take(node)?;
            let guest = end.uptime - start.uptime;
            let least = (end.asked - start.answered).as_secs_f64();
            let most = (end.answered - start.asked).as_secs_f64();
            ensure!(
                (least * (1.0 - CLOCK_TOLERANCE)..most * (1.0 + CLOCK_TOLERANCE)).contains(&guest),
                "{}'s clock counted {guest:.2} s while the host's counted {least:.2} s",
                node.name
            );
        }
        Ok(())
    }
}

/// A guest's clock, at some moment between two of the host's.
struct Reading {
    asked: Instant,
    uptime: f64,
    answered: Instant,
}

impl Reading {
    fn take(node: &Node) -> Result<Self> {
        let asked = Instant::now();
        let text = node.shell("read seconds idle </proc/uptime; echo $seconds")?;
        let uptime = text.trim().parse().context("unreadable uptime")?;
        Ok(Self {
            asked,
            uptime,
            answered: Instant::now(),
        })
    }
}
