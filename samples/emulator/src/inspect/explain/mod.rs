// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Explanations: why a completion failed, a message was lost, or a QP makes no progress.
//!
//! A QP's own side of a failure is put into words when it happens, by `local` and `keys`. What the
//! other end has to do with it is added by `peer` at the next poll, when the whole subnet is in view.

mod cm;
mod keys;
mod local;
mod paging;
mod peer;
mod roce;
mod stall;

use super::{
    faults::Injector,
    losses,
    qp_info::{owner_of, QpId},
};
use crate::{
    fabric::{LostPacket, Source, Subnet},
    hca::{service_of, CompletionError, Endpoint, Payload, Resources},
    hooks::{QpEvent, QpView},
};
use ferro_abi::{cause::Cause, qp::QpState};
use ferro_control::fault::Owner;
use ferro_ib::{
    wire::{ethernet::ip_address, mad::GSI_QPN, Packet},
    Nanos,
};
use peer::{Diagnosis, Symptom};
use stall::{Stall, STALL};
use std::collections::{BTreeSet, HashMap, HashSet};

/// How many stalled QPs of one node get a line each.
const MAX_LISTED: usize = 8;
/// How many different lines [`Explainer::log_once`] remembers.
const MAX_REMEMBERED: usize = 1024;

#[derive(Default)]
pub(super) struct Explainer {
    pub is_enabled: bool,
    pub log: Vec<String>,
    /// The number by which users know the first node.
    pub first_node: usize,
    records: HashMap<QpId, QpRecord>,
    /// Explanations that wait for the next poll.
    pending: Vec<Explanation>,
    /// When to check which QP for a stall.
    stall_checks: BTreeSet<(Nanos, QpId)>,
    logged: HashSet<String>,
    connections: cm::ConnectionRequests,
}

/// What is known about a QP since software last modified it.
#[derive(Default)]
struct QpRecord {
    /// Why the QP has stopped, or last rejected a packet.
    reason: Option<String>,
    /// When the fabric last discarded one of its packets, and where and why.
    last_loss: Option<(Nanos, String)>,
    is_flush_explained: bool,
    is_stall_explained: bool,
    /// Whether its last unreliable message was known to be lost when it was sent.
    is_loss_explained: bool,
    has_stall_check: bool,
}

struct Explanation {
    qp: QpId,
    text: String,
    /// What remains to be looked up at the peer.
    symptom: Option<Symptom>,
}

impl Explainer {
    #[inline]
    pub fn observe(&mut self, qp: QpView<'_>, event: QpEvent<'_>) {
        let id = (qp.node, qp.qpn);
        match event {
            QpEvent::Modify {
                from: QpState::Error,
                to: QpState::Error,
            } => {}
            QpEvent::Modify {
                to: QpState::Error, ..
            } => {
                self.set_reason(id, "software moved it to ERR".into());
                // That is how every connection ends, so its flushes need no explanation.
                self.record(id).is_flush_explained = true;
            }
            QpEvent::Modify { .. } | QpEvent::Destroy => _ = self.records.remove(&id),
            _ if self.is_enabled => self.explain(qp, event),
            _ => {}
        }
    }

    pub fn set_reason(&mut self, qp: QpId, reason: String) {
        self.record(qp).reason = Some(reason);
    }

    pub fn forget_node(&mut self, node: usize) {
        self.records.retain(|qp, _| qp.0 != node);
    }

    /// Looks for losses that no completion will report.
    pub fn packet_sent(
        &mut self,
        subnet: &Subnet,
        injector: &Injector,
        qp: QpId,
        packet: &Packet,
        payload: Payload<'_>,
    ) {
        let line = match packet.header.destination_qpn {
            GSI_QPN => self.connections.observe(subnet, qp.0, packet, payload),
            _ => self.diagnosis(subnet, injector).unreliable_loss(qp, packet),
        };
        if packet.header.first && !packet.header.service.is_reliable() {
            self.record(qp).is_loss_explained = line.is_some();
        }
        line.into_iter().for_each(|line| self.log_once(line));
    }

    /// Remembers a loss in case the QP fails for it. One that will not be repeated is logged now.
    pub fn packet_lost(&mut self, subnet: &Subnet, lost: &LostPacket<'_>, fault: usize) {
        let (Source::Hca(from), Some(qpn)) = (lost.from, lost.qpn) else {
            return;
        };
        let (id, packet) = ((from.node, qpn), lost.packet);
        let Some(qp) = subnet.hcas[from.node].qps.get(qpn) else {
            return;
        };
        let place = losses::place_and_cause(subnet, lost, fault);
        if packet.header.service.is_reliable() {
            self.record(id).last_loss = Some((subnet.now(), place));
        } else if owner_of(&qp.context) == Owner::User
            && !packet.route.is_multicast()
            && !self.record(id).is_loss_explained
        {
            let (name, qp_type) = (name(self.first_node, id), qp.context.qp_type);
            self.log_once(format!("{name}: a {qp_type} message is lost {place}"));
        }
    }

    /// Completes the pending explanations, and returns when the next stall check is due.
    pub fn poll(&mut self, subnet: &Subnet, injector: &Injector) -> Option<Nanos> {
        let now = subnet.now();
        while let Some(&check @ (_, id)) = self.stall_checks.first().filter(|check| check.0 <= now)
        {
            self.stall_checks.remove(&check);
            if let Some((qp, record)) = subnet.hcas[id.0]
                .qps
                .get(id.1)
                .zip(self.records.get_mut(&id))
            {
                record.has_stall_check = false;
                self.check_stall(id, &qp.endpoint, &subnet.hcas[id.0].resources);
            }
        }
        for explanation in std::mem::take(&mut self.pending) {
            let line = self.diagnosis(subnet, injector).line(&explanation);
            self.log.push(line);
        }
        self.stall_checks.first().map(|check| check.0)
    }

    /// A line for each QP that is stalled, and for each program's QP in the error state.
    pub fn stalled_qps(&self, subnet: &Subnet, injector: &Injector) -> Vec<String> {
        let (diagnosis, mut lines) = (self.diagnosis(subnet, injector), Vec::new());
        for (node, hca) in subnet.hcas.iter().enumerate() {
            let mut stalled = hca.qps.iter().filter_map(|(qpn, qp)| {
                if qp.state() != QpState::Error {
                    let stall = Stall::of(qpn, qp.endpoint.wait(), &hca.resources)?;
                    return stall.explanation((node, qpn), subnet.now());
                }
                let reason = diagnosis
                    .reason((node, qpn))
                    .unwrap_or("--explain says why");
                let text = format!("it is in ERR: {reason}");
                (owner_of(&qp.context) == Owner::User).then_some(Explanation {
                    qp: (node, qpn),
                    text,
                    symptom: None,
                })
            });
            lines.extend(
                stalled
                    .by_ref()
                    .take(MAX_LISTED)
                    .map(|stalled| diagnosis.line(&stalled)),
            );
            match stalled.count() {
                0 => {}
                more => lines.push(format!(
                    "node{} has {more} more such QPs",
                    self.first_node + node
                )),
            }
        }
        lines
    }

    fn explain(&mut self, qp: QpView<'_>, event: QpEvent<'_>) {
        let id = (qp.node, qp.qpn);
        match event {
            QpEvent::TurnEnded(endpoint) => self.check_stall(id, endpoint, qp.resources),
            QpEvent::PageMissing { key, address } => self.explain_missing_page(qp, key, address),
            QpEvent::SendFailed(request, CompletionError { status, cause }) => {
                let what = local::describe_send(request);
                let Some(cause) = cause else {
                    return self.explain_flush(qp, &what);
                };
                let mut text = local::headline(&what, status, cause);
                self.record(id)
                    .reason
                    .get_or_insert_with(|| format!("its {text}"));
                let symptom = Symptom::of(cause);
                if symptom.is_none() {
                    text = format!("{text}: {}", local::send_error(qp, request, status, cause));
                }
                self.pending.push(Explanation {
                    qp: id,
                    text,
                    symptom,
                });
            }
            QpEvent::ReceiveFailed { wr_id, error } => {
                let what = format!("receive, wr_id {wr_id:#x},");
                let Some(cause) = error.cause else {
                    return self.explain_flush(qp, &what);
                };
                // The rejection of the packet has just recorded the reason.
                let reason = self
                    .record(id)
                    .reason
                    .as_deref()
                    .unwrap_or(local::meaning(cause));
                let text = format!("{}: {reason}", local::headline(&what, error.status, cause));
                self.add(id, text);
            }
            QpEvent::RequestRejected(cause) => self.explain_rejection(qp, cause),
            QpEvent::PacketDiscarded(packet) => {
                let (port, bytes) = (qp.port, packet.header.packet_bytes());
                let mtu = qp.resources.port(port).map(|port| port.managed.mtu());
                let (name, hint) = (
                    name(self.first_node, id),
                    mtu_hint(packet.route.ethernet.is_some()),
                );
                if let Err(reason) = roce::check_source(&packet.route) {
                    self.log_once(format!("{name}: a packet is lost: {reason}"));
                } else if let Some(mtu) = mtu.filter(|&mtu| bytes > mtu) {
                    self.log_once(format!("{name}: a packet of {bytes} bytes is lost: port {port} has active_mtu {mtu}{hint}"));
                }
            }
            QpEvent::CqFailed { overrun } => {
                let reason = match overrun {
                    Some(depth) => {
                        format!("its CQ overran: all {depth} entries were waiting to be polled")
                    }
                    None => "its CQ was failed by a fault".into(),
                };
                self.add(id, format!("CQ_ERR: {reason}"));
                self.set_reason(id, reason);
            }
            QpEvent::Modify { .. } | QpEvent::Destroy => {}
        }
    }

    /// Only the first flush is explained, and not for the kernel, which drains its QPs routinely.
    fn explain_flush(&mut self, qp: QpView<'_>, what: &str) {
        let record = self.record((qp.node, qp.qpn));
        if !std::mem::replace(&mut record.is_flush_explained, true)
            && owner_of(qp.context) == Owner::User
        {
            let reason = record
                .reason
                .as_deref()
                .unwrap_or("its ring or its SRQ failed");
            let text = format!(
                "{what} and all after it end with WR_FLUSH_ERR, since the QP has stopped: {reason}"
            );
            self.add((qp.node, qp.qpn), text);
        }
    }

    fn explain_rejection(&mut self, qp: QpView<'_>, cause: Cause) {
        let Some(packet) = qp.incoming else { return };
        let (id, qp_type) = ((qp.node, qp.qpn), qp.context.qp_type);
        let reason = local::rejection(qp, &packet.header, cause);
        if !service_of(qp_type).is_reliable() && owner_of(qp.context) == Owner::User {
            let name = name(self.first_node, id);
            let source = match packet.route.ethernet.and(packet.route.grh) {
                Some(grh) => ip_address(grh.source).to_string(),
                None => format!("LID {}", packet.route.source_lid),
            };
            self.log_once(format!(
                "{name}: a {qp_type} message from {source} is lost: {reason}"
            ));
        }
        self.set_reason(id, reason);
    }

    /// Only a QP that cannot ask for a packet again loses it to a missing page.
    fn explain_missing_page(&mut self, qp: QpView<'_>, key: u32, address: u64) {
        let qp_type = qp.context.qp_type;
        if qp.incoming.is_some() && !service_of(qp_type).is_reliable() {
            let name = name(self.first_node, (qp.node, qp.qpn));
            self.log_once(format!(
                "{name}: a {qp_type} message is lost: {address:#x} in the ODP region with key \
                 {key:#x} is not paged in; prefetch such buffers with ibv_advise_mr"
            ));
        }
    }

    /// Explains, once, a wait that no retry count will end.
    fn check_stall(&mut self, id: QpId, endpoint: &Endpoint, resources: &Resources) {
        let wait = endpoint.wait().filter(|wait| wait.is_endless);
        let Some(stall) = Stall::of(id.1, wait, resources) else {
            return;
        };
        let record = self.records.entry(id).or_default();
        if record.is_stall_explained {
            return;
        }
        if let Some(explanation) = stall.explanation(id, resources.now) {
            record.is_stall_explained = true;
            self.pending.push(explanation);
        } else if !std::mem::replace(&mut record.has_stall_check, true) {
            self.stall_checks.insert((stall.since() + STALL, id));
        }
    }

    fn record(&mut self, qp: QpId) -> &mut QpRecord {
        self.records.entry(qp).or_default()
    }

    fn add(&mut self, qp: QpId, text: String) {
        self.pending.push(Explanation {
            qp,
            text,
            symptom: None,
        });
    }

    /// For losses, which can repeat with every message.
    fn log_once(&mut self, line: String) {
        if self.logged.len() == MAX_REMEMBERED {
            self.logged.clear();
        }
        if self.logged.insert(line.clone()) {
            self.log.push(line);
        }
    }

    fn diagnosis<'a>(&'a self, subnet: &'a Subnet, injector: &'a Injector) -> Diagnosis<'a> {
        Diagnosis {
            subnet,
            injector,
            records: &self.records,
        }
    }
}

fn name(first_node: usize, (node, qpn): QpId) -> String {
    format!("node{} QP {qpn:#x}", first_node + node)
}

fn mtu_hint(is_roce: bool) -> &'static str {
    match is_roce {
        true => ", which follows the MTU of its network interface",
        false => "",
    }
}
