// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Reads a guest's serial console, and shows the kernel's bug reports as they come.

use crate::{process::TAIL_LINES, COMMAND_TIMEOUT};
use std::io::{BufRead, BufReader, Read};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};
use std::{collections::VecDeque, thread};

/// Where the lines go that are for the user to see.
pub type Sink = Arc<dyn Fn(String) + Send + Sync>;

/// When the console shows this and a number, it has shown everything that was logged before.
const MARKER: &str = "ferro-agent: console mark ";
/// How long to wait for the last output of a guest that has stopped.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
const PAUSE_CHECK_INTERVAL: Duration = Duration::from_millis(200);

/// How the first line of an oops, a warning or a checker's report starts.
const REPORTS: [&str; 17] = [
    "BUG:",
    "DMA-API: ",
    "DMAR: [DMA ",
    "DMAR: [INTR-REMAP]",
    "INFO: possible",
    "INFO: task ",
    "INFO: trying to register non-static key",
    "Kernel panic",
    "Oops",
    "UBSAN:",
    "WARNING:",
    "general protection fault",
    "kernel BUG",
    "rcu: INFO:",
    "rust_kernel: panicked",
    "unreferenced object",
    "watchdog: BUG:",
];

/// The DMA checker's start-up messages.
const HARMLESS: [&str; 2] = ["DMA-API: preallocated", "DMA-API: debugging enabled"];

#[derive(Default)]
struct State {
    tail: VecDeque<String>,
    first_bug: Option<String>,
    last_marker: u64,
    closed: bool,
}

#[derive(Default)]
pub struct Console {
    state: Mutex<State>,
    changed: Condvar,
    markers_sent: AtomicU64,
}

impl Console {
    /// Passes on every line if `verbose`, and otherwise those from the first bug report on.
    pub fn watch(
        node: String,
        serial: impl Read + Send + 'static,
        verbose: bool,
        sink: Sink,
    ) -> Arc<Self> {
        let console = Arc::new(Self::default());
        let shared = console.clone();
        thread::spawn(move || {
            for line in BufReader::new(serial).split(b'\n').map_while(Result::ok) {
                let is_control = |c: char| c.is_control() && c != '\t';
                let line = String::from_utf8_lossy(&line).replace(is_control, "");
                let mut state = shared.state.lock().unwrap();
                if let Some(Ok(number)) = line.split_once(MARKER).map(|(_, rest)| rest.parse()) {
                    state.last_marker = state.last_marker.max(number);
                    shared.changed.notify_all();
                    continue;
                }
                if state.first_bug.is_none() && is_report(&line) {
                    state.first_bug = Some(message(&line).to_owned());
                }
                if verbose || state.first_bug.is_some() {
                    sink(format!("{node} kernel: {line}"));
                }
                if state.tail.len() == TAIL_LINES {
                    state.tail.pop_front();
                }
                state.tail.push_back(line);
            }
            shared.state.lock().unwrap().closed = true;
            shared.changed.notify_all();
        });
        console
    }

    /// Waits for a line that `log` must put in the kernel's log. False if it does not come, unless
    /// that is because the guest `is_paused`.
    pub fn catch_up(&self, log: impl FnOnce(String), is_paused: impl Fn() -> bool) -> bool {
        let number = self.markers_sent.fetch_add(1, Relaxed) + 1;
        log(format!("{MARKER}{number}"));
        let deadline = Instant::now() + COMMAND_TIMEOUT;
        while !self.wait_for_marker(number, PAUSE_CHECK_INTERVAL) && !is_paused() {
            if self.state.lock().unwrap().closed || Instant::now() > deadline {
                return false;
            }
        }
        true
    }

    /// False after the timeout, or if the console closes first.
    fn wait_for_marker(&self, number: u64, timeout: Duration) -> bool {
        let state = self.state.lock().unwrap();
        let waiting = |state: &mut State| state.last_marker < number && !state.closed;
        let waited = self.changed.wait_timeout_while(state, timeout, waiting);
        waited.unwrap().0.last_marker >= number
    }

    /// Waits briefly for the console to close.
    pub fn drain(&self) {
        self.wait_for_marker(u64::MAX, DRAIN_TIMEOUT);
    }

    /// The first line of the first bug report.
    pub fn first_bug(&self) -> Option<String> {
        self.state.lock().unwrap().first_bug.clone()
    }

    /// Like [`Self::first_bug`], and then watches for the next.
    pub fn take_bug(&self) -> Option<String> {
        self.state.lock().unwrap().first_bug.take()
    }

    /// The last lines, each after a newline.
    pub fn tail(&self) -> String {
        let state = self.state.lock().unwrap();
        state.tail.iter().flat_map(|line| ["\n  ", line]).collect()
    }
}

/// A line without its time stamp and caller.
fn message(mut line: &str) -> &str {
    while let Some((_, rest)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        line = rest;
    }
    line.trim_start()
}

fn is_report(line: &str) -> bool {
    let message = message(line);
    let starts = |start: &&str| message.starts_with(start);
    (REPORTS.iter().any(starts) && !HARMLESS.iter().any(starts))
        || message.contains("[ cut here ]")
        || message.contains("new suspected memory leaks")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reports_are_told_from_chatter() {
        for line in [
            "[    3.1] ------------[ cut here ]------------",
            "[    3.1][    T1] BUG: KASAN: slab-use-after-free in f+0x1/0x2",
            "[   13.1] WARNING: possible circular locking dependency detected",
            "[    3.1] DMA-API: ferro 0000:01:00.0: device driver has pending DMA allocations",
            "[    3.1] DMAR: [DMA Write NO_PASID] Request device [01:00.0] fault addr 0x1000",
            "[    3.1] kmemleak: 2 new suspected memory leaks (see /sys/kernel/debug/kmemleak)",
            "[    3.1] Oops: general protection fault",
        ] {
            assert!(is_report(line), "{line}");
        }
        for line in [
            "[    0.1] Speculative Return Stack Overflow: WARNING: See the documentation",
            "[    0.1] DMA-API: preallocated 65536 debug entries",
            "[    3.1] ferro: loading out-of-tree module taints kernel.",
            "",
        ] {
            assert!(!is_report(line), "{line}");
        }
    }
}
