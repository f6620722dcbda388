// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A running cluster: the emulator, the guests and their management network.

use crate::{cm_trace::CmTrace, ethernet, root, Config, Emulator, Node, SubnetManager};
use anyhow::{ensure, Context, Result};
use ferro_control::Request;
use std::{path::PathBuf, thread};
use tempfile::TempDir;

/// A running cluster. Dropping it ends its processes, guests first, and removes its files.
pub struct Cluster {
    /// The guests, starting with `node0`.
    pub nodes: Vec<Node>,
    emulator: Option<Emulator>,
    cm_traces: Vec<CmTrace>,
    pub(crate) resources: Resources,
}

/// What the guests boot from and connect to.
pub(crate) struct Resources {
    pub config: Config,
    pub ethernet: ethernet::Switch,
    /// Holds sockets, logs, and this cluster's copies of the built files.
    directory: TempDir,
}

impl Resources {
    pub fn file(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn node_file(&self, node: usize, extension: &str) -> PathBuf {
        self.file(&format!("node{node}.{extension}"))
    }
}

impl Cluster {
    /// Boots the guests from what was last built, and returns once they are ready for commands.
    pub fn start(config: &Config) -> Result<Self> {
        root::env_path("FERRO_ROOT")?;
        let mut resources = Resources {
            config: config.clone(),
            ethernet: ethernet::Switch::new(config.nodes),
            directory: TempDir::with_prefix_in("cluster", "/run")?,
        };
        // Outer directories must be mounted first, or they would cover the inner ones.
        let shares = &mut resources.config.shares;
        shares.sort();
        shares.dedup_by(|a, b| a.mount_point == b.mount_point);

        let mut stage = root::script("guest/stage");
        stage.arg(config.kernel.to_string()).arg(resources.file(""));
        ensure!(
            stage.status()?.success(),
            "cannot assemble the guests' files"
        );

        let emulator = (!config.no_hca).then(|| Emulator::start(&resources));
        let emulator = emulator.transpose()?;
        let nodes = in_parallel(0..config.nodes, |index| Node::boot(index, &resources));
        // The guests fail too when the emulator does, but its error has the cause.
        emulator.iter().try_for_each(Emulator::check_running)?;
        let mut cluster = Self {
            nodes: nodes?,
            emulator,
            cm_traces: Vec::new(),
            resources,
        };
        if config.loads_driver() {
            let started = cluster.start_subnet();
            cluster.check_running().and(started)?;
            if config.explain && config.subnet_manager == SubnetManager::OpenSm {
                cluster.cm_traces = cluster.on_each(CmTrace::start)?;
            }
        }
        Ok(cluster)
    }

    /// The emulator. Fails if the cluster has no HCAs.
    pub fn emulator(&self) -> Result<&Emulator> {
        self.emulator.as_ref().context("the cluster has no HCA")
    }

    /// Injects a fault, such as `drop probability=5%`; see `Documentation/faults.rst`.
    pub fn inject(&self, spec: &str) -> Result<()> {
        self.emulator()?.ask(&Request::inject(spec)).map(drop)
    }

    /// Takes the log lines that have arrived. They report fired faults and explain failures.
    pub fn take_log(&self) -> Vec<String> {
        let emulator = self.emulator.iter().flat_map(Emulator::take_log);
        let guests = self.cm_traces.iter().flat_map(CmTrace::take_log);
        emulator.chain(guests).collect()
    }

    /// Like [`Self::take_log`], but waits for the lines about everything that has happened so far.
    /// The result is an error if the capture has failed.
    pub fn sync_log(&self) -> (Vec<String>, Result<()>) {
        let emulator = self.emulator.as_ref().map(Emulator::sync_log);
        let (mut lines, capture) = emulator.unwrap_or((Vec::new(), Ok(())));
        let guests = in_parallel(&self.cm_traces, |trace| Ok(trace.sync_log()));
        lines.extend(guests.into_iter().flatten().flatten());
        (lines, capture)
    }

    /// Boots a node again after [`Node::power_off`], and waits until it has joined the subnet.
    pub fn power_on(&self, node: &Node) -> Result<()> {
        node.boot_again(&self.resources)?;
        self.join_subnet(node)
    }

    /// Fails, with the cause, if the emulator or a guest has stopped unexpectedly.
    pub fn check_running(&self) -> Result<()> {
        self.emulator.iter().try_for_each(Emulator::check_running)?;
        self.nodes.iter().try_for_each(Node::check_running)
    }

    /// Like [`Self::check_running`], and also fails if a guest's kernel has reported a bug.
    pub fn check(&self) -> Result<()> {
        self.check_running()?;
        self.on_each(Node::check_kernel).map(drop)
    }

    /// Calls `work` for all nodes in parallel.
    pub fn on_each<T: Send>(&self, work: impl Fn(&Node) -> Result<T> + Sync) -> Result<Vec<T>> {
        in_parallel(&self.nodes, work)
    }
}

fn in_parallel<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    thread::scope(|scope| {
        let threads = Vec::from_iter(items.into_iter().map(|item| scope.spawn(|| work(item))));
        let results = threads.into_iter().map(|thread| thread.join());
        results
            .map(|result| result.expect("a node's thread panicked"))
            .collect()
    })
}
