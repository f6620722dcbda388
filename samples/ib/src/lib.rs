// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The InfiniBand protocol, for any device: packets, transports and management agents.
//!
//! Nothing here does I/O, reads a clock or knows a WQE format. The device supplies those through
//! [`transport::Host`] and [`management::Node`], so a seeded test replays exactly.

#![forbid(unsafe_code)]

pub mod management;
pub mod transport;
pub mod wire;

/// A point in time, or a length of time, in nanoseconds.
pub type Nanos = u64;
