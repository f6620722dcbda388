// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Guests' clocks.
//!
//! Guests share the host's TSC. Linux calibrates it against an emulated timer as it boots, and if
//! the host stalls the guest just then, its clock runs at the wrong rate for good. So the host
//! measures the rate, and passes it on the kernel command line.

use crate::Node;
use anyhow::{ensure, Result};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// A reading is accurate to well under a microsecond, so this gives the rate to 1 in 100,000.
const CALIBRATION_TIME: Duration = Duration::from_millis(20);
/// Of this many readings of a clock, the quickest is used.
const ATTEMPTS: usize = 16;

pub static TSC_KHZ: LazyLock<u128> = LazyLock::new(|| {
    let read = || quickest(safe_arch::read_timestamp_counter);
    let (start, start_took, first) = read();
    std::thread::sleep(CALIBRATION_TIME);
    let (end, end_took, last) = read();
    let time = (end + end_took / 2) - (start + start_took / 2);
    u128::from(last.wrapping_sub(first)) * 1_000_000 / time.as_nanos()
});

/// When the quickest call of `read` started, how long it took, and its result.
fn quickest<T>(mut read: impl FnMut() -> T) -> (Instant, Duration, T) {
    let attempts = (0..ATTEMPTS).map(|_| {
        let (start, value) = (Instant::now(), read());
        (start, start.elapsed(), value)
    });
    attempts.min_by_key(|a| a.1).expect("there are attempts")
}

/// A guest's time, as read at some moment between two times of the host.
pub struct ClockReading {
    earliest: Instant,
    latest: Instant,
    seconds: f64,
}

impl ClockReading {
    /// Reads a guest's clock.
    pub fn take(node: &Node) -> Result<Self> {
        let script = "while read; do echo $EPOCHREALTIME; done";
        let mut clock = node.start_interactive(["bash", "-c", script])?;
        let (earliest, took, reply) = quickest(|| clock.request(""));
        Ok(Self {
            earliest,
            latest: earliest + took,
            seconds: reply?.parse()?,
        })
    }

    /// Fails unless the guest's clock has since kept the host's rate, within the relative `error`.
    pub fn check_rate(&self, node: &Node, error: f64) -> Result<()> {
        let now = Self::take(node)?;
        let guest = now.seconds - self.seconds;
        let min = (now.earliest - self.latest).as_secs_f64();
        let max = (now.latest - self.earliest).as_secs_f64();
        ensure!(
            (min * (1.0 - error)..max * (1.0 + error)).contains(&guest),
            "{}'s clock counted {guest:.3} s while the host's counted {min:.3} to {max:.3} s",
            node.name
        );
        Ok(())
    }
}
