// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The moments at which a rule may fire.

use super::{words, Action, Class, Operation, Owner, Rule, Upset};
use crate::wire::{mad::class, Service};
use ferro_abi::{command::Opcode, completion::Queue};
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
    pub(super) fn suits(&self, rule: &Rule) -> bool {
        fn allows<T: PartialEq>(wanted: Option<T>, found: Option<T>) -> bool {
            wanted.is_none() || wanted == found
        }
        let wanted = &rule.selector;
        self.is_site_of(rule)
            && allows(wanted.node, self.node)
            && allows(wanted.port, self.port)
            && allows(wanted.qpn, self.qp.map(|qp| qp.qpn))
            && allows(wanted.owner, self.qp.map(|qp| qp.owner))
            && allows(wanted.service, self.qp.map(|qp| qp.service))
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

    fn is_site_of(&self, rule: &Rule) -> bool {
        let wanted = &rule.selector;
        if rule.action == Action::Upset(Upset::FailSrq) && !self.qp.is_some_and(|qp| qp.has_srq) {
            return false;
        }
        match (rule.action, self.site) {
            (
                Action::Packet(super::Fate::CorruptSilently),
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
            ) if rule.schedule.counts() && wanted.operation.is_none() => false,
            (Action::Packet(_), Site::Packet { .. }) => true,
            (Action::Upset(upset), Site::Packet { .. }) => {
                self.node.is_some() && (upset.is_of_a_qp() || !rule.is_timed())
            }
            (Action::Upset(Upset::Fatal), Site::Clock) => {
                self.qp.is_none() && self.port == wanted.port
            }
            (Action::Upset(upset), Site::Clock) => {
                self.port.is_some() && self.qp.is_some() == upset.is_of_a_qp()
            }
            (Action::Complete(_), Site::Work(queue)) => {
                wanted.queue.unwrap_or(Queue::Send) == queue
            }
            (Action::FailCommand(_) | Action::HangCommand(_), Site::Command(opcode)) => {
                // The driver's health check sends this one by the clock.
                wanted
                    .command
                    .map_or(opcode != Opcode::QueryDevice, |command| command == opcode)
            }
            (Action::NotReady, Site::Arrival) | (Action::Relax(_), Site::RelaxedWrite) => true,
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
        let operation = self.operation.map_or("", words::operation_name);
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
            Site::Command(opcode) => write!(f, ", {}", words::command_name(opcode)),
            Site::Clock => Ok(()),
        }
    }
}
