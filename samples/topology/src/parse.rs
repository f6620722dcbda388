// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Reads `ibnetdiscover`'s output and ibsim's net files: first the nodes, and then their cables.

mod cables;
mod line;

use crate::{names::guid_in, Census, Node, NodeKind, Topology};
use anyhow::{bail, ensure, Context, Result};
use cables::{Cabling, Claim};
use ferro_ib::management::Description;
use line::{guid_in_parentheses, number, Enabled, Line, NodeLine};
use std::collections::HashMap;

/// Where ibsim starts to number the adapters, switches and routers of a file without GUIDs.
const FIRST_GUIDS: [u64; 3] = [0x10_0000, 0x20_0000, 0x30_0000];

#[derive(Default)]
struct Parser<'a> {
    topology: Topology,
    census: Census,
    /// By node, its line.
    lines: Vec<usize>,
    /// The nodes by their IDs in lower case, and by their GUIDs.
    ids: HashMap<String, usize>,
    guids: HashMap<u64, usize>,
    claims: Vec<Claim<'a>>,
    /// The settings that last.
    vendor_id: Option<u32>,
    device_id: Option<u16>,
    enabled: Enabled,
    /// By kind, the GUID after the last node's.
    following_guids: [Option<u64>; 3],
    /// The settings for the next node: by kind its GUID, and its port 0's and system image's.
    next_guids: [Option<u64>; 3],
    next_port_guid: Option<u64>,
    next_system_guid: Option<u64>,
}

impl Topology {
    /// Errors name the file, as `name`, and the line. No adapter has a guest yet.
    pub fn parse(name: &str, text: &str) -> Result<Self> {
        let location = |line: usize| format!("{name:?}, line {line}");
        let mut parser = Parser::default();
        let lines = text.trim_start_matches('\u{feff}').lines();
        for (number, line) in (1..).zip(lines.flat_map(|line| line.split('\r'))) {
            (parser.take(number, line)).with_context(|| location(number))?;
        }
        let mut topology = parser.topology;
        ensure!(!topology.nodes.is_empty(), "{name:?} has no Switch or Ca");
        let mut cabling = Cabling::new(&mut topology, &parser.ids, &parser.lines);
        for claim in &parser.claims {
            cabling.add(claim).with_context(|| location(claim.line))?;
        }
        for (node, &line) in parser.lines.iter().enumerate() {
            cabling.check_ports(node).with_context(|| location(line))?;
        }
        topology.label_nodes();
        Ok(topology)
    }
}

impl<'a> Parser<'a> {
    fn take(&mut self, number: usize, line: &'a str) -> Result<()> {
        match Line::parse(line)? {
            Line::Ignored => {}
            Line::Setting(name, value) => self.set(&name, value)?,
            Line::Node(node) => self.add_node(number, &node)?,
            Line::Port(port) => {
                let node = self.topology.nodes.len().checked_sub(1);
                self.claims.push(Claim {
                    line: number,
                    node: node.context("a port comes before the first Switch or Ca")?,
                    enabled: port.enabled.mode().or(self.enabled.mode()),
                    port,
                });
            }
        }
        Ok(())
    }

    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let (value, mut rest) = value.split_at(value.find('(').unwrap_or(value.len()));
        let of_bits = |bits: u32| {
            let number = number(value)?;
            ensure!(number >> bits == 0, "{name} has at most {bits} bits");
            Ok(number)
        };
        let kind = match name {
            "caguid" | "hcaguid" | "hcaguids" => NodeKind::Hca,
            "switchguid" | "switchguids" => NodeKind::Switch,
            "rtguid" | "rtguids" => NodeKind::Router,
            "vendid" => return of_bits(24).map(|id| self.vendor_id = Some(id as u32)),
            "devid" => return of_bits(16).map(|id| self.device_id = Some(id as u16)),
            "sysimgguid" => return number(value).map(|guid| self.next_system_guid = Some(guid)),
            _ if self.enabled.set(name, value)? => return Ok(()),
            _ => bail!("there is no setting {name:?}"),
        };
        self.next_guids[kind as usize - 1] = Some(number(value)?);
        self.next_port_guid = guid_in_parentheses(&mut rest)?;
        Ok(())
    }

    fn add_node(&mut self, line: usize, header: &NodeLine<'_>) -> Result<()> {
        let &NodeLine {
            kind, ports, id, ..
        } = header;
        self.census.add(kind, ports)?;
        let (index, of_kind) = (self.topology.nodes.len(), kind as usize - 1);
        if let Some(other) = self.ids.insert(id.to_lowercase(), index) {
            bail!("{id:?} is already defined on line {}", self.lines[other]);
        }
        let guid = (self.next_guids[of_kind].take())
            .or(guid_in(id))
            .or(self.following_guids[of_kind])
            .unwrap_or(FIRST_GUIDS[of_kind]);
        ensure!(guid != 0, "the GUID of {id:?} is zero");
        if let Some(other) = self.guids.insert(guid, index) {
            let line = self.lines[other];
            bail!("{id:?} has GUID {guid:#x}, as the node on line {line} has");
        }
        let description = header.description.unwrap_or(id);
        ensure!(
            description.len() <= size_of::<Description>(),
            "a description has at most {} bytes",
            size_of::<Description>()
        );
        ensure!(
            !description.contains(|it: char| it.is_control() && it != '\t'),
            "the description {description:?} has a control character"
        );

        let mut node = Node::new(kind, guid, ports, description.into());
        node.id = id.into();
        node.system_guid = self.next_system_guid.take().unwrap_or(guid);
        node.vendor_id = self.vendor_id.unwrap_or(node.vendor_id);
        node.device_id = self.device_id;
        let (own_port_guid, mut used_guids) = (self.next_port_guid.take(), 1);
        if node.is_switch() {
            node.has_enhanced_port_0 = header.has_enhanced_port_0;
            node.ports[0].guid = own_port_guid.unwrap_or(guid);
        } else {
            used_guids += u64::from(ports);
        }
        self.following_guids[of_kind] = Some(guid.wrapping_add(used_guids));
        self.topology.add(node);
        self.lines.push(line);
        Ok(())
    }
}
