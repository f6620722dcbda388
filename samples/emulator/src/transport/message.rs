// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Putting sends, writes and datagrams together from their packets, on every service.

use super::{Data, Failure, Host, Settings};
use crate::wire::{Body, Header, Notice, Target, GRH_BYTES};
use ferro_abi::{
    cause::Cause,
    completion::CompletionStatus::{self, *},
    limits::MAX_MESSAGE_BYTES,
    memory::Access,
};

/// Why a responder did not take a packet.
#[derive(Clone, Copy, Debug)]
pub(super) enum Refusal {
    /// No receive request is posted. Nothing has changed.
    NotReady,
    /// The status is the one for a receive request that is held.
    Failed(Failure),
}

impl Refusal {
    pub fn invalid(cause: Cause) -> Self {
        Self::Failed(Failure::new(RemoteInvalidRequest, cause))
    }

    pub fn denied(cause: Cause) -> Self {
        Self::Failed(Failure::new(LocalAccess, cause))
    }

    fn with(status: CompletionStatus) -> impl Fn(Cause) -> Self {
        move |cause| Self::Failed(Failure::new(status, cause))
    }
}

/// The message under way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Message {
    #[default]
    None,
    Send {
        received: u32,
    },
    Write {
        rest: Target,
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
    ) -> Result<(), Refusal> {
        if !header.fits(settings.mtu()) {
            return Err(Refusal::invalid(Cause::PacketLength));
        }
        let next = match (*self, header.body, header.first) {
            (Self::None, Body::Send(_), true) => send(host, header, 0),
            (Self::None, Body::Datagram { .. }, true) => send(host, header, GRH_BYTES),
            (Self::Send { received }, Body::Send(_), false) => send(host, header, received),
            (Self::None, Body::Write(target, _), true) => {
                require(settings, Access::REMOTE_WRITE)?;
                write(host, header, target, 0)
            }
            (Self::Write { rest, received }, Body::Write(..), false) => {
                write(host, header, rest, received)
            }
            _ => Err(Refusal::invalid(Cause::OpcodeSequence)),
        }?;
        *self = if header.last { Self::None } else { next };
        Ok(())
    }
}

/// Checks that the QP itself allows an operation, by any of these rights.
pub(super) fn require(settings: &Settings, rights: Access) -> Result<(), Refusal> {
    match settings.attributes.access.intersects(rights) {
        true => Ok(()),
        false => Err(Refusal::invalid(Cause::OperationDisabled)),
    }
}

fn hold_receive(host: &mut impl Host) -> Result<u64, Refusal> {
    host.hold_receive()
        .map_err(Refusal::with(LocalQpOperation))?
        .ok_or(Refusal::NotReady)
}

fn complete(host: &mut impl Host, header: &Header, bytes: u32) -> Result<(), Refusal> {
    host.complete_receive(Ok((header, bytes)))
        .map_err(Refusal::with(LocalQpOperation))
}

fn send(host: &mut impl Host, header: &Header, offset: u32) -> Result<Message, Refusal> {
    let room = hold_receive(host)?.min(MAX_MESSAGE_BYTES.into());
    let received = offset.saturating_add(header.bytes);
    if u64::from(received) > room {
        return Err(Refusal::with(LocalLength)(Cause::ReceiveTooShort));
    }
    if matches!(header.body, Body::Datagram { .. }) {
        host.place(0, Data::Grh)
            .map_err(Refusal::with(LocalProtection))?;
    }
    host.place(offset, Data::Payload)
        .map_err(Refusal::with(LocalProtection))?;
    if header.last {
        if let Notice::Invalidate(key) = header.body.notice() {
            host.invalidate(key).map_err(Refusal::denied)?;
        }
        complete(host, header, received)?;
    }
    Ok(Message::Send { received })
}

fn write(
    host: &mut impl Host,
    header: &Header,
    rest: Target,
    offset: u32,
) -> Result<Message, Refusal> {
    let length_fits = match header.last {
        true => header.bytes == rest.bytes,
        false => header.bytes < rest.bytes && rest.bytes <= MAX_MESSAGE_BYTES,
    };
    if !length_fits {
        return Err(Refusal::invalid(Cause::PacketLength));
    }
    // A write that could not finish changes nothing.
    if !header.last {
        host.check(rest, Access::REMOTE_WRITE)
            .map_err(Refusal::denied)?;
    }
    let notifies = header.last && header.body.notice() != Notice::None;
    if notifies {
        hold_receive(host)?;
    }
    host.write(rest.first(header.bytes))
        .map_err(Refusal::denied)?;
    let received = offset + header.bytes;
    if notifies {
        complete(host, header, received)?;
    }
    Ok(Message::Write {
        rest: rest.after(header.bytes),
        received,
    })
}
