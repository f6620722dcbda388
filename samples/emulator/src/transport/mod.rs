// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The RC, XRC, UC and UD transports, as state machines over packet headers.
//!
//! An [`Endpoint`] is given packets and is asked for packets. It has no I/O and no clock: queues,
//! memory and the time come from a [`Host`].

mod host;
mod message;
mod migration;
mod request;
mod requester;
mod responder;
mod settings;

pub use host::{Data, Failure, Host};
pub use migration::Arrival;
pub use request::Request;
pub use requester::Wait;
pub use responder::right_for;
pub use settings::Settings;

use crate::{
    wire::{Body, Header, Notice, Service},
    Nanos,
};
use ferro_abi::{
    completion::CompletionStatus,
    counters::Counter,
    event::EventKind,
    qp::{Path, QpAttributes, QpMask, QpState, QpType},
};
use requester::{Requester, Stop};
use responder::Responder;

/// What an endpoint did when it was asked for a packet.
#[derive(Debug)]
pub enum Step {
    /// This goes out by this path, with the payload that the host was told to gather.
    Sent(Header, Path),
    /// Something that needs no packet. There may be more to do.
    Worked,
    /// Nothing, until a doorbell, a packet, a modification or the deadline.
    Idle,
}

/// The protocol state of one QP.
#[derive(Debug)]
pub struct Endpoint {
    settings: Settings,
    state: QpState,
    requester: Requester,
    responder: Responder,
    /// Whether a packet has arrived since the QP was reset.
    established: bool,
    /// In SQD, whether requests are still under way.
    draining: bool,
    /// Whether software knows that the peer asks for a path that is not the alternate one.
    migration_refused: bool,
}

impl Endpoint {
    /// An endpoint in the reset state.
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            state: QpState::Reset,
            requester: Requester::default(),
            responder: Responder::default(),
            established: false,
            draining: false,
            migration_refused: false,
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn state(&self) -> QpState {
        self.state
    }

    pub fn is_receiving(&self) -> bool {
        !matches!(self.state, QpState::Reset | QpState::Init | QpState::Error)
    }

    /// When [`Self::request`] must be called, even if nothing else happens.
    pub fn deadline(&self) -> Option<Nanos> {
        self.requester.deadline()
    }

    pub fn wait(&self) -> Option<Wait> {
        self.requester.wait(&self.settings)
    }

    pub fn query(&self) -> QpAttributes {
        QpAttributes {
            state: self.state as u8,
            send_psn: self.requester.next_psn().get(),
            receive_psn: self.responder.expected_psn().get(),
            draining: self.draining.into(),
            ..self.settings.attributes
        }
    }

    /// Applies a modification that the transition rules allow, with values that are in range.
    pub fn modify(&mut self, host: &mut impl Host, to: QpState, new: &QpAttributes, mask: QpMask) {
        if to == QpState::Reset {
            let old = &self.settings;
            *self = Self::new(Settings::new(old.qpn, old.qp_type, old.has_srq));
            return;
        }
        self.settings.store(new, mask);
        if mask.contains(QpMask::SQ_PSN) {
            self.requester = Requester::starting_at(new.send_psn);
        }
        if mask.contains(QpMask::RQ_PSN) {
            self.responder = Responder::expecting(new.receive_psn);
        }
        if mask.contains(QpMask::PATH_MIG_STATE) {
            self.set_migration_state(host, new.migration_state);
        }
        match (self.state, to) {
            (_, QpState::Error) => {
                self.responder.drop_answers();
                self.enter_error(host, Failure::FLUSHED);
            }
            (QpState::Rts, QpState::Sqd) => {
                let notify = mask.contains(QpMask::EN_SQD_ASYNC_NOTIFY) && new.notify_drained != 0;
                self.settings.attributes.notify_drained = notify.into();
                self.draining = true;
            }
            (_, QpState::Sqd) => {}
            _ => self.draining = false,
        }
        self.state = to;
    }

    /// Fails the QP for a cause that no completion can report.
    pub fn abort(&mut self, host: &mut impl Host) {
        self.fail_with_event(host, EventKind::QpFatal);
    }

    /// Takes a packet, whose payload the host has.
    pub fn receive(&mut self, host: &mut impl Host, header: &Header, arrival: Arrival) {
        if !self.is_receiving() {
            return host.add(Counter::DroppedQpState, header.packets);
        }
        if !self.speaks(header) {
            return host.add(Counter::DroppedWrongService, header.packets);
        }
        if self.settings.service != Service::Ud {
            if !self.follow_peer(host, header, arrival) {
                return host.add(Counter::DroppedWrongPath, header.packets);
            }
            if !std::mem::replace(&mut self.established, true) && self.state == QpState::Rtr {
                host.raise(EventKind::CommunicationEstablished);
            }
        }
        if header.body.is_response() {
            if let Err(failure) = self.requester.receive(&self.settings, host, header) {
                self.fail_send(host, failure);
            }
        } else if (self.responder.receive(&self.settings, host, header)).is_err() {
            self.enter_error(host, Failure::FLUSHED);
        }
    }

    /// Runs the responder for one step. A payload has at most `burst` bytes, a power of two, or
    /// one MTU if that is more. A QP that has failed still sends what it owed, such as its NAK.
    pub fn respond(&mut self, host: &mut impl Host, burst: u32) -> Step {
        let (header, health) = self.responder.step(&self.settings, host, burst);
        if health.is_err() {
            self.fail_with_event(host, EventKind::QpAccessError);
        }
        header.map_or(Step::Idle, |header| {
            Step::Sent(header, self.settings.attributes.path)
        })
    }

    /// Runs the requester for one step, with `burst` as in [`Self::respond`], or flushes a request.
    pub fn request(&mut self, host: &mut impl Host, burst: u32) -> Step {
        let may_fetch = match self.state {
            QpState::Reset | QpState::Init | QpState::Rtr => return Step::Idle,
            QpState::Sqe | QpState::Error => return self.flush(host),
            QpState::Rts => true,
            QpState::Sqd => false,
        };
        match self.requester.step(&self.settings, host, may_fetch, burst) {
            Ok(step) => {
                if self.draining && self.requester.is_idle() {
                    self.draining = false;
                    if self.settings.attributes.notify_drained != 0 {
                        host.raise(EventKind::SendQueueDrained);
                    }
                }
                return step;
            }
            Err(Stop::Failed(failure)) => self.fail_send(host, failure),
            Err(Stop::BrokenRing) => self.abort(host),
        }
        Step::Worked
    }

    /// Whether this type of QP can receive such a packet at all.
    fn speaks(&self, header: &Header) -> bool {
        header.service == self.settings.service
            && match self.settings.qp_type {
                QpType::Rc => true,
                QpType::XrcInitiator => header.body.is_response(),
                QpType::XrcTarget => !header.body.is_response(),
                QpType::Uc => {
                    matches!(header.body, Body::Send(_) | Body::Write(..))
                        && !matches!(header.body.notice(), Notice::Invalidate(_))
                }
                QpType::Ud | QpType::Smi | QpType::Gsi => {
                    matches!(header.body, Body::Datagram { .. })
                }
            }
    }

    fn flush(&mut self, host: &mut impl Host) -> Step {
        if let Ok(Some(request)) = host.fetch() {
            host.complete_send(&request, Err(Failure::FLUSHED));
        } else if self.state == QpState::Sqe || !host.flush_receive() {
            return Step::Idle;
        }
        Step::Worked
    }

    fn fail_send(&mut self, host: &mut impl Host, failure: Failure) {
        if failure.status == CompletionStatus::RetryExceeded && self.is_armed() {
            self.migrate(host);
        } else if self.settings.service.is_reliable() {
            self.enter_error(host, failure);
        } else {
            (self.state, self.draining) = (QpState::Sqe, false);
            self.requester.abandon(host, failure);
        }
    }

    fn fail_with_event(&mut self, host: &mut impl Host, event: EventKind) {
        if !matches!(self.state, QpState::Reset | QpState::Error) {
            host.raise(event);
            self.enter_error(host, Failure::FLUSHED);
        }
    }

    /// `failure` ends the oldest send request. Those still in the rings are flushed step by step.
    fn enter_error(&mut self, host: &mut impl Host, failure: Failure) {
        if self.state == QpState::Error {
            return;
        }
        (self.state, self.draining) = (QpState::Error, false);
        self.requester.abandon(host, failure);
        if host.holds_receive() {
            // A CQ that cannot take this has raised an event of its own.
            _ = host.complete_receive(Err(Failure::FLUSHED));
        }
        if self.settings.has_srq {
            host.raise(EventKind::LastWqeReached);
        }
    }
}
