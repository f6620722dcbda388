// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What users may call a node, and what messages call it.

use crate::{Node, NodeKind, PortId, Topology};
use anyhow::{bail, Result};
use std::collections::HashMap;

/// How many candidates an error lists.
const MAX_LISTED: usize = 4;

/// What `ibnetdiscover` calls a node.
pub(crate) fn discovered_id(kind: NodeKind, guid: u64) -> String {
    let letter = match kind {
        NodeKind::Switch => 'S',
        NodeKind::Hca => 'H',
        NodeKind::Router => 'R',
    };
    format!("{letter}-{guid:016x}")
}

/// The GUID in such an ID.
pub(crate) fn guid_in(id: &str) -> Option<u64> {
    let digits = id.strip_prefix(['S', 'H', 'R', 's', 'h', 'r'])?;
    parse_guid(digits.strip_prefix('-').filter(|it| it.len() == 16)?)
}

/// Hexadecimal, with or without `0x` and the colons of sysfs.
pub(crate) fn parse_guid(text: &str) -> Option<u64> {
    let lower = text.trim().to_lowercase().replace(':', "");
    u64::from_str_radix(lower.strip_prefix("0x").unwrap_or(&lower), 16).ok()
}

impl Node {
    /// `host` of "host mlx5_0", and of a managed switch's "MF0;host:MQM8700/U1".
    pub fn host_name(&self) -> &str {
        let first = self.description.split([' ', ':']).next();
        first
            .and_then(|it| it.rsplit(';').next())
            .unwrap_or_default()
    }

    fn noun(&self) -> &'static str {
        match self.kind {
            NodeKind::Switch => "switch",
            NodeKind::Hca => "adapter",
            NodeKind::Router => "router",
        }
    }
}

impl Topology {
    /// Gives each node a label that no other has.
    pub(crate) fn label_nodes(&mut self) {
        let mut uses = HashMap::<String, usize>::new();
        for node in &self.nodes {
            *uses.entry(node.description.clone()).or_default() += 1;
        }
        for node in &mut self.nodes {
            node.label = match uses[&node.description] {
                1 => format!("{} {:?}", node.noun(), node.description),
                _ => format!("{} {:#018x}", node.noun(), node.guid),
            };
        }
    }

    /// For messages.
    pub fn port_name(&self, id: PortId) -> String {
        format!("{} port {}", self.nodes[id.node].label, id.port)
    }

    /// The one switch, or the one other node, that has this ID, description, GUID or host name.
    pub fn find(&self, is_switch: bool, name: &str) -> Result<usize> {
        let noun = if is_switch { "switch" } else { "adapter" };
        let (name, guid) = (name.trim(), parse_guid(name).filter(|&guid| guid != 0));
        let ways: [&dyn Fn(&Node) -> bool; 5] = [
            &|node| node.id.eq_ignore_ascii_case(name),
            &|node| node.description.trim().eq_ignore_ascii_case(name),
            &|node| Some(node.guid) == guid,
            &|node| (node.ports.iter()).any(|it| it.cable.is_some() && Some(it.guid) == guid),
            &|node| node.host_name().eq_ignore_ascii_case(name),
        ];
        let all = || (0..self.nodes.len()).filter(|&it| self.nodes[it].is_switch() == is_switch);
        let list = |nodes: &[usize]| {
            let listed = nodes.iter().take(MAX_LISTED).map(|&node| &self.nodes[node]);
            let listed = listed.map(|node| format!("{:?} ({:#x})", node.description, node.guid));
            let more = (nodes.len() > MAX_LISTED).then(|| "...".into());
            Vec::from_iter(listed.chain(more)).join(", ")
        };
        for is_named in ways {
            match Vec::from_iter(all().filter(|&node| is_named(&self.nodes[node])))[..] {
                [] => {}
                [node] => return Ok(node),
                ref many => bail!("more than one {noun} is called {name:?}: {}", list(many)),
            }
        }
        match Vec::from_iter(all())[..] {
            [] => bail!("the topology has no {noun}"),
            ref known => bail!("no {noun} is called {name:?}; there are {}", list(known)),
        }
    }
}
