// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The data path.
//!
//! Under QEMU's TCG every return and indirect call costs a hash lookup, so the data path is inlined
//! into each entry point.

#![deny(unsafe_code)]

pub mod batch;
pub mod completion;
pub mod send;
pub mod work;

#[cfg(test)]
#[allow(unsafe_code)]
mod tests;
