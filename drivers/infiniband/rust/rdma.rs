// SPDX-License-Identifier: GPL-2.0

//! A safe abstraction over ib_core for verbs drivers of InfiniBand devices.
//!
//! A driver implements [`Driver`] for its device, and the `Operations` trait of each module here
//! for one type of its own. It then creates a [`Registration`]; dropping that unregisters the
//! device, and destroys whatever its users still hold.
//!
//! # Objects
//!
//! The core allocates most objects, with room after its own structure. The driver's `create`
//! returns an initializer, which is always run, in that room. An object is destroyed by being dropped, so
//! destruction cannot fail. The core frees the memory whatever Rust code still holds; therefore
//! drivers only ever borrow objects, and report to their consumers through the handles of
//! [`event`], which stop working before the object is dropped.
//!
//! # Contexts
//!
//! Verbs take `&self` and may run concurrently, from the moment that [`Registration::new`] is
//! called. Posting, polling, arming and everything about address handles, dropping included, may
//! run with interrupts off. The other verbs may sleep.
//!
//! # What is left to the driver
//!
//! Types cannot follow what a device does by DMA. The driver must have stopped the device's access
//! to a [`Umem`](umem::Umem) before it drops it, and must complete a work request only when the
//! device is done with its buffers and the post has accepted the rest of its list.
//!
//! C header: `include/rdma/ib_verbs.h`.

#[macro_use]
mod macros;

pub mod ah;
pub mod completion;
pub mod context;
pub mod cq;
pub mod device;
pub mod event;
pub mod mad;
pub mod mmap;
pub mod mr;
pub mod mw;
mod object;
pub mod pd;
pub mod port;
pub mod qp;
mod registration;
pub mod restrack;
#[cfg(CONFIG_RUST_RDMA_KUNIT_TEST)]
mod selftest;
pub mod srq;
mod stats;
pub mod support;
mod sysfs;
pub mod udata;
pub mod umem;
pub mod work;
pub mod xrcd;

pub use device::Driver;
pub use object::Unsupported;
pub use registration::{Config, Registration};

use rdma_sys as bindings;

const __LOG_PREFIX: &[u8] = b"rdma\0";
