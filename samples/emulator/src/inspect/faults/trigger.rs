// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The events on which a fault may fire, and which faults match them.

use super::sequence::Position;
use crate::{fabric::PortId, inspect::qp_info::QpInfo};
use ferro_abi::command::Opcode;
use ferro_control::fault::{values, Action, Class, Fault, Operation, Queue, StateChange};
use ferro_ib::wire::mad::class;
use ferro_topology::Topology;

/// Whose events are counted together: a node and a QP number. An agent has no QP. One without a
/// guest has no node either, nor has a cable.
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
    /// A packet crosses a cable.
    Crossing {
        is_response: bool,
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
    /// `None` for a node without a guest, and for the uplink.
    pub node: Option<usize>,
    pub port: Option<u8>,
    /// For the faults that select a switch or an adapter: a link's ports, or one port twice.
    pub ends: Option<[PortId; 2]>,
    pub qp: Option<QpInfo>,
    pub operation: Option<Operation>,
}

impl Trigger {
    pub fn on_node(node: usize, kind: TriggerKind) -> Self {
        Self {
            kind,
            node: Some(node),
            port: None,
            ends: None,
            qp: None,
            operation: None,
        }
    }

    pub fn at_ports(ends: [PortId; 2], kind: TriggerKind) -> Self {
        Self {
            node: None,
            ends: Some(ends),
            ..Self::on_node(0, kind)
        }
    }

    /// With the node and the port that a matching fault's change applies to.
    pub fn target_of(&self, fault: &Fault) -> Self {
        self.selected_end(fault).map_or(*self, |end| Self {
            node: Some(end.node),
            port: Some(end.port),
            ..*self
        })
    }

    fn selected_end(&self, Fault { selector, .. }: &Fault) -> Option<PortId> {
        self.ends?.into_iter().find(|end| {
            Some(end.node) == selector.device && selector.port.is_none_or(|it| it == end.port)
        })
    }

    /// The management class, if this is about a MAD.
    fn class(&self) -> Option<u8> {
        match self.kind {
            TriggerKind::Packet { class, .. } | TriggerKind::Crossing { class, .. } => class,
            _ => None,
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
        let is_in_place = match (self.ends, wanted.device) {
            (None, None) => allows(wanted.node, self.node) && allows(wanted.port, self.port),
            _ => self.selected_end(fault).is_some(),
        };
        is_in_place
            && self.is_kind_for(fault)
            && allows(wanted.qpn, self.qp.map(|qp| qp.qpn))
            && allows(wanted.owner, self.qp.map(|qp| qp.owner))
            && allows(wanted.transport, self.qp.map(|qp| qp.transport))
            && allows(wanted.operation, self.operation)
            && match (wanted.class, self.class()) {
                (Some(wanted), Some(found)) => match wanted {
                    Class::Any => true,
                    Class::Smp => matches!(found, class::LID_ROUTED | class::DIRECTED),
                    Class::Number(number) => number == found,
                },
                (Some(_), None) | (None, Some(_)) => false,
                (None, None) => self.qp.is_none_or(|qp| !qp.is_management),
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
                }
                | TriggerKind::Crossing {
                    is_response: true, ..
                },
            ) if fault.schedule.counts_events() && wanted.operation.is_none() => false,
            (Action::Packet(action), TriggerKind::Packet { has_payload, .. }) => {
                has_payload || !action.needs_payload()
            }
            (Action::State(change), TriggerKind::Packet { .. }) => {
                self.node.is_some() && (change.targets_qp() || !fault.is_timed())
            }
            (Action::Packet(_), TriggerKind::Crossing { .. }) => true,
            (Action::State(_), TriggerKind::Crossing { .. }) => !fault.is_timed(),
            (Action::State(change), TriggerKind::Timer) if self.ends.is_some() => self
                .ends
                .is_some_and(|[end, _]| (end.port == 0) == change.targets_switch()),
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

    /// For the log.
    pub fn describe(&self, topology: &Topology) -> String {
        let label = |node: usize| topology.nodes[node].label.as_str();
        let has_one_other = topology.nodes.len() == topology.guests + 1;
        let place = match (self.ends, self.node, self.qp.filter(|qp| !qp.is_management)) {
            (Some([end, _]), ..) if end.port == 0 => label(end.node).into(),
            (Some([end, _]), ..) => topology.port_name(end),
            (_, Some(node), Some(qp)) => format!("{} QP {:#x}", label(node), qp.qpn),
            (_, Some(node), None) => match self.port {
                Some(port) => topology.port_name(PortId { node, port }),
                None => label(node).into(),
            },
            _ if has_one_other => label(topology.guests).into(),
            _ => "a node without a guest".into(),
        };
        let operation = self.operation.map_or("", values::operation_name);
        let event = match (self.class(), self.kind) {
            (Some(class), _) => format!("a MAD of class {class:#04x}"),
            (_, TriggerKind::Packet { position, .. }) => match position.retransmissions {
                0 => format!("{operation} packet {}", position.ordinal + 1),
                repeat => format!(
                    "{operation} packet {}, repeat {repeat}",
                    position.ordinal + 1
                ),
            },
            (_, TriggerKind::Crossing { .. }) => format!("outgoing {operation} packet"),
            (_, TriggerKind::Wqe(Queue::Send)) => format!("{operation} request"),
            (_, TriggerKind::Wqe(_)) => "receive request".into(),
            (_, TriggerKind::FindReceive | TriggerKind::RelaxedWrite) => {
                format!("incoming {operation}")
            }
            (_, TriggerKind::PageFault) => "page fault".into(),
            (_, TriggerKind::Command(opcode)) => command_name(opcode).into(),
            (_, TriggerKind::Timer) => return place,
        };
        format!("{place}, {event}")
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
