// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Fabrics of several switches, and what can be seen of them.

use crate::user::*;
use ferro_emulator::fabric::{Addresses, Fabric, Lids, PortId, Timing};
use ferro_ib::management::PortCounter;
use ferro_topology::Topology;
use std::num::NonZeroU64;

pub const GIGABIT: u64 = 1_000_000_000;
/// With static LIDs, that of switch `s0`. The other switches follow.
pub const FIRST_SWITCH: u16 = 1024;

/// Switches `s0`, `s1`, ... of 32 ports, and adapters `h0`, `h1`, ... at port 20 and up of `homes`.
/// Each cable takes the lowest free port of its two switches.
pub fn graph(switches: usize, cables: &[(usize, usize)], homes: &[usize]) -> String {
    let (mut lines, mut used) = (vec![String::new(); switches], vec![0; switches]);
    for &(near, far) in cables {
        let [own, other] = [near, far].map(|switch| {
            used[switch] += 1;
            used[switch]
        });
        lines[near] += &format!("[{own}] \"s{far}\"[{other}]\n");
    }
    let switch = |(number, ports)| format!("Switch 32 \"s{number}\"\n{ports}");
    let adapter = |(host, home)| format!("Hca 1 \"h{host}\"\n[1] \"s{home}\"[{}]\n", 20 + host);
    let switches = lines.iter().enumerate().map(switch);
    switches
        .chain(homes.iter().enumerate().map(adapter))
        .collect()
}

/// `h0` and `h1` at the ends of three switches, and `h2`, which has no guest, in the middle.
pub fn line() -> String {
    graph(3, &[(0, 1), (1, 2)], &[0, 2, 1])
}

/// With static LIDs. A rate of zero is unlimited.
pub fn fabric(text: &str, guests: usize, rate: u64) -> Fabric {
    let topology = Topology::parse("test", text).unwrap();
    let timing = Timing {
        bits_per_second: NonZeroU64::new(rate),
        delay: 0,
    };
    let topology = topology.place_guests(guests, &[]).unwrap().into();
    Fabric::of(topology, Addresses::Infiniband(Lids::Static), timing)
}

pub fn boot<const N: usize>(fabric: Fabric) -> [Rc<Node>; N] {
    let two = Subnet::boot_on(fabric);
    let later = |index| Node::boot(&two[0].subnet, index, dma_range_of(&ram_file()));
    std::array::from_fn(|index| two.get(index).cloned().unwrap_or_else(|| later(index)))
}

/// A program's QPs, with the largest MTU and a timeout of 67 ms.
pub fn flow(
    [from, to]: [&Rc<Node>; 2],
    qp_type: QpType,
    tune: impl Fn(&mut QpAttributes),
) -> (End, End) {
    let end = |node| End::new(node, qp_type, with!(Options { user_context: true }));
    connect((end(from), end(to)), |attributes| {
        (attributes.path_mtu, attributes.timeout) = (5, 14);
        tune(attributes);
    })
}

impl Subnet {
    pub fn port_of(&self, name: &str, port: u8) -> PortId {
        let topology = &self.fabric.borrow().subnet.topology;
        let node = topology.find(name.starts_with('s'), name).unwrap();
        PortId { node, port }
    }

    pub fn count(&self, name: &str, port: u8, counter: PortCounter) -> u64 {
        let id = self.port_of(name, port);
        self.fabric.borrow().subnet.port(id).counters.get(counter)
    }

    /// The ports that have counted anything, each as its node's name and its number.
    pub fn ports_with(&self, counter: PortCounter) -> Vec<String> {
        let subnet = &self.fabric.borrow().subnet;
        let ends = subnet.topology.cables.iter().flat_map(|cable| cable.ends);
        let counting = ends.filter(|&end| subnet.port(end).counters.get(counter) != 0);
        let name = |end: PortId| format!("{}/{}", subnet.topology.nodes[end.node].id, end.port);
        let mut names = Vec::from_iter(counting.map(name));
        names.sort();
        names
    }
}
