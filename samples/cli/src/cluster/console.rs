// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Reads a guest's serial console, and shows the kernel's bug reports as they come.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

/// Logged to learn that the console has caught up with the kernel's log.
pub const MARK: &str = "ferro-agent: console mark";

const RECENT_LINES: usize = 30;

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

/// What the DMA checker says when it starts, and which is no report.
const HARMLESS: [&str; 2] = ["DMA-API: preallocated", "DMA-API: debugging enabled"];

#[derive(Default)]
struct State {
    recent: VecDeque<String>,
    report: Option<String>,
    marks: usize,
    closed: bool,
}

#[derive(Default)]
pub struct Console {
    state: Mutex<State>,
    changed: Condvar,
}

impl Console {
    /// Shows every line if `verbose`, and otherwise those from the first report on.
    pub fn watch(node: String, serial: impl Read + Send + 'static, verbose: bool) -> Arc<Self> {
        let console = Arc::new(Self::default());
        let shared = console.clone();
        thread::spawn(move || {
            for line in BufReader::new(serial).split(b'\n').map_while(Result::ok) {
                let line = String::from_utf8_lossy(&line)
                    .replace(|c: char| c.is_control() && c != '\t', "");
                if let Some(mut state) = shared.unless_mark(&line) {
                    if state.report.is_none() && is_report(&line) {
                        state.report = Some(message(&line).to_owned());
                    }
                    if verbose || state.report.is_some() {
                        eprintln!("{node} kernel: {line}");
                    }
                    if state.recent.len() == RECENT_LINES {
                        state.recent.pop_front();
                    }
                    state.recent.push_back(line);
                }
            }
            shared.state.lock().unwrap().closed = true;
            shared.changed.notify_all();
        });
        console
    }

    fn unless_mark(&self, line: &str) -> Option<std::sync::MutexGuard<State>> {
        let mut state = self.state.lock().unwrap();
        if !line.ends_with(MARK) {
            return Some(state);
        }
        state.marks += 1;
        self.changed.notify_all();
        None
    }

    /// How many marks have been seen.
    pub fn marks(&self) -> usize {
        self.state.lock().unwrap().marks
    }

    /// Waits until more than `seen` marks have come or the console closes; false if they did not.
    pub fn await_mark(&self, seen: usize, limit: Duration) -> bool {
        let state = self.state.lock().unwrap();
        let waiting = |state: &mut State| state.marks <= seen && !state.closed;
        self.changed
            .wait_timeout_while(state, limit, waiting)
            .unwrap()
            .0
            .marks
            > seen
    }

    /// The first line of the first report.
    pub fn report(&self) -> Option<String> {
        self.state.lock().unwrap().report.clone()
    }

    /// The last lines, each after a newline.
    pub fn tail(&self) -> String {
        self.state
            .lock()
            .unwrap()
            .recent
            .iter()
            .flat_map(|line| ["\n  ", line])
            .collect()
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
