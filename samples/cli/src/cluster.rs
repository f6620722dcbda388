// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A running cluster: the emulator, the guests and their management network.

mod console;
mod ethernet;
mod link;
mod node;
mod process;
mod qemu;
mod running;
mod subnet;

pub use link::Job;
pub use node::Node;
pub use running::{Output, Running};

use crate::options::{Hca, Options, SubnetManager};
use crate::paths::{self, Share};
use anyhow::{ensure, Context, Result};
use process::Process;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

/// Dropping a cluster ends its processes, guests first, and removes its files.
pub struct Cluster {
    pub nodes: Vec<Node>,
    emulator: Option<Process>,
    _directory: Directory,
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

    fn file(&self, node: usize, purpose: &str) -> PathBuf {
        self.0.join(format!("node{node}.{purpose}"))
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

        let directory = Directory::new()?;
        let mut stage = paths::script("guest/stage");
        let staged = stage
            .arg(options.kernel.name())
            .arg(&directory.0)
            .status()?;
        ensure!(staged.success(), "cannot assemble the guests' files");

        let has_hca = options.hca != Hca::Absent;
        let emulator = has_hca
            .then(|| start_emulator(options, &directory))
            .transpose()?;
        ethernet::start((0..options.nodes).map(|node| directory.file(node, "ethernet")))?;
        let boot = |index| Node::boot(index, options, &shares, &directory);
        let nodes = side_by_side(0..options.nodes, boot);
        // Guests fail too when the emulator does, but it has the reason.
        emulator.as_ref().map(Process::alive).transpose()?;
        let cluster = Self {
            nodes: nodes?,
            emulator,
            _directory: directory,
        };
        if options.hca == Hca::Active {
            let started = cluster.start_subnet(options.subnet_manager);
            cluster.alive().and(started)?;
        }
        Ok(cluster)
    }

    /// Fails, with the reason, if the emulator or a guest has stopped.
    pub fn alive(&self) -> Result<()> {
        self.emulator.as_ref().map(Process::alive).transpose()?;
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

fn start_emulator(options: &Options, directory: &Directory) -> Result<Process> {
    let mut command =
        Command::new(paths::from_bootstrap("FERRO_OUT")?.join("built/ferro-emulator"));
    let addresses = match options.subnet_manager {
        SubnetManager::Static => "static",
        SubnetManager::OpenSm | SubnetManager::None => "none",
    };
    command.args(["--sm", addresses]);
    command.args(["--ports", &options.ports.to_string()]);
    command.args((0..options.nodes).map(|node| directory.file(node, "hca")));
    let log = directory.0.join("emulator.log");
    let (emulator, stdout) = Process::start("the emulator".into(), command, log, options.verbose)?;
    let mut lines = BufReader::new(stdout).lines().map_while(Result::ok);
    if !lines.any(|line| line == "ready") {
        return Err(emulator.failure());
    }
    thread::spawn(move || lines.for_each(drop));
    Ok(emulator)
}
