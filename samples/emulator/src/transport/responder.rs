// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The receiving half of a QP: it takes requests in order, and acknowledges or answers them.

mod answers;
mod unreliable;

use super::{
    message::{require, Message, Refusal},
    Failure, Host, Settings,
};
use crate::wire::{Atomic, Body, Header, Nak, Psn, Service, Syndrome, Target};
use answers::{Answers, Content};
use ferro_abi::{
    cause::Cause,
    completion::CompletionStatus,
    counters::Counter,
    event::EventKind,
    limits::{MAX_24_BITS, MAX_MESSAGE_BYTES},
    memory::Access,
};

const FLUSH_TO_GLOBAL_VISIBILITY: u8 = 1;
const FLUSH_WHOLE_REGION: u8 = 1;

/// The responder has failed and has told software why. The QP must enter the error state.
pub(super) struct Broken;

#[derive(Debug, Default)]
pub(super) struct Responder {
    expected: Psn,
    msn: u32,
    message: Message,
    answers: Answers,
    /// Goes out after the answers. A later one replaces it, which coalesces acknowledgements.
    owed: Option<Syndrome>,
    /// Whether the requester has been told to go back to `expected`.
    nak_given: bool,
}

impl Responder {
    pub fn expecting(psn: u32) -> Self {
        Self {
            expected: Psn::new(psn.into()),
            ..Self::default()
        }
    }

    pub fn expected_psn(&self) -> Psn {
        self.expected
    }

    /// Gives up the answers not yet sent, so that no memory is read any more.
    pub fn drop_answers(&mut self) {
        self.answers = Answers::default();
    }

    pub fn receive(
        &mut self,
        settings: &Settings,
        host: &mut impl Host,
        header: &Header,
    ) -> Result<(), Broken> {
        if !settings.service.is_reliable() {
            return self.receive_unreliable(settings, host, header);
        }
        match self.expected.since(header.psn) {
            0 => return self.receive_next(settings, host, header),
            1..=Psn::HISTORY => self.receive_duplicate(settings, host, header),
            _ => {
                host.add(Counter::OutOfSequence, header.packets);
                if !self.nak_given {
                    self.refuse(Syndrome::Nak(Nak::Sequence));
                }
            }
        }
        Ok(())
    }

    /// The next response, with at most `burst` bytes.
    pub fn step(
        &mut self,
        settings: &Settings,
        host: &mut impl Host,
        burst: u32,
    ) -> (Option<Header>, Result<(), Broken>) {
        let mut health = Ok(());
        let msn = self.msn;
        let acknowledge = |syndrome, psn| Header {
            msn,
            ..settings.header(Body::Acknowledge(syndrome), psn)
        };
        let header = match self.answers.next(settings, host, burst) {
            Some(Ok(header)) => header,
            Some(Err(unreadable)) => {
                // A stray duplicate may well outlive its key, and must not end the connection.
                if !unreadable.repeated {
                    self.drop_answers();
                    self.owed = None;
                    health = Err(Broken);
                }
                acknowledge(Syndrome::Nak(Nak::RemoteAccess), unreadable.psn)
            }
            None => match self.owed.take() {
                Some(Syndrome::Ack) => acknowledge(Syndrome::Ack, self.expected.previous()),
                Some(refusal) => acknowledge(refusal, self.expected),
                None => return (None, health),
            },
        };
        match header.body {
            Body::Acknowledge(Syndrome::NotReady(_)) => host.count(Counter::TxRnrNaks),
            Body::Acknowledge(Syndrome::Nak(nak)) => host.count(match nak {
                Nak::Sequence => Counter::TxSequenceNaks,
                Nak::InvalidRequest => Counter::TxInvalidRequestNaks,
                Nak::RemoteAccess => Counter::TxAccessNaks,
                Nak::RemoteOperation => Counter::TxOperationNaks,
            }),
            _ => {}
        }
        (Some(header), health)
    }

    fn refuse(&mut self, syndrome: Syndrome) {
        self.owed = Some(syndrome);
        self.nak_given = true;
    }

    fn receive_next(
        &mut self,
        settings: &Settings,
        host: &mut impl Host,
        header: &Header,
    ) -> Result<(), Broken> {
        match self.execute(settings, host, header) {
            Ok(answer) => {
                let packets = answer.map_or(header.packets, |a| a.packets(settings.mtu()));
                self.expected = self.expected.plus(packets);
                self.msn = (self.msn + u32::from(header.last)) & MAX_24_BITS;
                self.nak_given = false;
                self.owed = answer.is_none().then_some(Syndrome::Ack);
                if let Some(content) = answer {
                    self.answers.push(header, content, self.msn);
                }
            }
            Err(Refusal::NotReady) => {
                self.refuse(Syndrome::NotReady(settings.attributes.min_rnr_timer));
            }
            Err(Refusal::Failed(failure)) => {
                failure
                    .cause
                    .inspect(|&cause| host.refused(settings, cause));
                self.refuse(Syndrome::Nak(report(host, failure)));
                return Err(Broken);
            }
        }
        Ok(())
    }

    /// Carries out a request, and returns its answer if it needs one.
    fn execute(
        &mut self,
        settings: &Settings,
        host: &mut impl Host,
        header: &Header,
    ) -> Result<Option<Content>, Refusal> {
        if settings.service == Service::Xrc {
            host.select_srq(header.srq).map_err(Refusal::invalid)?;
        }
        if matches!(header.body, Body::Send(_) | Body::Write(..)) {
            return self.message.take(settings, host, header).map(|()| None);
        }
        if self.message != Message::None {
            return Err(Refusal::invalid(Cause::OpcodeSequence));
        }
        if header.bytes != 0 {
            return Err(Refusal::invalid(Cause::PacketLength));
        }
        let in_flight = (self.answers.outstanding() + 1).max(header.read_depth.in_flight.into());
        if in_flight > settings.attributes.max_reads_in.into() {
            return Err(Refusal::invalid(Cause::TooManyReads));
        }
        match header.body {
            Body::Read(target) => read(settings, host, target),
            Body::Atomic(target, operation) => atomic(settings, host, target, operation),
            Body::Flush {
                target,
                placement,
                level,
            } => flush(settings, host, target, placement, level),
            _ => Err(Refusal::invalid(Cause::OpcodeSequence)),
        }
        .map(Some)
    }

    /// Responds again, without executing anything that changes memory.
    fn receive_duplicate(&mut self, settings: &Settings, host: &mut impl Host, header: &Header) {
        host.add(Counter::DuplicateRequests, header.packets);
        let content = match header.body {
            Body::Read(target) => {
                let allowed = require(settings, Access::REMOTE_READ).is_ok();
                allowed.then_some(Content::Memory(target))
            }
            Body::Flush { .. } | Body::Atomic(_, Atomic::Write(_)) => Some(Content::NOTHING),
            Body::Atomic(..) => self.answers.recall(header.psn),
            _ => {
                self.owed.get_or_insert(Syndrome::Ack);
                None
            }
        };
        if let Some(content) = content {
            self.answers
                .repeat(header, content, self.expected, self.msn, settings.mtu());
        }
    }
}

fn read(settings: &Settings, host: &mut impl Host, target: Target) -> Result<Content, Refusal> {
    require(settings, Access::REMOTE_READ)?;
    if target.bytes > MAX_MESSAGE_BYTES {
        return Err(Refusal::invalid(Cause::PacketLength));
    }
    host.check(target, Access::REMOTE_READ)
        .map_err(Refusal::denied)?;
    Ok(Content::Memory(target))
}

fn atomic(
    settings: &Settings,
    host: &mut impl Host,
    target: Target,
    operation: Atomic,
) -> Result<Content, Refusal> {
    require(settings, right_for(operation))?;
    if target.address % 8 != 0 {
        return Err(Refusal::invalid(Cause::Misaligned));
    }
    let original = host
        .atomic(Target { bytes: 8, ..target }, operation)
        .map_err(Refusal::denied)?;
    Ok(match operation {
        Atomic::Write(_) => Content::NOTHING,
        _ => Content::Word(original),
    })
}

/// The right that a QP and a key must both have for the operation.
pub fn right_for(operation: Atomic) -> Access {
    match operation {
        Atomic::Write(_) => Access::REMOTE_WRITE,
        _ => Access::REMOTE_ATOMIC,
    }
}

/// Every earlier write is visible already, so a flush has only its rights to check.
fn flush(
    settings: &Settings,
    host: &mut impl Host,
    target: Target,
    placement: u8,
    level: u8,
) -> Result<Content, Refusal> {
    require(settings, Access::FLUSH_GLOBAL | Access::REMOTE_WRITE)?;
    // No region can have the right to flush to persistence.
    if placement != FLUSH_TO_GLOBAL_VISIBILITY {
        return Err(Refusal::denied(Cause::MissingRight));
    }
    let target = match level {
        FLUSH_WHOLE_REGION => Target { bytes: 1, ..target },
        _ => target,
    };
    host.check(target, Access::FLUSH_GLOBAL)
        .map_err(Refusal::denied)?;
    Ok(Content::NOTHING)
}

/// Tells software of a failure, in the receive request that is held or else by an event.
fn report(host: &mut impl Host, failure: Failure) -> Nak {
    use CompletionStatus::*;
    let (nak, event) = match failure.status {
        LocalLength | RemoteInvalidRequest => (Nak::InvalidRequest, EventKind::QpRequestError),
        LocalAccess => (Nak::RemoteAccess, EventKind::QpAccessError),
        _ => (Nak::RemoteOperation, EventKind::QpFatal),
    };
    if !host.holds_receive() || host.complete_receive(Err(failure)).is_err() {
        host.raise(event);
    }
    nak
}
