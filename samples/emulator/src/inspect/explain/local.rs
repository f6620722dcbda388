// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Describing a failure from what its own QP and HCA know.

use super::{keys::describe_denial, paging::describe_failure};
use crate::{
    hca::SendRequest,
    hooks::QpView,
    inspect::qp_info::{packet_operation, wqe_operation},
};
use ferro_abi::{
    cause::Cause,
    completion::CompletionStatus,
    range::OutOfRange,
    work::{Bind, Datagram, Remote, SendOpcode},
};
use ferro_control::fault::{values, Operation};
use ferro_ib::wire::{mtu_bytes, Body, Header, ImmOrInv, GRH_BYTES};
use zerocopy::transmute;

/// What is wrong with a send WQE that failed without the peer's doing.
pub(super) fn send_error(
    qp: QpView<'_>,
    request: &SendRequest,
    status: CompletionStatus,
    cause: Cause,
) -> String {
    describe_denial(&qp.resources.keys, cause)
        .filter(|_| status == CompletionStatus::LocalProtection)
        .or_else(|| describe_failure(&qp.resources.page_faults, cause))
        .or_else(|| bad_operand(qp, request, cause))
        .unwrap_or_else(|| meaning(cause).into())
}

/// Why a responder rejects a packet.
pub(super) fn rejection(qp: QpView<'_>, header: &Header, cause: Cause) -> String {
    describe_denial(&qp.resources.keys, cause)
        .or_else(|| describe_failure(&qp.resources.page_faults, cause))
        .or_else(|| rejection_details(qp, header, cause))
        .unwrap_or_else(|| meaning(cause).into())
}

fn bad_operand(qp: QpView<'_>, request: &SendRequest, cause: Cause) -> Option<String> {
    let operands = request.wqe.header.operands;
    Some(match request.wqe.opcode {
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
            format!("in its AH, {}", path.out_of_range(qp.resources.tables())?)
        }
    })
}

fn rejection_details(qp: QpView<'_>, header: &Header, cause: Cause) -> Option<String> {
    let attributes = &qp.context.attributes;
    Some(match (cause, header.body) {
        (Cause::ReceiveTooShort, body) => {
            let room = qp.context.receive_capacity()?;
            let size = match body {
                Body::Datagram { .. } => format!("{} and {GRH_BYTES} for a GRH", header.bytes),
                _ if header.first && header.last => header.bytes.to_string(),
                _ => "more".into(),
            };
            format!("the receive has room for {room} bytes, and the message needs {size}")
        }
        (Cause::OperationDisabled, body) => {
            let right = match packet_operation(body) {
                Operation::Read => "READ",
                Operation::CompareSwap | Operation::FetchAdd => "ATOMIC",
                _ => "WRITE",
            };
            format!(
                "qp_access_flags is {}, and this needs IBV_ACCESS_REMOTE_{right}",
                attributes.access
            )
        }
        (Cause::PacketLength, _) => format!(
            "path_mtu is {} bytes, which does not fit a packet of {}: both ends need the same",
            mtu_bytes(attributes.path_mtu),
            header.packet_bytes()
        ),
        (Cause::TooManyReads, _) => format!(
            "max_dest_rd_atomic is {}, but the requester has max_rd_atomic {} and did not wait: \
                 the first must be at least the second, and 1",
            attributes.max_reads_in, header.read_depth.limit
        ),
        (Cause::UnknownSrq, _) => format!("the XRC domain has no SRQ {:#x}", header.srq),
        (Cause::Misaligned, Body::Atomic(target, _)) => {
            format!(
                "an atomic's address must be a multiple of 8, and {:#x} is not",
                target.address
            )
        }
        (_, Body::Send(ImmOrInv::Invalidate(key))) if cause != Cause::Injected => {
            format!("rkey {key:#x} is to be invalidated, but {}", meaning(cause))
        }
        _ => return None,
    })
}

pub(super) fn describe_send(request: &SendRequest) -> String {
    let name = values::operation_name(wqe_operation(request.wqe.opcode));
    format!(
        "{name} of {} bytes, wr_id {:#x},",
        request.bytes, request.wqe.header.id
    )
}

pub(super) fn headline(what: &str, status: CompletionStatus, cause: Cause) -> String {
    format!(
        "{what} failed with {} (vendor_err {:#x})",
        values::status_name(status as u8),
        cause as u32
    )
}

pub(super) fn meaning(cause: Cause) -> &'static str {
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
        Cause::PageFault => "a page of an ODP region could not be brought in",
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
