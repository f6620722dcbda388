// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Ethernet and IP addresses, as RoCEv2 uses them.

use super::{Gid, MAX_FLOW_LABEL};
use std::net::{IpAddr, Ipv6Addr};

pub type Mac = [u8; 6];

pub const ETHERTYPE_IPV4: u16 = 0x0800;
pub const ETHERTYPE_ARP: u16 = 0x0806;
pub const ETHERTYPE_IPV6: u16 = 0x86dd;
pub(super) const ETHERTYPE_VLAN: u16 = 0x8100;
pub(super) const HEADER_BYTES: u32 = 14;
pub(super) const TAG_BYTES: u32 = 4;
/// The largest VLAN id.
pub const MAX_VLAN: u16 = 0xfff;

/// What a RoCEv2 packet has in place of LIDs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ethernet {
    pub destination: Mac,
    pub source: Mac,
    /// The id in the 802.1Q tag. The tag's priority is the route's service level.
    pub vlan: Option<u16>,
    /// It spreads flows over a network's paths, and nothing answers to it.
    pub udp_source_port: u16,
}

/// The UDP source port of a flow. Without a flow label, it follows from the two QP numbers.
#[inline]
pub fn udp_source_port(flow_label: u32, qpns: [u32; 2]) -> u16 {
    const DYNAMIC_PORTS: u16 = 0xc000;
    let entropy = match flow_label & MAX_FLOW_LABEL {
        0 => qpns[0].wrapping_add(qpns[1]),
        label => label,
    };
    (entropy ^ (entropy >> 14)) as u16 | DYNAMIC_PORTS
}

/// Whether this is a multicast address, or the broadcast address.
#[inline]
pub fn is_group_mac(mac: Mac) -> bool {
    mac[0] & 1 != 0
}

/// The IP address that a GID stands for.
#[inline]
pub fn ip_address(gid: Gid) -> IpAddr {
    Ipv6Addr::from(gid).to_canonical()
}

/// An Ethernet frame of any protocol, without its FCS.
#[derive(Clone, Copy, Debug)]
pub struct EthernetFrame<'a> {
    pub destination: Mac,
    pub source: Mac,
    /// The priority and the VLAN id of an 802.1Q tag.
    pub tag: Option<(u8, u16)>,
    pub ethertype: u16,
    pub payload: &'a [u8],
}

impl<'a> EthernetFrame<'a> {
    /// `None` if the bytes end inside the header.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let word = |bytes: &'a [u8]| {
            let (word, rest) = bytes.split_first_chunk()?;
            Some((u16::from_be_bytes(*word), rest))
        };
        let (&destination, rest) = bytes.split_first_chunk()?;
        let (&source, rest) = rest.split_first_chunk()?;
        let ((mut ethertype, mut payload), mut tag) = (word(rest)?, None);
        if ethertype == ETHERTYPE_VLAN {
            let (control, rest) = word(payload)?;
            tag = Some(((control >> 13) as u8, control & MAX_VLAN));
            (ethertype, payload) = word(rest)?;
        }
        Some(Self {
            destination,
            source,
            tag,
            ethertype,
            payload,
        })
    }
}
