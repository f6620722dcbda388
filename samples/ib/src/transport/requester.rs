// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The sending half of a QP: it turns requests into packets, and retransmits with go-back-N.
//!
//! PSNs are counted in 64 bits here, so that they compare directly. Only packets have 24-bit PSNs.

mod responses;

use super::{
    congestion::Window,
    host::lend_resident,
    Cause, Counter, Failure, Host, Request, Settings,
    Status::{LocalProtection, RetryExceeded, WindowBind},
    Step,
};
use crate::{
    wire::{Body, Header, Psn, ReadDepth},
    Nanos,
};
use std::collections::VecDeque;

/// The most requests outstanding at once.
const MAX_REQUESTS: usize = 64;
/// The most unacknowledged packets on a lossless path.
const WINDOW: u64 = 1024;
/// The shortest timeout on a lossy path: code 16, 268 ms. Real adapters have such a minimum too.
const MIN_LOSSY_TIMEOUT: Nanos = 4096 << 16;
const RNR_RETRY_FOREVER: u8 = 7;

/// The oldest request, while it waits for the peer.
#[derive(Clone, Copy, Debug)]
pub struct Wait<W> {
    pub request: Request<W>,
    /// When the QP last made progress.
    pub since: Nanos,
    /// Whether the peer has sent an RNR NAK. Otherwise it has not responded at all.
    pub got_rnr_nak: bool,
    /// Whether no retry count will end the wait.
    pub is_endless: bool,
}

/// Why the requester cannot go on.
pub(super) enum Stop {
    /// The oldest request has failed.
    Failed(Failure),
    /// The send queue is corrupt, so no request can carry the error.
    CorruptQueue,
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// A request with the PSNs `first..end`.
#[derive(Debug)]
struct Started<W> {
    request: Request<W>,
    first: u64,
    end: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Timer {
    Off,
    /// Waiting for a response, since then.
    Response(Nanos),
    /// After an RNR NAK: nothing is sent until then.
    Rnr(Nanos),
    /// A response had nowhere to go: nothing is sent until its page fault ends.
    PageFault,
}

#[derive(Debug)]
pub(super) struct Requester<W> {
    started: VecDeque<Started<W>>,
    /// The index in `started` of the request that `next` belongs to.
    cursor: usize,
    /// The oldest PSN not yet acknowledged.
    unacknowledged: u64,
    /// The PSN to send next.
    next: u64,
    /// The first PSN that was never sent.
    first_unsent: u64,
    timer: Timer,
    /// On a lossy path.
    window: Option<Window>,
    retries: u8,
    rnr_retries: u8,
    /// Set from a retransmission until the next progress, so that one loss costs one retry.
    recovering: bool,
    /// While a packet is unacknowledged, the time of the last progress.
    waiting_since: Option<Nanos>,
    /// Whether an RNR NAK has come since then.
    got_rnr_nak: bool,
}

impl<W: Copy> Requester<W> {
    pub fn starting_at(psn: u32) -> Self {
        let psn = psn.into();
        Self {
            unacknowledged: psn,
            next: psn,
            first_unsent: psn,
            started: VecDeque::new(),
            cursor: 0,
            timer: Timer::Off,
            window: None,
            retries: 0,
            rnr_retries: 0,
            recovering: false,
            waiting_since: None,
            got_rnr_nak: false,
        }
    }

    pub fn next_psn(&self) -> Psn {
        Psn::new(self.first_unsent)
    }

    pub fn is_idle(&self) -> bool {
        self.started.is_empty()
    }

    pub fn use_congestion_window(&mut self) {
        self.window.get_or_insert(Window::INITIAL);
    }

    #[inline]
    pub fn has_congestion_window(&self) -> bool {
        self.window.is_some()
    }

    pub fn deadline(&self, settings: &Settings) -> Option<Nanos> {
        let shortest = self.window.map_or(0, |_| MIN_LOSSY_TIMEOUT);
        match self.timer {
            Timer::Off | Timer::PageFault => None,
            Timer::Response(since) => Some(since + settings.timeout()?.max(shortest)),
            Timer::Rnr(at) => Some(at),
        }
    }

    pub fn wait(&self, settings: &Settings) -> Option<Wait<W>> {
        Some(Wait {
            request: self.started.front()?.request,
            since: self
                .waiting_since
                .filter(|_| settings.service.is_reliable())?,
            got_rnr_nak: self.got_rnr_nak,
            is_endless: match self.got_rnr_nak {
                true => settings.rnr_retry == RNR_RETRY_FOREVER,
                false => settings.timeout().is_none(),
            },
        })
    }

    /// Takes one step: sends at most `burst` bytes, or executes a local request.
    pub fn step(
        &mut self,
        settings: &Settings,
        host: &mut impl Host<Wqe = W>,
        may_fetch: bool,
        burst: u32,
    ) -> Result<Step, Stop> {
        // The last packet's payload was read in place, so its request could not complete earlier.
        if !settings.service.is_reliable() {
            self.acknowledge(self.first_unsent, host);
        }
        match self.timer {
            Timer::Rnr(at) if host.now() < at => return Ok(Step::Idle),
            Timer::PageFault if host.is_scatter_faulting() => return Ok(Step::Idle),
            Timer::Rnr(_) | Timer::PageFault => self.timer = Timer::Off,
            Timer::Response(_) if self.deadline(settings).is_some_and(|at| host.now() >= at) => {
                host.count(Counter::Timeouts);
                self.retry(settings, Cause::NoResponse)?;
            }
            _ => self.start_timer(host.now()),
        }
        if self.cursor == self.started.len() && !(may_fetch && self.start(settings, host)?) {
            return Ok(Step::Idle);
        }
        if self.must_wait(settings) {
            return Ok(Step::Idle);
        }
        let request = &self.started[self.cursor].request;
        let depth = self.read_depth(settings, host, request);
        if let Some(&body) = request.remote() {
            return Ok(self.transmit(settings, host, body, burst, depth)?);
        }
        request.error.map_or(Ok(()), Err)?;
        host.execute(&request.wqe)
            .map_err(Failure::with(WindowBind))?;
        self.complete_oldest(host);
        Ok(Step::Worked)
    }

    /// Ends the oldest request with `failure`, and flushes the others that were started.
    pub fn fail_outstanding(&mut self, host: &mut impl Host<Wqe = W>, mut failure: Failure) {
        for started in self.started.drain(..) {
            host.complete_send(&started.request, Err(failure));
            failure = Failure::FLUSHED;
        }
        *self = Self::starting_at(self.next_psn().get());
    }

    /// Retransmits everything outstanding, with the retry count reset.
    pub fn restart(&mut self) {
        self.retries = 0;
        self.go_back();
    }

    fn start(&mut self, settings: &Settings, host: &mut impl Host<Wqe = W>) -> Result<bool, Stop> {
        if self.started.len() == MAX_REQUESTS {
            return Ok(false);
        }
        let Some(request) = host.take_send().map_err(|_| Stop::CorruptQueue)? else {
            return Ok(false);
        };

        self.started.push_back(Started {
            first: self.next,
            end: self.next + u64::from(request.packets(settings.mtu())),
            request,
        });
        Ok(true)
    }

    fn must_wait(&self, settings: &Settings) -> bool {
        let Started { request, end, .. } = &self.started[self.cursor];
        // A local request may change a key that an earlier request needs for a retransmission.
        if request.is_local() {
            return self.cursor > 0;
        }
        self.window_left() == 0
            || (request.fence && self.awaiting_response() > 0)
            || (request.needs_response()
                && (self.awaiting_response() >= settings.max_reads_out()
                    || end - self.unacknowledged > Psn::HISTORY.into()))
    }

    /// How many more packets may be sent before an acknowledgement.
    #[inline]
    fn window_left(&self) -> u64 {
        let window = self.window.as_ref().map_or(WINDOW, Window::packets);
        window.saturating_sub(self.next - self.unacknowledged)
    }

    /// How many of the requests before the cursor wait for a response.
    fn awaiting_response(&self) -> usize {
        let earlier = self.started.range(..self.cursor);
        earlier.filter(|s| s.request.needs_response()).count()
    }

    #[inline]
    fn read_depth(
        &self,
        settings: &Settings,
        host: &mut impl Host<Wqe = W>,
        request: &Request<W>,
    ) -> ReadDepth {
        if !request.needs_response() && !request.fence {
            return ReadDepth::default();
        }
        let in_flight = host.unreaped_reads(request) + self.awaiting_response() + 1;
        ReadDepth {
            in_flight: in_flight.min(settings.max_reads_out()) as u8,
            limit: settings.max_reads_out,
        }
    }

    fn transmit(
        &mut self,
        settings: &Settings,
        host: &mut impl Host<Wqe = W>,
        body: Body,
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
        if body.carries_data() {
            let burst = match self.window {
                Some(_) => burst.min(self.window_left() as u32 * settings.mtu()),
                None => burst,
            };
            let wanted = request.next_burst(offset, settings.mtu(), burst);
            let gather = |bytes| host.gather(&request.wqe, offset, bytes);
            match lend_resident(wanted, settings.mtu(), gather) {
                Ok(Some(gathered)) => bytes = gathered,
                Ok(None) => return Ok(Step::Idle),
                // Completions are in order, so the error waits until this is the oldest request.
                Err(_) if self.cursor > 0 => return Ok(Step::Idle),
                Err(cause) => return Err(Failure::new(LocalProtection, cause)),
            }
        }
        let header = request.header(settings, body, Psn::new(self.next), offset, bytes);
        if self.next < self.first_unsent {
            host.add(Counter::Retransmissions, header.packets);
        }
        if header.last {
            self.next = *end;
            self.cursor += 1;
        } else {
            self.next += u64::from(header.packets);
        }
        self.first_unsent = self.first_unsent.max(self.next);
        self.start_timer(host.now());
        self.waiting_since.get_or_insert(host.now());
        Ok(Step::Sent(Header {
            read_depth,
            ..header
        }))
    }

    /// Acknowledges every PSN before `until`. False if a read or an atomic there lacks its
    /// response.
    fn acknowledge(&mut self, until: u64, host: &mut impl Host<Wqe = W>) -> bool {
        while self.unacknowledged < until {
            match self.started.front() {
                Some(oldest) if !oldest.request.needs_response() => {
                    self.advance(until.min(oldest.end), host);
                }
                _ => return false,
            }
        }
        true
    }

    /// Records progress within the oldest request, up to its end at most.
    fn advance(&mut self, until: u64, host: &mut impl Host<Wqe = W>) {
        if let Some(window) = &mut self.window {
            window.grow(until - self.unacknowledged);
        }
        self.unacknowledged = until;
        self.next = self.next.max(until);
        (self.retries, self.rnr_retries, self.recovering) = (0, 0, false);
        self.waiting_since = (until < self.first_unsent).then(|| host.now());
        self.got_rnr_nak = false;
        // The next step restarts the timer, so that time in the run queue does not count.
        self.timer = Timer::Off;
        if self.started.front().is_some_and(|s| s.end == until) {
            self.complete_oldest(host);
        }
    }

    fn complete_oldest(&mut self, host: &mut impl Host<Wqe = W>) {
        if let Some(oldest) = self.started.pop_front() {
            self.cursor = self.cursor.saturating_sub(1);
            host.complete_send(&oldest.request, Ok(()));
        }
    }

    /// Starts the response timer if a packet is unacknowledged, unless it is running.
    fn start_timer(&mut self, now: Nanos) {
        if self.timer == Timer::Off && self.unacknowledged < self.next {
            self.timer = Timer::Response(now);
        }
    }

    fn retry(&mut self, settings: &Settings, cause: Cause) -> Result<(), Failure> {
        if self.retries >= settings.retry_count {
            return Err(Failure::new(RetryExceeded, cause));
        }
        self.retries += 1;
        self.window.iter_mut().for_each(Window::halve);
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
