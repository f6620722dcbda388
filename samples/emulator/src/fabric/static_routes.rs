// SPDX-License-Identifier: GPL-2.0 OR MIT

//! LIDs and routes for a subnet without a manager.
//!
//! The routes are up/down ones: a path first nears the root, the first guest's switch, and then
//! leaves it. That cannot form a credit loop on any topology, and on a fat tree every shortest path
//! is one. LIDs are spread over the ports that are equally good.

use super::{PortId, Subnet};
use ferro_topology::Topology;

/// The default partition, two more with full membership, and a limited membership of 0x8001.
pub(super) const STATIC_PKEYS: [u16; 4] = [0xffff, 0x8001, 0x8002, 0x0001];
/// The switches' LIDs start here, and those of the adapters without guests follow them.
const FIRST_SWITCH_LID: u16 = 1024;
const UNREACHABLE: usize = usize::MAX;

/// A switch that the root reaches. Other switches are known by their ranks, which rise from there.
struct Ranked {
    node: usize,
    /// Its ports to other switches, and their ranks.
    up: Vec<(u8, usize)>,
    down: Vec<(u8, usize)>,
    /// Its own LID and its adapters', each with the port that leads there.
    lids: Vec<(u16, u8)>,
}

impl Subnet {
    pub(super) fn route_statically(&mut self) {
        let top = self.assign_lids();
        let switches = self.rank_switches();
        for switch in &switches {
            (self.node_mut(switch.node).tables.iter_mut()).for_each(|it| it.extend_to(top));
        }
        for destination in 0..switches.len() {
            self.route_to(&switches, destination);
        }
        self.route_multicast(&switches);
    }

    /// Returns the highest.
    fn assign_lids(&mut self) -> u16 {
        let (topology, mut lid) = (self.topology.clone(), FIRST_SWITCH_LID - 1);
        let mut nodes = Vec::from_iter(topology.guests..topology.nodes.len());
        nodes.sort_by_key(|&node| !topology.nodes[node].is_switch());
        for index in nodes {
            let (known, node) = (&topology.nodes[index], self.node_mut(index));
            if known.is_switch() {
                lid += 1;
                node.port_mut(0).preassign(lid, &[]);
            }
            for (port, _) in known.cabled_ports() {
                lid += u16::from(!known.is_switch());
                match known.is_switch() {
                    true => node.port_mut(port).preassign(0, &[]),
                    false => node.port_mut(port).preassign(lid, &STATIC_PKEYS),
                }
            }
        }
        lid
    }

    fn rank_switches(&self) -> Vec<Ranked> {
        let topology: &Topology = &self.topology;
        let is_switch = |&node: &usize| topology.nodes[node].is_switch();
        let root = topology.neighbours(0).next().map(|(_, peer)| peer.node);
        let distances = topology.distances(root.filter(is_switch));
        let reached = (0..distances.len()).filter(|node| distances[*node].is_some());
        let mut nodes = Vec::from_iter(reached.filter(is_switch));
        nodes.sort_by_key(|&node| distances[node]);
        let mut ranks = vec![None; distances.len()];
        (nodes.iter().enumerate()).for_each(|(rank, &node)| ranks[node] = Some(rank));

        let ranked = |(rank, node)| {
            let mut switch = Ranked {
                node,
                up: Vec::new(),
                down: Vec::new(),
                lids: vec![(self.port(PortId { node, port: 0 }).lid(), 0)],
            };
            for (port, peer) in topology.neighbours(node) {
                match ranks[peer.node] {
                    Some(other) if other < rank => switch.up.push((port, other)),
                    Some(other) if other > rank => switch.down.push((port, other)),
                    Some(_) => {}
                    None => switch.lids.push((self.port(peer).lid(), port)),
                }
            }
            switch
        };
        nodes.into_iter().enumerate().map(ranked).collect()
    }

    /// Routes the LIDs at one switch. A switch that can reach it downwards must, since packets may
    /// have come down to that one.
    fn route_to(&mut self, switches: &[Ranked], destination: usize) {
        let (mut hops, mut ports) = (vec![UNREACHABLE; switches.len()], Vec::new());
        hops[destination] = 0;
        let lids = &switches[destination].lids;
        let downwards = (0..destination)
            .rev()
            .map(|rank| (rank, &switches[rank].down));
        let upwards = switches.iter().map(|switch| &switch.up).enumerate();
        for (rank, exits) in downwards.chain(upwards) {
            if hops[rank] != UNREACHABLE {
                continue;
            }
            let least = exits.iter().map(|&(_, next)| hops[next]).min();
            let Some(least) = least.filter(|&least| least != UNREACHABLE) else {
                continue;
            };
            hops[rank] = least + 1;
            self.max_switches = self.max_switches.max(least + 2);
            ports.clear();
            ports.extend(exits.iter().filter(|it| hops[it.1] == least).map(|it| it.0));
            if let Some(tables) = &mut self.node_mut(switches[rank].node).tables {
                for &(lid, _) in lids {
                    // Each step chooses by another remainder, or the later ones would use one port.
                    let choice = usize::from(lid) + least * (usize::from(lid) / ports.len());
                    tables.preassign(lid, ports[choice % ports.len()]);
                }
            }
        }
        if let Some(tables) = &mut self.node_mut(switches[destination].node).tables {
            lids.iter()
                .for_each(|&(lid, port)| tables.preassign(lid, port));
        }
    }

    /// Every group goes to every guest, over one tree.
    fn route_multicast(&mut self, switches: &[Ranked]) {
        let (topology, mut members) = (self.topology.clone(), Vec::new());
        members.extend(self.ports().filter_map(|id| topology.peer(id)));
        for switch in switches.iter().rev() {
            let node = switch.node;
            let parent = switch.up.iter().min_by_key(|&&(_, rank)| rank);
            if let (Some(&(port, _)), true) = (parent, members.iter().any(|it| it.node == node)) {
                let own = PortId { node, port };
                members.extend([own].into_iter().chain(topology.peer(own)));
            }
        }
        for member in members.iter().filter(|it| it.node >= topology.guests) {
            if let Some(tables) = &mut self.node_mut(member.node).tables {
                tables.other_groups.insert(member.port);
            }
        }
    }
}
