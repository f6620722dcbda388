// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The adapter's part in faults. Each hook is one test of an `Option` while there are no rules.

use super::{qp::Qp, qp_host::QpHost, Casualty, Hca, Incident, Shared};
use crate::{
    faults::{
        body_operation, work_operation, Action, Errno, Occasion, Operation, Owner, QpFacts, Queue,
        SharedInjector, Site, StateChange,
    },
    transport::{Failure, Request, Settings},
    wire::Psn,
    Nanos,
};
use ferro_abi::{
    cause::Cause,
    command::{CreateQp, Opcode, Status, NO_OBJECT},
    completion::CompletionStatus,
    qp::QpType,
    registers::KERNEL_CONTEXT,
};

/// What the user has attached to an adapter. It outlasts a reset.
#[derive(Debug, Default)]
pub(super) struct Watch {
    node: usize,
    /// Present while a rule is in force.
    pub injector: Option<SharedInjector>,
    /// Once there, it stays, so that it hears of every QP that goes.
    registry: Option<SharedInjector>,
    /// Present while explanations are wanted.
    pub incidents: Option<Vec<Incident>>,
}

/// The QP that a packet comes from.
#[derive(Clone, Copy, Debug)]
pub struct Sender {
    pub facts: QpFacts,
    /// Where the PSNs of its requests began, or for a response those of its peer's.
    pub first_psn: Psn,
}

/// What a rule does to a command.
pub(super) enum Interference {
    Fail(Status),
    HangUntil(Nanos),
}

pub(super) fn facts_of(qpn: u32, qp_type: QpType, created: &CreateQp) -> QpFacts {
    let is_target = qp_type == QpType::XrcTarget;
    QpFacts {
        qpn,
        // The kernel makes an XRC target, but only ever for a program.
        owner: match created.context == KERNEL_CONTEXT && !is_target {
            true => Owner::Kernel,
            false => Owner::User,
        },
        service: Settings::service_of(qp_type),
        is_management: qp_type.is_management(),
        has_srq: created.srq != NO_OBJECT || is_target,
    }
}

impl Qp {
    pub(super) fn facts(&self, qpn: u32) -> QpFacts {
        facts_of(qpn, self.endpoint.settings().qp_type, &self.queues.created)
    }
}

impl Watch {
    pub fn forget(&self, qpn: u32) {
        if let Some(injector) = &self.registry {
            injector.borrow_mut().forget(self.node, qpn);
        }
    }

    fn decide(&self, occasion: &Occasion) -> Option<Action> {
        let actions = self.injector.as_ref()?.borrow_mut().decide(occasion);
        actions.first().map(|&(action, _)| action)
    }
}

impl Shared {
    pub(super) fn interference(&self, opcode: u16) -> Option<Interference> {
        let site = Site::Command(Opcode::from_raw(opcode)?);
        match self
            .watch
            .decide(&Occasion::on_node(self.watch.node, site))?
        {
            Action::FailCommand(errno) => Some(Interference::Fail(match errno {
                Errno::NoMemory => Status::Exhausted,
                Errno::Invalid => Status::Invalid,
                Errno::Busy => Status::Busy,
                Errno::BadAddress => Status::BadAddress,
                Errno::Unsupported => Status::Unsupported,
            })),
            Action::HangCommand(time) => Some(Interference::HangUntil(
                time.map_or(Nanos::MAX, |time| self.now + time),
            )),
            _ => None,
        }
    }
}

impl Hca {
    pub fn set_injector(&mut self, node: usize, injector: Option<SharedInjector>) {
        let watch = &mut self.shared.watch;
        watch.registry = watch.registry.take().or_else(|| injector.clone());
        (watch.node, watch.injector) = (node, injector);
    }

    pub fn sender(&self, qpn: u32, is_response: bool) -> Option<Sender> {
        let qp = self.qps.get(qpn)?;
        let attributes = &qp.endpoint.settings().attributes;
        let first = if is_response {
            attributes.receive_psn
        } else {
            attributes.send_psn
        };
        Some(Sender {
            facts: qp.facts(qpn),
            first_psn: Psn::new(first.into()),
        })
    }

    /// The QPs that take packets, each with its port.
    pub fn qps_in_service(&self) -> impl Iterator<Item = (u8, QpFacts)> + '_ {
        let in_service = self.qps.iter().filter(|(_, qp)| qp.endpoint.is_receiving());
        in_service.map(|(qpn, qp)| (qp.endpoint.settings().attributes.port, qp.facts(qpn)))
    }

    /// Fails a QP, or its CQ or SRQ and with that every QP that uses it.
    pub fn upset(&mut self, qpn: u32, upset: StateChange) {
        let Some(qp) = self.qps.get_mut(qpn) else {
            return;
        };
        let (created, shared) = (qp.queues.created, &mut self.shared);
        match upset {
            StateChange::FailCq(queue) => {
                let has_own = queue == Queue::Receive && created.receive_cq != NO_OBJECT;
                let number = if has_own {
                    created.receive_cq
                } else {
                    created.send_cq
                };
                let mut numbers = vec![number];
                numbers.extend(
                    shared
                        .xrc_srqs(created.xrcd)
                        .filter_map(|srq| Some(shared.srqs.get(srq)?.cq)),
                );
                for number in numbers {
                    if let Some(cq) = shared.cqs.get_mut(number) {
                        cq.fail(&mut shared.events);
                        shared.casualties.push(Casualty::UsersOf(number));
                    }
                }
            }
            StateChange::FailSrq => {
                for number in Vec::from_iter(shared.xrc_srqs(created.xrcd).chain([created.srq])) {
                    if let Some(srq) = shared.srqs.get_mut(number) {
                        srq.fail(&mut shared.events);
                    }
                }
                for (user, qp) in self.qps.iter() {
                    if created.srq != NO_OBJECT && qp.queues.created.srq == created.srq {
                        shared.doom(user);
                    }
                }
            }
            _ => {
                qp.queues.reason = Some("a fault failed it".into());
                shared.doom(qpn);
            }
        }
        self.bury_casualties();
    }
}

impl Shared {
    fn xrc_srqs(&self, xrcd: u32) -> impl Iterator<Item = u32> + '_ {
        let members =
            (self.srqs.iter()).filter(move |(_, srq)| xrcd != NO_OBJECT && srq.xrcd == xrcd);
        members.map(|(number, _)| number)
    }
}

impl QpHost<'_> {
    #[inline]
    pub(super) fn has_rules(&self) -> bool {
        self.shared.watch.injector.is_some()
    }

    pub(super) fn facts(&self) -> QpFacts {
        facts_of(self.qpn, self.rules.qp_type, &self.queues.created)
    }

    #[cold]
    pub(super) fn offer(&self, site: Site, operation: Option<Operation>) -> Option<Action> {
        let incoming = self
            .incoming
            .map(|(packet, _)| body_operation(packet.header.body));
        self.shared.watch.decide(&Occasion {
            port: Some(self.port),
            qp: Some(self.facts()),
            operation: operation.or(incoming),
            ..Occasion::on_node(self.shared.watch.node, site)
        })
    }

    #[cold]
    pub(super) fn spoil_send(&self, request: &mut Request) {
        let action = self.offer(
            Site::Work(Queue::Send),
            Some(work_operation(request.opcode)),
        );
        if let Some(Action::Complete(status)) = action {
            request.defect = CompletionStatus::from_raw(status)
                .map(|status| Failure::new(status, Cause::Injected));
        }
    }

    /// Takes a receive request, unless a rule hides them all or spoils this one.
    #[cold]
    pub(super) fn hold_under_rules(&mut self) -> Result<(), Cause> {
        if self.offer(Site::Arrival, None).is_some() {
            return Ok(());
        }
        self.queues.held = self.take_receive()?;
        let action =
            (self.queues.held.as_ref()).and_then(|_| self.offer(Site::Work(Queue::Receive), None));
        if let Some(Action::Complete(status)) = action {
            self.queues.forced_status = CompletionStatus::from_raw(status);
            return Err(Cause::Injected);
        }
        Ok(())
    }
}
