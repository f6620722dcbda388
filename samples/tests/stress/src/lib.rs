// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What the guest programs share.

pub mod loopback;
pub mod resources;
pub mod user_faults;
