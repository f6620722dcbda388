// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The sending half of a QP: it turns requests into packets, and goes back when some are lost.
//!
//! PSNs are counted in 64 bits here, so they compare plainly; only packets have the wrapped ones.

mod responses;

use super::{Failure, Host, Request, Settings, Step};
use crate::{
    wire::{Header, Psn, ReadDepth},
    Nanos,
};
use ferro_abi::{
    cause::Cause,
    completion::CompletionStatus::{LocalProtection, RetryExceeded, WindowBind},
    counters::Counter,
};
use std::collections::VecDeque;

/// Requests under way at once.
const MAX_REQUESTS: usize = 64;
/// Unacknowledged packets at which the requester pauses.
const WINDOW: u64 = 1024;
const RNR_RETRY_FOR_EVER: u8 = 7;

/// The oldest request, while it waits for the peer.
#[derive(Clone, Copy, Debug)]
pub struct Wait {
    pub request: Request,
    /// When the QP last made progress.
    pub since: Nanos,
    /// Whether the peer has no receive for it. Otherwise the peer is silent.
    pub peer_not_ready: bool,
    /// Whether no retry count will end the wait.
    pub is_endless: bool,
}

/// Why the requester cannot go on.
pub(super) enum Stop {
    /// The oldest request has failed.
    Failed(Failure),
    /// No request can be blamed.
    BrokenRing,
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// A request with the PSNs `first..end`.
#[derive(Debug)]
struct Started {
    request: Request,
    first: u64,
    end: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Timer {
    #[default]
    Off,
    Response(Nanos),
    /// Nothing is sent until then.
    NotReady(Nanos),
}

#[derive(Debug, Default)]
pub(super) struct Requester {
    started: VecDeque<Started>,
    /// The place in `started` of the request that `next` belongs to.
    cursor: usize,
    /// The oldest PSN not yet acknowledged.
    unacknowledged: u64,
    /// The PSN to send next.
    next: u64,
    /// The first PSN that was never sent.
    frontier: u64,
    timer: Timer,
    retries: u8,
    rnr_retries: u8,
    /// Set from going back until the next progress, so that one loss costs one retry.
    recovering: bool,
    /// While a packet is unacknowledged, the time of the last progress.
    waiting_since: Option<Nanos>,
    /// Whether an RNR NAK has come since then.
    peer_not_ready: bool,
}

impl Requester {
    pub fn starting_at(psn: u32) -> Self {
        let psn = psn.into();
        Self {
            unacknowledged: psn,
            next: psn,
            frontier: psn,
            ..Self::default()
        }
    }

    pub fn next_psn(&self) -> Psn {
        Psn::new(self.frontier)
    }

    pub fn is_idle(&self) -> bool {
        self.started.is_empty()
    }

    pub fn deadline(&self) -> Option<Nanos> {
        match self.timer {
            Timer::Off => None,
            Timer::Response(at) | Timer::NotReady(at) => Some(at),
        }
    }

    pub fn wait(&self, settings: &Settings) -> Option<Wait> {
        Some(Wait {
            request: self.started.front()?.request,
            since: self
                .waiting_since
                .filter(|_| settings.service.is_reliable())?,
            peer_not_ready: self.peer_not_ready,
            is_endless: match self.peer_not_ready {
                true => settings.attributes.rnr_retry == RNR_RETRY_FOR_EVER,
                false => settings.timeout().is_none(),
            },
        })
    }

    /// Does the next thing: sends at most `burst` bytes, or carries out a local request.
    pub fn step(
        &mut self,
        settings: &Settings,
        host: &mut impl Host,
        may_fetch: bool,
        burst: u32,
    ) -> Result<Step, Stop> {
        // The last packet borrowed its payload, so its request could not complete before now.
        if !settings.service.is_reliable() {
            self.acknowledge(self.frontier, host);
        }
        match self.timer {
            Timer::NotReady(at) if host.now() < at => return Ok(Step::Idle),
            Timer::NotReady(_) => self.timer = Timer::Off,
            Timer::Response(at) if host.now() >= at => {
                host.count(Counter::Timeouts);
                self.retry(settings, Cause::NoResponse)?;
            }
            _ => self.start_timer(settings, host.now()),
        }
        if self.cursor == self.started.len() && !(may_fetch && self.start(settings, host)?) {
            return Ok(Step::Idle);
        }
        if self.must_wait(settings) {
            return Ok(Step::Idle);
        }
        let request = &self.started[self.cursor].request;
        let depth = self.read_depth(settings, host, request);
        if !request.is_local() {
            return Ok(self.transmit(settings, host, burst, depth)?);
        }
        request.defect.map_or(Ok(()), Err)?;
        host.execute(request).map_err(Failure::with(WindowBind))?;
        self.complete_oldest(host);
        Ok(Step::Worked)
    }

    /// Ends the oldest request with `failure`, and flushes the others that were started.
    pub fn abandon(&mut self, host: &mut impl Host, mut failure: Failure) {
        for started in self.started.drain(..) {
            host.complete_send(&started.request, Err(failure));
            failure = Failure::FLUSHED;
        }
        *self = Self::starting_at(self.next_psn().get());
    }

    /// Sends everything outstanding again, with a full set of retries.
    pub fn restart(&mut self) {
        self.retries = 0;
        self.go_back();
    }

    fn start(&mut self, settings: &Settings, host: &mut impl Host) -> Result<bool, Stop> {
        if self.started.len() == MAX_REQUESTS {
            return Ok(false);
        }
        let Some(mut request) = host.fetch().map_err(|_| Stop::BrokenRing)? else {
            return Ok(false);
        };
        host.tamper(&mut request);
        self.started.push_back(Started {
            first: self.next,
            end: self.next + u64::from(request.packets(settings.mtu())),
            request,
        });
        Ok(true)
    }

    fn must_wait(&self, settings: &Settings) -> bool {
        let Started { request, end, .. } = &self.started[self.cursor];
        // Earlier requests may have to be sent again, under the keys that they were posted with.
        if request.is_local() {
            return self.cursor > 0;
        }
        self.next - self.unacknowledged >= WINDOW
            || (request.is_fenced() && self.unanswered() > 0)
            || (request.needs_answer()
                && (self.unanswered() >= settings.max_reads_out()
                    || end - self.unacknowledged > Psn::HISTORY.into()))
    }

    /// How many of the requests before the cursor wait for an answer.
    fn unanswered(&self) -> usize {
        let earlier = self.started.range(..self.cursor);
        earlier.filter(|s| s.request.needs_answer()).count()
    }

    #[inline]
    fn read_depth(
        &self,
        settings: &Settings,
        host: &mut impl Host,
        request: &Request,
    ) -> ReadDepth {
        if !request.needs_answer() && !request.is_fenced() {
            return ReadDepth::default();
        }
        let in_flight = host.unseen_answers(request) + self.unanswered() + 1;
        ReadDepth {
            in_flight: in_flight.min(settings.max_reads_out()) as u8,
            limit: settings.attributes.max_reads_out,
        }
    }

    fn transmit(
        &mut self,
        settings: &Settings,
        host: &mut impl Host,
        burst: u32,
        read_depth: ReadDepth,
    ) -> Result<Step, Failure> {
        let Started {
            request,
            first,
            end,
        } = &self.started[self.cursor];
        let offset = (self.next - first) as u32 * settings.mtu();
        let mut bytes = 0;
        if request.opcode.carries_data() {
            bytes = request.next_burst(offset, settings.mtu(), burst);
            match host.gather(request, offset, bytes) {
                Ok(()) => {}
                // It fails again, in its turn, once the earlier requests have completed.
                Err(_) if self.cursor > 0 => return Ok(Step::Idle),
                Err(cause) => return Err(Failure::new(LocalProtection, cause)),
            }
        }
        let (header, path) = request.packet(settings, Psn::new(self.next), offset, bytes);
        if self.next < self.frontier {
            host.add(Counter::Retransmissions, header.packets);
        }
        if header.last {
            self.next = *end;
            self.cursor += 1;
        } else {
            self.next += u64::from(header.packets);
        }
        self.frontier = self.frontier.max(self.next);
        self.start_timer(settings, host.now());
        self.waiting_since.get_or_insert(host.now());
        Ok(Step::Sent(
            Header {
                read_depth,
                ..header
            },
            path,
        ))
    }

    /// Takes every PSN before `until` as received. False if that passes over a missing answer.
    fn acknowledge(&mut self, until: u64, host: &mut impl Host) -> bool {
        while self.unacknowledged < until {
            match self.started.front() {
                Some(oldest) if !oldest.request.needs_answer() => {
                    self.advance(until.min(oldest.end), host);
                }
                _ => return false,
            }
        }
        true
    }

    /// Records progress within the oldest request, up to its end at most.
    fn advance(&mut self, until: u64, host: &mut impl Host) {
        self.unacknowledged = until;
        self.next = self.next.max(until);
        (self.retries, self.rnr_retries, self.recovering) = (0, 0, false);
        self.waiting_since = (until < self.frontier).then(|| host.now());
        self.peer_not_ready = false;
        // The next step starts it again. A wait for its own turn must not count against the peer.
        self.timer = Timer::Off;
        if self.started.front().is_some_and(|s| s.end == until) {
            self.complete_oldest(host);
        }
    }

    fn complete_oldest(&mut self, host: &mut impl Host) {
        if let Some(oldest) = self.started.pop_front() {
            self.cursor = self.cursor.saturating_sub(1);
            host.complete_send(&oldest.request, Ok(()));
        }
    }

    /// Starts waiting for a response if one is due, unless the wait has begun.
    fn start_timer(&mut self, settings: &Settings, now: Nanos) {
        if self.timer == Timer::Off && self.unacknowledged < self.next {
            let deadline = settings.timeout().map(|timeout| now + timeout);
            self.timer = deadline.map_or(Timer::Off, Timer::Response);
        }
    }

    fn retry(&mut self, settings: &Settings, cause: Cause) -> Result<(), Failure> {
        if self.retries >= settings.attributes.retry_count {
            return Err(Failure::new(RetryExceeded, cause));
        }
        self.retries += 1;
        self.go_back();
        Ok(())
    }

    fn go_back(&mut self) {
        self.next = self.unacknowledged;
        self.cursor = 0;
        self.timer = Timer::Off;
        self.recovering = true;
    }
}
