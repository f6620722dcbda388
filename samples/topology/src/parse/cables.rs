// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Joins what the port lines say into cables, and finds where they contradict each other.

use super::line::PortLine;
use crate::{names::guid_in, LinkMode, PortId, Topology, MAX_ADAPTERS};
use anyhow::{bail, ensure, Result};
use ferro_ib::management::Speed;
use std::collections::HashMap;

/// A port line. A cable has one for either end, or for both.
pub struct Claim<'a> {
    pub line: usize,
    pub node: usize,
    pub port: PortLine<'a>,
    /// With the file's settings as they were at that line.
    pub enabled: Option<LinkMode>,
}

/// What has been said of a cable so far.
struct Known {
    line: usize,
    seen: Option<LinkMode>,
    enabled: Option<LinkMode>,
}

pub struct Cabling<'a> {
    topology: &'a mut Topology,
    ids: &'a HashMap<String, usize>,
    node_lines: &'a [usize],
    /// By cable.
    known: Vec<Known>,
    /// The line that gave a port its GUID.
    guid_lines: HashMap<PortId, usize>,
    /// The ports that a manager will find, by their GUIDs.
    owners: HashMap<u64, PortId>,
    adapter_ports: usize,
}

impl<'a> Cabling<'a> {
    pub fn new(
        topology: &'a mut Topology,
        ids: &'a HashMap<String, usize>,
        node_lines: &'a [usize],
    ) -> Self {
        Self {
            topology,
            ids,
            node_lines,
            known: Vec::new(),
            guid_lines: HashMap::new(),
            owners: HashMap::new(),
            adapter_ports: 0,
        }
    }

    fn name(&self, id: PortId) -> String {
        format!("{:?}[{}]", self.topology.nodes[id.node].id, id.port)
    }

    pub fn add(&mut self, claim: &Claim<'_>) -> Result<()> {
        let Claim { line, port, .. } = claim;
        let own = self.port(claim.node, port.port, port.guid, *line)?;
        let Some(&peer) = self.ids.get(&port.peer.to_lowercase()) else {
            // ibnetdiscover leaves out a node that stopped answering. Any other name is a mistake.
            ensure!(
                guid_in(port.peer).is_some(),
                "no Switch or Ca has the ID {:?}",
                port.peer
            );
            self.topology.loose_ends += 1;
            return Ok(());
        };
        let peer = self.port(peer, port.peer_port, port.peer_guid, *line)?;
        ensure!(own != peer, "{} is cabled to itself", self.name(own));
        for (end, wanted) in [(own, peer), (peer, own)] {
            let cable = self.topology.cable_at(end);
            if let Some((cable, other)) = cable.zip(self.topology.peer(end)) {
                let ([end, wanted_name, other_name], line) = (
                    [end, wanted, other].map(|id| self.name(id)),
                    self.known[cable].line,
                );
                ensure!(
                    other == wanted,
                    "{end} is cabled to {wanted_name} here, but to {other_name} on line {line}"
                );
            }
        }
        let cable = self.topology.cable_at(own).unwrap_or_else(|| {
            self.topology.connect([own, peer], LinkMode::DEFAULT);
            self.known.push(Known {
                line: *line,
                seen: None,
                enabled: None,
            });
            self.known.len() - 1
        });
        self.set_mode(cable, claim)
    }

    fn set_mode(&mut self, cable: usize, claim: &Claim<'_>) -> Result<()> {
        let known = &mut self.known[cable];
        if let Some((here, there)) = claim.port.mode.zip(known.seen) {
            // ibnetdiscover tells FDR10 from QDR only at the devices that it knows.
            let is_fdr10 = here.width == there.width
                && [here.min(there).speed, here.max(there).speed] == [Speed::Qdr, Speed::Fdr10];
            ensure!(
                here == there || is_fdr10,
                "the cable is {here} here, but {there} on line {}",
                known.line
            );
        }
        let (seen, enabled) = (
            [known.seen, claim.port.mode].into_iter().flatten(),
            [known.enabled, claim.enabled].into_iter().flatten(),
        );
        (known.seen, known.enabled) = (seen.reduce(LinkMode::max), enabled.reduce(LinkMode::min));
        self.topology.cables[cable].mode =
            (known.seen.or(known.enabled)).unwrap_or(LinkMode::DEFAULT);
        Ok(())
    }

    /// Checks that the node has this port, and gives the port its GUID.
    fn port(&mut self, node: usize, port: u8, guid: Option<u64>, line: usize) -> Result<PortId> {
        let (id, owner) = (PortId { node, port }, &mut self.topology.nodes[node]);
        ensure!(
            port <= owner.port_count(),
            "{:?} has no port {port}: line {} gives it {}",
            owner.id,
            self.node_lines[node],
            owner.port_count()
        );
        if let Some(guid) = guid.filter(|_| !owner.is_switch()) {
            let before = std::mem::replace(&mut owner.ports[usize::from(port)].guid, guid);
            if let Some(line) = self.guid_lines.insert(id, line).filter(|_| before != guid) {
                let name = self.name(id);
                bail!("{name} has GUID {guid:#x} here, but {before:#x} on line {line}");
            }
        }
        Ok(id)
    }

    /// Once all cables are known: checks that a node's ports can have addresses of their own.
    pub fn check_ports(&mut self, node: usize) -> Result<()> {
        let owner = &self.topology.nodes[node];
        let ports = match owner.is_switch() {
            true => vec![0],
            false => Vec::from_iter(owner.cabled_ports().map(|(port, _)| port)),
        };
        self.adapter_ports += if owner.is_switch() { 0 } else { ports.len() };
        ensure!(
            self.adapter_ports <= MAX_ADAPTERS,
            "a topology has at most {MAX_ADAPTERS} adapter ports with cables"
        );
        for port in ports {
            let (id, guid) = (PortId { node, port }, owner.ports[usize::from(port)].guid);
            ensure!(guid != 0, "the GUID of {} is zero", self.name(id));
            if let Some(other) = self.owners.insert(guid, id) {
                let line = self.node_lines[other.node];
                let [own, other] = [id, other].map(|id| self.name(id));
                bail!("{own} has GUID {guid:#x}, as {other} of the node on line {line} has");
            }
        }
        Ok(())
    }
}
