// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Safe ownership of libibverbs objects, for tests and examples. It works on any device.
//!
//! Objects are reference-counted and keep their parents alive, so they may be dropped in any order.
//! They stay on the thread that made them, unless they are shared through a [`Lease`]. Arguments
//! reach libibverbs unchecked, so that a test can see how a device rejects them.
//!
//! # Panics
//!
//! Dropping an object panics if the device refuses to destroy it.

#[macro_use]
mod macros;

mod attr;
pub mod cm;
mod context;
mod cq;
mod dm;
mod dmabuf;
mod domain;
mod error;
mod event;
mod handle;
mod in_use;
mod lease;
mod memory;
mod names;
mod odp;
pub mod pattern;
mod post;
pub mod process;
mod qp;
mod region;
mod srq;
mod work;

#[allow(warnings, clippy::all, clippy::pedantic, clippy::restriction)]
mod sys {
    include!(concat!(env!("OUT_DIR"), "/verbs.rs"));
}

pub use attr::{Gid, Grh, Path, QpAttr};
pub use context::{device_names, Address, Context, DeviceAttr, DeviceAttrEx, PortAttr};
pub use cq::{Channel, Completion, Cq, CqInit};
pub use dm::Dm;
pub use dmabuf::DmaBuf;
pub use domain::{Ah, Allocator, Pd, Xrcd};
pub use error::{errno, Error, Result};
pub use event::{Element, Event};
pub use lease::{Lease, Shared};
pub use memory::{Memory, HUGE_PAGE, PAGE};
pub use names::*;
pub use odp::{Advice, Protection};
pub use qp::{Qp, QpCap, QpInit};
pub use region::{Mr, Mw, Remote, Sge};
pub use srq::{Srq, SrqAttr};
pub use work::{Binding, Data, Destination, Op, RecvWr, SendWr};
