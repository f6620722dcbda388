// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Adaptive busy polling for the next WQE, and for the next command of a burst.
//!
//! Polling pays when the posting guest has a core of its own. When the guest needs this thread's
//! core, polling only delays it. Only trying tells the two apart, so each QP has a history of how
//! polling went after its requests.

use crate::fabric::Fabric;
use ferro_ib::Nanos;

/// How long to poll. An emulated guest answers a message within a few microseconds.
const POLL_TIME: Nanos = 20_000;
/// Commands that are closer together than this are a burst. A doorbell and waking this thread for
/// each would take longer than most verbs do.
const BURST_GAP: Nanos = 150_000;
/// The next command of a burst is polled for during a quarter more than the last gap, plus this.
const BURST_SLACK: Nanos = 20_000;
/// A stream of system calls would slow a guest that runs on the same core's other thread.
const LOOKS_PER_SYSTEM_CALL: usize = 128;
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

/// Polls a node's shadow doorbell during a burst of commands.
#[derive(Default)]
pub(super) struct BurstPoller {
    history: History,
    last_command: Option<Nanos>,
    /// The node, and until when its next command would continue the burst.
    burst: Option<(usize, Nanos)>,
}

impl BurstPoller {
    pub fn note_command(&mut self, node: usize, now: Nanos) {
        let gap = self
            .last_command
            .replace(now)
            .map(|previous| now - previous);
        let gap = gap.filter(|&gap| gap < BURST_GAP);
        self.burst = gap.map(|gap| (node, now + gap + gap / 4 + BURST_SLACK));
    }

    /// After a command of a burst, polls until the next one comes, there is other work or the burst
    /// has ended. Says whether there is work.
    pub fn poll(
        &mut self,
        fabric: &mut Fabric,
        now: impl Fn() -> Nanos,
        mut has_other_work: impl FnMut() -> bool,
    ) -> bool {
        let Some((node, end)) = self.burst.take() else {
            return false;
        };
        let hca = fabric.hca(node);
        self.history.attempt(|| {
            hca.start_polling_commands();
            let found = loop {
                let is_late = now() > end;
                let has_command = (0..LOOKS_PER_SYSTEM_CALL).any(|_| {
                    std::hint::spin_loop();
                    hca.poll_commands()
                });
                let found = has_command || has_other_work();
                if found || is_late {
                    break found;
                }
            };
            hca.stop_polling_commands() || found
        })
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
    use super::{BurstPoller, History, BURST_GAP};
    use crate::fabric::{Fabric, Lids};
    use std::cell::Cell;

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
    fn only_a_burst_of_commands_is_polled_after_and_not_for_long() {
        let (mut poller, clock) = (BurstPoller::default(), Cell::new(0));
        let mut fabric = Fabric::new(1, 1, Lids::Static);
        let mut looks_after = |gap| {
            clock.set(clock.get() + gap);
            poller.note_command(0, clock.get());
            let mut looks = 0;
            let look = || {
                looks += 1;
                clock.set(clock.get() + BURST_GAP / 10);
                false
            };
            assert!(!poller.poll(&mut fabric, || clock.get(), look));
            looks
        };
        assert_eq!(
            [0, BURST_GAP, BURST_GAP - 1].map(&mut looks_after),
            [0, 0, 15]
        );
        assert_eq!(looks_after(0), 0);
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
