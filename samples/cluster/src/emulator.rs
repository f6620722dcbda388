// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The emulator's process, its control socket and its log.

use crate::{cluster::Resources, process::Process, root, SubnetManager};
use anyhow::{ensure, Context, Result};
use ferro_control::{Request, READY_LINE, SYNC_LINE};
use std::io::{BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::{fs::FileTypeExt, net::UnixStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{mpsc, Mutex};
use std::{fs, process::Command, thread, time::Duration};

/// The emulator replies at once, unless its process has been suspended.
const REPLY_TIMEOUT: Duration = Duration::from_secs(15);

/// The process that emulates a cluster's HCAs and its switch.
pub struct Emulator {
    process: Process,
    socket: PathBuf,
    /// The socket that [`crate::Config::control`] names.
    public_socket: Option<PathBuf>,
    log: Mutex<mpsc::Receiver<String>>,
    stopped: AtomicBool,
}

impl Emulator {
    pub(crate) fn start(resources: &Resources) -> Result<Self> {
        let (config, socket) = (&resources.config, resources.file("control"));
        let mut command = Command::new(root::built("ferro-emulator")?);
        let is_static = config.subnet_manager == SubnetManager::Static;
        command.args(["--sm", if is_static { "static" } else { "none" }]);
        command.args(["--ports", &config.ports.to_string()]);
        command.args(config.explain.then_some("--explain"));
        command.arg("--control").arg(&socket);
        let public_socket = config.control.as_deref().map(socket_path).transpose()?;
        if let Some(path) = &public_socket {
            // The whole path may be too long for a socket address.
            command.current_dir(path.parent().unwrap_or(path));
            let name = Path::new(".").join(path.file_name().unwrap_or_default());
            command.arg("--control").arg(name);
        }
        if let Some(file) = &config.capture {
            command
                .arg("--capture")
                .arg(output_path(file, "--capture")?);
        }
        command.args(
            config
                .capture_limit_mib
                .map(|mib| format!("--capture-limit={mib}")),
        );
        command.args((0..config.nodes).map(|node| resources.node_file(node, "hca")));
        let stderr = resources.file("emulator.log");
        let (process, stdout) = Process::start("the emulator", command, stderr, config.verbose)?;
        let mut lines = BufReader::new(stdout).lines().map_while(Result::ok);
        if !lines.any(|line| line == READY_LINE) {
            return Err(process.exit_error());
        }
        let (sender, log) = mpsc::channel();
        thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
        Ok(Self {
            process,
            socket,
            public_socket,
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
        let stream = UnixStream::connect(&self.socket).context("the emulator does not answer")?;
        stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
        ferro_control::ask(stream, request)
    }

    /// Connects to the [`crate::Config::control`] socket of another process's cluster.
    pub fn connect(socket: &Path) -> Result<UnixStream> {
        // Going through the directory's descriptor keeps the address short.
        let socket = root::host_path(socket)?;
        let directory = fs::File::open(socket.parent().unwrap_or(&socket))?;
        let short = PathBuf::from(format!("/proc/self/fd/{}", directory.as_raw_fd()));
        Ok(UnixStream::connect(
            short.join(socket.file_name().unwrap_or_default()),
        )?)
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

impl Drop for Emulator {
    fn drop(&mut self) {
        // If this fails, the next run replaces the stale socket.
        let _ = self.public_socket.as_ref().map(fs::remove_file);
    }
}

/// Resolves a file that the user wants created.
fn output_path(file: &Path, option: &str) -> Result<PathBuf> {
    let path = root::host_path(file)?;
    ensure!(!path.is_dir(), "{option} {file:?} is a directory");
    let has_parent = path.parent().is_some_and(Path::is_dir);
    ensure!(has_parent, "{option} {file:?}: there is no such directory");
    Ok(path)
}

/// Resolves the user's control socket, and removes one that a killed run left there.
fn socket_path(file: &Path) -> Result<PathBuf> {
    let path = output_path(file, "--control")?;
    if let Ok(metadata) = fs::metadata(&path) {
        let is_socket = metadata.file_type().is_socket();
        ensure!(is_socket, "--control {file:?} exists, and is no socket");
        ensure!(
            Emulator::connect(file).is_err(),
            "--control {file:?} is in use"
        );
        fs::remove_file(&path)?;
    }
    Ok(path)
}
