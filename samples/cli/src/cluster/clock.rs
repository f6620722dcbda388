// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The rate of the cycle counter, which guests share with the host.
//!
//! Linux would measure it against an emulated timer as it boots. If the host stalls the guest
//! just then, the guest's clock is wrong for good, and can run many times too fast.

use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

/// A reading is good to well under a microsecond, so this gives the rate to about 1 in 100,000.
const SPAN: Duration = Duration::from_millis(20);
const TRIES: usize = 16;

pub static TSC_KHZ: LazyLock<u128> = LazyLock::new(|| {
    let (start, first) = reading();
    thread::sleep(SPAN);
    let (end, last) = reading();
    u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos()
});

/// The kernel parameter that spares a guest the measurement.
pub fn parameter() -> String {
    format!("tsc_early_khz={}", *TSC_KHZ)
}

/// The time and the counter at one moment, from the try that was disturbed least.
fn reading() -> (Instant, u64) {
    let tries = (0..TRIES).map(|_| {
        let before = Instant::now();
        let cycles = safe_arch::read_timestamp_counter();
        (before.elapsed(), before, cycles)
    });
    let (took, before, cycles) = tries.min().expect("there are tries");
    (before + took / 2, cycles)
}
