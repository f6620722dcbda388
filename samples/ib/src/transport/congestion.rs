// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Congestion control for RoCE, where no credits keep a sender from overrunning the network.
//!
//! A [`Window`] bounds the requests in flight, and shrinks on loss. Read responses, UC and UD are
//! never acknowledged, so what slows them, and any traffic after a CNP, is a [`RateLimiter`].

use crate::{wire::roce::ACK_REQUEST_INTERVAL, Nanos};

const SECOND: u64 = 1_000_000_000;

/// The most unacknowledged packets, with additive increase and multiplicative decrease.
#[derive(Clone, Copy, Debug)]
pub(super) struct Window {
    packets: u64,
    /// Packets acknowledged since it last changed.
    acknowledged: u64,
}

impl Window {
    const MIN: u64 = ACK_REQUEST_INTERVAL as u64;
    /// A quarter of what a Linux network device queues.
    const MAX: u64 = 256;
    pub const INITIAL: Self = Self {
        packets: 64,
        acknowledged: 0,
    };

    pub fn packets(&self) -> u64 {
        self.packets
    }

    pub fn grow(&mut self, acknowledged: u64) {
        self.acknowledged += acknowledged;
        if self.acknowledged >= self.packets {
            (self.packets, self.acknowledged) = (Self::MAX.min(self.packets + 1), 0);
        }
    }

    pub fn halve(&mut self) {
        (self.packets, self.acknowledged) = (Self::MIN.max(self.packets / 2), 0);
    }
}

/// Spaces a QP's packets out after congestion, and lets it regain the line rate while it sends.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RateLimiter(Option<Limit>);

#[derive(Clone, Copy, Debug)]
struct Limit {
    bytes_per_second: u64,
    next_send: Nanos,
    next_decrease: Nanos,
    next_increase: Nanos,
    /// Whether the QP has been held back, and so must be woken at `next_send`.
    is_holding: bool,
}

impl RateLimiter {
    /// 40 Gb/s and 10 Mb/s.
    const LINE_RATE: u64 = 5_000_000_000;
    const MIN_RATE: u64 = 1_250_000;
    /// Signals that are closer together tell of the same congestion.
    const DECREASE_INTERVAL: Nanos = 250_000;
    const INCREASE_INTERVAL: Nanos = 1_000_000;
    /// How much lateness a sender may make up for, and the time that one burst takes.
    const SLACK: Nanos = 100_000;

    /// Halves the rate.
    pub fn slow_down(&mut self, now: Nanos) {
        let limit = self.0.get_or_insert(Limit {
            bytes_per_second: Self::LINE_RATE,
            next_send: now,
            next_decrease: now,
            next_increase: now,
            is_holding: false,
        });
        limit.next_increase = now + Self::INCREASE_INTERVAL;
        if now >= limit.next_decrease {
            limit.bytes_per_second = Self::MIN_RATE.max(limit.bytes_per_second / 2);
            limit.next_decrease = now + Self::DECREASE_INTERVAL;
        }
    }

    /// The largest burst up to `wanted` that may be sent now, or `None` if the QP must wait.
    #[inline]
    pub fn admit(&mut self, wanted: u32, now: impl FnOnce() -> Nanos) -> Option<u32> {
        let Some(limit) = &mut self.0 else {
            return Some(wanted);
        };
        if now() < limit.next_send {
            limit.is_holding = true;
            return None;
        }
        limit.is_holding = false;
        let bytes = limit.bytes_per_second * Self::SLACK / SECOND;
        Some(wanted.min(1 << bytes.ilog2()))
    }

    /// Accounts for what was sent. Each interval without congestion adds an eighth to the rate.
    #[inline]
    pub fn charge(&mut self, bytes: u32, now: impl FnOnce() -> Nanos) {
        let Some(limit) = &mut self.0 else { return };
        let now = now();
        limit.next_send = limit.next_send.max(now.saturating_sub(Self::SLACK))
            + u64::from(bytes) * SECOND / limit.bytes_per_second;
        if now >= limit.next_increase {
            limit.bytes_per_second += limit.bytes_per_second / 8;
            limit.next_increase = now + Self::INCREASE_INTERVAL;
        }
        self.0
            .take_if(|limit| limit.bytes_per_second >= Self::LINE_RATE);
    }

    /// When a QP that is being held back may go on.
    #[inline]
    pub fn held_until(&self) -> Option<Nanos> {
        let limit = self.0.as_ref()?;
        limit.is_holding.then_some(limit.next_send)
    }
}
