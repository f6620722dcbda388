// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Brings up the subnet, as far as the configured subnet manager does.

use crate::{opensm, resources::Resources, Cluster, Node, SubnetManager};
use anyhow::{anyhow, Result};
use ferro_control::Request;
use ferro_topology::{PortId, Topology};

/// What `ferro-join` needs to know of a node's place in the topology.
pub(crate) fn place_of(node: usize, resources: &Resources) -> [String; 4] {
    let (topology, has_file) = (
        &resources.topology,
        resources.config.fabric.topology.is_some(),
    );
    let all_ports = topology.guest_ports();
    let mut lids = String::new();
    for (node, ports) in all_ports.iter().enumerate() {
        for &port in ports {
            let guid = topology.nodes[node].ports[usize::from(port)].guid;
            let lid = Topology::guest_lid(PortId { node, port });
            lids += &format!("{guid:#018x} {lid:#06x} {lid:#06x}\n\n");
        }
    }
    let description = has_file.then(|| format!("={}", topology.nodes[node].description));
    [
        description.unwrap_or_default(),
        Vec::from_iter(all_ports[node].iter().map(u8::to_string)).join(" "),
        all_ports
            .iter()
            .map(Vec::len)
            .min()
            .unwrap_or(0)
            .to_string(),
        lids,
    ]
}

impl Cluster {
    /// Runs once every node has its driver, so that OpenSM's first sweep finds them all by name.
    pub(crate) fn start_subnet(&self) -> Result<()> {
        self.on_each(|node| self.join_subnet(node))?;
        if self.resources.config.subnet_manager == SubnetManager::OpenSm && self.nodes.len() > 1 {
            // Resolve paths now. Once many nodes run their commands, OpenSM gets too little CPU
            // to answer a path record query within IPoIB's timeout of one second.
            self.on_each(|node| self.wait(node, "ferro-await --timeout=0 peers"))?;
            // A port that became active early may have sent a query to one that was not yet.
            self.emulator()?.ask(&Request::ClearErrors)?;
        }
        Ok(())
    }

    pub(crate) fn join_subnet(&self, node: &Node) -> Result<()> {
        if self.resources.config.is_roce() {
            return self.wait(node, "ferro-up subnet; ferro-await --timeout=0 port");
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
            SubnetManager::OpenSm => self
                .wait(node, "ferro-up subnet; ferro-await --timeout=0 ipoib")
                .map_err(with_log),
        }
    }

    fn wait(&self, node: &Node, script: &str) -> Result<()> {
        let timeout = opensm::timeout(&self.resources.topology);
        let running = node.start(["sh", "-ec", script])?;
        running.wait(timeout)?.success().map(drop)
    }
}
