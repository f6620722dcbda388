// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One direction of a cable: its rate and delay, its VLs' queues, and their credits.
//!
//! A packet takes credits when it starts to cross. It keeps them until it has reached an adapter,
//! or has started on the next link. So a busy link holds up the links that feed it, and loses nothing.

use super::{transit::Stored, PortId};
use ferro_ib::{
    management::{Arbiter, ManagedPort, DATA_VLS},
    Nanos,
};
use std::{collections::VecDeque, num::NonZeroU64};

const MICROSECOND: Nanos = 1000;
/// The most that is on one VL of a link, however long its delay.
const MAX_BYTES_IN_FLIGHT: u64 = 32 << 20;
const MAX_FRAMES_IN_FLIGHT: usize = 1 << 16;

/// How fast a link carries packets. The default takes no time at all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timing {
    pub bits_per_second: Option<NonZeroU64>,
    pub delay: Nanos,
}

impl Timing {
    pub fn at_rate(bits_per_second: NonZeroU64) -> Self {
        Self {
            bits_per_second: Some(bits_per_second),
            delay: 0,
        }
    }

    /// How long it takes to send these bytes.
    pub fn time_of(&self, bytes: u64) -> Nanos {
        (self.bits_per_second).map_or(0, |rate| (bytes * 8_000_000_000).div_ceil(rate.get()))
    }

    /// The bytes that the link carries in this time, within bounds.
    fn bytes_in(&self, time: Nanos, least: u64, most: u64) -> u64 {
        self.bits_per_second.map_or(most, |rate| {
            let bytes = u128::from(rate.get()) * u128::from(time) / 8_000_000_000;
            bytes.clamp(least.into(), most.into()) as u64
        })
    }

    /// The largest burst, a power of two. Links store and forward whole bursts, so they are short.
    pub fn burst(&self) -> u32 {
        1 << self.bytes_in(60 * MICROSECOND, 256, 64 << 10).ilog2()
    }

    /// What a port buffers for each VL.
    fn buffer(&self) -> u64 {
        self.bytes_in(250 * MICROSECOND, 16 << 10, 256 << 10)
    }

    /// Enough that a link's delay does not lower its rate.
    fn credits(&self) -> u64 {
        match self.delay {
            0 => self.buffer(),
            delay => self.buffer() + self.bytes_in(delay, 0, MAX_BYTES_IN_FLIGHT),
        }
    }

    /// What may wait from senders that nothing holds back, such as QP 1 or a network interface.
    fn lossy_capacity(&self) -> u64 {
        self.buffer() + self.bytes_in(20_000 * MICROSECOND, 256 << 10, 4 << 20)
    }
}

/// A VL of a link.
#[derive(Clone, Copy, Debug)]
pub(super) struct LaneId {
    pub link: usize,
    pub lane: u8,
}

#[derive(Debug)]
pub(super) enum Content {
    Packet(Box<Stored>),
    /// From or for a network interface.
    Ethernet(Vec<u8>),
}

#[derive(Debug)]
pub(super) struct Queued {
    pub content: Content,
    pub bytes: u64,
    /// The VL whose credits it holds.
    pub credited: Option<LaneId>,
}

#[derive(Debug, Default)]
pub(super) struct Lane {
    waiting: VecDeque<Queued>,
    waiting_bytes: u64,
    /// What holds its credits.
    held_bytes: u64,
    held_frames: usize,
    /// Set when the buffer is full, until it is half empty. QPs wait meanwhile.
    pub is_full: bool,
    /// Since when it has had a packet and no credits.
    starved_since: Option<Nanos>,
}

impl Lane {
    fn has_credits(&self, timing: &Timing) -> bool {
        self.held_bytes < timing.credits() && self.held_frames < MAX_FRAMES_IN_FLIGHT
    }

    pub fn take_credits(&mut self, bytes: u64) {
        (self.held_bytes, self.held_frames) = (self.held_bytes + bytes, self.held_frames + 1);
    }

    pub fn return_credits(&mut self, bytes: u64) {
        (self.held_bytes, self.held_frames) = (self.held_bytes - bytes, self.held_frames - 1);
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn waiting_frames(&self) -> usize {
        self.waiting.len()
    }

    pub fn has_lossy_room(&self, timing: &Timing) -> bool {
        self.waiting_bytes < timing.lossy_capacity()
    }

    pub fn push(&mut self, queued: Queued, timing: &Timing) {
        self.waiting_bytes += queued.bytes;
        self.is_full |= self.waiting_bytes >= timing.buffer();
        self.waiting.push_back(queued);
    }

    pub fn pop(&mut self, timing: &Timing) -> Option<Queued> {
        let queued = self.waiting.pop_front()?;
        self.waiting_bytes -= queued.bytes;
        self.is_full &= self.waiting_bytes > timing.buffer() / 2;
        self.starved_since = None;
        Some(queued)
    }
}

/// The state of a link that has packets, or has lent credits.
#[derive(Debug, Default)]
pub(super) struct Queues {
    pub lanes: [Lane; DATA_VLS],
    /// With their arrival times.
    pub in_flight: VecDeque<(Nanos, Queued)>,
    /// When the link will have sent the last packet's last bit.
    busy_until: Nanos,
    arbiter: Arbiter,
    /// Since when it has had packets, and credits for none of them.
    stalled_since: Option<Nanos>,
    /// Its entry in the links' events.
    pub next_event: Option<Nanos>,
}

impl Queues {
    pub fn is_idle(&self) -> bool {
        let is_idle = |lane: &Lane| lane.is_empty() && lane.held_frames == 0;
        self.lanes.iter().all(is_idle)
    }

    /// The VL that starts a packet now, if any does.
    pub fn arbitrate(&mut self, port: &ManagedPort, timing: &Timing, now: Nanos) -> Option<u8> {
        if now < self.busy_until {
            return None;
        }
        let ready = self
            .lanes
            .each_mut()
            .map(|lane| match lane.waiting.front() {
                Some(next) if lane.has_credits(timing) => {
                    lane.starved_since = None;
                    next.bytes
                }
                next => {
                    lane.starved_since = next.and(lane.starved_since.or(Some(now)));
                    0
                }
            });
        let (tables, high_limit) = port.arbitration();
        let lane = self.arbiter.pick(tables, high_limit, &ready);
        if lane.is_none() && !self.lanes.iter().all(Lane::is_empty) {
            self.stalled_since = Some(now);
        }
        lane.map(|lane| lane as u8)
    }

    /// Puts a packet on the wire, where it holds the credits of `lane`.
    pub fn launch(&mut self, lane: LaneId, mut queued: Queued, timing: &Timing, now: Nanos) {
        self.busy_until = now + timing.time_of(queued.bytes);
        self.lanes[usize::from(lane.lane)].take_credits(queued.bytes);
        queued.credited = Some(lane);
        (self.in_flight).push_back((self.busy_until + timing.delay, queued));
    }

    /// How long the link has waited for credits since the last call.
    pub fn take_stall(&mut self, now: Nanos) -> Nanos {
        (self.stalled_since.take()).map_or(0, |since| now.saturating_sub(since))
    }

    /// The VL whose first packet has waited longest for credits, and since when.
    pub fn most_starved(&self) -> Option<(Nanos, u8)> {
        let since = self.lanes.iter().map(|lane| lane.starved_since);
        since
            .zip(0..)
            .filter_map(|(at, lane)| Some((at?, lane)))
            .min()
    }

    /// When a packet next arrives or can start, unless credits come first.
    pub fn next_change(&self, now: Nanos) -> Option<Nanos> {
        let waits = self.busy_until > now && !self.lanes.iter().all(Lane::is_empty);
        let arrival = self.in_flight.front().map(|(arrival, _)| *arrival);
        arrival
            .into_iter()
            .chain(waits.then_some(self.busy_until))
            .min()
    }
}

#[derive(Debug)]
pub(super) struct Link {
    pub ends: [PortId; 2],
    pub timing: Timing,
    /// `None` while it is idle, as nearly all links of a large fabric are.
    pub queues: Option<Box<Queues>>,
}

impl Link {
    /// Whether a packet sent now would arrive at once. It then needs neither a queue nor a copy.
    #[inline]
    pub fn is_immediate(&self, lane: u8) -> bool {
        self.timing == Timing::default()
            && self.queues.as_deref().is_none_or(|queues| {
                let lane = &queues.lanes[usize::from(lane)];
                queues.in_flight.is_empty() && lane.is_empty() && lane.has_credits(&self.timing)
            })
    }

    pub fn lane(&mut self, lane: u8) -> &mut Lane {
        &mut self.queues.get_or_insert_default().lanes[usize::from(lane)]
    }
}
