// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The management agents (SMA and PMA), which are the same in an HCA and in a switch.

mod counters;
pub mod directed;
mod link_mode;
mod performance;
mod port;
pub mod port_info;
mod subnet;
mod traps;
mod virtual_lanes;

pub use counters::{PortCounter, PortCounters, Traffic};
pub use link_mode::{static_rate, LinkMode, Speed, Width};
pub use port::{ManagedPort, PortEvent, PortState, Violation, GUIDS, PKEYS};
pub use traps::Trap;
pub use virtual_lanes::{Arbiter, DATA_VLS};

use crate::{
    wire::{
        mad::{class, method, Mad, GSI_QKEY, PERMISSIVE_LID, SMI_QPN},
        Body, Grh, Packet, Route,
    },
    Nanos,
};

/// A NodeDescription, padded with zeros.
pub type Description = [u8; Mad::SMP_DATA_BYTES];

/// The NodeType of NodeInfo.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeKind {
    Hca = 1,
    Switch = 2,
    Router = 3,
}

#[derive(Clone, Copy, Debug)]
pub struct NodeInfo {
    pub kind: NodeKind,
    pub guid: u64,
    pub system_guid: u64,
    pub vendor_id: u32,
    pub device_id: u16,
    pub revision: u32,
    /// A switch's own port 0 does not count.
    pub ports: u8,
    pub description: Description,
}

/// The status of the response to a request that has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MadStatus {
    BadVersion = 0x04,
    Unsupported = 0x0c,
    BadValue = 0x1c,
}

/// A Get or a Set of an attribute.
#[derive(Clone, Copy, Debug)]
pub struct Query {
    pub attribute: u16,
    pub modifier: u32,
    pub is_set: bool,
}

/// An HCA or a switch, as its agents see it.
pub trait Node {
    fn info(&self) -> NodeInfo;

    fn managed_port(&mut self, number: u8) -> Option<&mut ManagedPort>;

    /// Executes a Get or a Set of an SMP attribute that only this kind of node has.
    fn own_attribute(&mut self, _query: Query, _data: &mut [u8]) -> Result<(), MadStatus> {
        Err(MadStatus::Unsupported)
    }
}

/// How a MAD reached a node.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    pub port: u8,
    pub source_lid: u16,
    pub check_m_key: bool,
    pub now: Nanos,
}

impl Origin {
    /// The port whose LID and keys apply: the ingress port of an HCA, and port 0 of a switch.
    fn management_port(&self, node: &impl Node) -> u8 {
        match node.info().kind {
            NodeKind::Switch => 0,
            _ => self.port,
        }
    }
}

/// Processes a Get, a Set or a TrapRepress, and returns any response. Classes other than the SMA's
/// and the PMA's are unsupported.
pub fn answer(node: &mut impl Node, origin: Origin, mut mad: Mad) -> Option<Mad> {
    let query = Query {
        attribute: mad.attribute(),
        modifier: mad.get(Mad::MODIFIER) as u32,
        is_set: mad.method() == method::SET,
    };
    let own_port = origin.management_port(node);
    let access = match mad.is_smp() {
        true => check_m_keys(node, origin, query, &mad)?,
        false => port::MKeyAccess::Full,
    };
    if mad.method() == method::TRAP_REPRESS {
        node.managed_port(own_port)?
            .traps
            .repress(mad.get(Mad::TRANSACTION));
        return None;
    }
    if !query.is_set && mad.is_smp() {
        mad.data().fill(0);
    }
    let outcome = if !mad.is_smp() && mad.class() != class::PERFORMANCE {
        Err(MadStatus::Unsupported)
    } else if mad.get(Mad::BASE_VERSION) != 1 || mad.get(Mad::CLASS_VERSION) != 1 {
        Err(MadStatus::BadVersion)
    } else if mad.is_smp() {
        subnet::answer(node, origin, access, query, mad.data())
    } else {
        performance::answer(node, own_port, query, mad.data())
    };
    mad.set(Mad::METHOD, method::GET_RESPONSE.into());
    mad.set(Mad::RETURNING, (mad.class() == class::DIRECTED).into());
    mad.set(Mad::STATUS, outcome.err().map_or(0, |status| status as u64));
    Some(mad)
}

/// On an HCA, an SMP about another port needs the M_Key of that port as well.
fn check_m_keys(
    node: &mut impl Node,
    origin: Origin,
    query: Query,
    mad: &Mad,
) -> Option<port::MKeyAccess> {
    let (own_port, is_hca) = (
        origin.management_port(node),
        node.info().kind != NodeKind::Switch,
    );
    let access = node.managed_port(own_port)?.check_m_key(mad, origin)?;
    let other = subnet::named_port(query).filter(|&number| is_hca && number != own_port);
    match other.and_then(|number| node.managed_port(number)) {
        Some(port) => port.check_m_key(mad, origin),
        None => Some(access),
    }
}

/// A MAD that a node's agent sends.
#[derive(Clone, Copy, Debug)]
pub struct OutgoingMad {
    /// The egress port. At a switch, 0 leaves the choice to the forwarding table.
    pub port: u8,
    pub packet: Packet,
    pub mad: Mad,
}

impl OutgoingMad {
    fn smp(port: u8, source_lid: u16, destination_lid: u16, mad: Mad) -> Self {
        let packet = mad.packet(Route::of_smp(source_lid, destination_lid), SMI_QPN);
        Self { port, packet, mad }
    }

    /// An SMP for the node at the other end of a link.
    fn hop(port: u8, mad: Mad) -> Self {
        Self::smp(port, PERMISSIVE_LID, PERMISSIVE_LID, mad)
    }
}

/// Has the agents process a MAD that came in `packet`, and returns the addressed response.
pub fn serve(
    node: &mut impl Node,
    port: u8,
    packet: &Packet,
    mut mad: Mad,
    now: Nanos,
) -> Option<OutgoingMad> {
    let (
        route,
        Body::Datagram {
            qkey, source_qpn, ..
        },
    ) = (packet.route, packet.header.body)
    else {
        return None;
    };
    if mad.is_smp() != packet.is_subnet_management() || (!mad.is_smp() && qkey != GSI_QKEY) {
        return None;
    }
    let is_directed = mad.class() == class::DIRECTED;
    if is_directed && !directed::arrive(&mut mad, port) {
        return None;
    }
    let origin = Origin {
        port,
        source_lid: route.source_lid,
        check_m_key: true,
        now,
    };
    let mut response = answer(node, origin, mad)?;
    if is_directed && directed::start_return(&mut response) {
        return Some(OutgoingMad::hop(port, response));
    }
    let own_port = origin.management_port(node);
    let own = node.managed_port(own_port)?;
    let back = Route {
        destination_lid: route.source_lid,
        source_lid: own.lid() | u16::from(own.path_bits(route.destination_lid)),
        pkey: own
            .partition_of(route.pkey)
            .and_then(|index| own.pkey(index))
            .unwrap_or(route.pkey),
        grh: route.grh.map(|grh| Grh {
            source: grh.destination,
            destination: grh.source,
            ..grh
        }),
        ..route
    };
    Some(OutgoingMad {
        port: own_port,
        packet: response.packet(back, source_qpn),
        mad: response,
    })
}

/// The trap that a node should send from this port now, if one is due.
pub fn due_trap(node: &mut impl Node, own_port: u8, now: Nanos) -> Option<OutgoingMad> {
    node.managed_port(own_port)?.traps.next_due()?;
    let kind = node.info().kind;
    let port = node.managed_port(own_port)?;
    let mad = port.traps.due(now, kind, port.lid())?;
    Some(OutgoingMad::smp(own_port, port.lid(), port.sm_lid(), mad))
}
