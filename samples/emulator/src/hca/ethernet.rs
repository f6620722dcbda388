// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What a RoCE port has that an InfiniBand port lacks: a MAC, and a GID table that the driver fills.

use ferro_ib::wire::{
    ethernet::{ip_address, Mac},
    Gid, Route,
};

/// An address of one of the guest's network interfaces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GidEntry {
    pub gid: Gid,
    pub mac: Mac,
    pub vlan: Option<u16>,
}

impl GidEntry {
    /// A tag with VLAN id 0 only gives a priority.
    #[inline]
    fn is_on(&self, vlan: Option<u16>) -> bool {
        self.vlan.unwrap_or(0) == vlan.unwrap_or(0)
    }

    /// Whether a unicast packet is for this address.
    #[inline]
    pub fn is_destination_of(&self, route: &Route) -> bool {
        let (Some(ethernet), Some(grh)) = (&route.ethernet, &route.grh) else {
            return false;
        };
        // Linux resolves any local address to the sender's own MAC.
        let is_loopback = ethernet.destination == ethernet.source;
        self.gid == grh.destination
            && (is_loopback || (self.mac == ethernet.destination && self.is_on(ethernet.vlan)))
    }
}

#[derive(Debug)]
pub struct EthernetPort {
    /// The permanent address of the network interface that shares the port.
    pub mac: Mac,
    /// As the driver has last said.
    pub is_netdev_up: bool,
    /// It ends at the last entry that is in use.
    gids: Vec<Option<GidEntry>>,
}

impl EthernetPort {
    pub fn new(mac: Mac) -> Self {
        Self {
            mac,
            is_netdev_up: false,
            gids: Vec::new(),
        }
    }

    #[inline]
    pub fn gid(&self, index: impl Into<usize>) -> Option<&GidEntry> {
        self.gids.get(index.into())?.as_ref()
    }

    #[inline]
    pub fn gids(&self) -> impl Iterator<Item = &GidEntry> {
        self.gids.iter().flatten()
    }

    pub(super) fn set_gid(&mut self, index: usize, entry: Option<GidEntry>) {
        self.gids.resize(self.gids.len().max(index + 1), None);
        self.gids[index] = entry;
        while self.gids.last() == Some(&None) {
            self.gids.pop();
        }
    }

    #[inline]
    pub fn has_mac(&self, mac: Mac) -> bool {
        self.mac == mac || self.gids().any(|entry| entry.mac == mac)
    }

    /// The entry through which a packet reaches the HCA. Without one it is for the netdev.
    #[inline]
    pub fn entry_for(&self, route: &Route) -> Option<&GidEntry> {
        let (vlan, is_multicast) = (route.ethernet?.vlan, route.is_multicast());
        self.gids().find(|entry| match is_multicast {
            true => entry.is_on(vlan),
            false => entry.is_destination_of(route),
        })
    }
}

/// Whether a RoCE packet has a source address, and one of its destination's family.
#[inline]
pub fn has_usable_source(route: &Route) -> bool {
    route.grh.is_some_and(|grh| {
        grh.source != Gid::default() && grh.is_ipv4() == ip_address(grh.destination).is_ipv4()
    })
}
