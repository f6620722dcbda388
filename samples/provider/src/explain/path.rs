// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Why ib_core has refused an address vector.

use crate::error::Errno;
use ferro_abi::qp::{Path, Tables};
use libc::{EADDRNOTAVAIL, EHOSTUNREACH, ENETUNREACH, ENODATA, ENODEV, ENXIO, ETIMEDOUT};
use std::net::{IpAddr, Ipv6Addr};

/// How many entries of a GID table are listed.
const MAX_LISTED: usize = 8;

/// What an address vector is judged by.
pub struct PortTables {
    pub sizes: Tables,
    /// The entries that are in use at the path's port, each with its index.
    pub gids: Vec<(u8, [u8; 16])>,
}

fn ip_address(gid: [u8; 16]) -> IpAddr {
    Ipv6Addr::from(gid).to_canonical()
}

impl PortTables {
    /// What is wrong with a path that was refused with `error`. Its fields' names get `prefix`.
    pub fn diagnose(&self, path: &Path, prefix: &'static str, error: Errno) -> Option<String> {
        let (index, is_roce) = (path.source_gid_index, self.sizes.is_roce);
        if is_roce && path.global == 0 && self.sizes.has_port(path.port) {
            return Some(format!(
                "{prefix}is_global is 0, but RoCE has no LIDs and needs a GRH: set is_global, \
                 grh.dgid and grh.sgid_index (-g or -x in the stock tools); {}",
                self.listing(path)
            ));
        }
        if let Some(field) = path.out_of_range(self.sizes) {
            return Some(field.within(prefix).to_string());
        }
        let source = self.gids.iter().find(|entry| entry.0 == index);
        let Some(source) = source.map(|entry| ip_address(entry.1)) else {
            return (path.global != 0).then(|| {
                format!(
                    "{prefix}grh.sgid_index is {index}, which is an empty entry of the GID table; {}",
                    self.listing(path)
                )
            });
        };
        let destination = ip_address(path.destination_gid);
        Some(match error.0 {
            _ if !is_roce => return None,
            _ if source.is_ipv4() != destination.is_ipv4() => format!(
                "{prefix}grh.sgid_index {index} is {source} and grh.dgid is {destination}, which \
                 are of different address families; {}",
                self.listing(path)
            ),
            ETIMEDOUT | EHOSTUNREACH | ENODATA | ENXIO => format!(
                "the neighbour is unreachable: nothing answers {} for {prefix}grh.dgid \
                 {destination}, or for its gateway, on the interface of {source}",
                if source.is_ipv4() { "ARP" } else { "neighbour discovery" }
            ),
            ENETUNREACH | EADDRNOTAVAIL | ENODEV => format!(
                "the interface of {source} has no route to {prefix}grh.dgid {destination}, or is down"
            ),
            _ => return None,
        })
    }

    fn listing(&self, path: &Path) -> String {
        let entry = |&(index, gid): &(u8, [u8; 16])| format!("{index} ({})", ip_address(gid));
        let entries = Vec::from_iter(self.gids.iter().take(MAX_LISTED).map(entry));
        match entries.is_empty() {
            true => format!("port {} has no GID", path.port),
            false => format!("port {} has the GIDs {}", path.port, entries.join(", ")),
        }
    }
}
