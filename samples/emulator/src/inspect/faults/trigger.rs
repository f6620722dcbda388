// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The events on which a fault may fire, and which faults match them.

use super::sequence::Position;
use crate::inspect::qp_info::QpInfo;
use ferro_abi::command::Opcode;
use ferro_control::fault::{values, Action, Class, Fault, Operation, Queue, StateChange};
use ferro_control::Shape;
use ferro_ib::wire::mad::class;
use std::fmt;

/// Whose events are counted together: a node and a QP number. An agent has no QP, and the switch
/// no node either.
pub(super) type Origin = (Option<usize>, Option<u32>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TriggerKind {
    Packet {
        position: Position,
        is_response: bool,
        has_payload: bool,
        /// The management class, if the packet is a MAD.
        class: Option<u8>,
    },
    /// A WQE is about to be executed.
    Wqe(Queue),
    /// An incoming message needs a receive WQE.
    FindReceive,
    RelaxedWrite,
    PageFault,
    Command(Opcode),
    /// A timed fault's time has come.
    Timer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Trigger {
    pub kind: TriggerKind,
    /// `None` for the switch, and so for the uplink.
    pub node: Option<usize>,
    pub port: Option<u8>,
    pub qp: Option<QpInfo>,
    pub operation: Option<Operation>,
}

impl Trigger {
    pub fn on_node(node: usize, kind: TriggerKind) -> Self {
        Self {
            kind,
            node: Some(node),
            port: None,
            qp: None,
            operation: None,
        }
    }

    /// With the number by which users know the node.
    pub fn as_shown(&self, shape: Option<Shape>) -> Self {
        let first = shape.map_or(0, |shape| shape.first_node);
        Self {
            node: self.node.map(|node| first + node),
            ..*self
        }
    }

    pub fn origin(&self) -> Origin {
        (self.node, self.qp.map(|qp| qp.qpn))
    }

    /// Whether a fault's action and selectors apply to this event.
    pub fn matches(&self, fault: &Fault) -> bool {
        fn allows<T: PartialEq>(wanted: Option<T>, found: Option<T>) -> bool {
            wanted.is_none() || wanted == found
        }
        let wanted = &fault.selector;
        self.is_kind_for(fault)
            && allows(wanted.node, self.node)
            && allows(wanted.port, self.port)
            && allows(wanted.qpn, self.qp.map(|qp| qp.qpn))
            && allows(wanted.owner, self.qp.map(|qp| qp.owner))
            && allows(wanted.transport, self.qp.map(|qp| qp.transport))
            && allows(wanted.operation, self.operation)
            && match (wanted.class, self.kind) {
                (
                    Some(wanted),
                    TriggerKind::Packet {
                        class: Some(found), ..
                    },
                ) => match wanted {
                    Class::Any => true,
                    Class::Smp => matches!(found, class::LID_ROUTED | class::DIRECTED),
                    Class::Number(number) => number == found,
                },
                (Some(_), _) | (None, TriggerKind::Packet { class: Some(_), .. }) => false,
                (None, _) => self.qp.is_none_or(|qp| !qp.is_management),
            }
    }

    fn is_kind_for(&self, fault: &Fault) -> bool {
        let wanted = &fault.selector;
        if fault.action == Action::State(StateChange::FailSrq)
            && !self.qp.is_some_and(|qp| qp.has_srq)
        {
            return false;
        }
        match (fault.action, self.kind) {
            // The number of ACKs depends on timing, so counting leaves responses out unless named.
            (
                _,
                TriggerKind::Packet {
                    is_response: true, ..
                },
            ) if fault.schedule.counts_events() && wanted.operation.is_none() => false,
            (Action::Packet(action), TriggerKind::Packet { has_payload, .. }) => {
                has_payload || !action.needs_payload()
            }
            (Action::State(change), TriggerKind::Packet { .. }) => {
                self.node.is_some() && (change.targets_qp() || !fault.is_timed())
            }
            (Action::State(StateChange::Fatal), TriggerKind::Timer) => {
                self.qp.is_none() && self.port == wanted.port
            }
            (Action::State(change), TriggerKind::Timer) => {
                self.port.is_some() && self.qp.is_some() == change.targets_qp()
            }
            (Action::Complete(_), TriggerKind::Wqe(queue)) => {
                wanted.queue.unwrap_or(Queue::Send) == queue
            }
            (Action::FailCommand(_) | Action::HangCommand(_), TriggerKind::Command(opcode)) => {
                // The kernel sends these unasked, for its health check and adaptive moderation.
                let must_be_named = matches!(opcode, Opcode::QueryDevice | Opcode::ModerateCq);
                (wanted.command).map_or(!must_be_named, |command| command == command_name(opcode))
            }
            (Action::Rnr, TriggerKind::FindReceive)
            | (Action::Relax(_), TriggerKind::RelaxedWrite)
            | (Action::DelayPageFault(_) | Action::FailPageFault, TriggerKind::PageFault) => true,
            _ => false,
        }
    }
}

impl fmt::Display for Trigger {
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
        match self.kind {
            TriggerKind::Packet {
                class: Some(class), ..
            } => write!(f, ", a MAD of class {class:#04x}"),
            TriggerKind::Packet { position, .. } => {
                write!(f, ", {operation} packet {}", position.ordinal + 1)?;
                match position.retransmissions {
                    0 => Ok(()),
                    retransmissions => write!(f, ", repeat {retransmissions}"),
                }
            }
            TriggerKind::Wqe(Queue::Send) => write!(f, ", {operation} request"),
            TriggerKind::Wqe(_) => f.write_str(", receive request"),
            TriggerKind::FindReceive | TriggerKind::RelaxedWrite => {
                write!(f, ", incoming {operation}")
            }
            TriggerKind::PageFault => f.write_str(", page fault"),
            TriggerKind::Command(opcode) => write!(f, ", {}", command_name(opcode)),
            TriggerKind::Timer => Ok(()),
        }
    }
}

/// The name that specs have for a command.
fn command_name(opcode: Opcode) -> &'static str {
    let index = Opcode::ALL.iter().position(|&other| other == opcode);
    (index.and_then(|index| values::COMMANDS.split(' ').nth(index))).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn specs_name_every_command_of_the_device() {
        let names = Opcode::ALL
            .iter()
            .map(|opcode| format!("{opcode:?}").to_lowercase());
        assert_eq!(
            values::COMMANDS.replace('-', ""),
            Vec::from_iter(names).join(" ")
        );
    }
}
