// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Finishing the adapters' explanations with what only the whole fabric can see: the other end.

use super::{Fabric, Link};
use crate::{
    faults::Owner,
    hca::{Incident, QpView, Question},
    wire::{is_multicast_lid, mad::GSI_QPN, Body, Packet, Route, Service},
};
use ferro_abi::{
    port::PortState,
    qp::{QpState, QpType},
};
use std::{net::Ipv6Addr, time::Duration};

/// Different losses that are remembered as told.
const REMEMBERED: usize = 1024;
/// Stalled QPs of one node that get a line each.
const LISTED: usize = 8;

/// The QP at the other end.
struct Peer {
    link: Link,
    name: String,
    view: QpView,
}

impl Fabric {
    /// Explains each failed completion from now on, in the notes.
    pub fn explain(&mut self) {
        self.lab.is_explaining = true;
        self.hcas.iter_mut().for_each(|hca| hca.explain());
    }

    pub(super) fn explain_incidents(&mut self) {
        if !self.lab.is_explaining {
            return;
        }
        self.gather_notes();
        for node in 0..self.hcas.len() {
            for incident in self.hcas[node].take_incidents() {
                let line = self.line_about(node, &incident);
                match incident.question {
                    Question::Lost => self.say_once(line),
                    _ => self.lab.notes.push(line),
                }
            }
        }
    }

    /// A line for each QP that waits for its peer in vain, or has failed.
    pub fn stalled_qps(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (node, hca) in self.hcas.iter().enumerate() {
            let mut stalled = hca.stalled_qps();
            let listed = stalled.by_ref().take(LISTED);
            lines.extend(listed.map(|incident| self.line_about(node, &incident)));
            match stalled.count() {
                0 => {}
                more => lines.push(format!("node{node} has {more} more such QPs")),
            }
        }
        lines
    }

    fn line_about(&self, node: usize, incident: &Incident) -> String {
        let line = format!("node{node} QP {:#x}: {}", incident.qpn, incident.text);
        match (incident.question, self.hcas[node].view(incident.qpn)) {
            (Question::None | Question::Lost, _) | (_, None) => line,
            (question, Some(own)) => format!("{line}: {}", self.answer(node, &own, question)),
        }
    }

    /// UC and UD report no error for a message that goes nowhere, so this says it for them.
    #[cold]
    pub(super) fn explain_departure(&mut self, node: usize, qpn: u32, packet: &Packet) {
        let Packet { route, header } = packet;
        if header.destination_qpn == GSI_QPN {
            return self.explain_connection(node, packet);
        }
        if header.service.is_reliable()
            || !header.first
            || header.destination_qpn <= GSI_QPN
            || is_multicast_lid(route.destination_lid)
        {
            return;
        }
        let view = self.hcas[node].view(qpn);
        let Some(own) = view.filter(|own| own.facts.owner == Owner::User) else {
            return;
        };
        let reached = self
            .find_peer(route, header.destination_qpn)
            .and_then(|peer| {
                self.check_peer(&own, route, &peer)?;
                self.check_mtu(peer.link, "a packet's payload", header.packet_bytes())?;
                match (header.body, peer.view.attributes.qkey) {
                    (Body::Datagram { qkey, .. }, wanted) if qkey != wanted => Err(format!(
                        "remote_qkey is {qkey:#x}, but {} has qkey {wanted:#x}",
                        peer.name
                    )),
                    _ => Ok(()),
                }
            });
        if let Err(reason) = reached {
            self.say_once(format!(
                "node{node} QP {qpn:#x}: a {} message is lost: {reason}",
                own.qp_type
            ));
        }
    }

    pub(super) fn say_once(&mut self, line: String) {
        if self.lab.said.len() == REMEMBERED {
            self.lab.said.clear();
        }
        if self.lab.said.insert(line.clone()) {
            self.lab.notes.push(line);
        }
    }

    fn answer(&self, node: usize, own: &QpView, question: Question) -> String {
        let attributes = &own.attributes;
        let peer = self.find_peer(&own.route, attributes.destination_qpn);
        match (question, peer) {
            (Question::Refusal, Ok(Peer { name, view, .. })) => {
                let reason = view.reason.as_deref().unwrap_or("it refused the request");
                format!("at {name}, {reason}")
            }
            (Question::NotReady, Ok(peer)) => {
                let cause = match self.culprit(peer.link.node, &peer.view) {
                    Some(number) => {
                        format!("had no receive posted, or fault {number} made it say so")
                    }
                    None if peer.view.facts.has_srq => "had no receive posted to its SRQ".into(),
                    None => "had no receive posted".into(),
                };
                let retries = attributes.rnr_retry;
                format!(
                    "{} {cause}, and rnr_retry is {retries} (7 waits for ever)",
                    peer.name
                )
            }
            (Question::Silence, peer) => {
                let reason = (self
                    .check_link(Link {
                        node,
                        port: attributes.port,
                    })
                    .and(peer))
                .and_then(|peer| self.check_connection(node, own, &peer));
                let (Ok(reason) | Err(reason)) = reason;
                if attributes.timeout == 0 {
                    return format!("{reason} (timeout 0 waits for ever)");
                }
                let wait = Duration::from_nanos(4096 << attributes.timeout);
                format!(
                    "{reason} (timeout {} is {wait:.1?} a try, and retry_cnt is {})",
                    attributes.timeout, attributes.retry_count
                )
            }
            (_, peer) => peer.err().unwrap_or_default(),
        }
    }

    fn culprit(&self, node: usize, qp: &QpView) -> Option<usize> {
        self.lab.injector.borrow().culprit(node, qp.facts.qpn)
    }

    fn check_link(&self, link: Link) -> Result<(), String> {
        let Link { node, port } = link;
        let trouble = match self.hcas[node].port_view(port).state() {
            PortState::Active => return Ok(()),
            _ if self.lab.cut & (1 << self.switch.port_of(link)) != 0 => {
                "a fault took the link down"
            }
            _ if !self.hcas[node].is_running() => "its adapter has stopped",
            PortState::Down => "its link is down",
            _ => "no subnet manager has activated it",
        };
        Err(format!("node{node} port {port} is not active: {trouble}"))
    }

    fn check_mtu(&self, link: Link, what: &str, bytes: u32) -> Result<(), String> {
        let Link { node, port } = link;
        let far = &self.switch.ports[usize::from(self.switch.port_of(link))];
        match far.mtu().min(self.hcas[node].port_view(port).mtu()) {
            mtu if bytes <= mtu => Ok(()),
            mtu => Err(format!(
                "{what} is {bytes} bytes, but the link of node{node} port {port} has an MTU of {mtu}"
            )),
        }
    }

    fn find_peer(&self, route: &Route, qpn: u32) -> Result<Peer, String> {
        let lid = route.destination_lid;
        let Some(link) = self.owner_of(lid) else {
            let lids = self.links().map(|Link { node, port }| {
                format!(
                    "node{node} port {port} has {}",
                    self.hcas[node].port_view(port).lid()
                )
            });
            return Err(format!(
                "no port has dlid {lid}; {}",
                Vec::from_iter(lids).join(", ")
            ));
        };
        self.check_link(link)?;
        let (node, port) = (link.node, self.hcas[link.node].port_view(link.port));
        if let Some(grh) = route.grh.filter(|grh| !port.has_gid(grh.destination)) {
            let [wanted, own] =
                [grh.destination, port.gid(0).unwrap_or_default()].map(Ipv6Addr::from);
            return Err(format!(
                "dgid is {wanted}, but the port with LID {lid} has GID {own}"
            ));
        }
        let Some(view) = self.hcas[node].view(qpn) else {
            let users = self.hcas[node]
                .qps_in_service()
                .filter(|qp| qp.1.owner == Owner::User);
            let numbers = Vec::from_iter(users.take(8).map(|qp| format!("{:#x}", qp.1.qpn)));
            let others = match numbers.is_empty() {
                true => "no program there has a QP in service".into(),
                false => format!("programs there have {}", numbers.join(", ")),
            };
            return Err(format!(
                "node{node} (LID {lid}) has no QP {qpn:#x}, so the number is wrong or the QP was destroyed; {others}"
            ));
        };
        Ok(Peer {
            link,
            name: format!("node{node} QP {qpn:#x}"),
            view,
        })
    }

    /// Whether a QP that exists takes packets that come by `route`.
    fn check_peer(&self, own: &QpView, route: &Route, peer: &Peer) -> Result<(), String> {
        let Peer { link, name, view } = peer;
        let (theirs, port) = (&view.attributes, self.hcas[link.node].port_view(link.port));
        let wanted = match own.qp_type {
            QpType::XrcInitiator => QpType::XrcTarget,
            same => same,
        };
        Err(if view.qp_type != wanted {
            format!("{name} is of type {}, not {wanted}", view.qp_type)
        } else if matches!(view.state, QpState::Reset | QpState::Init) {
            format!(
                "{name} is in {}, and takes packets only from RTR on",
                view.state
            )
        } else if view.state == QpState::Error {
            format!(
                "{name} is in ERR: {}",
                view.reason.as_deref().unwrap_or("it has failed")
            )
        } else if theirs.port != link.port {
            format!(
                "{name} is on port {}, but dlid {} is port {}",
                theirs.port, route.destination_lid, link.port
            )
        } else if !port.shares_partition(theirs.pkey_index, route.pkey) {
            format!(
                "pkey_index {} here is P_Key {:#06x}, which does not go with P_Key {:#06x} at pkey_index {} of {name}",
                own.attributes.pkey_index, route.pkey, view.route.pkey, theirs.pkey_index
            )
        } else if own.facts.service != Service::Ud
            && theirs.path.destination_lid != route.source_lid
        {
            format!(
                "{name} has dlid {}, but this end has LID {}",
                theirs.path.destination_lid, route.source_lid
            )
        } else {
            return Ok(());
        })
    }

    /// An error is a mistake in the connection; anything else is what is left to suspect.
    fn check_connection(&self, node: usize, own: &QpView, peer: &Peer) -> Result<String, String> {
        self.check_peer(own, &own.route, peer)?;
        let Peer { link, name, view } = peer;
        if view.attributes.destination_qpn != own.facts.qpn {
            let theirs = view.attributes.destination_qpn;
            return Err(format!(
                "{name} has dest_qp_num {theirs:#x}, so it does not answer to this QP"
            ));
        }
        if view.attributes.receive_psn != own.attributes.send_psn {
            return Err(format!(
                "sq_psn here was {:#x}, but {name} had rq_psn {:#x} and expects PSN {:#x}",
                own.attributes.send_psn, view.attributes.receive_psn, view.expected_psn
            ));
        }
        let port = own.attributes.port;
        for link in [Link { node, port }, *link] {
            self.check_mtu(link, "path_mtu", 128 << own.attributes.path_mtu)?;
        }
        (self.find_peer(&view.route, own.facts.qpn))
            .map_err(|reason| format!("the answers of {name} go astray: {reason}"))?;
        Ok(match self.culprit(node, own).or(self.culprit(link.node, view)) {
            Some(number) => format!("fault {number} hit the packets between this QP and {name}"),
            None => format!("{name} is ready and expects PSN {:#x}, so it was not ready or not reachable in time", view.expected_psn),
        })
    }
}
