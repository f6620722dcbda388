// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The RC, XRC, UC and UD transports, as state machines over packet headers.
//!
//! An [`Endpoint`] is given packets and is asked for packets. It has no I/O and no clock: queues,
//! memory and the time come from a [`Host`].

mod congestion;
mod host;
mod message;
mod migration;
mod request;
mod requester;
mod responder;
mod settings;
mod status;

pub use host::{
    Access, AccessError, Data, Device, Host, ReceiveQueue, RemoteAccess, Right, SendQueue,
};
pub use migration::{MigrationState, PathMatch};
pub use request::Request;
pub use requester::Wait;
pub use settings::Settings;
pub use status::{Cause, Counter, Event, Failure, Status};

use crate::{
    wire::{Body, Header, ImmOrInv, Psn, Service},
    Nanos,
};
use congestion::RateLimiter;
use requester::{Requester, Stop};
use responder::Responder;

/// Reads, atomics and flushes that a responder can have outstanding.
pub const MAX_OUTSTANDING_READS: u8 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpState {
    Reset,
    Init,
    Rtr,
    Rts,
    Sqd,
    Sqe,
    Error,
}

/// What a modify_qp does besides changing the [`Settings`].
#[derive(Clone, Copy, Debug)]
pub struct Transition {
    pub to: QpState,
    pub send_psn: Option<u32>,
    pub receive_psn: Option<u32>,
    pub migration: Option<MigrationState>,
    /// From RTS to SQD: whether to raise an event once the send queue has drained.
    pub notify_drained: bool,
}

/// What an endpoint did when it was asked for a packet.
#[derive(Debug)]
pub enum Step {
    /// A packet to send, with the payload that the host was told to gather.
    Sent(Header),
    /// Progress without a packet. There may be more to do.
    Worked,
    /// Nothing to do until a doorbell, a packet, a modify_qp or the deadline.
    Idle,
}

/// The protocol state of one QP.
#[derive(Debug)]
pub struct Endpoint<W> {
    settings: Settings,
    state: QpState,
    requester: Requester<W>,
    responder: Responder,
    /// Each half has its own, or the one that runs first could starve the other.
    request_rate: RateLimiter,
    response_rate: RateLimiter,
    /// Whether a packet has arrived since the QP was reset.
    established: bool,
    /// In SQD, whether requests are still outstanding.
    draining: bool,
    notify_drained: bool,
    migration: MigrationState,
    migration_error_raised: bool,
}

impl<W: Copy> Endpoint<W> {
    /// An endpoint in the reset state.
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            state: QpState::Reset,
            requester: Requester::starting_at(0),
            responder: Responder::default(),
            request_rate: RateLimiter::default(),
            response_rate: RateLimiter::default(),
            established: false,
            draining: false,
            notify_drained: false,
            migration: MigrationState::Migrated,
            migration_error_raised: false,
        }
    }

    pub fn state(&self) -> QpState {
        self.state
    }

    pub fn is_receiving(&self) -> bool {
        !matches!(self.state, QpState::Reset | QpState::Init | QpState::Error)
    }

    /// When [`Self::request`] must be called, even if nothing else happens.
    pub fn deadline(&self) -> Option<Nanos> {
        let requester =
            (self.request_rate.held_until()).or_else(|| self.requester.deadline(&self.settings));
        requester
            .into_iter()
            .chain(self.response_rate.held_until())
            .min()
    }

    /// Says that the peer is beyond a network that takes time and may drop packets under load. From
    /// then on a loss slows the QP down, and it never times out sooner than a real adapter would.
    pub fn expect_lossy_path(&mut self) {
        self.requester.use_congestion_window();
    }

    pub fn has_lossy_path(&self) -> bool {
        self.requester.has_congestion_window()
    }

    /// Takes a congestion notification.
    pub fn slow_down(&mut self, now: Nanos) {
        self.request_rate.slow_down(now);
        self.response_rate.slow_down(now);
    }

    pub fn wait(&self) -> Option<Wait<W>> {
        self.requester.wait(&self.settings)
    }

    /// The first PSN that was never sent, and the one that the responder expects.
    pub fn psns(&self) -> (Psn, Psn) {
        (self.requester.next_psn(), self.responder.expected_psn())
    }

    pub fn is_draining(&self) -> bool {
        self.draining
    }

    pub fn migration_state(&self) -> MigrationState {
        self.migration
    }

    /// Applies a modify_qp. The device has checked the transition and the values' ranges.
    pub fn modify(
        &mut self,
        host: &mut impl Host<Wqe = W>,
        settings: Settings,
        transition: Transition,
    ) {
        if transition.to == QpState::Reset {
            *self = Self::new(settings);
            return;
        }
        self.settings = settings;
        if let Some(psn) = transition.send_psn {
            self.requester = Requester::starting_at(psn);
        }
        if let Some(psn) = transition.receive_psn {
            self.responder = Responder::expecting(psn);
        }
        if let Some(state) = transition.migration {
            self.set_migration_state(host, state);
        }
        match (self.state, transition.to) {
            (_, QpState::Error) => {
                self.responder.drop_responses();
                self.enter_error(host, Failure::FLUSHED);
            }
            (QpState::Rts, QpState::Sqd) => {
                (self.draining, self.notify_drained) = (true, transition.notify_drained);
            }
            (_, QpState::Sqd) => {}
            _ => self.draining = false,
        }
        self.state = transition.to;
    }

    /// Fails the QP for a cause that no completion can report.
    pub fn abort(&mut self, host: &mut impl Host<Wqe = W>) {
        self.fail_with_event(host, Event::QpFatal);
    }

    /// Processes an incoming packet. The host has its payload.
    pub fn receive(&mut self, host: &mut impl Host<Wqe = W>, header: &Header, path: PathMatch) {
        if !self.is_receiving() {
            return host.add(Counter::DroppedQpState, header.packets);
        }
        if !self.accepts(header) {
            return host.add(Counter::DroppedWrongService, header.packets);
        }
        if self.settings.service != Service::Ud {
            if !self.follow_peer(host, header, path) {
                return host.add(Counter::DroppedWrongPath, header.packets);
            }
            if !std::mem::replace(&mut self.established, true) && self.state == QpState::Rtr {
                host.raise(Event::CommunicationEstablished);
            }
        }
        // A read is repeated when its response was lost.
        if matches!(header.body, Body::Read(_))
            && self.has_lossy_path()
            && self.responder.is_duplicate(header)
        {
            self.response_rate.slow_down(host.now());
        }
        if header.body.is_response() {
            if let Err(failure) = self.requester.receive(&self.settings, host, header) {
                self.fail_send(host, failure);
            }
        } else if (self.responder.receive(&self.settings, host, header)).is_err() {
            self.enter_error(host, Failure::FLUSHED);
        }
    }

    /// Runs the responder for one step. A payload has at most `burst` bytes, a power of two, or one
    /// MTU if that is more. A QP that has failed still sends its pending responses and its NAK.
    pub fn respond(&mut self, host: &mut impl Host<Wqe = W>, burst: u32) -> Step {
        let burst = match self.response_rate.admit(burst, || host.now()) {
            None if self.responder.has_responses() => return Step::Idle,
            admitted => admitted.unwrap_or(0),
        };
        let (header, outcome) = self.responder.step(&self.settings, host, burst);
        if outcome.is_err() {
            self.fail_with_event(host, Event::QpAccessError);
        }
        self.finish_step(host, header.map_or(Step::Idle, Step::Sent))
    }

    /// Runs the requester for one step, with `burst` as in [`Self::respond`], or flushes a request.
    pub fn request(&mut self, host: &mut impl Host<Wqe = W>, burst: u32) -> Step {
        let admitted = self.request_rate.admit(burst, || host.now());
        let may_fetch = match self.state {
            QpState::Reset | QpState::Init | QpState::Rtr => return Step::Idle,
            QpState::Sqe | QpState::Error => return self.flush(host),
            QpState::Rts => true,
            QpState::Sqd => false,
        };
        let Some(burst) = admitted else {
            return Step::Idle;
        };
        match self.requester.step(&self.settings, host, may_fetch, burst) {
            Ok(step) => {
                if self.draining && self.requester.is_idle() {
                    self.draining = false;
                    if self.notify_drained {
                        host.raise(Event::SendQueueDrained);
                    }
                }
                return self.finish_step(host, step);
            }
            Err(Stop::Failed(failure)) => self.fail_send(host, failure),
            Err(Stop::CorruptQueue) => self.abort(host),
        }
        Step::Worked
    }

    #[inline]
    fn finish_step(&mut self, host: &impl Host<Wqe = W>, mut step: Step) -> Step {
        if let Step::Sent(header) = &mut step {
            let rate = match header.body.is_response() {
                true => &mut self.response_rate,
                false => &mut self.request_rate,
            };
            rate.charge(header.bytes, || host.now());
            header.migrated = self.migration == MigrationState::Migrated;
        }
        step
    }

    /// Whether this type of QP can receive such a packet at all.
    fn accepts(&self, header: &Header) -> bool {
        header.service == self.settings.service
            && match header.service {
                Service::Rc => true,
                Service::Xrc => header.body.is_response() != self.settings.is_xrc_target,
                Service::Uc => {
                    matches!(header.body, Body::Send(_) | Body::Write(..))
                        && !matches!(header.body.imm_or_inv(), ImmOrInv::Invalidate(_))
                }
                Service::Ud => {
                    matches!(header.body, Body::Datagram { .. })
                }
            }
    }

    fn flush(&mut self, host: &mut impl Host<Wqe = W>) -> Step {
        match host.flush_send() || (self.state == QpState::Error && host.flush_receive()) {
            true => Step::Worked,
            false => Step::Idle,
        }
    }

    fn fail_send(&mut self, host: &mut impl Host<Wqe = W>, failure: Failure) {
        if failure.status == Status::RetryExceeded && self.is_armed() {
            self.migrate(host);
        } else if self.settings.service.is_reliable() {
            self.enter_error(host, failure);
        } else {
            (self.state, self.draining) = (QpState::Sqe, false);
            self.requester.fail_outstanding(host, failure);
        }
    }

    fn fail_with_event(&mut self, host: &mut impl Host<Wqe = W>, event: Event) {
        if !matches!(self.state, QpState::Reset | QpState::Error) {
            host.raise(event);
            self.enter_error(host, Failure::FLUSHED);
        }
    }

    /// The oldest send request completes with `failure`. Later steps flush the work queues.
    fn enter_error(&mut self, host: &mut impl Host<Wqe = W>, failure: Failure) {
        if self.state == QpState::Error {
            return;
        }
        (self.state, self.draining) = (QpState::Error, false);
        self.requester.fail_outstanding(host, failure);
        if host.has_receive() {
            // If the CQ is full, it has raised an event of its own.
            _ = host.complete_receive(Err(Failure::FLUSHED));
        }
        if self.settings.has_srq {
            host.raise(Event::LastWqeReached);
        }
    }
}
