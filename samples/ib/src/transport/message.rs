// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Reassembly of sends, RDMA writes and datagrams from their packets, for every service.

use super::{
    AccessError, Cause, Data, Failure, Host, Right, Settings,
    Status::{self, *},
};
use crate::wire::{Body, Header, ImmOrInv, MemoryRange, GRH_BYTES, MAX_MESSAGE_BYTES};

/// Why a responder rejects a packet.
#[derive(Clone, Copy, Debug)]
pub(super) enum Rejection {
    /// No receive WQE is posted. Nothing has changed.
    Rnr,
    /// A page is missing. Of a burst, the packets that fit in `accessible` bytes have been taken.
    PageFault { accessible: u32 },
    /// The status is the one that the current receive WQE, if any, completes with.
    Failed(Failure),
}

impl Rejection {
    pub fn invalid(cause: impl Into<Cause>) -> Self {
        Self::Failed(Failure::new(RemoteInvalidRequest, cause))
    }

    pub fn denied(cause: impl Into<Cause>) -> Self {
        Self::Failed(Failure::new(LocalAccess, cause))
    }

    /// For `map_err`: a denied access fails with this status.
    pub fn of_access<C: Into<Cause>>(status: Status) -> impl Fn(AccessError<C>) -> Self {
        move |error| match error {
            AccessError::Denied(cause) => Self::with(status)(cause),
            AccessError::PageFault { accessible } => Self::PageFault { accessible },
        }
    }

    fn with<C: Into<Cause>>(status: Status) -> impl Fn(C) -> Self {
        move |cause| Self::Failed(Failure::new(status, cause))
    }
}

/// The message being received.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Message {
    #[default]
    None,
    Send {
        received: u32,
    },
    Write {
        rest: MemoryRange,
        received: u32,
    },
}

impl Message {
    /// Takes the next packet of a send or a write, or a datagram.
    pub fn take(
        &mut self,
        settings: &Settings,
        host: &mut impl Host,
        header: &Header,
    ) -> Result<(), Rejection> {
        if !header.fits(settings.mtu()) {
            return Err(Rejection::invalid(Cause::PacketLength));
        }
        let before = match (*self, header.body, header.first) {
            (Self::None, Body::Send(_), true) => Self::Send { received: 0 },
            (Self::None, Body::Datagram { .. }, true) => Self::Send {
                received: GRH_BYTES,
            },
            (Self::None, Body::Write(rest, _), true) => {
                require(settings, Right::Write)?;
                Self::Write { rest, received: 0 }
            }
            (Self::Send { .. }, Body::Send(_), false)
            | (Self::Write { .. }, Body::Write(..), false) => *self,
            _ => Self::None,
        };
        let outcome = match before {
            Self::None => Err(Rejection::invalid(Cause::OpcodeSequence)),
            Self::Send { received } => send(host, header, received),
            Self::Write { rest, received } => write(host, header, rest, received),
        };
        match outcome {
            Ok(()) if header.last => *self = Self::None,
            Ok(()) => *self = before.after(header.bytes),
            Err(Rejection::PageFault { accessible }) if accessible >= settings.mtu() => {
                *self = before.after(accessible / settings.mtu() * settings.mtu());
            }
            Err(_) => {}
        }
        outcome
    }

    fn after(self, bytes: u32) -> Self {
        match self {
            Self::None => self,
            Self::Send { received } => Self::Send {
                received: received + bytes,
            },
            Self::Write { rest, received } => Self::Write {
                rest: rest.after(bytes),
                received: received + bytes,
            },
        }
    }
}

/// Checks the QP's own access flags.
pub(super) fn require(settings: &Settings, right: Right) -> Result<(), Rejection> {
    match settings.allows(right) {
        true => Ok(()),
        false => Err(Rejection::invalid(Cause::OperationDisabled)),
    }
}

fn take_receive(host: &mut impl Host) -> Result<u64, Rejection> {
    host.take_receive()
        .map_err(Rejection::with(LocalQpOperation))?
        .ok_or(Rejection::Rnr)
}

fn complete(host: &mut impl Host, header: &Header, bytes: u32) -> Result<(), Rejection> {
    host.complete_receive(Ok((header, bytes)))
        .map_err(Rejection::with(LocalQpOperation))
}

fn send(host: &mut impl Host, header: &Header, offset: u32) -> Result<(), Rejection> {
    let room = take_receive(host)?.min(MAX_MESSAGE_BYTES.into());
    let received = offset.saturating_add(header.bytes);
    if u64::from(received) > room {
        return Err(Rejection::with(LocalLength)(Cause::ReceiveTooShort));
    }
    if matches!(header.body, Body::Datagram { .. }) {
        host.scatter_receive(0, Data::Grh)
            .map_err(Rejection::of_access(LocalProtection))?;
    }
    host.scatter_receive(offset, Data::Payload)
        .map_err(Rejection::of_access(LocalProtection))?;
    if header.last {
        if let ImmOrInv::Invalidate(key) = header.body.imm_or_inv() {
            host.invalidate(key).map_err(Rejection::denied)?;
        }
        complete(host, header, received)?;
    }
    Ok(())
}

fn write(
    host: &mut impl Host,
    header: &Header,
    rest: MemoryRange,
    offset: u32,
) -> Result<(), Rejection> {
    let length_fits = match header.last {
        true => header.bytes == rest.bytes,
        false => header.bytes < rest.bytes && rest.bytes <= MAX_MESSAGE_BYTES,
    };
    if !length_fits {
        return Err(Rejection::invalid(Cause::PacketLength));
    }
    // Check the whole range first, so that a write with a bad length changes no memory.
    if !header.last {
        host.check(rest, Right::Write).map_err(Rejection::denied)?;
    }
    let consumes_receive = header.last && header.body.imm_or_inv() != ImmOrInv::None;
    if consumes_receive {
        take_receive(host)?;
    }
    host.write(rest)
        .map_err(Rejection::of_access(LocalAccess))?;
    if consumes_receive {
        complete(host, header, offset + header.bytes)?;
    }
    Ok(())
}
