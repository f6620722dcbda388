// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Explaining rdma_cm's rejections, from the connection manager's MADs as they pass.

use super::Fabric;
use crate::{
    hca::Payload,
    wire::{
        mad::{Field, Mad},
        Packet,
    },
};
use std::{
    collections::VecDeque,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

const CM_CLASS: u8 = 0x07;
const REQ: u16 = 0x10;
const REJ: u16 = 0x12;
const SIDR_REQ: u16 = 0x17;
const SIDR_REP: u16 = 0x18;

/// A field of a message, by its byte offset after the MAD's header.
const fn field(offset: usize, bits: usize) -> Field {
    Field(8 * (24 + offset), bits)
}

/// The sender's communication ID; in a SIDR_REP, the request's.
const ID: Field = field(0, 32);
const SERVICE_ID: Field = field(8, 64);
const REJ_REMOTE_ID: Field = field(4, 32);
const REJ_REASON: Field = field(10, 16);
const SIDR_STATUS: Field = field(4, 8);
const REQ_PRIVATE_DATA: usize = 140;
const SIDR_PRIVATE_DATA: usize = 16;

const REJ_INVALID_SERVICE_ID: u64 = 8;
const REJ_BY_CONSUMER: u64 = 28;
const SIDR_UNSUPPORTED: u64 = 1;
const SIDR_REJECTED: u64 = 2;

/// A service ID of rdma_cm is this, a byte for the protocol, and the port.
const IP_SERVICE_PREFIX: u64 = 1;
const REMEMBERED: usize = 1024;

struct Request {
    node: usize,
    id: u64,
    target: SocketAddr,
}

/// The latest of rdma_cm's requests, the newest first.
#[derive(Default)]
pub(super) struct ConnectionRequests(VecDeque<Request>);

impl ConnectionRequests {
    /// `private_data` is where rdma_cm's header starts, with the IP version and the addresses.
    fn remember(&mut self, node: usize, mad: &Mad, private_data: usize) {
        let service = mad.get(SERVICE_ID);
        if service >> 24 != IP_SERVICE_PREFIX {
            return;
        }
        let half = |offset| u128::from(mad.get(field(private_data + offset, 64)));
        let bits = (half(20) << 64) | half(28);
        let address: IpAddr = match mad.get(field(private_data + 1, 4)) {
            4 => Ipv4Addr::from(bits as u32).into(),
            _ => Ipv6Addr::from(bits).into(),
        };
        self.0.truncate(REMEMBERED - 1);
        self.0.push_front(Request {
            node,
            id: mad.get(ID),
            target: SocketAddr::new(address, service as u16),
        });
    }
}

impl Fabric {
    /// Looks at a packet that leaves `node` for QP 1.
    pub(super) fn explain_connection(&mut self, node: usize, packet: &Packet) {
        let payload = Payload::Borrowed {
            memory: self.hcas[node].memory(),
            extents: &self.extents,
            skip: 0,
        };
        let Some(mad) = payload.to_mad(packet).filter(|mad| mad.class() == CM_CLASS) else {
            return;
        };
        let (id, has_listener) = match (mad.attribute(), mad.get(REJ_REASON), mad.get(SIDR_STATUS))
        {
            (REQ, ..) => return self.lab.connections.remember(node, &mad, REQ_PRIVATE_DATA),
            (SIDR_REQ, ..) => return self.lab.connections.remember(node, &mad, SIDR_PRIVATE_DATA),
            (REJ, REJ_INVALID_SERVICE_ID, _) => (mad.get(REJ_REMOTE_ID), false),
            (REJ, REJ_BY_CONSUMER, _) => (mad.get(REJ_REMOTE_ID), true),
            (SIDR_REP, _, SIDR_UNSUPPORTED) => (mad.get(ID), false),
            (SIDR_REP, _, SIDR_REJECTED) => (mad.get(ID), true),
            _ => return,
        };
        let client = (self.owner_of(packet.route.destination_lid)).map(|link| link.node);
        let mut requests = self.lab.connections.0.iter();
        let Some(request) = requests.find(|r| Some(r.node) == client && r.id == id) else {
            return;
        };
        let reason = match has_listener {
            true => "has rejected it, or listens on that port at another address",
            false => "has no listener on that port, or not yet",
        };
        self.say_once(format!(
            "node{}: the rdma_cm connection to {} fails: node{node} {reason}",
            request.node, request.target
        ));
    }
}
