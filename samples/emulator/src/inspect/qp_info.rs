// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A QP and its operations in the terms of fault specs, which explanations use too.

use crate::hca::{service_of, Hca, QpContext};
use ferro_abi::{command::NO_OBJECT, qp::QpType, registers::KERNEL_CONTEXT, work::SendOpcode};
use ferro_control::fault::{Operation, Owner, Transport};
use ferro_ib::wire::{Atomic, Body, Service, Syndrome};

/// A node and a QP number.
pub(super) type QpId = (usize, u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct QpInfo {
    pub qpn: u32,
    pub owner: Owner,
    pub transport: Transport,
    pub is_management: bool,
    pub has_srq: bool,
}

impl QpInfo {
    pub fn new(qpn: u32, context: &QpContext) -> Self {
        Self {
            qpn,
            owner: owner_of(context),
            transport: match service_of(context.qp_type) {
                Service::Rc => Transport::Rc,
                Service::Uc => Transport::Uc,
                Service::Ud => Transport::Ud,
                Service::Xrc => Transport::Xrc,
            },
            is_management: context.qp_type.is_management(),
            has_srq: context.created.srq != NO_OBJECT || context.qp_type == QpType::XrcTarget,
        }
    }

    /// The QPs of an HCA that accept packets, each with its port.
    pub fn in_service(hca: &Hca) -> impl Iterator<Item = (u8, Self)> + '_ {
        let in_service = hca.qps.iter().filter(|(_, qp)| qp.endpoint.is_receiving());
        in_service.map(|(qpn, qp)| (qp.context.attributes.port, Self::new(qpn, &qp.context)))
    }
}

pub(super) fn owner_of(context: &QpContext) -> Owner {
    // The kernel creates an XRC target, but only ever for a program.
    match context.created.context == KERNEL_CONTEXT && context.qp_type != QpType::XrcTarget {
        true => Owner::Kernel,
        false => Owner::User,
    }
}

pub(super) fn packet_operation(body: Body) -> Operation {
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
        Body::Acknowledge(Syndrome::RnrNak(_)) => Operation::RnrNak,
        Body::Cnp => Operation::Cnp,
    }
}

pub(super) fn wqe_operation(opcode: SendOpcode) -> Operation {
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
