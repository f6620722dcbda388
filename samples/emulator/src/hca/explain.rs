// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Putting an adapter's failures into words. The fabric adds what the other end has to do with it.

use super::{qp_host::QpHost, work::SgeList, Hca};
use crate::{
    faults::{body_operation, values, work_operation, Operation, Owner, QpFacts},
    management::ManagedPort,
    transport::{Failure, Request, Settings},
    wire::{Body, Header, Notice, Packet, Route, GRH_BYTES},
};
use ferro_abi::{
    cause::Cause,
    completion::CompletionStatus,
    qp::{QpAttributes, QpState, QpType},
    range::OutOfRange,
    work::{Bind, Datagram, Remote, SendOpcode},
};
use zerocopy::transmute;

/// Something that went wrong on a QP.
#[derive(Debug)]
pub struct Incident {
    pub qpn: u32,
    pub text: String,
    pub question: Question,
}

/// What an incident leaves to be found out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Question {
    None,
    /// Nothing, but no completion tells of it, and it may happen very often.
    Lost,
    Silence,
    NotReady,
    Refusal,
}

/// A QP, as an explanation sees it.
pub struct QpView {
    pub facts: QpFacts,
    pub qp_type: QpType,
    pub state: QpState,
    /// As software set them: the PSNs are the first ones.
    pub attributes: QpAttributes,
    pub expected_psn: u32,
    pub route: Route,
    pub reason: Option<Box<str>>,
}

impl Hca {
    pub fn explain(&mut self) {
        self.shared.watch.incidents = Some(Vec::new());
    }

    pub fn take_incidents(&mut self) -> Vec<Incident> {
        (self.shared.watch.incidents.as_mut())
            .map(std::mem::take)
            .unwrap_or_default()
    }

    /// One of the ports that the adapter was made with.
    pub fn port_view(&self, port: u8) -> &ManagedPort {
        &self.shared.ports[usize::from(port) - 1].managed
    }

    pub fn view(&self, qpn: u32) -> Option<QpView> {
        let qp = self.qps.get(qpn)?;
        let Settings {
            qp_type,
            mut attributes,
            ..
        } = *qp.endpoint.settings();
        // A QP in RESET has no port yet.
        attributes.port = attributes.port.max(1);
        Some(QpView {
            facts: qp.facts(qpn),
            qp_type,
            state: qp.endpoint.state(),
            attributes,
            expected_psn: qp.endpoint.query().receive_psn,
            route: (self.shared.port(attributes.port)?)
                .route(&attributes.path, attributes.pkey_index),
            reason: qp.queues.reason.clone(),
        })
    }

    /// Tells of a packet that is too long for its own port.
    #[cold]
    pub(super) fn explain_discard(&mut self, qpn: u32, port: u8, packet: &Packet) {
        let (bytes, mtu) = (packet.header.packet_bytes(), self.port_view(port).mtu());
        if let Some(incidents) = self.shared.watch.incidents.as_mut().filter(|_| bytes > mtu) {
            incidents.push(Incident {
                qpn,
                text: format!(
                    "a packet of {bytes} bytes is lost: port {port} has active_mtu {mtu}"
                ),
                question: Question::Lost,
            });
        }
    }

    /// Tells of a CQ that has failed, on each QP that it takes down.
    pub(super) fn explain_cq_failure(&mut self, number: u32) {
        let cq = self.shared.cqs.get(number);
        let (Some(cq), Some(_)) = (cq, &self.shared.watch.incidents) else {
            return;
        };
        let reason = format!("its CQ {}", cq.describe_failure());
        let users = (self.qps.iter()).filter(|(_, qp)| qp.queues.completes_to(number));
        for qpn in Vec::from_iter(users.map(|user| user.0)) {
            if let Some((_, mut host)) = self.open(qpn) {
                host.tell(format!("CQ_ERR: {reason}"), Question::None);
                host.queues.reason = Some(reason.as_str().into());
            }
        }
    }
}

impl QpHost<'_> {
    fn is_explaining(&self) -> bool {
        self.shared.watch.incidents.is_some()
    }

    fn tell(&mut self, text: String, question: Question) {
        let qpn = self.qpn;
        if let Some(incidents) = &mut self.shared.watch.incidents {
            incidents.push(Incident {
                qpn,
                text,
                question,
            });
        }
    }

    #[cold]
    pub(super) fn explain_send(&mut self, request: &Request, failure: Failure) {
        if !self.is_explaining() {
            return;
        }
        let what = describe(request);
        let Some(cause) = failure.cause else {
            return self.explain_flush(&what);
        };
        let mut text = headline(&what, failure.status, cause);
        (self.queues.reason).get_or_insert_with(|| format!("its {text}").into());
        let question = match cause {
            Cause::NoResponse | Cause::PsnSequence => Question::Silence,
            Cause::NoReceive => Question::NotReady,
            Cause::Refused => Question::Refusal,
            _ => {
                let denial = self.shared.keys.describe_denial(cause);
                let denial = denial.filter(|_| failure.status == CompletionStatus::LocalProtection);
                let denial = denial.or_else(|| self.bad_operand(request, cause));
                text = format!("{text}: {}", denial.as_deref().unwrap_or(plainly(cause)));
                Question::None
            }
        };
        self.tell(text, question);
    }

    fn bad_operand(&self, request: &Request, cause: Cause) -> Option<String> {
        let operands = request.entry.operands;
        Some(match request.opcode {
            _ if cause != Cause::BadOperand => return None,
            SendOpcode::Flush => {
                let remote: Remote = transmute!(operands);
                OutOfRange::check("level", remote.flush_level, 0..2)?.to_string()
            }
            SendOpcode::BindWindow => {
                let Bind { bytes, access, .. } = transmute!(operands);
                format!(
                    "length is {bytes} and mw_access_flags is {access}, but a window of type 2 \
                     needs a length, and one of type 1 cannot be ZERO_BASED"
                )
            }
            SendOpcode::FastRegister => return None,
            _ => {
                let Datagram { path, .. } = transmute!(operands);
                format!("in its AH, {}", path.out_of_range(self.rules.tables)?)
            }
        })
    }

    /// The cause, if it has one, has just been through [`Self::explain_refusal`].
    #[cold]
    pub(super) fn explain_receive(&mut self, id: u64, failure: Failure) {
        if !self.is_explaining() {
            return;
        }
        let what = format!("receive, wr_id {id:#x},");
        let Some(cause) = failure.cause else {
            return self.explain_flush(&what);
        };
        let reason = self.queues.reason.as_deref().unwrap_or(plainly(cause));
        let text = format!("{}: {reason}", headline(&what, failure.status, cause));
        self.tell(text, Question::None);
    }

    /// The first flush stands for the rest. The kernel drains its QPs as a matter of course.
    fn explain_flush(&mut self, what: &str) {
        if !std::mem::replace(&mut self.queues.told_flush, true)
            && self.facts().owner == Owner::User
        {
            let reason = self
                .queues
                .reason
                .as_deref()
                .unwrap_or("its ring or its SRQ failed");
            let text = format!(
                "{what} and all after it end with WR_FLUSH_ERR, since the QP has stopped: {reason}"
            );
            self.tell(text, Question::None);
        }
    }

    /// Notes why the responder does not take the incoming packet.
    #[cold]
    pub(super) fn explain_refusal(&mut self, settings: &Settings, cause: Cause) {
        let (true, Some((packet, _))) = (self.is_explaining(), self.incoming) else {
            return;
        };
        let header = &packet.header;
        let reason = (self.shared.keys.describe_denial(cause))
            .or_else(|| self.particulars(settings, header, cause))
            .unwrap_or_else(|| plainly(cause).into());
        if !settings.service.is_reliable() && self.facts().owner == Owner::User {
            let from = packet.route.source_lid;
            self.tell(
                format!(
                    "a {} message from LID {from} is lost: {reason}",
                    settings.qp_type
                ),
                Question::Lost,
            );
        }
        self.queues.reason = Some(reason.into());
    }

    fn particulars(&self, settings: &Settings, header: &Header, cause: Cause) -> Option<String> {
        let attributes = &settings.attributes;
        Some(match (cause, header.body) {
            (Cause::ReceiveTooShort, body) => {
                let room = self.queues.held.as_ref()?.request.sges?.bytes().ok()?;
                let size = match body {
                    Body::Datagram { .. } => format!("{} and {GRH_BYTES} for a GRH", header.bytes),
                    _ if header.first && header.last => header.bytes.to_string(),
                    _ => "more".into(),
                };
                format!("the receive has room for {room} bytes, and the message needs {size}")
            }
            (Cause::OperationDisabled, body) => {
                let right = match body_operation(body) {
                    Operation::Read => "READ",
                    Operation::CompareSwap | Operation::FetchAdd => "ATOMIC",
                    _ => "WRITE",
                };
                format!("qp_access_flags is {}, and this needs IBV_ACCESS_REMOTE_{right}", attributes.access)
            }
            (Cause::PacketLength, _) => format!(
                "path_mtu is {} bytes, which does not fit a packet of {}: both ends need the same",
                128 << attributes.path_mtu,
                header.packet_bytes()
            ),
            (Cause::TooManyReads, _) => format!(
                "max_dest_rd_atomic is {}, but the requester has max_rd_atomic {} and did not wait: \
                 the first must be at least the second, and 1",
                attributes.max_reads_in, header.read_depth.limit
            ),
            (Cause::UnknownSrq, _) => format!("the XRC domain has no SRQ {:#x}", header.srq),
            (Cause::Misaligned, Body::Atomic(target, _)) => {
                format!("an atomic's address must be a multiple of 8, and {:#x} is not", target.address)
            }
            (_, Body::Send(Notice::Invalidate(key))) if cause != Cause::Injected => {
                format!("rkey {key:#x} is to be invalidated, but {}", plainly(cause))
            }
            _ => return None,
        })
    }
}

pub(super) fn describe(request: &Request) -> String {
    let name = values::operation_name(work_operation(request.opcode));
    format!(
        "{name} of {} bytes, wr_id {:#x},",
        request.bytes, request.entry.id
    )
}

fn headline(what: &str, status: CompletionStatus, cause: Cause) -> String {
    format!(
        "{what} failed with {} (vendor_err {:#x})",
        values::status_name(status as u8),
        cause as u32
    )
}

fn plainly(cause: Cause) -> &'static str {
    match cause {
        Cause::UnknownKey => "no region or window has the key",
        Cause::FreeKey => "the key is not registered or bound at present",
        Cause::WrongPd => "the key belongs to another PD than the QP",
        Cause::MissingRight => "the region lacks a right; a bind needs IBV_ACCESS_MW_BIND, and IBV_ACCESS_LOCAL_WRITE to let peers write",
        Cause::OutOfBounds => "the range is not all inside the region",
        Cause::WrongQp => "the window was bound through another QP",
        Cause::WrongKeyKind => "this kind of region or window does not have the operation",
        Cause::KeyInUse => "the key must be invalidated before it is bound or registered again",
        Cause::BusError => "the memory is not mapped for the device",
        Cause::Misaligned => "an atomic's word is not aligned to 8 bytes",
        Cause::BadOpcode => "this type of QP does not have the opcode",
        Cause::BadFlags => "a send flag is unknown, or does not go with the opcode",
        Cause::BadCount => "the SGEs or inline bytes exceed the QP's capacity",
        Cause::BadLength => "the length is wrong: an atomic takes 8 bytes, a datagram up to 4096, and a message up to 2 GiB",
        Cause::BadOperand => "the page list does not cover the length, or exceeds the region's max_pages",
        Cause::BadRing => "the queue's ring is damaged, or its SRQ has failed",
        Cause::CqFailed => "the CQ has failed",
        Cause::ReceiveTooShort => "the message is longer than the receive",
        Cause::OpcodeSequence => "the packet does not continue the message under way",
        Cause::PacketLength => "the ends disagree about path_mtu",
        Cause::OperationDisabled => "qp_access_flags does not allow the operation",
        Cause::TooManyReads => "more reads and atomics came than max_dest_rd_atomic allows",
        Cause::UnknownSrq => "the SRQ does not exist",
        Cause::NoResponse => "nothing answered",
        Cause::PsnSequence => "the ends disagree about the next PSN",
        Cause::NoReceive => "no receive was posted",
        Cause::Refused => "the peer refused it",
        Cause::UnexpectedResponse => "the response does not fit the request; both ends need the same path_mtu",
        Cause::Injected => "a fault chose this outcome",
    }
}
