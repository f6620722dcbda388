// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Reads a guest's serial console, and shows the kernel's bug reports as they come.

use crate::process::TAIL_LINES;
use std::io::{BufRead, BufReader, Read};
use std::sync::{Arc, Condvar, Mutex};
use std::{collections::VecDeque, thread, time::Duration};

/// When the console shows this line, it has shown everything that was logged before it.
pub const MARKER: &str = "ferro-agent: console mark";
/// How long to wait for the last output of a guest that has stopped.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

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
    markers: usize,
    closed: bool,
}

#[derive(Default)]
pub struct Console {
    state: Mutex<State>,
    changed: Condvar,
}

impl Console {
    /// Prints every line if `verbose`, and otherwise those from the first bug report on.
    pub fn watch(node: String, serial: impl Read + Send + 'static, verbose: bool) -> Arc<Self> {
        let console = Arc::new(Self::default());
        let shared = console.clone();
        thread::spawn(move || {
            for line in BufReader::new(serial).split(b'\n').map_while(Result::ok) {
                let is_control = |c: char| c.is_control() && c != '\t';
                let line = String::from_utf8_lossy(&line).replace(is_control, "");
                let mut state = shared.state.lock().unwrap();
                if line.ends_with(MARKER) {
                    state.markers += 1;
                    shared.changed.notify_all();
                    continue;
                }
                if state.first_bug.is_none() && is_report(&line) {
                    state.first_bug = Some(message(&line).to_owned());
                }
                if verbose || state.first_bug.is_some() {
                    eprintln!("{node} kernel: {line}");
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

    /// How many markers have been seen.
    pub fn markers(&self) -> usize {
        self.state.lock().unwrap().markers
    }

    /// Waits for more than `seen` markers. False after the timeout, or if the console closes first.
    pub fn wait_for_marker(&self, seen: usize, timeout: Duration) -> bool {
        let state = self.state.lock().unwrap();
        let waiting = |state: &mut State| state.markers <= seen && !state.closed;
        let waited = self.changed.wait_timeout_while(state, timeout, waiting);
        waited.unwrap().0.markers > seen
    }

    /// Waits briefly for the console to close.
    pub fn drain(&self) {
        self.wait_for_marker(usize::MAX, DRAIN_TIMEOUT);
    }

    /// The first line of the first bug report.
    pub fn first_bug(&self) -> Option<String> {
        self.state.lock().unwrap().first_bug.clone()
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
