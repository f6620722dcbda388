// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Writes a topology as `ibnetdiscover` would, before any port has a LID.

use crate::{names::discovered_id, NodeKind, PortId, Topology};
use std::fmt;

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (switches, others): (Vec<_>, Vec<_>) =
            (0..self.nodes.len()).partition(|&node| self.nodes[node].is_switch());
        (switches.into_iter().chain(others)).try_for_each(|node| self.write_node(f, node))
    }
}

impl Topology {
    fn write_node(&self, f: &mut fmt::Formatter<'_>, index: usize) -> fmt::Result {
        let node = &self.nodes[index];
        let (guid, description) = (node.guid, &node.description);
        writeln!(f, "vendid={:#x}", node.vendor_id)?;
        (node.device_id.iter()).try_for_each(|id| writeln!(f, "devid={id:#x}"))?;
        writeln!(f, "sysimgguid={:#x}", node.system_guid)?;
        match node.kind {
            NodeKind::Switch => write!(f, "switchguid={guid:#x}({:x})\nSwitch", node.ports[0].guid),
            NodeKind::Hca => write!(f, "caguid={guid:#x}\nCa"),
            NodeKind::Router => write!(f, "rtguid={guid:#x}\nRt"),
        }?;
        let (ports, id) = (node.port_count(), discovered_id(node.kind, guid));
        write!(f, "\t{ports} \"{id}\"\t\t# \"{description}\"")?;
        match (node.is_switch(), node.has_enhanced_port_0) {
            (true, true) => writeln!(f, " enhanced port 0 lid 0 lmc 0"),
            (true, false) => writeln!(f, " base port 0 lid 0 lmc 0"),
            (false, _) => writeln!(f),
        }?;
        for (port, cable) in node.cabled_ports() {
            let own = PortId { node: index, port };
            let peer = self.peer(own).expect("the port has a cable");
            let far = &self.nodes[peer.node];
            let [own_guid, peer_guid] = [own, peer].map(|end| {
                match self.nodes[end.node].ports[usize::from(end.port)].guid {
                    0 => String::new(),
                    guid => format!("({guid:x}) "),
                }
            });
            let (space, own_lid) = match (node.is_switch(), far.is_switch()) {
                (true, _) => ("", ""),
                (false, true) => ("", "lid 0 lmc 0 "),
                (false, false) => (" ", "lid 0 lmc 0 "),
            };
            writeln!(
                f,
                "[{port}]{own_guid}\t\"{}\"[{}]{space}{peer_guid}\t\t# {own_lid}\"{}\" lid 0 {}",
                discovered_id(far.kind, far.guid),
                peer.port,
                far.description,
                self.cables[cable].mode
            )?;
        }
        writeln!(f)
    }
}
