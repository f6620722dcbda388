// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Fault injection. `ferro_control::fault` defines the faults.
//!
//! A hook describes its event as a `Trigger`, the [`Injector`] decides which faults fire on it, and
//! their actions are carried out: here for WQEs and commands, in `packets` for packets, and in
//! `state` and `links` for the rest. A new kind of fault needs an arm in one of those, and a new
//! `Action` also one in `Trigger::is_kind_for`.

mod active;
mod injector;
mod links;
mod packets;
mod sequence;
mod state;
mod trigger;

pub(super) use injector::Injector;
pub(super) use links::LinkFaults;
pub(super) use packets::{survives_link, PacketFaults};

use super::qp_info::{packet_operation, wqe_operation, QpInfo};
use crate::hooks::{CommandOverride, Override, QpStep, QpView};
use ferro_abi::{
    command::{Opcode, Status},
    completion::CompletionStatus,
};
use ferro_control::fault::{Action, Errno, Queue};
use ferro_ib::Nanos;
use trigger::{Trigger, TriggerKind};

#[inline]
pub(super) fn intercept_qp(
    injector: &mut Injector,
    qp: QpView<'_>,
    step: QpStep,
) -> Option<Override> {
    if injector.is_idle() {
        return None;
    }
    let incoming = qp
        .incoming
        .map(|packet| packet_operation(packet.header.body));
    let (kind, operation) = match step {
        QpStep::StartSend(opcode) => (TriggerKind::Wqe(Queue::Send), Some(wqe_operation(opcode))),
        QpStep::StartReceive => (TriggerKind::Wqe(Queue::Receive), incoming),
        QpStep::FindReceive => (TriggerKind::FindReceive, incoming),
        QpStep::RelaxedWrite => (TriggerKind::RelaxedWrite, incoming),
        QpStep::PageFault => (TriggerKind::PageFault, None),
    };
    let trigger = Trigger {
        port: Some(qp.port),
        qp: Some(QpInfo::new(qp.qpn, qp.context)),
        operation,
        ..Trigger::on_node(qp.node, kind)
    };
    match injector.fire(&trigger).first()?.0 {
        // The device numbers its statuses as the verbs do.
        Action::Complete(status) => CompletionStatus::from_raw(status).map(Override::Fail),
        Action::Rnr => Some(Override::NoReceive),
        Action::Relax(time) | Action::DelayPageFault(time) => Some(Override::Defer(time)),
        Action::FailPageFault => Some(Override::FailPageFault),
        _ => None,
    }
}

pub(super) fn intercept_command(
    injector: &mut Injector,
    node: usize,
    opcode: Opcode,
) -> Option<CommandOverride> {
    let trigger = Trigger::on_node(node, TriggerKind::Command(opcode));
    match injector.fire(&trigger).first()?.0 {
        Action::FailCommand(errno) => Some(CommandOverride::Fail(match errno {
            Errno::NoMemory => Status::Exhausted,
            Errno::Invalid => Status::Invalid,
            Errno::Busy => Status::Busy,
            Errno::BadAddress => Status::BadAddress,
            Errno::Unsupported => Status::Unsupported,
        })),
        Action::HangCommand(time) => Some(CommandOverride::HangUntil(
            time.map_or(Nanos::MAX, |time| injector.now + time),
        )),
        _ => None,
    }
}
