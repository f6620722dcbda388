// SPDX-License-Identifier: GPL-2.0

//! Posting and polling for consumers in the kernel. Nothing on these paths sleeps.
//!
//! A consumer's request ids stay in the driver. The device gets a slot number in their place, and
//! what it sends back is checked against the slots that are in use.

mod cq;
mod encode;
mod qp;
mod queue;

pub(crate) use cq::KernelCq;
pub(crate) use qp::{Attachment, KernelQp};
pub(crate) use queue::SharedQueue;
