// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The emulator's process: its control socket, and what it says about faults and failures.

use super::{Directory, Process};
use crate::options::{Options, SubnetManager};
use crate::paths;
use anyhow::{ensure, Context, Result};
use ferro_control::Request;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{mpsc, Mutex};
use std::thread;
use std::time::Duration;

/// The emulator waits for nothing, so this is reached only if it has been stopped.
const ANSWER_LIMIT: Duration = Duration::from_secs(15);

pub struct Emulator {
    pub(super) process: Process,
    socket: PathBuf,
    /// The socket that the user asked for.
    public_socket: Option<PathBuf>,
    notes: Mutex<mpsc::Receiver<String>>,
}

impl Emulator {
    pub(super) fn start(options: &Options, directory: &Directory) -> Result<Self> {
        let mut command =
            Command::new(paths::from_bootstrap("FERRO_OUT")?.join("built/ferro-emulator"));
        let addresses = match options.subnet_manager {
            SubnetManager::Static => "static",
            SubnetManager::OpenSm | SubnetManager::None => "none",
        };
        command.args(["--sm", addresses]);
        command.args(["--ports", &options.ports.to_string()]);
        command.args(options.explain.then_some("--explain"));
        let socket = directory.control();
        command.arg("--control").arg(&socket);
        let public_socket = options.control.as_deref().map(free_socket).transpose()?;
        if let Some(path) = &public_socket {
            // A socket's path may have only 107 bytes.
            command.current_dir(path.parent().unwrap_or(path));
            command
                .arg("--control")
                .arg(path.file_name().unwrap_or_default());
        }
        if let Some(file) = &options.capture {
            command.arg("--capture").arg(place_for(file, "--capture")?);
        }
        if let Some(mebibytes) = options.capture_mebibytes {
            command.args(["--capture-limit", &mebibytes.to_string()]);
        }
        command.args((0..options.nodes).map(|node| directory.file(node, "hca")));
        let log = directory.0.join("emulator.log");
        let (process, stdout) =
            Process::start("the emulator".into(), command, log, options.verbose)?;
        let mut lines = BufReader::new(stdout).lines().map_while(Result::ok);
        if !lines.any(|line| line == "ready") {
            return Err(process.failure());
        }
        let (sender, notes) = mpsc::channel();
        thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
        Ok(Self {
            process,
            socket,
            public_socket,
            notes: notes.into(),
        })
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn ask(&self, request: &Request) -> Result<String> {
        let stream = UnixStream::connect(&self.socket).context("the emulator does not answer")?;
        stream.set_read_timeout(Some(ANSWER_LIMIT))?;
        ferro_control::ask(stream, request)
    }

    /// The faults that have fired and the explanations, as far as they have come.
    pub fn notes_so_far(&self) -> Vec<String> {
        self.notes.lock().unwrap().try_iter().collect()
    }

    /// The same for everything up to now. The result is that of the capture.
    pub fn notes(&self) -> (Vec<String>, Result<()>) {
        let health = self.ask(&Request::Sync).map(drop);
        let notes = self.notes.lock().unwrap();
        let lines = std::iter::from_fn(|| notes.recv_timeout(ANSWER_LIMIT).ok());
        (lines.take_while(|line| line != "synced").collect(), health)
    }

    /// What an emulator that has ended said last.
    pub(super) fn last_notes(&self) -> Vec<String> {
        self.notes.lock().unwrap().iter().collect()
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        // One that is left behind does not stop the next run.
        let _ = self.public_socket.as_ref().map(fs::remove_file);
    }
}

/// Where a file that the caller wants made will be.
fn place_for(file: &Path, option: &str) -> Result<PathBuf> {
    let path = paths::of_caller(file)?;
    ensure!(!path.is_dir(), "{option} {file:?} is a directory");
    ensure!(
        path.parent().is_some_and(Path::is_dir),
        "{option} {file:?}: there is no such directory"
    );
    Ok(path)
}

/// Makes room for a socket, in place of one that a killed run has left.
fn free_socket(file: &Path) -> Result<PathBuf> {
    let path = place_for(file, "--control")?;
    if let Ok(found) = fs::metadata(&path) {
        ensure!(
            found.file_type().is_socket(),
            "--control {file:?} exists, and is no socket"
        );
        ensure!(
            paths::connect(&path).is_err(),
            "--control {file:?} is in use"
        );
        fs::remove_file(&path)?;
    }
    Ok(path)
}
