// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Explains why rdma_cm fails on an address of the management network. Such a failure sends no
//! packet, so only the guest's kernel sees it.

use crate::{Job, Node, COMMAND_TIMEOUT};
use anyhow::Result;
use ferro_control::agent::{Message, Spawn};
use std::sync::{mpsc, Mutex};
use std::{collections::HashSet, time::Duration};

/// Node `n` has the host number `n + 1`.
const MANAGEMENT_NETWORK: &str = "192.0.2.";
const MARKER: &str = "tracing_mark_write";
/// Short, because the guest may have hung.
const SYNC_TIMEOUT: Duration = Duration::from_secs(10);

/// One node's `ferro-trace-cm`.
pub struct CmTrace {
    job: Job,
    /// Explanations, and `None` for each marker.
    lines: Mutex<mpsc::Receiver<Option<String>>>,
}

impl CmTrace {
    pub fn start(node: &Node) -> Result<Self> {
        let spawn = Spawn {
            directory: "/".into(),
            argv: vec!["ferro-trace-cm".into()],
            ..Spawn::default()
        };
        let (sender, lines) = mpsc::channel();
        let (name, mut partial, mut seen) = (node.name.clone(), String::new(), HashSet::new());
        let job = node.spawn(spawn, move |message| {
            if let Message::Stdout(data) = message {
                partial.push_str(&String::from_utf8_lossy(&data));
            }
            while let Some(end) = partial.find('\n') {
                let event = String::from_iter(partial.drain(..=end));
                if event.contains(MARKER) {
                    _ = sender.send(None);
                } else if let Some(line) = explain(&event).filter(|l| seen.insert(l.clone())) {
                    _ = sender.send(Some(format!("{name}: {line}")));
                }
            }
        })?;
        let lines = lines.into();
        let trace = Self { job, lines };
        trace.sync(COMMAND_TIMEOUT);
        Ok(trace)
    }

    pub fn take_log(&self) -> Vec<String> {
        self.lines.lock().unwrap().try_iter().flatten().collect()
    }

    pub fn sync_log(&self) -> Vec<String> {
        self.sync(SYNC_TIMEOUT)
    }

    /// Reads up to a new marker. If the kernel cannot trace, the channel is already closed.
    fn sync(&self, timeout: Duration) -> Vec<String> {
        self.job.send(Message::Input(b"sync\n".into()));
        let lines = self.lines.lock().unwrap();
        std::iter::from_fn(|| lines.recv_timeout(timeout).ok()?).collect()
    }
}

fn explain(event: &str) -> Option<String> {
    let (verb, address) = match event.split_once("address={") {
        Some((_, bytes)) => ("rdma_bind_addr", bytes.split('}').next()?.replace(',', ".")),
        None => {
            let (_, target) = event.split_once(" dst=")?;
            ("rdma_resolve_addr", target.split(':').next()?.into())
        }
    };
    let host: u8 = address.strip_prefix(MANAGEMENT_NETWORK)?.parse().ok()?;
    let node = host.checked_sub(1)?;
    Some(format!(
        "{verb} fails: {address} is node{node} on the management network, which has no RDMA; \
         use node{node}-rdma"
    ))
}
