// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Brings up the subnet, as far as the configured subnet manager does.

use crate::{node::BOOT_TIMEOUT, Cluster, Node, SubnetManager};
use anyhow::{anyhow, Result};

impl Cluster {
    /// Runs once every node has its driver, so that OpenSM's first sweep finds them all by name.
    pub(crate) fn start_subnet(&self) -> Result<()> {
        self.on_each(|node| self.join_subnet(node))?;
        if self.resources.config.subnet_manager == SubnetManager::OpenSm && self.nodes.len() > 1 {
            // Resolve paths now. Once many nodes run their commands, OpenSM gets too little CPU
            // to answer a path record query within IPoIB's timeout of one second.
            self.on_each(|node| wait(node, "ferro-await --timeout=0 peers"))?;
        }
        Ok(())
    }

    pub(crate) fn join_subnet(&self, node: &Node) -> Result<()> {
        if self.resources.config.is_roce() {
            return wait(node, "ferro-up subnet; ferro-await --timeout=0 port");
        }
        let with_log = |error| {
            let log = self.nodes[0].run(["tail", "/var/log/opensm.log"]);
            let log = log.map(|log| format!("\nOpenSM's log ends with:\n{}", log.trim_end()));
            anyhow!(
                "the subnet did not come up: {error}{}",
                log.unwrap_or_default()
            )
        };
        match self.resources.config.subnet_manager {
            SubnetManager::None => node.run(["ferro-await", "--timeout=0", "link"]).map(drop),
            SubnetManager::Static => node.run(["ferro-await", "--timeout=0", "port"]).map(drop),
            SubnetManager::OpenSm => {
                wait(node, "ferro-up subnet; ferro-await --timeout=0 ipoib").map_err(with_log)
            }
        }
    }
}

fn wait(node: &Node, script: &str) -> Result<()> {
    let running = node.start(["sh", "-ec", script])?;
    running.wait(BOOT_TIMEOUT)?.success().map(drop)
}
