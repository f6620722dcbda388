// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Reassembly of sends, RDMA writes and datagrams from their packets, for every service.

use super::{
    Cause, Data, Failure, Host, Right, Settings,
    Status::{self, *},
};
use crate::wire::{Body, Header, ImmOrInv, MemoryRange, GRH_BYTES, MAX_MESSAGE_BYTES};

/// Why a responder rejects a packet.
#[derive(Clone, Copy, Debug)]
pub(super) enum Rejection {
    /// No receive WQE is posted. Nothing has changed.
    Rnr,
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
        let next = match (*self, header.body, header.first) {
            (Self::None, Body::Send(_), true) => send(host, header, 0),
            (Self::None, Body::Datagram { .. }, true) => send(host, header, GRH_BYTES),
            (Self::Send { received }, Body::Send(_), false) => send(host, header, received),
            (Self::None, Body::Write(target, _), true) => {
                require(settings, Right::Write)?;
                write(host, header, target, 0)
            }
            (Self::Write { rest, received }, Body::Write(..), false) => {
                write(host, header, rest, received)
            }
            _ => Err(Rejection::invalid(Cause::OpcodeSequence)),
        }?;
        *self = if header.last { Self::None } else { next };
        Ok(())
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

fn send(host: &mut impl Host, header: &Header, offset: u32) -> Result<Message, Rejection> {
    let room = take_receive(host)?.min(MAX_MESSAGE_BYTES.into());
    let received = offset.saturating_add(header.bytes);
    if u64::from(received) > room {
        return Err(Rejection::with(LocalLength)(Cause::ReceiveTooShort));
    }
    if matches!(header.body, Body::Datagram { .. }) {
        host.scatter_receive(0, Data::Grh)
            .map_err(Rejection::with(LocalProtection))?;
    }
    host.scatter_receive(offset, Data::Payload)
        .map_err(Rejection::with(LocalProtection))?;
    if header.last {
        if let ImmOrInv::Invalidate(key) = header.body.imm_or_inv() {
            host.invalidate(key).map_err(Rejection::denied)?;
        }
        complete(host, header, received)?;
    }
    Ok(Message::Send { received })
}

fn write(
    host: &mut impl Host,
    header: &Header,
    rest: MemoryRange,
    offset: u32,
) -> Result<Message, Rejection> {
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
    host.write(rest.first(header.bytes))
        .map_err(Rejection::denied)?;
    let received = offset + header.bytes;
    if consumes_receive {
        complete(host, header, received)?;
    }
    Ok(Message::Write {
        rest: rest.after(header.bytes),
        received,
    })
}
