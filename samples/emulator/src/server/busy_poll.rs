// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Whether to wait awake for the next request.
//!
//! That pays when its poster has a core of its own. When it needs this thread's core, waiting only
//! holds it up. Nothing tells the two apart but trying, so each QP has a history of how waiting
//! went after its requests. In a ping-pong on two cores it succeeds after one end and not the other.

use crate::fabric::Fabric;
use ferro_ib::Nanos;

/// How long to wait. An emulated guest answers a message in a few microseconds.
const POLL_TIME: Nanos = 20_000;
/// After this many failures in a row, one chance in 2 to this power is taken.
const MAX_FAILURES: u8 = 7;
/// QPs that share a history only spoil each other's guesses.
const HISTORIES: usize = 64;

#[derive(Clone, Copy, Default)]
struct History {
    failures: u8,
    /// Chances to let pass before the next try.
    skips_left: u8,
}

impl History {
    /// Runs `wait` unless it has kept failing, and says whether it found work.
    fn attempt(&mut self, wait: impl FnOnce() -> bool) -> bool {
        if self.skips_left > 0 {
            self.skips_left -= 1;
            return false;
        }
        let found = wait();
        if found {
            self.failures = 0;
        } else {
            self.skips_left = (1 << self.failures) - 1;
            self.failures = MAX_FAILURES.min(self.failures + 1);
        }
        found
    }
}

pub(super) struct BusyPoller([History; HISTORIES]);

impl BusyPoller {
    pub fn new() -> Self {
        Self([History::default(); HISTORIES])
    }

    /// Waits for more work if that has paid after the last requester's, and says whether it came.
    pub fn poll(&mut self, fabric: &mut Fabric, now: impl Fn() -> Nanos) -> bool {
        let Some((node, qpn)) = fabric.take_last_requester() else {
            return false;
        };
        // Nodes number their QPs alike, so each starts at another history.
        self.0[(qpn as usize + 13 * node) % HISTORIES].attempt(|| spin(fabric, now))
    }
}

fn spin(fabric: &mut Fabric, now: impl Fn() -> Nanos) -> bool {
    let end = now() + POLL_TIME;
    loop {
        // The clock is read first, so that being preempted does not count as a failure.
        let is_late = now() > end;
        let found = fabric.poll_send_queues();
        if found || is_late {
            return found;
        }
        std::hint::spin_loop();
    }
}

#[cfg(test)]
mod tests {
    use super::History;

    fn tries(history: &mut History, opportunities: usize, outcome: bool) -> usize {
        let mut tries = 0;
        for _ in 0..opportunities {
            history.attempt(|| {
                tries += 1;
                outcome
            });
        }
        tries
    }

    #[test]
    fn failures_make_tries_rare_and_a_success_brings_them_back() {
        let mut history = History::default();
        assert_eq!(tries(&mut history, 127, false), 7);
        assert_eq!(tries(&mut history, 1280, false), 10);
        assert_eq!(tries(&mut history, 100, true), 100);
        assert_eq!(tries(&mut history, 1, false), 1);
        assert_eq!(tries(&mut history, 100, true), 100);
    }
}
