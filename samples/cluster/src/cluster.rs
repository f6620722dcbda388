// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A running cluster: the emulator, the guests and their management network.

use crate::{cm_trace::CmTrace, console, directory::Directory, gdb, resources::Resources};
use crate::{share::add_share, Config, Emulator, Node, Share, SubnetManager};
use anyhow::{Context, Result};
use ferro_control::Request;
use std::sync::{Arc, Mutex};
use std::thread;

/// A running cluster. Dropping it ends its processes, guests first, and removes its files.
pub struct Cluster {
    /// The guests, in the order of their numbers.
    pub nodes: Vec<Node>,
    emulator: Option<Emulator>,
    cm_traces: Vec<CmTrace>,
    mounting: Mutex<()>,
    pub(crate) resources: Resources,
}

impl Cluster {
    /// Starts the guests from what was last built, and returns once they are ready for commands.
    pub fn start(config: &Config) -> Result<Self> {
        Self::start_in(
            config,
            Directory::new(None)?,
            Arc::new(|line| eprintln!("{line}")),
        )
    }

    pub(crate) fn start_in(
        config: &Config,
        directory: Directory,
        console: console::Sink,
    ) -> Result<Self> {
        let resources = Resources::new(config, directory, console)?;
        let emulator = (!config.no_hca).then(|| Emulator::start(&resources));
        let emulator = emulator.transpose()?;
        let nodes = in_parallel(0..config.nodes, |index| Node::boot(index, &resources));
        // The guests fail too when the emulator does, but its error has the cause.
        emulator.iter().try_for_each(Emulator::check_running)?;
        let mut cluster = Self {
            nodes: nodes?,
            emulator,
            cm_traces: Vec::new(),
            mounting: Mutex::default(),
            resources,
        };
        if config.loads_driver() {
            let started = cluster.start_subnet();
            cluster.check_running().and(started)?;
            if config.explain
                && (config.is_roce() || config.subnet_manager == SubnetManager::OpenSm)
            {
                cluster.cm_traces = cluster.on_each(CmTrace::start)?;
            }
        }
        if let Some(socket) = &config.gdb {
            gdb::write_script(socket, &cluster.nodes[0], &config.kernel)?;
        }
        // The first time may have reached a guest late, while all were busy starting.
        cluster.nodes.iter().for_each(Node::set_time);
        Ok(cluster)
    }

    /// What it was started with.
    pub fn config(&self) -> &Config {
        &self.resources.config
    }

    /// Mounts another directory on every node, unless they already see it.
    pub fn share(&self, share: &Share) -> Result<()> {
        let _one_at_a_time = self.mounting.lock().unwrap();
        let shares = || self.resources.shares.lock().unwrap();
        let Some(slot) = add_share(&mut shares(), share)? else {
            return Ok(());
        };
        let mounted = self.on_each(|node| node.mount(share, slot, &self.resources));
        mounted
            .map(drop)
            .inspect_err(|_| shares()[slot].mark_failed())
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

    pub(crate) fn kill(&self) {
        self.nodes.iter().for_each(Node::kill);
        self.emulator.iter().for_each(Emulator::kill);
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
