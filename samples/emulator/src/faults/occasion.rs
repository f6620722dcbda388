// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The moments at which a rule may fire.

use super::{values, Action, Class, Fault, Operation, Owner, Queue, StateChange};
use crate::wire::{mad::class, Atomic, Body, Service, Syndrome};
use ferro_abi::{command::Opcode, work::SendOpcode};
use std::fmt;

/// What selectors ask of a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpFacts {
    pub qpn: u32,
    pub owner: Owner,
    pub service: Service,
    pub is_management: bool,
    pub has_srq: bool,
}

/// A packet's place among its QP's requests or responses. Timing does not change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// Its PSN, counted from the QP's first.
    pub ordinal: u64,
    /// How often it was sent before.
    pub repeats: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    Packet {
        place: Place,
        is_response: bool,
        has_payload: bool,
        /// Of a management datagram.
        class: Option<u8>,
    },
    /// A work request is about to be carried out.
    Work(Queue),
    /// A message needs a receive request.
    Arrival,
    RelaxedWrite,
    Command(Opcode),
    /// A timed rule's time has come.
    Clock,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Occasion {
    pub site: Site,
    /// `None` for the switch.
    pub node: Option<usize>,
    pub port: Option<u8>,
    pub qp: Option<QpFacts>,
    pub operation: Option<Operation>,
}

impl Occasion {
    pub fn on_node(node: usize, site: Site) -> Self {
        Self {
            site,
            node: Some(node),
            port: None,
            qp: None,
            operation: None,
        }
    }

    /// Whether a rule's kind and selectors take this.
    pub(super) fn suits(&self, rule: &Fault) -> bool {
        fn allows<T: PartialEq>(wanted: Option<T>, found: Option<T>) -> bool {
            wanted.is_none() || wanted == found
        }
        let wanted = &rule.selector;
        self.is_site_of(rule)
            && allows(wanted.node, self.node)
            && allows(wanted.port, self.port)
            && allows(wanted.qpn, self.qp.map(|qp| qp.qpn))
            && allows(wanted.owner, self.qp.map(|qp| qp.owner))
            && allows(wanted.transport, self.qp.map(|qp| transport(qp.service)))
            && allows(wanted.operation, self.operation)
            && match (wanted.class, self.site) {
                (
                    Some(wanted),
                    Site::Packet {
                        class: Some(found), ..
                    },
                ) => match wanted {
                    Class::Any => true,
                    Class::Smp => matches!(found, class::LID_ROUTED | class::DIRECTED),
                    Class::Number(number) => number == found,
                },
                (Some(_), _) | (None, Site::Packet { class: Some(_), .. }) => false,
                (None, _) => self.qp.is_none_or(|qp| !qp.is_management),
            }
    }

    fn is_site_of(&self, rule: &Fault) -> bool {
        let wanted = &rule.selector;
        if rule.action == Action::State(StateChange::FailSrq)
            && !self.qp.is_some_and(|qp| qp.has_srq)
        {
            return false;
        }
        match (rule.action, self.site) {
            (
                Action::Packet(super::PacketAction::CorruptSilently),
                Site::Packet {
                    has_payload: false, ..
                },
            ) => false,
            // How many acknowledgements there are depends on timing, so a count leaves them out.
            (
                _,
                Site::Packet {
                    is_response: true, ..
                },
            ) if rule.schedule.counts_events() && wanted.operation.is_none() => false,
            (Action::Packet(_), Site::Packet { .. }) => true,
            (Action::State(upset), Site::Packet { .. }) => {
                self.node.is_some() && (upset.targets_qp() || !rule.is_timed())
            }
            (Action::State(StateChange::Fatal), Site::Clock) => {
                self.qp.is_none() && self.port == wanted.port
            }
            (Action::State(upset), Site::Clock) => {
                self.port.is_some() && self.qp.is_some() == upset.targets_qp()
            }
            (Action::Complete(_), Site::Work(queue)) => {
                wanted.queue.unwrap_or(Queue::Send) == queue
            }
            (Action::FailCommand(_) | Action::HangCommand(_), Site::Command(opcode)) => {
                // The driver's health check sends this one by the clock.
                wanted
                    .command
                    .map_or(opcode != Opcode::QueryDevice, |command| {
                        command == command_name(opcode)
                    })
            }
            (Action::Rnr, Site::Arrival) | (Action::Relax(_), Site::RelaxedWrite) => true,
            _ => false,
        }
    }
}

impl fmt::Display for Occasion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.node {
            Some(node) => write!(f, "node{node}")?,
            None => f.write_str("the switch")?,
        }
        match (self.qp.filter(|qp| !qp.is_management), self.port) {
            (Some(qp), _) => write!(f, " QP {:#x}", qp.qpn)?,
            (None, Some(port)) => write!(f, " port {port}")?,
            (None, None) => {}
        }
        let operation = self.operation.map_or("", values::operation_name);
        match self.site {
            Site::Packet {
                class: Some(class), ..
            } => write!(f, ", a MAD of class {class:#04x}"),
            Site::Packet { place, .. } => {
                write!(f, ", {operation} packet {}", place.ordinal + 1)?;
                match place.repeats {
                    0 => Ok(()),
                    repeats => write!(f, ", repeat {repeats}"),
                }
            }
            Site::Work(Queue::Send) => write!(f, ", {operation} request"),
            Site::Work(_) => f.write_str(", receive request"),
            Site::Arrival | Site::RelaxedWrite => write!(f, ", incoming {operation}"),
            Site::Command(opcode) => write!(f, ", {}", command_name(opcode)),
            Site::Clock => Ok(()),
        }
    }
}
pub fn body_operation(body: Body) -> Operation {
    match body {
        Body::Send(_) | Body::Datagram { .. } => Operation::Send,
        Body::Write(..) => Operation::Write,
        Body::Read(_) => Operation::Read,
        Body::Atomic(_, Atomic::CompareSwap { .. }) => Operation::CompareSwap,
        Body::Atomic(_, Atomic::FetchAdd(_)) => Operation::FetchAdd,
        Body::Atomic(_, Atomic::Write(_)) => Operation::AtomicWrite,
        Body::Flush { .. } => Operation::Flush,
        Body::ReadResponse => Operation::ReadResponse,
        Body::AtomicResponse(_) => Operation::AtomicResponse,
        Body::Acknowledge(Syndrome::Ack) => Operation::Ack,
        Body::Acknowledge(Syndrome::Nak(_)) => Operation::Nak,
        Body::Acknowledge(Syndrome::NotReady(_)) => Operation::RnrNak,
    }
}

pub fn work_operation(opcode: SendOpcode) -> Operation {
    use SendOpcode::*;
    match opcode {
        Send | SendWithImmediate | SendWithInvalidate => Operation::Send,
        Write | WriteWithImmediate => Operation::Write,
        Read => Operation::Read,
        CompareSwap => Operation::CompareSwap,
        FetchAdd => Operation::FetchAdd,
        AtomicWrite => Operation::AtomicWrite,
        Flush => Operation::Flush,
        BindWindow => Operation::Bind,
        LocalInvalidate => Operation::Invalidate,
        FastRegister => Operation::Register,
    }
}

/// `CreateQp` is `create-qp`.
pub fn command_name(opcode: Opcode) -> &'static str {
    let index = Opcode::ALL.iter().position(|&other| other == opcode);
    index
        .and_then(|index| values::COMMANDS.split(' ').nth(index))
        .unwrap_or_default()
}

fn transport(service: Service) -> super::Transport {
    match service {
        Service::Rc => super::Transport::Rc,
        Service::Uc => super::Transport::Uc,
        Service::Ud => super::Transport::Ud,
        Service::Xrc => super::Transport::Xrc,
    }
}
