// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Memory that is shared with C, with the device or between threads.
//!
//! On x86-64 a device sees loads and stores in the order that another CPU would, so Rust's atomic
//! orderings are all the barriers that the rings need.

pub mod buffer;
pub mod doorbell;
pub mod lock;
pub mod object;
mod pages;
pub mod ring;
