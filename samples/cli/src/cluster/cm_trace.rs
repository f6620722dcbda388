// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Explains rdma_cm's failures on the management network's addresses. They send no packet, so only
//! the guest's kernel sees them.

use super::{Job, Node, COMMAND_LIMIT};
use anyhow::Result;
use ferro_control::agent::{Message, Spawn};
use std::collections::HashSet;
use std::sync::{mpsc, Mutex};
use std::time::Duration;

/// Node `n` has this and `n + 1`.
const MANAGEMENT_NETWORK: &str = "192.0.2.";
const MARKER: &str = "tracing_mark_write";
/// For a guest that may be in no state to answer.
const SYNC_LIMIT: Duration = Duration::from_secs(10);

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
            terminal: false,
        };
        let (sender, lines) = mpsc::channel();
        let (name, mut partial, mut said) = (node.name.clone(), String::new(), HashSet::new());
        let job = node.spawn(spawn, move |message| {
            if let Message::Stdout(data) = message {
                partial.push_str(&String::from_utf8_lossy(&data));
            }
            while let Some(end) = partial.find('\n') {
                let event = String::from_iter(partial.drain(..=end));
                if event.contains(MARKER) {
                    _ = sender.send(None);
                } else if let Some(line) = explain(&event).filter(|l| said.insert(l.clone())) {
                    _ = sender.send(Some(format!("{name}: {line}")));
                }
            }
        })?;
        let lines = lines.into();
        let trace = Self { job, lines };
        trace.sync(COMMAND_LIMIT);
        Ok(trace)
    }

    pub fn notes_so_far(&self) -> Vec<String> {
        self.lines.lock().unwrap().try_iter().flatten().collect()
    }

    /// The same for everything up to now.
    pub fn notes(&self) -> Vec<String> {
        self.sync(SYNC_LIMIT)
    }

    /// On a kernel that cannot trace the script has ended, and the channel with it.
    fn sync(&self, limit: Duration) -> Vec<String> {
        self.job.send(Message::Input(b"sync\n".into()));
        let lines = self.lines.lock().unwrap();
        std::iter::from_fn(|| lines.recv_timeout(limit).ok()?).collect()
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
         use node{node}-ib"
    ))
}
