// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The data path.
//!
//! Under software emulation every return and indirect call costs a hash look-up, so each verb is
//! inlined into its entry point.

#![deny(unsafe_code)]

pub mod batch;
pub mod completion;
pub mod send;
pub mod work;

#[cfg(test)]
#[allow(unsafe_code)]
mod tests;
