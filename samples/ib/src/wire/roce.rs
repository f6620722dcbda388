// SPDX-License-Identifier: GPL-2.0 OR MIT

//! RoCEv2: the transport headers in a UDP datagram, in an Ethernet frame.

use super::{
    crc,
    decode::{require, DecodeError::*, Reader, Result},
    ethernet::{self, *},
    Grh, Header, Packet, Route, GRH_BYTES,
};
use std::net::Ipv4Addr;

pub const UDP_PORT: u16 = 4791;
/// Every packet whose PSN is the last of this many asks for an acknowledgement. Some responders
/// send none unasked, so no window may be smaller.
pub const ACK_REQUEST_INTERVAL: u32 = 8;

const ECN_CONGESTED: u8 = 3;
const PROTOCOL_UDP: u8 = 17;
const IPV4_BYTES: usize = 20;
const IPV6_BYTES: usize = GRH_BYTES as usize;
const UDP_BYTES: usize = 8;
/// Version 4, with no options.
const IPV4_FIRST_BYTE: u8 = 0x45;
const DONT_FRAGMENT: u16 = 0x4000;
const MORE_FRAGMENTS: u16 = 0x2000;
const FRAGMENT_OFFSET: u16 = 0x1fff;

/// The largest path MTU on a link that carries IP packets of this size, coded as in the verbs.
pub fn path_mtu_for(ip_mtu: u32) -> u8 {
    /// IPv6, UDP, BTH, XRCETH, AtomicETH and ICRC, as Linux reckons.
    const HEADERS: u32 = 96;
    let payload = ip_mtu.saturating_sub(HEADERS).clamp(256, super::MAX_MTU);
    payload.ilog2() as u8 - 7
}

impl Grh {
    /// Whether the packet travels over IPv4.
    #[inline]
    pub fn is_ipv4(&self) -> bool {
        ip_address(self.source).is_ipv4()
    }

    /// Whether a router has set the ECN field to "congestion experienced".
    #[inline]
    pub fn is_ecn_marked(&self) -> bool {
        self.traffic_class & ECN_CONGESTED == ECN_CONGESTED
    }

    pub fn mark_ecn(&mut self) {
        self.traffic_class |= ECN_CONGESTED;
    }

    /// The IP header, as a UD receive starts with it: an IPv4 header fills the last 20 bytes.
    pub(super) fn to_ip_header(self, header: &Header) -> [u8; IPV6_BYTES] {
        let udp_bytes = UDP_BYTES as u16 + header.transport_bytes() as u16;
        if !self.is_ipv4() {
            return self.to_ipv6_header(PROTOCOL_UDP, udp_bytes);
        }
        let mut bytes = [0; IPV6_BYTES];
        let ip = &mut bytes[IPV6_BYTES - IPV4_BYTES..];
        ip[..2].copy_from_slice(&[IPV4_FIRST_BYTE, self.traffic_class]);
        ip[2..4].copy_from_slice(&(IPV4_BYTES as u16 + udp_bytes).to_be_bytes());
        ip[6..8].copy_from_slice(&DONT_FRAGMENT.to_be_bytes());
        ip[8..10].copy_from_slice(&[self.hop_limit, PROTOCOL_UDP]);
        ip[12..16].copy_from_slice(&self.source[12..]);
        ip[16..].copy_from_slice(&self.destination[12..]);
        let checksum = ipv4_checksum(ip);
        ip[10..12].copy_from_slice(&checksum.to_be_bytes());
        bytes
    }

    fn ip_header_bytes(&self) -> usize {
        match self.is_ipv4() {
            true => IPV4_BYTES,
            false => IPV6_BYTES,
        }
    }
}

/// Zero for a header whose checksum is right.
fn ipv4_checksum(header: &[u8]) -> u16 {
    let words = header.chunks_exact(2);
    let sum: u32 = words
        .map(|word| u32::from(u16::from_be_bytes([word[0], word[1]])))
        .sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    !((folded + (folded >> 16)) as u16)
}

/// The bytes before the BTH.
#[inline]
pub(super) fn routing_bytes(ethernet: &Ethernet, grh: &Grh) -> u32 {
    let link = ethernet::HEADER_BYTES + ethernet.vlan.map_or(0, |_| TAG_BYTES);
    link + (grh.ip_header_bytes() + UDP_BYTES) as u32
}

impl Packet {
    /// Appends a single packet, from its destination MAC to its invariant CRC.
    pub(super) fn encode_roce(
        &self,
        (ethernet, grh): (Ethernet, Grh),
        fill_payload: impl FnOnce(&mut [u8]),
        out: &mut Vec<u8>,
    ) {
        let Self { route, header } = self;
        out.extend([ethernet.destination, ethernet.source].as_flattened());
        if let Some(vlan) = ethernet.vlan {
            let control = (u16::from(route.service_level & 7) << 13) | vlan;
            out.extend(
                [ETHERTYPE_VLAN, control]
                    .map(u16::to_be_bytes)
                    .as_flattened(),
            );
        }
        out.extend(match grh.is_ipv4() {
            true => ETHERTYPE_IPV4.to_be_bytes(),
            false => ETHERTYPE_IPV6.to_be_bytes(),
        });
        let start = out.len();
        out.extend(&grh.to_ip_header(header)[IPV6_BYTES - grh.ip_header_bytes()..]);
        let length = UDP_BYTES as u16 + header.transport_bytes() as u16;
        // The invariant CRC does the work of the UDP checksum.
        let udp = [ethernet.udp_source_port, UDP_PORT, length, 0];
        out.extend(udp.map(u16::to_be_bytes).as_flattened());
        let ends_interval = (header.psn.get() + 1) % ACK_REQUEST_INTERVAL == 0;
        header.encode(route.pkey, header.last || ends_interval, fill_payload, out);
        out.extend(crc::invariant_over_ip(&out[start..]).into_iter().flatten());
    }
}

/// A frame for RoCEv2's UDP port, of which only the addresses have been read.
#[derive(Clone, Copy, Debug)]
pub struct RoceFrame<'a> {
    /// Its P_Key is not known yet.
    pub route: Route,
    /// From the IP header to the frame's end.
    ip: &'a [u8],
    is_ipv4: bool,
}

impl<'a> RoceFrame<'a> {
    /// `None` for any other traffic.
    pub fn recognize(frame: &EthernetFrame<'a>) -> Option<Self> {
        let (ip, is_ipv4) = (frame.payload, frame.ethertype == ETHERTYPE_IPV4);
        let (grh, protocol, udp) = match frame.ethertype {
            ETHERTYPE_IPV4 => read_ipv4(ip)?,
            ETHERTYPE_IPV6 => {
                let mut reader = Reader(ip);
                let (grh, protocol, _) = reader.ipv6_header().ok()?;
                (grh, protocol, reader.0)
            }
            _ => return None,
        };
        let mut udp = Reader(udp);
        let (udp_source_port, port) = (udp.u16().ok()?, udp.u16().ok()?);
        let route = Route {
            destination_lid: 0,
            source_lid: 0,
            service_level: frame.tag.map_or(0, |tag| tag.0),
            virtual_lane: 0,
            pkey: 0,
            grh: Some(grh),
            ethernet: Some(Ethernet {
                destination: frame.destination,
                source: frame.source,
                vlan: frame.tag.map(|tag| tag.1),
                udp_source_port,
            }),
        };
        (protocol == PROTOCOL_UDP && port == UDP_PORT).then_some(Self { route, ip, is_ipv4 })
    }

    /// Validates and parses the rest, and returns the packet with its payload.
    pub fn decode(&self) -> Result<(Packet, &'a [u8])> {
        let word = |at: usize| Reader(self.ip.get(at..).unwrap_or_default()).u16();
        let (header_bytes, ip_bytes) = if self.is_ipv4 {
            require(self.ip[0] == IPV4_FIRST_BYTE, BadVersion)?;
            require(ipv4_checksum(&self.ip[..IPV4_BYTES]) == 0, BadIpHeader)?;
            require(word(6)? & MORE_FRAGMENTS == 0, BadIpHeader)?;
            (IPV4_BYTES, usize::from(word(2)?))
        } else {
            // Such an address would pass for an IPv4 one.
            let mut gids = self
                .route
                .grh
                .iter()
                .flat_map(|grh| [grh.source, grh.destination]);
            require(gids.all(|gid| ip_address(gid).is_ipv6()), BadIpHeader)?;
            (IPV6_BYTES, IPV6_BYTES + usize::from(word(4)?))
        };
        // A short frame is padded beyond the IP packet's end.
        let ip = self.ip.get(..ip_bytes).ok_or(BadLength)?;
        let udp_bytes = usize::from(word(header_bytes + 4)?);
        require(header_bytes + udp_bytes == ip_bytes, BadLength)?;
        let (covered, icrc) = ip.split_last_chunk().ok_or(Truncated)?;
        let expected = crc::invariant_over_ip(covered).ok_or(Truncated)?;
        require(expected == *icrc, BadIcrc)?;

        let mut reader = Reader(&covered[header_bytes + UDP_BYTES..]);
        require(reader.0.len() % 4 == 0, BadLength)?;
        let (header, pkey) = reader.transport_headers()?;
        let route = Route { pkey, ..self.route };
        let packet = Packet { route, header };
        require(!packet.is_subnet_management(), WrongVl)?;
        Ok((packet, &reader.0[..header.bytes as usize]))
    }
}

/// The addresses, the protocol and the payload. `None` for a later fragment, which has no ports.
fn read_ipv4(ip: &[u8]) -> Option<(Grh, u8, &[u8])> {
    let header: &[u8; IPV4_BYTES] = ip.first_chunk()?;
    let gid = |at: usize| {
        let [a, b, c, d] = [0, 1, 2, 3].map(|byte| header[at + byte]);
        Ipv4Addr::new(a, b, c, d).to_ipv6_mapped().octets()
    };
    let grh = Grh {
        traffic_class: header[1],
        flow_label: 0,
        hop_limit: header[8],
        source: gid(12),
        destination: gid(16),
    };
    let is_first = u16::from_be_bytes([header[6], header[7]]) & FRAGMENT_OFFSET == 0;
    let payload = ip.get(4 * usize::from(header[0] & 0xf)..)?;
    is_first.then_some((grh, header[9], payload))
}
