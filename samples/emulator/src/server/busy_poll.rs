// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Adaptive busy polling for the next WQE.
//!
//! Polling pays when the posting guest has a core of its own. When the guest needs this thread's
//! core, polling only delays it. Only trying tells the two apart, so each QP has a history of how
//! polling went after its requests.

use crate::fabric::Fabric;
use ferro_ib::Nanos;

/// How long to poll. An emulated guest answers a message within a few microseconds.
const POLL_TIME: Nanos = 20_000;
/// After this many failures in a row, the backoff stays at 2 to this power.
const MAX_FAILURES: u8 = 7;
/// QPs are hashed onto this many histories. A collision costs only speed.
const HISTORIES: usize = 64;

#[derive(Clone, Copy, Default)]
struct History {
    failures: u8,
    /// How many more opportunities to skip.
    skips_left: u8,
}

impl History {
    /// Runs `wait` unless it is backing off, and says whether it found work.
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

    /// Polls for more work if that has paid after the last requester, and says whether it came.
    pub fn poll(&mut self, fabric: &mut Fabric, now: impl Fn() -> Nanos) -> bool {
        let Some((node, qpn)) = fabric.take_last_requester() else {
            return false;
        };
        // Nodes number their QPs alike, so the node is part of the hash.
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
