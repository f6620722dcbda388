// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Starts `scripts/ferro` on the host, outside the root, and inspects its output and processes.

use crate::support::eventually;
use crate::support::root::{self, HOST};
use anyhow::{ensure, Context, Result};
use std::fs;
use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread;

/// Turns a run that hangs into a failure.
const TIMEOUT: &str = "600";

/// A user in a scratch directory, whose name would trip careless quoting.
pub struct Caller {
    pub directory: PathBuf,
    script: PathBuf,
    cache: PathBuf,
    scratch: PathBuf,
}

pub struct Finished {
    pub status: i32,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Caller {
    pub fn new() -> Result<Self> {
        let cache = root::env_path("FERRO_CACHE")?;
        let unique = fs::read_to_string("/proc/sys/kernel/random/uuid")?;
        let scratch = cache.join("scratch").join(unique.trim());
        let directory = scratch.join("a b,c=$d");
        fs::create_dir_all(root::under_host(&directory))?;
        let script = root::env_path("FERRO_SOURCE")?.join("scripts/ferro");
        Ok(Self {
            directory,
            script,
            cache,
            scratch,
        })
    }

    /// Where a file of the caller's directory appears in the root.
    pub fn file(&self, name: &str) -> PathBuf {
        root::under_host(&self.directory).join(name)
    }

    /// `wrapper` runs in the root, and the rest on the host. The pid stays that of the script.
    fn command(&self, wrapper: &[&str], subcommand: &str) -> Command {
        let mut command = Command::new("env");
        command
            .env_clear()
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
            .env("FERRO_CACHE", &self.cache);
        command
            .arg("--default-signal")
            .args(wrapper)
            .args(["chroot", HOST, "env", "--chdir"]);
        command
            .arg(&self.directory)
            .arg("bash")
            .arg(&self.script)
            .arg(subcommand)
            .args(
                ["run", "shell"]
                    .contains(&subcommand)
                    .then_some("--no-build"),
            );
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    /// One node boots without a manager, which is quicker. Several get the default subnet.
    pub fn start(&self, arguments: &[&str]) -> Result<Child> {
        Ok(self
            .command(&[], "run")
            .args(["--timeout", TIMEOUT])
            .args((!arguments.contains(&"--nodes")).then_some("--sm=static"))
            .args(arguments)
            .spawn()?)
    }

    pub fn run(&self, arguments: &[&str], input: &[u8]) -> Result<Finished> {
        let mut run = self.start(arguments)?;
        let mut stdin = run.stdin.take().expect("stdin is piped");
        thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input));
            Finished::wait(run)
        })
    }

    /// Runs a subcommand that boots nothing.
    pub fn ferro(&self, subcommand: &str, arguments: &[&str]) -> Result<Finished> {
        self.ferro_under(&[], subcommand, arguments)
    }

    /// The same, by way of a program such as `nsenter`.
    pub fn ferro_under(
        &self,
        wrapper: &[&str],
        subcommand: &str,
        arguments: &[&str],
    ) -> Result<Finished> {
        Finished::wait(self.command(wrapper, subcommand).args(arguments).spawn()?)
    }

    /// Types `keys` at the prompt of `ferro shell`, on a terminal of 31 rows and 97 columns.
    pub fn shell(&self, keys: &str) -> Result<Finished> {
        let on_terminal = r#"exec script -qec "stty rows 31 cols 97; ${*@Q}" /dev/null"#;
        let wrapper = ["SHELL=/bin/bash", "bash", "-c", on_terminal, "bash"];
        let mut shell = self
            .command(&wrapper, "shell")
            .args(["--timeout", TIMEOUT, "--sm=static"])
            .spawn()?;
        let mut screen = Vec::new();
        while !screen.ends_with(b"# ") {
            let mut byte = [0];
            let read = shell
                .stdout
                .as_mut()
                .expect("stdout is piped")
                .read_exact(&mut byte);
            read.with_context(|| {
                format!("no prompt after {:?}", String::from_utf8_lossy(&screen))
            })?;
            screen.extend(byte);
        }
        let mut keyboard = shell.stdin.take().expect("stdin is piped");
        keyboard.write_all(keys.as_bytes())?;
        Finished::wait(shell)
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(root::under_host(&self.scratch));
    }
}

impl Finished {
    pub fn wait(run: Child) -> Result<Self> {
        let output = run.wait_with_output()?;
        let status = output.status.code().context("the run was killed")?;
        Ok(Self {
            status,
            stdout: output.stdout,
            stderr: String::from_utf8_lossy(&output.stderr).into(),
        })
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into()
    }

    pub fn with_status(self, status: i32) -> Result<Self> {
        ensure!(
            self.status == status,
            "status {}, not {status}\n{}{}",
            self.status,
            self.stdout(),
            self.stderr
        );
        Ok(self)
    }

    pub fn stderr_contains(self, text: &str) -> Result<()> {
        ensure!(
            self.stderr.contains(text),
            "stderr lacks {text:?}:\n{}",
            self.stderr
        );
        Ok(())
    }
}

#[derive(Debug)]
pub struct Process {
    pub name: String,
    id: u32,
    parent: u32,
    zombie: bool,
}

impl Process {
    fn read(id: u32) -> Option<Self> {
        let status = fs::read_to_string(format!("/proc/{id}/status")).ok()?;
        let field = |name| {
            status
                .lines()
                .find_map(|line| line.strip_prefix(name))
                .map(str::trim)
        };
        let (name, parent) = (field("Name:")?.into(), field("PPid:")?.parse().ok()?);
        Some(Self {
            name,
            id,
            parent,
            zombie: field("State:")?.starts_with('Z'),
        })
    }

    /// An orphan stays a zombie here, since this program is process 1 and does not reap it.
    pub fn is_running(&self) -> bool {
        Self::read(self.id).is_some_and(|now| !now.zombie)
    }
}

pub fn descendants(ancestor: u32) -> Result<Vec<Process>> {
    let ids =
        fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let mut others: Vec<_> = ids.filter_map(Process::read).collect();
    let mut found: Vec<Process> = Vec::new();
    while let Some(index) = others
        .iter()
        .position(|p| p.parent == ancestor || found.iter().any(|known| known.id == p.parent))
    {
        found.push(others.swap_remove(index));
    }
    Ok(found)
}

/// Waits until none of a killed run's processes is left.
pub fn all_end(processes: &[Process]) -> Result<()> {
    eventually(|| {
        let running = processes.iter().find(|process| process.is_running());
        ensure!(running.is_none(), "{running:?} outlived its run");
        Ok(())
    })
}
