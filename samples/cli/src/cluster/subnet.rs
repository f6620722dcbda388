// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Brings the subnet as far up as `--sm` promises, once every node has its driver.

use super::node::BOOT_LIMIT;
use super::{Cluster, Node, Output};
use crate::options::SubnetManager;
use anyhow::{anyhow, Result};

impl Cluster {
    /// OpenSM starts only now, so that its first sweep finds every node, and under its name.
    pub(super) fn start_subnet(&self, manager: SubnetManager) -> Result<()> {
        self.on_each(|node| self.join_subnet(node, manager))?;
        if manager == SubnetManager::OpenSm && self.nodes.len() > 1 {
            // A first packet waits for a path record. When many nodes start their commands at once,
            // OpenSM gets too little of the host to answer within IPoIB's second.
            self.on_each(|node| {
                let peers = node.start(["ferro-await", "--timeout=0", "peers"])?;
                peers.wait(BOOT_LIMIT)?.success()
            })?;
        }
        Ok(())
    }

    /// Gives a static subnet what `--sm opensm` would have, unless it has that already.
    pub fn add_manager(&self) -> Result<()> {
        let switch = "sed -n 's/SM=static/SM=opensm/p' /etc/ferro-cluster";
        self.on_each(|node| match node.shell(switch)?.trim() {
            "" => Ok(()),
            line => {
                node.shell(&format!("echo {line} >/etc/ferro-cluster"))?;
                self.join_subnet(node, SubnetManager::OpenSm)
            }
        })
        .map(drop)
    }

    pub(super) fn join_subnet(&self, node: &Node, manager: SubnetManager) -> Result<()> {
        match manager {
            SubnetManager::None => node.run(["ferro-await", "--timeout=0", "link"]).map(drop),
            SubnetManager::Static => node.run(["ferro-await", "--timeout=0", "port"]).map(drop),
            SubnetManager::OpenSm => {
                let script = node.start([
                    "sh",
                    "-ec",
                    "ferro-up subnet; ferro-await --timeout=0 ipoib",
                ])?;
                let joined = script.wait(BOOT_LIMIT).and_then(Output::success);
                joined.map(drop).map_err(|error| {
                    let log = self.nodes[0].run(["tail", "/var/log/opensm.log"]);
                    let log = log.map(|log| format!("\nOpenSM's log ends with:\n{log}"));
                    anyhow!(
                        "the subnet did not come up: {error}{}",
                        log.unwrap_or_default().trim_end()
                    )
                })
            }
        }
    }
}
