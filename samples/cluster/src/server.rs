// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Lets other processes use a cluster, through two sockets in its directory.
//!
//! A connection to the first carries calls. One to the second carries a single job, in the agent's
//! frames with the node's number for a job number, and closing it kills the job.

mod log;

use crate::config::name_of;
use crate::{directory::Directory, Cluster, Config, Node, Share};
use anyhow::{bail, ensure, Context, Result};
use ferro_control::{agent::Message, Request};
use log::Log;
use serde::{Deserialize, Serialize};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};
use std::{ffi::OsString, io::BufReader, net::Shutdown, thread};

pub(crate) const CALLS: &str = "calls";
pub(crate) const JOBS: &str = "jobs";
/// Raised whenever calls or frames change, since a cluster may outlive an upgrade of Ferro.
pub(crate) const VERSION: u32 = 1;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long an ended cluster waits for its clients to learn why.
const LINGER: Duration = Duration::from_secs(2);

#[derive(Deserialize, Serialize)]
pub(crate) enum Call {
    Version,
    Describe,
    Share(OsString),
    TakeLog,
    SyncLog,
    CheckRunning,
    CheckKernels { waits: bool },
    Emulator(Request),
    Stop,
}

/// A running cluster, as a client sees it.
#[derive(Deserialize, Serialize)]
pub struct Description {
    /// The number of nodes.
    pub nodes: usize,
    /// The number of the first.
    pub first_node: usize,
    /// Whether they have HCAs, and so whether there is an emulator.
    pub has_hca: bool,
    /// What runs them: `tcg` or `kvm`.
    pub accelerator: String,
    /// The value of `--kernel`.
    pub kernel: String,
    /// The value of `--sm`, or `roce`.
    pub subnet: String,
    /// The shared directories.
    pub shares: Vec<OsString>,
    /// The variables for every client's command, as `NAME=VALUE`.
    pub env: Vec<OsString>,
    /// How long it has been ready.
    pub uptime: Duration,
}

impl Description {
    /// The numbers of the nodes.
    pub fn node_numbers(&self) -> std::ops::Range<usize> {
        self.first_node..self.first_node + self.nodes
    }
}

/// A cluster that clients can join.
pub struct Server {
    cluster: Cluster,
    env: Vec<OsString>,
    ready: Instant,
    log: Arc<Mutex<Log>>,
    /// Keeps the cluster's lines in order on their way to `log`.
    collecting: Mutex<()>,
    /// The kernels' bug reports that a client has been told of.
    bugs: Mutex<Vec<String>>,
    /// Whether a client has printed a report that is not yet in `bugs`.
    printed_bug: AtomicBool,
    clients: AtomicUsize,
    stopping: AtomicBool,
}

/// How far one client has read.
struct Cursors {
    log: usize,
    bugs: usize,
}

impl Server {
    /// Starts a cluster. `env` is for every client's command.
    pub fn start(config: &Config, directory: Directory, env: Vec<OsString>) -> Result<Self> {
        let (log, is_ready) = (
            Arc::<Mutex<Log>>::default(),
            Arc::new(AtomicBool::new(false)),
        );
        let sink = {
            let (log, is_ready) = (log.clone(), is_ready.clone());
            move |line| match is_ready.load(SeqCst) {
                true => log.lock().unwrap().push(line),
                false => eprintln!("{line}"),
            }
        };
        let cluster = Cluster::start_in(config, directory, Arc::new(sink))?;
        is_ready.store(true, SeqCst);
        Ok(Self {
            cluster,
            env,
            ready: Instant::now(),
            log,
            collecting: Mutex::default(),
            bugs: Mutex::default(),
            printed_bug: false.into(),
            clients: 0.into(),
            stopping: false.into(),
        })
    }

    /// The cluster.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// Its directory, through which [`crate::remote::Remote`] joins it.
    pub fn directory(&self) -> &Directory {
        &self.cluster.resources.directory
    }

    /// Accepts clients for as long as this process lives, which must call [`Self::end`].
    pub fn listen(self) -> Result<&'static Self> {
        let (jobs, calls) = (
            self.directory().listen(JOBS)?,
            self.directory().listen(CALLS)?,
        );
        let server: &'static Self = Box::leak(Box::new(self));
        server.accept(jobs, Self::relay_job);
        server.accept(calls, Self::answer_calls);
        Ok(server)
    }

    /// Waits until a client stops the cluster, or until it crashes, which is an error.
    pub fn wait(&self) -> Result<()> {
        let result = loop {
            self.collect(Cluster::take_log);
            let running = self.cluster.check_running();
            if running.is_err() || self.stopping.load(SeqCst) {
                break running;
            }
            thread::sleep(POLL_INTERVAL);
        };
        let deadline = Instant::now() + LINGER;
        while self.clients.load(SeqCst) > 0 && Instant::now() < deadline {
            thread::sleep(POLL_INTERVAL / 10);
        }
        result
    }

    /// Kills the cluster's processes, and waits until they have gone.
    pub fn end(&self) {
        self.cluster.kill();
    }

    fn accept(&'static self, listener: UnixListener, serve: fn(&Self, UnixStream) -> Result<()>) {
        thread::spawn(move || {
            for client in listener.incoming() {
                match client {
                    Ok(client) => _ = thread::spawn(move || serve(self, client)),
                    // Out of descriptors, until some client leaves.
                    Err(_) => thread::sleep(POLL_INTERVAL),
                }
            }
        });
    }

    fn relay_job(&self, client: UnixStream) -> Result<()> {
        let mut requests = BufReader::new(client.try_clone()?);
        let (node, Message::Spawn(spawn)) = Message::read(&mut requests)? else {
            bail!("a job must start with its command");
        };
        let index = (node as usize).wrapping_sub(self.cluster.resources.config.link.first_node);
        let guest = self.cluster.nodes.get(index).context("no such node")?;
        // Output for a client that has gone is dropped, so that the job can end.
        let job = guest.spawn(spawn, move |message| {
            _ = message.write(node, &mut &client);
            if let Message::Exit(_) = message {
                _ = client.shutdown(Shutdown::Both);
            }
        })?;
        while let Ok((_, message)) = Message::read(&mut requests) {
            job.send(message);
        }
        job.send(Message::Kill);
        Ok(())
    }

    fn answer_calls(&self, client: UnixStream) -> Result<()> {
        if self.printed_bug.load(SeqCst) {
            drop(self.collect_bugs());
        }
        let (log, bugs) = (
            self.log.lock().unwrap().shown,
            self.bugs.lock().unwrap().len(),
        );
        let mut cursors = Cursors { log, bugs };
        self.clients.fetch_add(1, SeqCst);
        let served = ferro_control::serve(client, |call| self.answer(call, &mut cursors));
        self.clients.fetch_sub(1, SeqCst);
        served
    }

    fn answer(&self, call: Call, cursors: &mut Cursors) -> Result<String> {
        let cluster = &self.cluster;
        match call {
            Call::Version => return Ok(VERSION.to_string()),
            Call::Describe => return Ok(serde_json::to_string(&self.describe())?),
            Call::Emulator(request) => return cluster.emulator()?.ask(&request),
            Call::TakeLog => {
                let has_bug = || {
                    cluster
                        .nodes
                        .iter()
                        .any(|node| node.check_console().is_err())
                };
                self.collect(Cluster::take_log);
                let lines = self.log.lock().unwrap().take(&mut cursors.log);
                self.printed_bug
                    .fetch_or(!lines.is_empty() && has_bug(), SeqCst);
                return Ok(serde_json::to_string(&lines)?);
            }
            Call::Share(path) => cluster.share(&Share::new(path)?)?,
            Call::SyncLog => {
                let mut capture = Ok(());
                self.collect(|cluster| {
                    let lines;
                    (lines, capture) = cluster.sync_log();
                    lines
                });
                capture?;
            }
            Call::CheckRunning => {
                ensure!(
                    !self.stopping.load(SeqCst),
                    "the cluster has been taken down"
                );
                cluster.check_running()?;
            }
            Call::CheckKernels { waits } => self.check_kernels(waits, &mut cursors.bugs)?,
            Call::Stop => {
                let mut stopped = Ok(());
                // Only its orderly end completes the capture.
                if cluster.resources.config.capture.is_some() {
                    self.collect(|cluster| {
                        let lines = cluster.emulator().and_then(|emulator| emulator.stop());
                        lines
                            .map_err(|error| stopped = Err(error))
                            .unwrap_or_default()
                    });
                }
                self.stopping.store(true, SeqCst);
                stopped?;
            }
        }
        Ok(String::new())
    }

    fn collect(&self, take: impl FnOnce(&Cluster) -> Vec<String>) {
        let _order = self.collecting.lock().unwrap();
        let lines = take(&self.cluster);
        let mut log = self.log.lock().unwrap();
        lines
            .iter()
            .for_each(|line| log.push(format!("ferro: {line}")));
    }

    /// A bug fails the commands that print its report, and no later one.
    fn check_kernels(&self, waits: bool, cursor: &mut usize) -> Result<()> {
        if waits {
            self.cluster.check_running()?;
            self.cluster.on_each(Node::sync_console)?;
        }
        let bugs = self.collect_bugs();
        let new = &bugs[std::mem::replace(cursor, bugs.len())..];
        ensure!(new.is_empty(), "{}", new.join("; "));
        Ok(())
    }

    fn collect_bugs(&self) -> MutexGuard<Vec<String>> {
        let mut bugs = self.bugs.lock().unwrap();
        self.printed_bug.store(false, SeqCst);
        // A guest that has died keeps its report, as the cause of the crash.
        let alive = self
            .cluster
            .nodes
            .iter()
            .filter(|node| node.check_running().is_ok());
        let new = alive.filter_map(Node::take_bug);
        bugs.extend(new.map(|bug| bug.to_string()));
        bugs
    }

    fn describe(&self) -> Description {
        let (config, shares) = (
            &self.cluster.resources.config,
            &self.cluster.resources.shares,
        );
        Description {
            nodes: config.nodes,
            first_node: config.link.first_node,
            has_hca: !config.no_hca,
            accelerator: name_of(&config.accelerator),
            kernel: config.kernel.to_string(),
            subnet: match config.is_roce() {
                true => name_of(&config.link.layer),
                false => name_of(&config.subnet_manager),
            },
            shares: shares
                .lock()
                .unwrap()
                .iter()
                .map(|share| share.path().into())
                .collect(),
            env: self.env.clone(),
            uptime: self.ready.elapsed(),
        }
    }
}
