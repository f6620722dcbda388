// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The Ethernet switch of a RoCE cluster.
//!
//! Port 0 is the uplink. Each other port leads to a port of an HCA and to the netdev that shares
//! it. The switch learns only the guests' MACs, and takes any other to be beyond the uplink, so
//! nothing from outside adds to its state.

mod egress;
mod forwarding;
mod links;
mod policer;

pub use egress::{split_frame, LENGTH_BYTES};

use egress::EgressQueue;
use ferro_ib::{
    wire::ethernet::{is_group_mac, EthernetFrame, Mac, ETHERTYPE_ARP, ETHERTYPE_IPV4},
    Nanos,
};
use policer::Policer;
use std::collections::{BTreeMap, VecDeque};

pub const UPLINK: u8 = 0;
/// How many MACs each port remembers. Beyond that it forgets the oldest.
const MACS_PER_PORT: usize = 256;
/// The uplink's frames for one netdev, a third of what swamps a guest without KVM. Back-pressure
/// cannot do this, since QEMU reads small frames faster than its guest takes them, and keeps them.
const UNICASTS: Policer = Policer::new(10_000, 1024);
/// Storm control: the uplink's broadcasts and multicasts, which cost every guest.
const BROADCASTS: Policer = Policer::new(1000, 256);

#[derive(Debug)]
pub struct EthernetSwitch {
    /// The first three bytes of an IPv4 network that must not cross the uplink.
    pub private_network: Option<[u8; 3]>,
    /// A MAC of one of the ports that has also been seen beyond the uplink.
    pub duplicate_mac: Option<Mac>,
    queues: Vec<EgressQueue>,
    learned: BTreeMap<Mac, u8>,
    /// By port, the MACs in the order in which it learned them.
    history: Vec<VecDeque<Mac>>,
    /// The ports whose senders must wait, a bit each.
    pub(super) paused: u64,
    /// By port.
    unicasts: Vec<Policer>,
    broadcasts: Policer,
}

impl EthernetSwitch {
    pub(super) fn new(ports: usize) -> Self {
        Self {
            private_network: None,
            duplicate_mac: None,
            queues: (0..ports).map(|_| EgressQueue::default()).collect(),
            learned: BTreeMap::new(),
            history: vec![VecDeque::new(); ports],
            paused: 0,
            unicasts: vec![UNICASTS; ports],
            broadcasts: BROADCASTS,
        }
    }

    /// Says whether anything takes a port's frames. Those that were waiting are dropped.
    pub fn set_attached(&mut self, port: u8, is_attached: bool) {
        self.queues[usize::from(port)] = EgressQueue::default();
        self.queues[usize::from(port)].is_attached = is_attached;
    }

    pub fn has_uplink(&self) -> bool {
        self.queues[usize::from(UPLINK)].is_attached
    }

    pub fn has_frames(&self, port: u8) -> bool {
        !self.queues[usize::from(port)].is_empty()
    }

    /// When a port that takes no frames next stops pausing its senders, and the fabric must work.
    pub fn next_watchdog(&self) -> Option<Nanos> {
        let paused = ports_in(self.paused).map(|port| &self.queues[usize::from(port)]);
        paused.filter_map(EgressQueue::watchdog).min()
    }

    fn learn(&mut self, port: u8, mac: Mac) {
        if port == UPLINK {
            self.learned.remove(&mac);
        } else if self.learned.insert(mac, port) != Some(port) {
            let history = &mut self.history[usize::from(port)];
            history.retain(|&known| known != mac);
            history.push_back(mac);
            let oldest = (history.len() > MACS_PER_PORT).then(|| history.pop_front());
            if let Some(oldest) = oldest
                .flatten()
                .filter(|mac| self.learned.get(mac) == Some(&port))
            {
                self.learned.remove(&oldest);
            }
        }
    }

    /// Whether the netdevs at these ports may have another frame from the uplink.
    fn police(&mut self, destination: Mac, ports: u64, now: Nanos) -> bool {
        match ports_in(ports).next() {
            None => false,
            Some(_) if is_group_mac(destination) => self.broadcasts.admits(now),
            Some(port) => self.unicasts[usize::from(port)].admits(now),
        }
    }

    /// Whether a frame is from or for the private network, under however many VLAN tags.
    fn is_private(&self, frame: &EthernetFrame<'_>) -> bool {
        const TAGS: [u16; 2] = [0x8100, 0x88a8];
        let (mut ethertype, mut payload) = (frame.ethertype, frame.payload);
        while let (true, [_, _, high, low, rest @ ..]) = (TAGS.contains(&ethertype), payload) {
            (ethertype, payload) = (u16::from_be_bytes([*high, *low]), rest);
        }
        let addresses = match ethertype {
            ETHERTYPE_IPV4 => [12, 16],
            ETHERTYPE_ARP => [14, 24],
            _ => return false,
        };
        self.private_network.is_some_and(|network| {
            (addresses.iter()).any(|&at| payload.get(at..at + 3) == Some(&network))
        })
    }
}

/// The numbers of the ports in a set.
#[inline]
fn ports_in(mut ports: u64) -> impl Iterator<Item = u8> {
    std::iter::from_fn(move || {
        let lowest = (ports != 0).then(|| ports.trailing_zeros() as u8);
        ports &= ports.wrapping_sub(1);
        lowest
    })
}
