// SPDX-License-Identifier: GPL-2.0

//! An abstraction over ib_core for verbs drivers of InfiniBand and RoCEv2 devices.
//!
//! A driver implements [`Driver`] for its device, and the `Operations` traits of [`context`],
//! [`pd`], [`cq`] and [`qp`] for types of its own. Other kinds of object are optional, and
//! [`Verbs`] lists those that it has. It then calls [`register`], or creates a [`Registration`].
//! Unregistering destroys whatever the device's users still hold.
//!
//! `rust_rdma_main.rs` among the samples is a whole driver.
//!
//! # Objects
//!
//! The core allocates most objects, with room after its own structure. The driver's `create`
//! returns an initializer, which is always run, in that room. An object is destroyed by being
//! dropped, so destruction cannot fail. The core frees the memory whatever Rust code still holds;
//! therefore drivers only ever borrow objects, and report to their consumers through the handles
//! of [`event`], which stop working before the object is dropped.
//!
//! Verbs take `&self` and may run concurrently, from the moment that registration begins.
//!
//! # Safety
//!
//! The core trusts neither a program nor, on a program's behalf, the driver. So the verbs of user
//! space are safe traits. Consumers in the kernel do trust the driver with their memory, so serving
//! them takes the unsafe trait [`KernelVerbs`](kernel_verbs::KernelVerbs).
//!
//! As with [`kernel::dma`], what a device is told to do with a bus address is outside the type
//! system. As with [`kernel::devres`], so is a module that leaks a parent device of its own making,
//! and is then unloaded.
//!
//! C header: `include/rdma/ib_verbs.h`.

#[macro_use]
mod macros;

pub mod ah;
pub mod context;
pub mod counter_set;
pub mod cq;
pub mod device;
pub mod dm;
pub mod dmabuf;
pub mod event;
pub mod kernel_verbs;
pub mod mmap;
pub mod mr;
pub mod mw;
mod object;
pub mod odp;
pub mod pd;
pub mod port;
pub mod qp;
mod registration;
pub mod restrack;
pub mod roce;
pub mod srq;
mod stats;
pub mod support;
mod sysfs;
pub mod udata;
pub mod umem;
mod verbs;
pub mod xrcd;

pub use device::{Driver, DriverId};
pub use registration::{register, Config, Registration};
pub use verbs::Verbs;

use rdma_sys as bindings;

const __LOG_PREFIX: &[u8] = b"rdma\0";
