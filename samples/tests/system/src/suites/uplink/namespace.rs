// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A network namespace that lasts as long as its owner.

use crate::support::output_of;
use anyhow::Result;
use std::io::Read;
use std::process::{Child, Command, Stdio};

pub struct Namespace {
    /// It waits in the namespace until its input closes.
    holder: Child,
    pub pid: String,
}

impl Namespace {
    pub fn new() -> Result<Self> {
        let mut unshare = Command::new("unshare");
        unshare.args(["--net", "sh", "-c", "echo; exec cat"]);
        let mut holder = unshare
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        holder
            .stdout
            .as_mut()
            .expect("stdout is piped")
            .read_exact(&mut [0])?;
        let pid = holder.id().to_string();
        Ok(Self { holder, pid })
    }

    /// The words that run a command in it.
    pub fn enter(&self) -> [&str; 4] {
        ["nsenter", "--net", "--target", &self.pid]
    }

    pub fn shell(&self, script: &str) -> Result<String> {
        let [program, options @ ..] = self.enter();
        output_of(
            Command::new(program)
                .args(options)
                .args(["bash", "-ec", script]),
        )
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        _ = self.holder.wait();
    }
}
