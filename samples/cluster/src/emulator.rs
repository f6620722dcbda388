// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The emulator's process, its control socket and its log.

use crate::{config::name_of, directory::output_path, socket::connect};
use crate::{process::Process, resources::Resources, runtime, spawn::Priority, SubnetManager};
use anyhow::{Context, Result};
use ferro_control::{network::Carrier, Request, READY_LINE, SYNC_LINE};
use std::io::{BufRead, BufReader};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{mpsc, Mutex};
use std::{
    path::{Path, PathBuf},
    process::Stdio,
    thread,
    time::Duration,
};

/// The emulator replies at once, unless its process has been suspended.
const REPLY_TIMEOUT: Duration = Duration::from_secs(15);

/// The control socket, in the cluster's directory.
pub(crate) const SOCKET: &str = "control";
/// The emulator's copy of `--topology`, there too.
const TOPOLOGY: &str = "topology";

/// The socket on which a node's QEMU finds its HCA.
pub(crate) fn hca_socket(node: usize) -> String {
    format!("node{node}.hca")
}

pub(crate) fn ask(socket: &Path, request: &Request) -> Result<String> {
    let stream = connect(socket).context("the emulator does not answer")?;
    stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
    ferro_control::ask(stream, request)
}

/// The process that emulates a cluster's HCAs and its fabric.
pub struct Emulator {
    process: Process,
    socket: PathBuf,
    log: Mutex<mpsc::Receiver<String>>,
    stopped: AtomicBool,
}

impl Emulator {
    pub(crate) fn start(resources: &Resources) -> Result<Self> {
        let (config, socket) = (&resources.config, resources.file(SOCKET));
        let mut command = runtime::program("programs/ferro-emulator")?;
        let is_static = config.subnet_manager == SubnetManager::Static;
        command.args(["--sm", if is_static { "static" } else { "none" }]);
        command.args(["--ports", &config.ports.to_string()]);
        command.args(["--link", &name_of(&config.link.layer)]);
        command.arg(format!("--first-node={}", config.link.first_node));
        if let Some(tap) = &config.link.uplink {
            command.args([&format!("--uplink={tap}"), "--hide-management-network"]);
        }
        let fabric = &config.fabric;
        if let Some(file) = &fabric.topology {
            std::fs::write(resources.file(TOPOLOGY), file.text()?)?;
            command.args(["--topology", TOPOLOGY]);
        }
        command.args(fabric.adapters.iter().map(|it| format!("--adapter={it}")));
        command.args(
            fabric
                .rate
                .map(|rate| format!("--rate={}k", rate.get() as f64 / 1e3)),
        );
        command.args(fabric.delay.map(|delay| format!("--delay={delay}ns")));
        command.args(config.explain.then_some("--explain"));
        command.args(["--control", SOCKET]).stdin(Stdio::null());
        if let Some(file) = &config.control {
            let name = resources.directory.public_socket("control", file)?;
            command.arg("--control").arg(name);
        }
        if let Some(file) = &config.capture {
            command.arg("--capture").arg(output_path(file, "capture")?);
        }
        command.args(
            config
                .capture_limit_mib
                .map(|mib| format!("--capture-limit={mib}")),
        );
        command.args((0..config.nodes).map(hca_socket));
        let stderr = resources.file("emulator.log");
        let (process, stdout) = Process::start(
            "the emulator",
            command,
            Priority::Normal,
            stderr,
            config.verbose,
        )?;
        let mut lines = BufReader::new(stdout).lines().map_while(Result::ok);
        if !lines.any(|line| line == READY_LINE) {
            return Err(process.exit_error());
        }
        let (sender, log) = mpsc::channel();
        let netdevs = resources.netdevs.clone();
        thread::spawn(move || {
            for line in lines {
                match Carrier::parse(&line) {
                    Some(carrier) => netdevs.set_carrier(carrier),
                    None => _ = sender.send(line),
                }
            }
        });
        Ok(Self {
            process,
            socket,
            log: log.into(),
            stopped: false.into(),
        })
    }

    /// Its process ID.
    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// Sends a request, and returns the text of the reply.
    pub fn ask(&self, request: &Request) -> Result<String> {
        ask(&self.socket, request)
    }

    /// Ends the emulator, which flushes its capture, and returns its last log lines. The guests
    /// keep running, and find their HCAs gone.
    pub fn stop(&self) -> Result<Vec<String>> {
        self.stopped.store(true, Relaxed);
        self.process.terminate()?;
        Ok(self.log.lock().unwrap().iter().collect())
    }

    pub(crate) fn check_running(&self) -> Result<()> {
        let result = self.process.check_running();
        result.or_else(|error| self.stopped.load(Relaxed).then_some(()).ok_or(error))
    }

    pub(crate) fn kill(&self) {
        self.process.kill();
    }

    pub(crate) fn take_log(&self) -> Vec<String> {
        self.log.lock().unwrap().try_iter().collect()
    }

    pub(crate) fn sync_log(&self) -> (Vec<String>, Result<()>) {
        let capture = self.ask(&Request::Sync).map(drop);
        let log = self.log.lock().unwrap();
        let lines = std::iter::from_fn(|| log.recv_timeout(REPLY_TIMEOUT).ok());
        (
            lines.take_while(|line| line != SYNC_LINE).collect(),
            capture,
        )
    }
}
