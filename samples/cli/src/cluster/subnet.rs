// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Brings the subnet as far up as `--sm` promises, once every node has its driver.

use super::node::BOOT_LIMIT;
use super::Cluster;
use crate::options::SubnetManager;
use anyhow::{anyhow, Result};

impl Cluster {
    /// OpenSM starts only now, so that its first sweep finds every node, and under its name.
    pub(super) fn start_subnet(&self, manager: SubnetManager) -> Result<()> {
        match manager {
            SubnetManager::None => self.on_each(|node| node.run(["ferro-await", "link"])),
            SubnetManager::Static => self.on_each(|node| node.run(["ferro-await", "port"])),
            SubnetManager::OpenSm => self
                .on_each(|node| {
                    let script = ["sh", "-ec", "ferro-up subnet; ferro-await ipoib"];
                    Ok(node.start(script)?.wait(BOOT_LIMIT)?.success()?.stdout)
                })
                .map_err(|error| {
                    let log = self.nodes[0].run(["tail", "/var/log/opensm.log"]);
                    let log = log.map(|log| format!("\nOpenSM's log ends with:\n{log}"));
                    anyhow!(
                        "the subnet did not come up: {error}{}",
                        log.unwrap_or_default().trim_end()
                    )
                }),
        }
        .map(drop)
    }
}
