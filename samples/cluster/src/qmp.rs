// SPDX-License-Identifier: GPL-2.0 OR MIT

//! QEMU's monitor protocol.

use anyhow::{bail, Context, Result};
use serde_json::{json, Value};
use std::io::{BufRead, BufReader, Write};
use std::{os::unix::net::UnixStream, sync::Mutex, time::Duration};

pub struct Monitor(Mutex<BufReader<UnixStream>>);

impl Monitor {
    pub fn open(stream: UnixStream, timeout: Duration) -> Result<Self> {
        stream.set_read_timeout(Some(timeout))?;
        let monitor = Self(BufReader::new(stream).into());
        monitor.execute("qmp_capabilities", json!({}))?;
        Ok(monitor)
    }

    pub fn execute(&self, command: &str, arguments: Value) -> Result<Value> {
        let mut stream = self.0.lock().unwrap();
        let request = json!({ "execute": command, "arguments": arguments });
        stream
            .get_mut()
            .write_all(format!("{request}\n").as_bytes())?;
        // The greeting and events are skipped.
        loop {
            let line = (&mut *stream).lines().next().context("QEMU hung up")??;
            let mut reply: Value = serde_json::from_str(&line)?;
            if let Some(error) = reply["error"]["desc"].as_str() {
                bail!("QEMU refused {command}: {error}");
            }
            if let Some(value) = reply.get_mut("return") {
                return Ok(value.take());
            }
        }
    }

    /// Repeats a query until its status is none of `passing`, and returns the reply.
    pub fn wait_while(&self, query: &str, passing: &[&str]) -> Result<Value> {
        loop {
            let reply = self.execute(query, json!({}))?;
            if !passing.iter().any(|status| reply["status"] == *status) {
                return Ok(reply);
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}
