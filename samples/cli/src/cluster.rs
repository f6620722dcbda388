// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A running cluster: the emulator, the guests and their management network.

pub mod clock;
mod cm_trace;
mod console;
mod emulator;
mod ethernet;
mod link;
mod node;
mod process;
mod qemu;
mod running;
mod subnet;

pub use emulator::Emulator;
pub use link::Job;
pub use node::{Node, COMMAND_LIMIT};
pub use qemu::kernel_defaults;
pub use running::{Output, Running};

use crate::options::{Hca, Options, SubnetManager};
use crate::paths::{self, Share};
use anyhow::{ensure, Context, Result};
use cm_trace::CmTrace;
use process::Process;
use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

/// Dropping a cluster ends its processes, guests first, and removes its files.
pub struct Cluster {
    pub nodes: Vec<Node>,
    pub emulator: Option<Emulator>,
    cm_traces: Vec<CmTrace>,
    /// Whether the emulator was ended on purpose.
    emulator_ended: AtomicBool,
    site: Site,
}

/// What a guest boots from, and is plugged into.
struct Site {
    options: Options,
    shares: Vec<Share>,
    ethernet: ethernet::Switch,
    directory: Directory,
}

/// A cluster's sockets, logs and copies of the built files. `/run` is private to this process.
struct Directory(PathBuf);

impl Directory {
    fn new() -> Result<Self> {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let path = format!("/run/cluster{}", NEXT.fetch_add(1, Ordering::Relaxed));
        fs::create_dir(&path).with_context(|| format!("cannot create {path}"))?;
        Ok(Self(path.into()))
    }

    fn control(&self) -> PathBuf {
        self.0.join("control")
    }

    fn file(&self, node: usize, purpose: &str) -> PathBuf {
        self.0.join(format!("node{node}.{purpose}"))
    }

    /// The same, without what an earlier guest of that node has left there.
    fn vacant(&self, node: usize, purpose: &str) -> PathBuf {
        let path = self.file(node, purpose);
        let _ = fs::remove_file(&path);
        path
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        // What is left goes with the mount namespace.
        let _ = fs::remove_dir_all(&self.0);
    }
}

impl Cluster {
    /// Boots the guests from what was last built, and returns once they are ready for commands.
    pub fn start(options: &Options, mut shares: Vec<Share>) -> Result<Self> {
        // Outer directories are mounted first, or they would cover the inner ones.
        shares.sort_by(|a, b| a.guest.cmp(&b.guest));
        shares.dedup_by(|a, b| a.guest == b.guest);

        options.faults.parse(ferro_control::Shape {
            nodes: options.nodes,
            ports: options.ports as u8,
        })?;
        let directory = Directory::new()?;
        let mut stage = paths::script("guest/stage");
        let staged = stage
            .arg(options.kernel.name())
            .arg(&directory.0)
            .status()?;
        ensure!(staged.success(), "cannot assemble the guests' files");

        let has_hca = options.hca != Hca::Absent;
        let emulator = has_hca
            .then(|| Emulator::start(options, &directory))
            .transpose()?;
        let site = Site {
            options: options.clone(),
            shares,
            ethernet: ethernet::Switch::new(options.nodes),
            directory,
        };
        let nodes = side_by_side(0..options.nodes, |index| Node::boot(index, &site));
        // Guests fail too when the emulator does, but it has the reason.
        emulator
            .as_ref()
            .map(|emulator| emulator.process.alive())
            .transpose()?;
        let mut cluster = Self {
            nodes: nodes?,
            emulator,
            cm_traces: Vec::new(),
            emulator_ended: false.into(),
            site,
        };
        if options.hca == Hca::Active {
            let started = cluster.start_subnet(options.subnet_manager);
            cluster.alive().and(started)?;
            if options.explain && options.subnet_manager == SubnetManager::OpenSm {
                cluster.cm_traces = cluster.on_each(CmTrace::start)?;
            }
        }
        if !options.faults.is_empty() {
            let faults = options.faults.clone();
            cluster.emulator()?.ask(&ferro_control::Request::Inject {
                faults,
                clear: false,
            })?;
        }
        Ok(cluster)
    }

    pub fn emulator(&self) -> Result<&Emulator> {
        self.emulator.as_ref().context("the cluster has no HCA")
    }

    /// The faults that have fired and the explanations, as far as they have come.
    pub fn notes_so_far(&self) -> Vec<String> {
        let emulator = self.emulator.iter().flat_map(Emulator::notes_so_far);
        let guests = self.cm_traces.iter().flat_map(CmTrace::notes_so_far);
        emulator.chain(guests).collect()
    }

    /// The same for everything up to now. The result is that of the capture.
    pub fn notes(&self) -> (Vec<String>, Result<()>) {
        let (mut notes, capture) =
            (self.emulator.as_ref()).map_or((Vec::new(), Ok(())), Emulator::notes);
        let guests = side_by_side(&self.cm_traces, |trace| Ok(trace.notes()));
        notes.extend(guests.into_iter().flatten().flatten());
        (notes, capture)
    }

    /// Gives the reader of a capture's pipe time for its backlog, which ends the emulator. Returns
    /// the last notes.
    pub fn finish_capture(&self) -> Result<Vec<String>> {
        if self.site.options.capture.is_none() {
            return Ok(Vec::new());
        }
        self.end_emulator()?;
        Ok(self.emulator()?.last_notes())
    }

    /// Ends the emulator, and leaves the guests running.
    pub fn end_emulator(&self) -> Result<()> {
        self.emulator_ended.store(true, Ordering::Relaxed);
        self.emulator()?.process.terminate()
    }

    /// Gives a node that was powered off a new guest, and waits for the subnet to take it in.
    pub fn boot_again(&self, index: usize) -> Result<()> {
        let node = &self.nodes[index];
        node.boot_again(&self.site)?;
        self.join_subnet(node, self.site.options.subnet_manager)
    }

    /// Fails, with the reason, if the emulator or a guest has stopped.
    pub fn alive(&self) -> Result<()> {
        self.emulator
            .as_ref()
            .filter(|_| !self.emulator_ended.load(Ordering::Relaxed))
            .map(|emulator| emulator.process.alive())
            .transpose()?;
        self.nodes.iter().try_for_each(Node::alive)
    }

    /// Fails if the cluster is not whole, or if a kernel has reported a bug up to now.
    pub fn check(&self) -> Result<()> {
        self.alive()?;
        self.on_each(Node::check_kernel).map(drop)
    }

    /// Does `work` on all nodes at once.
    pub fn on_each<T: Send>(&self, work: impl Fn(&Node) -> Result<T> + Sync) -> Result<Vec<T>> {
        side_by_side(&self.nodes, work)
    }
}

fn side_by_side<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    thread::scope(|scope| {
        let threads: Vec<_> = items
            .into_iter()
            .map(|item| scope.spawn(|| work(item)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("a node's thread panicked"))
            .collect()
    })
}
