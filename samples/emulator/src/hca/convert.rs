// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Conversions between the device ABI's types and the protocol's, which knows no device.

use ferro_abi::{
    cause::Cause,
    completion::CompletionStatus,
    counters::Counter,
    event::EventKind,
    memory::Access,
    qp::{MigrationState, QpState, QpType},
};
use ferro_ib::{
    management::PortEvent,
    transport::{self as ib, Failure, Right},
    wire::Service,
};

/// Defines conversions between two enums whose variants have the same names.
macro_rules! by_name {
    ($(fn $name:ident($from:ty) -> $to:ty { $($variant:ident)* $(, $pattern:pat => $other:expr)? })*) => {$(
        #[inline]
        pub(super) fn $name(value: $from) -> $to {
            match value {
                $(<$from>::$variant => <$to>::$variant,)*
                $($pattern => $other,)?
            }
        }
    )*};
}

by_name! {
    fn qp_state(ib::QpState) -> QpState { Reset Init Rtr Rts Sqd Sqe Error }
    fn ib_qp_state(QpState) -> ib::QpState { Reset Init Rtr Rts Sqd Sqe Error }
    fn migration_state(ib::MigrationState) -> MigrationState { Migrated Rearm Armed }
    fn ib_migration_state(MigrationState) -> ib::MigrationState { Migrated Rearm Armed }
    fn status(ib::Status) -> CompletionStatus {
        LocalLength LocalQpOperation LocalProtection Flushed WindowBind BadResponse LocalAccess
        RemoteInvalidRequest RemoteAccess RemoteOperation RetryExceeded RnrRetryExceeded General
    }
    fn ib_status(CompletionStatus) -> ib::Status {
        LocalLength LocalQpOperation LocalProtection Flushed WindowBind BadResponse LocalAccess
        RemoteInvalidRequest RemoteAccess RemoteOperation RetryExceeded RnrRetryExceeded General,
        CompletionStatus::Success => ib::Status::General
    }
    fn cause(ib::Cause) -> Cause {
        MissingRight Misaligned ReceiveTooShort OpcodeSequence PacketLength OperationDisabled
        TooManyReads NoResponse PsnSequence NoReceive Refused UnexpectedResponse,
        // The code came from a `Cause`, so it always converts back.
        ib::Cause::Device(code) => Cause::from_raw(code).unwrap_or(Cause::BusError)
    }
    fn qp_event(ib::Event) -> EventKind {
        QpFatal QpRequestError QpAccessError CommunicationEstablished SendQueueDrained
        PathMigrated PathMigrationError LastWqeReached
    }
    fn port_event(PortEvent) -> EventKind {
        PortError LidChange PkeyChange GidChange SmChange ClientReregister PortActive
    }
    fn counter(ib::Counter) -> Counter {
        Retransmissions Timeouts DuplicateRequests DuplicateResponses OutOfSequence MissedResponses
        TxRnrNaks TxSequenceNaks TxInvalidRequestNaks TxAccessNaks TxOperationNaks
        RxRnrNaks RxSequenceNaks RxInvalidRequestNaks RxAccessNaks RxOperationNaks
        DroppedQpState DroppedWrongService DroppedWrongPath DroppedNoReceive DroppedRefused
        DroppedPageFault
    }
}

const _: () = assert!(ferro_abi::limits::MAX_OUTSTANDING_READS == ib::MAX_OUTSTANDING_READS);

pub fn service_of(qp_type: QpType) -> Service {
    match qp_type {
        QpType::Rc => Service::Rc,
        QpType::Uc => Service::Uc,
        QpType::Ud | QpType::Smi | QpType::Gsi => Service::Ud,
        QpType::XrcInitiator | QpType::XrcTarget => Service::Xrc,
    }
}

pub(super) fn access(right: Right) -> Access {
    match right {
        Right::Read => Access::REMOTE_READ,
        Right::Write => Access::REMOTE_WRITE,
        Right::Atomic => Access::REMOTE_ATOMIC,
        Right::Flush => Access::FLUSH_GLOBAL,
    }
}

/// The status and the vendor error of a failed CQE.
#[derive(Clone, Copy, Debug)]
pub struct CompletionError {
    pub status: CompletionStatus,
    /// `None` for a flush.
    pub cause: Option<Cause>,
}

impl From<Failure> for CompletionError {
    fn from(failure: Failure) -> Self {
        Self {
            status: status(failure.status),
            cause: failure.cause.map(cause),
        }
    }
}
