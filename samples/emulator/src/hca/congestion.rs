// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Answering ECN marks with congestion notification packets (CNPs), and taking CNPs.

use super::Hca;
use ferro_abi::counters::Counter;
use ferro_ib::{
    wire::{ethernet::Ethernet, Body, Grh, Header, Packet, Psn, Route, Service},
    Nanos,
};

/// The least time between two CNPs of one QP.
const CNP_INTERVAL: Nanos = 50_000;
/// DSCP 48 and priority 6, where networks expect CNPs.
const CNP_TRAFFIC_CLASS: u8 = 48 << 2;
const CNP_PRIORITY: u8 = 6;
const CNP_HOP_LIMIT: u8 = 64;

impl Hca {
    pub(super) fn take_cnp(&mut self, port: u8, qpn: u32) {
        self.resources.add(port, Counter::RxCnps, 1);
        if let Some(qp) = self.qps.table.get_mut(qpn) {
            qp.endpoint.slow_down(self.resources.now);
        }
    }

    /// Queues a CNP for the sender of a marked packet, which the QP has accepted.
    pub(super) fn answer_ecn_mark(&mut self, port: u8, qpn: u32, marked: &Packet) {
        let (now, Packet { route, header }) = (self.resources.now, marked);
        self.resources
            .add(port, Counter::RxEcnMarked, header.packets);
        let (Some(qp), Some(grh), Some(ethernet)) =
            (self.qps.table.get_mut(qpn), route.grh, route.ethernet)
        else {
            return;
        };
        if route.is_multicast() || now < qp.next_cnp {
            return;
        }
        qp.next_cnp = now + CNP_INTERVAL;
        let sender = match header.body {
            Body::Datagram { source_qpn, .. } => source_qpn,
            _ => qp.context.attributes.destination_qpn,
        };
        let route = Route {
            service_level: CNP_PRIORITY,
            grh: Some(Grh {
                traffic_class: CNP_TRAFFIC_CLASS,
                hop_limit: CNP_HOP_LIMIT,
                source: grh.destination,
                destination: grh.source,
                ..grh
            }),
            ethernet: Some(Ethernet {
                destination: ethernet.source,
                source: ethernet.destination,
                ..ethernet
            }),
            ..*route
        };
        let header = Header::new(Service::Rc, Body::Cnp, sender, Psn::new(0));
        self.cnps.push_back((port, Packet { route, header }));
    }

    /// The next CNP to send, and its port.
    #[inline]
    pub fn next_cnp(&mut self) -> Option<(u8, Packet)> {
        loop {
            let (number, packet) = self.cnps.pop_front()?;
            let port = self.resources.port_mut(number)?;
            if port.admit_outgoing(&packet) {
                port.add(Counter::TxCnps, 1);
                return Some((number, packet));
            }
        }
    }
}
