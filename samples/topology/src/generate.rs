// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Topologies that need no file: one switch, and fat trees.

use crate::{Census, LinkMode, Node, NodeKind, PortId, Topology, UNROUTABLE_PORT};
use anyhow::{ensure, Result};
use clap::{value_parser, Args};

/// A locally administered EUI-64.
const GUID_BASE: u64 = 0x02fe_2200_0000_0000;
const SINGLE_SWITCH_GUID: u64 = GUID_BASE + 0xff00;
const FAT_TREE_SWITCH_GUIDS: u64 = GUID_BASE + (1 << 32);

/// Each has room for its ports' GUIDs.
fn adapter_guid(number: usize) -> u64 {
    GUID_BASE + ((number as u64 + 1) << 8)
}

impl Topology {
    /// The switch's ports, and the cables, follow the guests' ports in order.
    pub fn single_switch(guests: usize, ports: u8, first_number: usize) -> Self {
        let mut this = Self {
            guests,
            ..Self::default()
        };
        for number in first_number..first_number + guests {
            let guid = adapter_guid(number);
            this.add(Node::new(NodeKind::Hca, guid, ports, "Ferro HCA".into()));
        }
        let (count, description) = (guests as u8 * ports, "Ferro switch".into());
        let switch = this.add(Node {
            id: "switch".into(),
            label: "the switch".into(),
            ..Node::new(NodeKind::Switch, SINGLE_SWITCH_GUID, count, description)
        });
        for index in 0..count {
            let ends = [
                (usize::from(index / ports), index % ports + 1),
                (switch, index + 1),
            ];
            this.connect(
                ends.map(|(node, port)| PortId { node, port }),
                LinkMode::DEFAULT,
            );
        }
        this.label_guests(first_number);
        this
    }
}

/// A fat tree of two levels, or of three if it has cores. The doc comments are also the help.
#[derive(Args, Clone, Copy, Debug, PartialEq)]
#[command(about = None, long_about = None)]
pub struct FatTree {
    /// Adapters in all, spread evenly over the leaves
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u32).range(1..))]
    pub adapters: u32,
    /// Leaf switches in each pod
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u16).range(1..))]
    pub leaves: u16,
    /// Spine switches in each pod, each cabled to all of its leaves
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u16).range(1..))]
    pub spines: u16,
    /// Pods, which need cores to join them
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pub pods: u16,
    /// Core switches, a multiple of --spines, each cabled to one spine of every pod
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub cores: u16,
    /// Parallel cables between two switches
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u8).range(1..))]
    pub cables: u8,
    /// The width and speed of every link
    #[arg(long, value_name = "MODE", default_value = "4xQDR")]
    pub speed: LinkMode,
}

impl FatTree {
    /// Two levels, with single cables at the default speed.
    pub fn new(adapters: u32, leaves: u16, spines: u16) -> Self {
        Self {
            adapters,
            leaves,
            spines,
            pods: 1,
            cores: 0,
            cables: 1,
            speed: LinkMode::DEFAULT,
        }
    }

    /// A switch's downward ports come first.
    pub fn build(&self) -> Result<Topology> {
        let [leaves, spines, pods, cores, cables] = [
            self.leaves,
            self.spines,
            self.pods,
            self.cores,
            self.cables.into(),
        ]
        .map(usize::from);
        ensure!(pods == 1 || cores > 0, "--pods needs --cores");
        ensure!(
            cores % spines == 0,
            "--cores must be a multiple of --spines"
        );
        let (adapters, all_leaves) = (self.adapters as usize, pods * leaves);
        let (per_leaf, uplinks) = (adapters.div_ceil(all_leaves), cores / spines);

        let (mut topology, mut census) = (Topology::default(), Census::default());
        let mut add = |name: &str, count: usize, ports: usize| {
            ensure!(
                count == 0 || ports < UNROUTABLE_PORT.into(),
                "each {name} would need {ports} ports, and a switch can route to 254"
            );
            let first = topology.nodes.len();
            for number in 0..count {
                let (kind, guid, suffix) = match first {
                    0 => (NodeKind::Hca, adapter_guid(number), " ferro0"),
                    _ => {
                        let guid = FAT_TREE_SWITCH_GUIDS + (first + number - adapters) as u64;
                        (NodeKind::Switch, guid, "")
                    }
                };
                census.add(kind, ports as u8)?;
                topology.add(Node {
                    device_id: Some(0),
                    ..Node::new(kind, guid, ports as u8, format!("{name}{number}{suffix}"))
                });
            }
            Ok(first)
        };
        add("host", adapters, 1)?;
        let first_leaf = add("leaf", all_leaves, per_leaf + spines * cables)?;
        let first_spine = add("spine", pods * spines, (leaves + uplinks) * cables)?;
        let first_core = add("core", cores, pods * cables)?;

        // Each end is a node, and the index of its first port.
        let mut connect = |count: usize, ends: [(usize, usize); 2]| {
            for cable in 0..count {
                let end = |(node, index): (usize, usize)| PortId {
                    node,
                    port: (index + cable + 1) as u8,
                };
                topology.connect(ends.map(end), self.speed);
            }
        };
        for leaf in 0..all_leaves {
            let [first, end] = [leaf, leaf + 1].map(|it| (it * adapters).div_ceil(all_leaves));
            for host in first..end {
                connect(1, [(host, 0), (first_leaf + leaf, host - first)]);
            }
            for spine in 0..spines {
                let up = (first_leaf + leaf, per_leaf + spine * cables);
                let spine = first_spine + leaf / leaves * spines + spine;
                connect(cables, [up, (spine, leaf % leaves * cables)]);
            }
        }
        for spine in 0..pods * spines {
            for uplink in 0..uplinks {
                let up = (first_spine + spine, (leaves + uplink) * cables);
                let core = first_core + spine % spines * uplinks + uplink;
                connect(cables, [up, (core, spine / spines * cables)]);
            }
        }
        topology.label_nodes();
        Ok(topology)
    }
}
