// SPDX-License-Identifier: GPL-2.0 OR MIT

//! An emulated InfiniBand subnet or RoCE network of Ferro HCAs, served to QEMU over vfio-user.
//!
//! - [`hca`] is the device, and [`fabric`] the links and the switch between the devices.
//! - [`inspect`] holds faults, explanations and capture. The device and the fabric reach it only
//!   through [`hooks::Hooks`].
//! - [`server`] has the sockets and the clock. The rest has neither, so it replays exactly.

#![deny(unsafe_code)]

pub mod fabric;
pub mod hca;
pub mod hooks;
pub mod inspect;
pub mod server;
mod spool;
