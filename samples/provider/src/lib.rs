// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Ferro's libibverbs provider.
//!
//! * `raw` wraps memory that is shared with C, the device or other threads.
//! * `queue` is the data path, in safe code: no system call and no allocation.
//! * `verbs` holds the C entry points.
//!
//! A panic would abort the program at its `extern "C"` entry point, so nothing here may panic.

#![cfg_attr(
    not(test),
    warn(
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic,
        clippy::print_stderr,
        clippy::unwrap_used
    )
)]

#[cfg(not(target_arch = "x86_64"))]
compile_error!("the provider's barriers order accesses against a device on x86-64 alone");

#[macro_use]
mod error;
mod explain;
mod queue;
mod raw;
mod verbs;

use ferro_provider_sys as sys;
