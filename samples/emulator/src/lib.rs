// SPDX-License-Identifier: GPL-2.0 OR MIT

//! An emulated InfiniBand subnet of Ferro adapters, served to QEMU over vfio-user.
//!
//! Each layer uses only those before it: [`wire`], [`transport`], [`management`], [`faults`],
//! [`hca`], [`fabric`], [`server`]. Only the last one has sockets or a clock, so everything below it
//! replays exactly.

#![deny(unsafe_code)]

pub mod fabric;
pub mod faults;
pub mod hca;
pub mod management;
pub mod server;
mod spool;
pub mod transport;
pub mod wire;

/// A point in time, or a length of it, in nanoseconds.
pub type Nanos = u64;
