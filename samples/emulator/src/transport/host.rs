// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What the transport needs from the adapter around it.

use super::{Request, Settings};
use crate::{
    wire::{Atomic, Header, Target},
    Nanos,
};
use ferro_abi::{
    cause::Cause, completion::CompletionStatus, counters::Counter, event::EventKind, memory::Access,
};

/// How a work request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    pub status: CompletionStatus,
    pub cause: Option<Cause>,
}

impl Failure {
    pub const FLUSHED: Self = Self {
        status: CompletionStatus::Flushed,
        cause: None,
    };

    pub fn new(status: CompletionStatus, cause: Cause) -> Self {
        Self {
            status,
            cause: Some(cause),
        }
    }

    /// For `map_err`: a failure with this status, whatever the cause.
    pub fn with(status: CompletionStatus) -> impl Fn(Cause) -> Self {
        move |cause| Self::new(status, cause)
    }
}

/// Bytes to put in a work request's buffers.
#[derive(Clone, Copy, Debug)]
pub enum Data {
    /// Those of the packet being received.
    Payload,
    /// Its global route header, if it has one.
    Grh,
    /// The result of an atomic operation.
    Word(u64),
}

/// The queues and memory of one QP. The transport never touches a payload: it tells the host
/// where the outgoing one comes from and where the incoming one goes.
pub trait Host {
    fn now(&self) -> Nanos;
    fn add(&mut self, counter: Counter, amount: u32);
    fn count(&mut self, counter: Counter) {
        self.add(counter, 1);
    }
    fn raise(&mut self, event: EventKind);

    /// Takes the next send request. An error means that the ring itself is unsound.
    fn fetch(&mut self) -> Result<Option<Request>, Cause>;
    /// May give a request a defect, just before it starts.
    fn tamper(&mut self, request: &mut Request);
    /// Makes a part of the request's data the outgoing payload.
    fn gather(&mut self, request: &Request, offset: u32, bytes: u32) -> Result<(), Cause>;
    fn scatter(&mut self, request: &Request, offset: u32, data: Data) -> Result<(), Cause>;
    /// Carries out a bind, a fast registration or a local invalidation.
    fn execute(&mut self, request: &Request) -> Result<(), Cause>;
    /// How many answered reads, atomics and flushes software could not know to be over when it
    /// posted this request. It is asked of each such request, and of each that is fenced.
    fn unseen_answers(&mut self, request: &Request) -> usize;
    fn complete_send(&mut self, request: &Request, outcome: Result<(), Failure>);

    /// Hears why the responder does not take the incoming packet.
    fn refused(&mut self, settings: &Settings, cause: Cause);
    /// On XRC, chooses the SRQ that gives the calls below their receive requests and their PD.
    fn select_srq(&mut self, number: u32) -> Result<(), Cause>;
    /// Takes a receive request unless one is held already, and returns how many bytes it holds.
    fn hold_receive(&mut self) -> Result<Option<u64>, Cause>;
    fn holds_receive(&self) -> bool;
    /// Writes to the buffers of the receive request that is held.
    fn place(&mut self, offset: u32, data: Data) -> Result<(), Cause>;
    /// Completes the request that is held, given the message's last packet and its length.
    fn complete_receive(&mut self, outcome: Result<(&Header, u32), Failure>) -> Result<(), Cause>;
    /// Flushes one request of the QP's own receive queue, if there is one.
    fn flush_receive(&mut self) -> bool;

    fn check(&mut self, target: Target, right: Access) -> Result<(), Cause>;
    /// Writes the incoming payload to the target.
    fn write(&mut self, target: Target) -> Result<(), Cause>;
    /// Makes the target the outgoing payload.
    fn read(&mut self, target: Target) -> Result<(), Cause>;
    /// Returns the word as it was before.
    fn atomic(&mut self, target: Target, operation: Atomic) -> Result<u64, Cause>;
    fn invalidate(&mut self, key: u32) -> Result<(), Cause>;
}
