// SPDX-License-Identifier: GPL-2.0 OR MIT

//! InfiniBand and RoCEv2 packets: their parsed form, an encoder and a validating decoder.

pub mod crc;
mod decode;
mod encode;
pub mod ethernet;
mod header;
pub mod mad;
mod psn;
pub mod roce;
mod route;

pub use decode::DecodeError;
pub use header::{Atomic, Body, Header, ImmOrInv, MemoryRange, Nak, ReadDepth, Service, Syndrome};
pub use psn::Psn;
pub use route::{is_multicast_lid, Gid, Grh, Route, GRH_BYTES};

/// The largest payload of one packet.
pub const MAX_MTU: u32 = 4096;
/// The largest message.
pub const MAX_MESSAGE_BYTES: u32 = 1 << 31;
/// QP numbers, SRQ numbers, PSNs and MSNs are 24 bits wide.
pub const MAX_24_BITS: u32 = 0xff_ffff;
/// A flow label is 20 bits wide.
pub const MAX_FLOW_LABEL: u32 = 0xf_ffff;
const LRH_BYTES: u32 = 8;
const BTH_BYTES: u32 = 12;
const ICRC_BYTES: u32 = 4;
const VCRC_BYTES: u32 = 2;
/// The virtual lane of SMPs.
pub const MANAGEMENT_VL: u8 = 15;
/// The destination QP of every multicast packet.
pub const MULTICAST_QPN: u32 = 0xff_ffff;

/// The bytes of an MTU, from its code: 1 is 256, and 5 is 4096.
#[inline]
pub fn mtu_bytes(code: impl Into<u64>) -> u32 {
    128 << code.into()
}

/// Everything about a packet but the bytes of its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet {
    pub route: Route,
    pub header: Header,
}

impl Packet {
    /// What a UD receive gets in its first 40 bytes: the GRH or the IP header, if there is one.
    pub fn network_header(&self) -> Option<[u8; GRH_BYTES as usize]> {
        let grh = self.route.grh?;
        Some(match self.route.ethernet {
            Some(_) => grh.to_ip_header(&self.header),
            None => grh.to_bytes(&self.header),
        })
    }

    /// The bytes of the packet, or of all in a burst, from the link header to the invariant CRC.
    #[inline]
    pub fn link_bytes(&self) -> u64 {
        let Self { route, header } = self;
        let routing = match (&route.ethernet, &route.grh) {
            (Some(ethernet), Some(grh)) => roce::routing_bytes(ethernet, grh),
            (_, grh) => LRH_BYTES + grh.map_or(0, |_| GRH_BYTES),
        };
        let first = routing + header.transport_bytes();
        if header.packets <= 1 {
            return first.into();
        }
        // The later packets of a burst are sized as middle packets. A last read response adds an
        // AETH.
        let middle = Header {
            body: if header.body.is_response() {
                Body::ReadResponse
            } else {
                Body::Send(ImmOrInv::None)
            },
            bytes: 0,
            first: false,
            last: false,
            ..*header
        };
        let second_aeth = header.body == Body::ReadResponse && header.first && header.last;
        u64::from(first + 4 * u32::from(second_aeth))
            + u64::from(header.packets - 1) * u64::from(routing + middle.transport_bytes())
    }
}
