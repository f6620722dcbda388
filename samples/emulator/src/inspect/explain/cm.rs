// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Explaining rdma_cm's rejections, from the connection manager's MADs as they pass.

use crate::{fabric::Subnet, hca::Payload};
use ferro_ib::wire::{
    mad::{Field, Mad},
    Packet,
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
const MAX_REMEMBERED: usize = 1024;

struct Request {
    node: usize,
    id: u64,
    target: SocketAddr,
}

/// The latest of rdma_cm's requests, the newest first.
#[derive(Default)]
pub(super) struct ConnectionRequests(VecDeque<Request>);

impl ConnectionRequests {
    fn remember(&mut self, node: usize, mad: &Mad) {
        // rdma_cm's header is in the private data. It has the IP version and the addresses.
        let private_data = if mad.attribute() == REQ {
            REQ_PRIVATE_DATA
        } else {
            SIDR_PRIVATE_DATA
        };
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
        self.0.truncate(MAX_REMEMBERED - 1);
        self.0.push_front(Request {
            node,
            id: mad.get(ID),
            target: SocketAddr::new(address, service as u16),
        });
    }

    /// Looks at a packet that leaves `node` for QP 1, and explains it if it is a rejection.
    pub fn observe(
        &mut self,
        subnet: &Subnet,
        node: usize,
        packet: &Packet,
        payload: Payload<'_>,
    ) -> Option<String> {
        let mad = payload
            .to_mad(packet)
            .filter(|mad| mad.class() == CM_CLASS)?;
        let (id, has_listener) = match (mad.attribute(), mad.get(REJ_REASON), mad.get(SIDR_STATUS))
        {
            (REQ | SIDR_REQ, ..) => {
                self.remember(node, &mad);
                return None;
            }
            (REJ, REJ_INVALID_SERVICE_ID, _) => (mad.get(REJ_REMOTE_ID), false),
            (REJ, REJ_BY_CONSUMER, _) => (mad.get(REJ_REMOTE_ID), true),
            (SIDR_REP, _, SIDR_UNSUPPORTED) => (mad.get(ID), false),
            (SIDR_REP, _, SIDR_REJECTED) => (mad.get(ID), true),
            _ => return None,
        };
        let client = match packet.route.ethernet {
            Some(ethernet) => subnet.port_with_mac(ethernet.destination)?.node,
            None => subnet.port_with_lid(packet.route.destination_lid)?.node,
        };
        let [client_number, node] = [client, node].map(|node| subnet.first_node + node);
        let request = self
            .0
            .iter()
            .find(|request| request.node == client && request.id == id)?;
        let reason = match has_listener {
            true => "has rejected it, or listens on that port at another address",
            false => "has no listener on that port, or not yet",
        };
        Some(format!(
            "node{client_number}: the rdma_cm connection to {} fails: node{node} {reason}",
            request.target
        ))
    }
}
