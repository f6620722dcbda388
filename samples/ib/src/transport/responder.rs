// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The receiving half of a QP: it executes requests in PSN order, and responds to them.

mod response_queue;
mod unreliable;

use super::{
    message::{require, Message, Rejection},
    Cause, Counter, Event, Failure, Host, Right, Settings, Status,
};
use crate::wire::{
    Atomic, Body, Header, MemoryRange, Nak, Psn, Service, Syndrome, MAX_24_BITS, MAX_MESSAGE_BYTES,
};
use response_queue::{Content, Next, ResponseQueue};

const FLUSH_TO_GLOBAL_VISIBILITY: u8 = 1;
const FLUSH_WHOLE_REGION: u8 = 1;

/// The responder has failed and has told software why. The QP must enter the error state.
pub(super) struct Failed;

#[derive(Debug, Default)]
pub(super) struct Responder {
    expected: Psn,
    msn: u32,
    message: Message,
    responses: ResponseQueue,
    /// An ACK or NAK to send after the responses. A later one replaces it, which coalesces ACKs.
    pending_ack: Option<Syndrome>,
    /// Whether `expected` has been NAKed already.
    nak_sent: bool,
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

    pub fn is_duplicate(&self, request: &Header) -> bool {
        (1..=Psn::HISTORY).contains(&self.expected.since(request.psn))
    }

    /// Whether the response to a read, an atomic or a flush is waiting to be sent.
    #[inline]
    pub fn has_responses(&self) -> bool {
        !self.responses.is_empty()
    }

    /// Discards the unsent responses, so that no more memory is read.
    pub fn drop_responses(&mut self) {
        self.responses = ResponseQueue::default();
    }

    pub fn receive(
        &mut self,
        settings: &Settings,
        host: &mut impl Host,
        header: &Header,
    ) -> Result<(), Failed> {
        if !settings.service.is_reliable() {
            return self.receive_unreliable(settings, host, header);
        }
        match self.expected.since(header.psn) {
            0 => return self.receive_next(settings, host, header),
            1..=Psn::HISTORY => self.receive_duplicate(settings, host, header),
            _ => {
                host.add(Counter::OutOfSequence, header.packets);
                if !self.nak_sent {
                    self.queue_nak(Syndrome::Nak(Nak::Sequence));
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
    ) -> (Option<Header>, Result<(), Failed>) {
        let mut outcome = Ok(());
        let msn = self.msn;
        let acknowledge = |syndrome, psn| Header {
            msn,
            ..settings.header(Body::Acknowledge(syndrome), psn)
        };
        let header = match self.responses.next(settings, host, burst) {
            Some(Next::Packet(header)) => header,
            Some(Next::Waiting) => return (None, outcome),
            Some(Next::NotReady(psn)) => acknowledge(Syndrome::RnrNak(settings.min_rnr_timer), psn),
            Some(Next::Unreadable(unreadable)) => {
                // A late duplicate may arrive after its rkey has gone, which is no error.
                if !unreadable.is_duplicate {
                    self.drop_responses();
                    self.pending_ack = None;
                    outcome = Err(Failed);
                }
                acknowledge(Syndrome::Nak(Nak::RemoteAccess), unreadable.psn)
            }
            None => match self.pending_ack.take() {
                Some(Syndrome::Ack) => acknowledge(Syndrome::Ack, self.expected.previous()),
                Some(rejection) => acknowledge(rejection, self.expected),
                None => return (None, outcome),
            },
        };
        match header.body {
            Body::Acknowledge(Syndrome::RnrNak(_)) => host.count(Counter::TxRnrNaks),
            Body::Acknowledge(Syndrome::Nak(nak)) => host.count(match nak {
                Nak::Sequence => Counter::TxSequenceNaks,
                Nak::InvalidRequest => Counter::TxInvalidRequestNaks,
                Nak::RemoteAccess => Counter::TxAccessNaks,
                Nak::RemoteOperation => Counter::TxOperationNaks,
            }),
            _ => {}
        }
        (Some(header), outcome)
    }

    fn queue_nak(&mut self, syndrome: Syndrome) {
        self.pending_ack = Some(syndrome);
        self.nak_sent = true;
    }

    fn receive_next(
        &mut self,
        settings: &Settings,
        host: &mut impl Host,
        header: &Header,
    ) -> Result<(), Failed> {
        match self.execute(settings, host, header) {
            Ok(response) => {
                let packets = response.map_or(header.packets, |a| a.packets(settings.mtu()));
                self.expected = self.expected.plus(packets);
                self.msn = (self.msn + u32::from(header.last)) & MAX_24_BITS;
                self.nak_sent = false;
                self.pending_ack = response.is_none().then_some(Syndrome::Ack);
                if let Some(content) = response {
                    self.responses.push(header, content, self.msn);
                }
            }
            Err(Rejection::Rnr) => {
                self.queue_nak(Syndrome::RnrNak(settings.min_rnr_timer));
            }
            Err(Rejection::PageFault { accessible }) => {
                self.expected = self.expected.plus(accessible / settings.mtu());
                self.queue_nak(Syndrome::RnrNak(settings.min_rnr_timer));
            }
            Err(Rejection::Failed(failure)) => {
                failure.cause.inspect(|&cause| host.request_rejected(cause));
                self.queue_nak(Syndrome::Nak(report_failure(host, failure)));
                return Err(Failed);
            }
        }
        Ok(())
    }

    /// Executes a request, and returns its response if an ACK will not do.
    fn execute(
        &mut self,
        settings: &Settings,
        host: &mut impl Host,
        header: &Header,
    ) -> Result<Option<Content>, Rejection> {
        if settings.service == Service::Xrc {
            host.select_srq(header.srq).map_err(Rejection::invalid)?;
        }
        if matches!(header.body, Body::Send(_) | Body::Write(..)) {
            return self.message.take(settings, host, header).map(|()| None);
        }
        if self.message != Message::None {
            return Err(Rejection::invalid(Cause::OpcodeSequence));
        }
        if header.bytes != 0 {
            return Err(Rejection::invalid(Cause::PacketLength));
        }
        let in_flight = (self.responses.outstanding() + 1).max(header.read_depth.in_flight.into());
        if in_flight > settings.max_reads_in.into() {
            return Err(Rejection::invalid(Cause::TooManyReads));
        }
        match header.body {
            Body::Read(target) => read(settings, host, target),
            Body::Atomic(target, operation) => atomic(settings, host, target, operation),
            Body::Flush {
                target,
                placement,
                level,
            } => flush(settings, host, target, placement, level),
            _ => Err(Rejection::invalid(Cause::OpcodeSequence)),
        }
        .map(Some)
    }

    /// Responds again, without executing anything that changes memory.
    fn receive_duplicate(&mut self, settings: &Settings, host: &mut impl Host, header: &Header) {
        host.add(Counter::DuplicateRequests, header.packets);
        self.responses.note_retry();
        let content = match header.body {
            Body::Read(target) => {
                let allowed = settings.allows(Right::Read);
                allowed.then_some(Content::Memory(target))
            }
            Body::Flush { .. } | Body::Atomic(_, Atomic::Write(_)) => Some(Content::NOTHING),
            Body::Atomic(..) => self.responses.saved_result(header.psn),
            _ => {
                self.pending_ack.get_or_insert(Syndrome::Ack);
                None
            }
        };
        if let Some(content) = content {
            self.responses
                .repeat(header, content, self.expected, self.msn, settings.mtu());
        }
    }
}

fn read(
    settings: &Settings,
    host: &mut impl Host,
    target: MemoryRange,
) -> Result<Content, Rejection> {
    require(settings, Right::Read)?;
    if target.bytes > MAX_MESSAGE_BYTES {
        return Err(Rejection::invalid(Cause::PacketLength));
    }
    host.check_read(target)
        .map_err(Rejection::of_access(Status::LocalAccess))?;
    Ok(Content::Memory(target))
}

fn atomic(
    settings: &Settings,
    host: &mut impl Host,
    target: MemoryRange,
    operation: Atomic,
) -> Result<Content, Rejection> {
    require(settings, operation.into())?;
    if target.address % 8 != 0 {
        return Err(Rejection::invalid(Cause::Misaligned));
    }
    let original = host
        .atomic(MemoryRange { bytes: 8, ..target }, operation)
        .map_err(Rejection::of_access(Status::LocalAccess))?;
    Ok(match operation {
        Atomic::Write(_) => Content::NOTHING,
        _ => Content::Word(original),
    })
}

/// Every earlier write is visible already, so a flush has only its rights to check.
fn flush(
    settings: &Settings,
    host: &mut impl Host,
    target: MemoryRange,
    placement: u8,
    level: u8,
) -> Result<Content, Rejection> {
    require(settings, Right::Flush)?;
    // No region can have the right to flush to persistence.
    if placement != FLUSH_TO_GLOBAL_VISIBILITY {
        return Err(Rejection::denied(Cause::MissingRight));
    }
    let target = match level {
        FLUSH_WHOLE_REGION => MemoryRange { bytes: 1, ..target },
        _ => target,
    };
    host.check(target, Right::Flush)
        .map_err(Rejection::denied)?;
    Ok(Content::NOTHING)
}

/// Reports a failure in the current receive WQE's completion, or else by an event.
fn report_failure(host: &mut impl Host, failure: Failure) -> Nak {
    use Status::*;
    let (nak, event) = match failure.status {
        LocalLength | RemoteInvalidRequest => (Nak::InvalidRequest, Event::QpRequestError),
        LocalAccess => (Nak::RemoteAccess, Event::QpAccessError),
        _ => (Nak::RemoteOperation, Event::QpFatal),
    };
    if !host.has_receive() || host.complete_receive(Err(failure)).is_err() {
        host.raise(event);
    }
    nak
}
