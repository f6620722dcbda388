// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Where the nodes go: in rows by their distance from the adapters, which are at the bottom.

use crate::Topology;

/// The width that an adapter takes, whose caption stands upright, and that a switch takes.
const ADAPTER_PITCH: f64 = 26.0;
const SWITCH_PITCH: f64 = 170.0;

/// By node, its row. An adapter's is 0.
pub(super) fn levels(topology: &Topology) -> Vec<usize> {
    let is_adapter = |&node: &usize| !topology.nodes[node].is_switch();
    // Each switch that has an aggregation node would otherwise be a leaf.
    let hosts = (0..topology.nodes.len()).filter(|&node| topology.nodes[node].can_have_guest());
    let levels = topology.distances(hosts).into_iter().enumerate();
    let level = |(node, distance): (usize, Option<usize>)| match is_adapter(&node) {
        true => 0,
        false => distance.unwrap_or(1),
    };
    levels.map(level).collect()
}

pub(super) struct Layout {
    pub levels: Vec<usize>,
    /// By node, the distance of its middle from the left edge.
    pub across: Vec<f64>,
    pub width: f64,
    pub rows: usize,
}

impl Layout {
    pub fn new(topology: &Topology) -> Self {
        let levels = levels(topology);
        let mut rows = vec![Vec::new(); 1 + levels.iter().max().unwrap_or(&0)];
        // Walking the cables puts a ring's switches, and a pod's leaves, next to each other.
        let (mut is_placed, mut stack) = (vec![false; levels.len()], Vec::new());
        stack.extend((0..levels.len()).rev());
        stack.sort_by_key(|&node| levels[node] == 1);
        while let Some(node) = stack.pop() {
            if !std::mem::replace(&mut is_placed[node], true) {
                rows[levels[node]].push(node);
                let peers = topology.neighbours(node).map(|(_, peer)| peer.node);
                let mut peers = Vec::from_iter(peers.filter(|&peer| match levels[node] {
                    0 => false,
                    level => levels[peer] == 0 || levels[peer] == level,
                }));
                peers.sort_by_key(|&peer| levels[peer]);
                stack.extend(peers.into_iter().rev());
            }
        }
        let needed = |(level, row): (usize, &Vec<usize>)| {
            row.len() as f64
                * if level == 0 {
                    ADAPTER_PITCH
                } else {
                    SWITCH_PITCH
                }
        };
        let width = rows.iter().enumerate().map(needed).fold(800.0, f64::max);
        let mut across = vec![0.0; levels.len()];
        for row in &rows {
            for (place, &node) in row.iter().enumerate() {
                across[node] = width * (place as f64 + 0.5) / row.len() as f64;
            }
        }
        Self {
            levels,
            across,
            width,
            rows: rows.len(),
        }
    }
}
