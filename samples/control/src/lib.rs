// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What the launcher, the emulator and the guests say to each other.
//!
//! - [`agent`]: the launcher runs commands in a guest.
//! - [`Request`]: the launcher or a guest talks to the emulator's control socket.
//! - [`fault`]: fault specs and plans.
//! - [`args`]: the command-line options that several programs share.
//! - [`program`]: how the `ferro` commands report errors.

#![forbid(unsafe_code)]

pub mod agent;
pub mod args;
pub mod fault;
mod guest_port;
pub mod program;
mod request;

pub use guest_port::GuestPort;
pub use request::{ask, serve, Request, READY_LINE, SYNC_LINE};

/// The most nodes in a cluster.
pub const MAX_NODES: usize = 16;
/// The most ports of an HCA.
pub const MAX_PORTS: u8 = 2;

/// The size of a cluster.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub nodes: usize,
    /// Ports of each node's HCA.
    pub ports: u8,
}
