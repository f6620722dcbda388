// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Following a RoCE packet's addresses to the port that they lead to.

use super::peer::{Checked, Diagnosis};
use crate::{
    fabric::PortId,
    hca::{has_usable_source, EthernetPort, GidEntry},
};
use ferro_control::network::format_mac;
use ferro_ib::wire::{
    ethernet::{ip_address, Ethernet},
    Gid, Grh, Route,
};

/// How many entries of a GID table are listed.
const MAX_LISTED: usize = 8;

impl Diagnosis<'_> {
    /// Whether a packet is for another stack than this cluster's HCAs, about which nothing is known.
    pub fn leaves_cluster(&self, route: &Route) -> bool {
        route.ethernet.is_some_and(|ethernet| {
            match self.subnet.port_with_mac(ethernet.destination) {
                Some(port) => !self.subnet.hcas[port.node].is_running(),
                None => self.subnet.ethernet.has_uplink(),
            }
        })
    }

    /// The port whose HCA takes packets with these addresses.
    pub fn find_roce_port(&self, route: &Route, ethernet: Ethernet, grh: Grh) -> Checked<PortId> {
        check_source(route)?;
        let (wanted, next_hop) = (
            ip_address(grh.destination),
            format_mac(ethernet.destination),
        );
        if self.leaves_cluster(route) {
            return Err(format!(
                "the peer, {wanted} by way of {next_hop}, is not an HCA of this cluster, so look \
                 at its counters and at the MTU of each hop"
            ));
        }
        let Some(id) = self.subnet.port_with_mac(ethernet.destination) else {
            return Err(format!(
                "dgid {wanted} was resolved to {next_hop}, which no port has now"
            ));
        };
        let table = self.subnet.hcas[id.node].ethernet_port(id.port);
        if table.is_some_and(|table| table.entry_for(route).is_some()) {
            return Ok(id);
        }
        self.check_port(id)?;
        let sent = GidEntry {
            gid: grh.destination,
            mac: ethernet.destination,
            vlan: ethernet.vlan,
        };
        Err(format!(
            "dgid is {}, but {} with MAC {next_hop} has the GIDs {}",
            describe(&sent),
            self.port_name(id),
            table.map(list).unwrap_or_default()
        ))
    }
}

/// Checks that a RoCE packet can be sent from its source GID.
pub(super) fn check_source(route: &Route) -> Checked {
    let Some(grh) = route
        .grh
        .filter(|_| route.ethernet.is_some() && !has_usable_source(route))
    else {
        return Ok(());
    };
    Err(match grh.source == Gid::default() {
        true => "the GID at sgid_index has gone, with its address or its interface".into(),
        false => format!(
            "the GID at sgid_index is {} and dgid is {}, which are of different address families",
            ip_address(grh.source),
            ip_address(grh.destination)
        ),
    })
}

/// Checks that a connected peer, which sends by `back`, accepts packets that come by `route`.
pub(super) fn check_reverse(route: &Route, back: &Route, peer: &str) -> Checked {
    let (Some(sent), Some(theirs)) = (route.grh, back.grh) else {
        return Ok(());
    };
    check_source(back).map_err(|reason| format!("at {peer}, {reason}"))?;
    let [from, to, their_source, their_destination] = [
        sent.source,
        sent.destination,
        theirs.source,
        theirs.destination,
    ]
    .map(ip_address);
    match (from == their_destination, to == their_source) {
        (false, _) => Err(format!(
            "{peer} has dgid {their_destination}, but the GID at sgid_index here is {from}"
        )),
        (_, false) => Err(format!(
            "dgid is {to}, but the GID at sgid_index of {peer} is {their_source}"
        )),
        _ => Ok(()),
    }
}

fn describe(entry: &GidEntry) -> String {
    let vlan = entry.vlan.map(|id| format!(" on VLAN {id}"));
    format!("{}{}", ip_address(entry.gid), vlan.unwrap_or_default())
}

fn list(table: &EthernetPort) -> String {
    Vec::from_iter(table.gids().take(MAX_LISTED).map(describe)).join(", ")
}
