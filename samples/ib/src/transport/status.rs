// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What the transport reports: completion statuses and their causes, events and counters.

/// The status of a failed work request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    LocalLength,
    LocalQpOperation,
    LocalProtection,
    Flushed,
    WindowBind,
    BadResponse,
    LocalAccess,
    RemoteInvalidRequest,
    RemoteAccess,
    RemoteOperation,
    RetryExceeded,
    RnrRetryExceeded,
    General,
}

/// Why a work request failed, in more detail than its status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The device's own error code, from a [`Host`](super::Host) method.
    Device(u32),
    MissingRight,
    Misaligned,
    ReceiveTooShort,
    OpcodeSequence,
    PacketLength,
    OperationDisabled,
    TooManyReads,
    NoResponse,
    PsnSequence,
    NoReceive,
    Refused,
    UnexpectedResponse,
}

impl<E: Into<u32>> From<E> for Cause {
    fn from(error: E) -> Self {
        Self::Device(error.into())
    }
}

/// How a work request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    pub status: Status,
    /// `None` for a flush.
    pub cause: Option<Cause>,
}

impl Failure {
    pub const FLUSHED: Self = Self {
        status: Status::Flushed,
        cause: None,
    };

    pub fn new(status: Status, cause: impl Into<Cause>) -> Self {
        Self {
            status,
            cause: Some(cause.into()),
        }
    }

    /// For `map_err`: turns a cause into a failure with this status.
    pub fn with<C: Into<Cause>>(status: Status) -> impl Fn(C) -> Self {
        move |cause| Self::new(status, cause)
    }
}

/// A QP's asynchronous events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    QpFatal,
    QpRequestError,
    QpAccessError,
    CommunicationEstablished,
    SendQueueDrained,
    PathMigrated,
    PathMigrationError,
    LastWqeReached,
}

/// What the transport counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    Retransmissions,
    Timeouts,
    DuplicateRequests,
    DuplicateResponses,
    OutOfSequence,
    MissedResponses,
    TxRnrNaks,
    TxSequenceNaks,
    TxInvalidRequestNaks,
    TxAccessNaks,
    TxOperationNaks,
    RxRnrNaks,
    RxSequenceNaks,
    RxInvalidRequestNaks,
    RxAccessNaks,
    RxOperationNaks,
    DroppedQpState,
    DroppedWrongService,
    DroppedWrongPath,
    DroppedNoReceive,
    DroppedRefused,
    DroppedPageFault,
}
