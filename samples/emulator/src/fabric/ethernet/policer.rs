// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A token bucket that limits a rate of frames.

use ferro_ib::Nanos;

#[derive(Clone, Debug)]
pub(super) struct Policer {
    interval: Nanos,
    burst: u64,
    /// The time up to which the allowance has been used.
    used_until: Nanos,
}

impl Policer {
    pub const fn new(frames_per_second: u64, burst: u64) -> Self {
        Self {
            interval: 1_000_000_000 / frames_per_second,
            burst,
            used_until: 0,
        }
    }

    pub fn admits(&mut self, now: Nanos) -> bool {
        let used_until = self.used_until.max(now) + self.interval;
        let admits = used_until <= now + self.burst * self.interval;
        if admits {
            self.used_until = used_until;
        }
        admits
    }
}
