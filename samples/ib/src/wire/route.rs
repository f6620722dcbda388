// SPDX-License-Identifier: GPL-2.0 OR MIT

//! How a packet is addressed: its local and global route headers, and its partition.

use super::{
    ethernet::{ip_address, Ethernet},
    Header,
};

/// A GID, in network byte order.
pub type Gid = [u8; 16];

/// The size of a global route header.
pub const GRH_BYTES: u32 = 40;

pub(super) const IP_VERSION: u32 = 6;
pub(super) const NEXT_HEADER_IS_BTH: u8 = 0x1b;

pub fn is_multicast_lid(lid: u16) -> bool {
    (0xc000..0xffff).contains(&lid)
}

/// Where a packet comes from and goes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub destination_lid: u16,
    pub source_lid: u16,
    pub service_level: u8,
    /// The data VL on the link where it was seen. SMPs have their own, and zero here.
    pub virtual_lane: u8,
    pub pkey: u16,
    pub grh: Option<Grh>,
    /// On RoCE. The LIDs are then zero, and `grh` stands for the IP header.
    pub ethernet: Option<Ethernet>,
}

impl Route {
    #[inline]
    pub fn is_multicast(&self) -> bool {
        match (&self.ethernet, &self.grh) {
            (Some(_), Some(grh)) => ip_address(grh.destination).is_multicast(),
            _ => is_multicast_lid(self.destination_lid),
        }
    }
}

/// A global route header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grh {
    pub traffic_class: u8,
    pub flow_label: u32,
    pub hop_limit: u8,
    pub source: Gid,
    pub destination: Gid,
}

impl Grh {
    /// The encoded GRH of a packet with these transport headers.
    pub(super) fn to_bytes(self, header: &Header) -> [u8; GRH_BYTES as usize] {
        self.to_ipv6_header(NEXT_HEADER_IS_BTH, header.transport_bytes() as u16)
    }

    /// A GRH has the layout of an IPv6 header.
    pub(super) fn to_ipv6_header(self, next_header: u8, length: u16) -> [u8; GRH_BYTES as usize] {
        let flow = (IP_VERSION << 28) | (u32::from(self.traffic_class) << 20) | self.flow_label;
        let mut bytes = [0; GRH_BYTES as usize];
        bytes[..4].copy_from_slice(&flow.to_be_bytes());
        bytes[4..6].copy_from_slice(&length.to_be_bytes());
        bytes[6] = next_header;
        bytes[7] = self.hop_limit;
        bytes[8..24].copy_from_slice(&self.source);
        bytes[24..].copy_from_slice(&self.destination);
        bytes
    }
}
