// SPDX-License-Identifier: GPL-2.0 OR MIT

//! InfiniBand packets, as parsed values. Addressing is kept apart from the transport's headers.

mod header;
mod psn;
mod route;

pub use header::{Atomic, Body, Header, Nak, Notice, Service, Syndrome, Target};
pub use psn::Psn;
pub use route::{is_multicast_lid, Gid, Grh, Route, GRH_BYTES};

/// The largest payload of one packet.
pub const MAX_MTU: u32 = 4096;
/// The destination QP of every multicast packet.
pub const MULTICAST_QPN: u32 = 0xff_ffff;

/// Everything about a packet but the bytes of its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet {
    pub route: Route,
    pub header: Header,
}
