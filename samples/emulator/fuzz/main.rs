// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The device tests' fuzz targets under libFuzzer. `FERRO_FUZZ` names the one to run.
//! `scripts/ferro soak fuzz` builds this with the instrumentation that it needs.

#![no_main]
// The tests use more of their driver than the targets do.
#![allow(dead_code, unused_imports)]

#[path = "../tests/device/driver.rs"]
mod driver;
#[path = "../tests/device/ethernet.rs"]
mod ethernet;
#[path = "../tests/device/fuzz/mod.rs"]
mod fuzz;
#[path = "../tests/device/heap.rs"]
mod heap;
#[path = "../tests/device/medium.rs"]
mod medium;
#[path = "../tests/device/pair.rs"]
mod pair;

use std::sync::LazyLock;

static TARGET: LazyLock<fuzz::Target> = LazyLock::new(|| {
    let wanted = std::env::var("FERRO_FUZZ").unwrap_or_default();
    let found = fuzz::TARGETS.iter().find(|target| target.0 == wanted);
    let names = Vec::from_iter(fuzz::TARGETS.iter().map(|target| target.0));
    (found.unwrap_or_else(|| panic!("set FERRO_FUZZ to one of {names:?}"))).1
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    fuzz::run(*TARGET, data);
});
