// SPDX-License-Identifier: GPL-2.0 OR MIT

//! An OpenSM that a case starts with settings of its own.

use crate::support::eventually;
use anyhow::{Context, Result};
use ferro_cluster::{Node, Running};

/// Dropping it kills OpenSM, which leaves the subnet as it is.
pub struct OpenSm<'a> {
    node: &'a Node,
    process: Running<'a>,
}

impl<'a> OpenSm<'a> {
    /// `settings` are lines of `opensm.conf`.
    pub fn start(node: &'a Node, settings: &[&str]) -> Result<Self> {
        let prepare = r#": >opensm.log; printf '%s\n' "$@" | cat /etc/opensm/opensm.conf - >conf"#;
        node.run(["sh", "-ec", prepare, "sh"].iter().chain(settings))?;
        let process = node.start(["opensm", "--config", "conf", "--log_file", "opensm.log"])?;
        Ok(Self { node, process })
    }

    /// Returns once it has configured the subnet.
    pub fn master(node: &'a Node, settings: &[&str]) -> Result<Self> {
        let mut manager = Self::start(node, settings)?;
        manager.await_log("SUBNET UP")?;
        Ok(manager)
    }

    /// Waits for a line that matches the regular expression.
    pub fn await_log(&mut self, pattern: &str) -> Result<()> {
        let found = eventually(|| match self.process.check_running() {
            Ok(()) => self.node.run(["grep", pattern, "opensm.log"]).map(Ok),
            Err(error) => Ok(Err(error)),
        });
        found.and_then(|found| found.map(drop)).with_context(|| {
            let log = self.node.run(["tail", "-n", "30", "opensm.log"]);
            format!(
                "OpenSM's log lacks {pattern:?}:\n{}",
                log.unwrap_or_default()
            )
        })
    }
}

impl Drop for OpenSm<'_> {
    fn drop(&mut self) {
        // The next one cannot bind until this one has gone. A guest that has stopped is noticed later.
        let _ = self.process.kill();
    }
}
