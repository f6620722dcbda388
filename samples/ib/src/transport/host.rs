// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What the transport needs from the device around it.

use super::{Cause, Counter, Event, Failure, Request};
use crate::{
    wire::{Atomic, Header, MemoryRange},
    Nanos,
};

/// What to write to a work request's buffers.
#[derive(Clone, Copy, Debug)]
pub enum Data {
    /// The payload of the incoming packet.
    Payload,
    /// The GRH of the incoming packet, if it has one.
    Grh,
    /// The result of an atomic operation.
    Word(u64),
}

/// A remote access right, which both the QP and the rkey must have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    Read,
    Write,
    Atomic,
    Flush,
}

impl From<Atomic> for Right {
    fn from(operation: Atomic) -> Self {
        match operation {
            Atomic::Write(_) => Self::Write,
            _ => Self::Atomic,
        }
    }
}

/// Why an access to memory did not finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AccessError<E> {
    Denied(E),
    /// A page is missing after the first `accessible` bytes, which a write has written. The host
    /// runs the endpoint again once the page is there, or once the access would be denied.
    PageFault {
        accessible: u32,
    },
}

impl<E> From<E> for AccessError<E> {
    fn from(error: E) -> Self {
        Self::Denied(error)
    }
}

/// The outcome of an access to memory that may be paged on demand.
pub type Access<E, T = ()> = Result<T, AccessError<E>>;

/// The queues, memory and addresses of one QP.
///
/// The transport never touches a payload. It tells the host where the outgoing one comes from and
/// where the incoming one goes.
pub trait Host: SendQueue + ReceiveQueue + RemoteAccess {}

/// What all parts of a [`Host`] have.
pub trait Device {
    /// The device's error code, which comes back in [`Cause::Device`].
    type Error: Into<u32>;

    fn now(&self) -> Nanos;
    fn add(&mut self, counter: Counter, amount: u32);
    fn count(&mut self, counter: Counter) {
        self.add(counter, 1);
    }
    fn raise(&mut self, event: Event);
    /// Makes the alternate path the primary one.
    fn migrate(&mut self);
}

/// The requester's side of a [`Host`].
pub trait SendQueue: Device {
    /// Whatever the device needs to find a send WQE's buffers and to complete it.
    type Wqe: Copy;

    /// Takes the next send request. An error means that the send queue itself is corrupt.
    fn take_send(&mut self) -> Result<Option<Request<Self::Wqe>>, Self::Error>;
    /// Makes a part of a request's data the outgoing payload.
    fn gather(&mut self, wqe: &Self::Wqe, offset: u32, bytes: u32) -> Access<Self::Error>;
    /// Writes a part of the response to a read or an atomic to the request's buffers.
    fn scatter(&mut self, wqe: &Self::Wqe, offset: u32, data: Data) -> Access<Self::Error>;
    /// Whether a page fault that [`Self::scatter`] met has yet to end.
    fn is_scatter_faulting(&self) -> bool;
    /// Executes a request that sends no packet: a bind, a fast registration or an invalidation.
    fn execute(&mut self, wqe: &Self::Wqe) -> Result<(), Self::Error>;
    /// How many finished reads, atomics and flushes software had not yet seen complete when it
    /// posted this request. Called for each such request and each fenced one; see
    /// [`ReadDepth`](crate::wire::ReadDepth).
    fn unreaped_reads(&mut self, request: &Request<Self::Wqe>) -> usize;
    fn complete_send(&mut self, request: &Request<Self::Wqe>, outcome: Result<(), Failure>);
    /// Flushes the next request of the send queue. False if there is none.
    fn flush_send(&mut self) -> bool;
}

/// The receive queue or SRQ of a [`Host`].
pub trait ReceiveQueue: Device {
    /// On XRC, selects the SRQ that supplies the receive requests and the PD for this packet.
    fn select_srq(&mut self, number: u32) -> Result<(), Self::Error>;
    /// Takes a receive request unless there is a current one, and returns the size of its buffers.
    fn take_receive(&mut self) -> Result<Option<u64>, Self::Error>;
    /// Whether a receive request has been taken and not yet completed.
    fn has_receive(&self) -> bool;
    /// Writes to the buffers of the current receive request.
    fn scatter_receive(&mut self, offset: u32, data: Data) -> Access<Self::Error>;
    /// Completes the current receive request, given the message's last packet and its length.
    fn complete_receive(
        &mut self,
        outcome: Result<(&Header, u32), Failure>,
    ) -> Result<(), Self::Error>;
    /// Flushes the next request of the QP's own receive queue. False if there is none.
    fn flush_receive(&mut self) -> bool;
    /// Learns why the responder rejects the incoming packet.
    fn request_rejected(&mut self, cause: Cause);
}

/// The memory of a [`Host`], as peers reach it through rkeys.
pub trait RemoteAccess: Device {
    /// Checks an rkey without accessing memory.
    fn check(&mut self, target: MemoryRange, right: Right) -> Result<(), Self::Error>;
    /// Checks an rkey for a read, and that the response can begin.
    fn check_read(&mut self, target: MemoryRange) -> Access<Self::Error>;
    /// Writes the incoming payload to the start of what is left of a message's target.
    fn write(&mut self, rest: MemoryRange) -> Access<Self::Error>;
    /// Makes the first `bytes` of what is left of a read's target the outgoing payload.
    fn read(&mut self, rest: MemoryRange, bytes: u32) -> Access<Self::Error>;
    /// Returns the word's previous value.
    fn atomic(&mut self, target: MemoryRange, operation: Atomic) -> Access<Self::Error, u64>;
    fn invalidate(&mut self, rkey: u32) -> Result<(), Self::Error>;
}

/// Calls `lend` for `bytes`, or after a page fault for the whole packets before it. Returns how many
/// bytes it has lent, or `None` if the QP must wait.
#[inline]
pub(super) fn lend_resident<E>(
    mut bytes: u32,
    mtu: u32,
    mut lend: impl FnMut(u32) -> Access<E>,
) -> Result<Option<u32>, E> {
    loop {
        match lend(bytes) {
            Ok(()) => return Ok(Some(bytes)),
            Err(AccessError::Denied(error)) => return Err(error),
            Err(AccessError::PageFault { accessible }) if accessible < mtu => return Ok(None),
            Err(AccessError::PageFault { accessible }) => bytes = accessible / mtu * mtu,
        }
    }
}
