// SPDX-License-Identifier: GPL-2.0

//! A counting semaphore, whose waiters are served in order.

use crate::bindings;
use kernel::{prelude::*, types::Opaque};

/// Counts units of some resource. It guards no data.
///
/// # Invariants
///
/// `inner` is an initialized `struct semaphore`.
#[pin_data]
pub struct Semaphore {
    #[pin]
    inner: Opaque<bindings::semaphore>,
}

// SAFETY: A semaphore has no owner.
unsafe impl Send for Semaphore {}
// SAFETY: A semaphore has a lock of its own.
unsafe impl Sync for Semaphore {}

impl Semaphore {
    /// A semaphore with `count` units.
    pub fn new(count: u16) -> impl PinInit<Self> {
        pin_init!(Self {
            // SAFETY: The slot is valid for writes, and pinned.
            inner <- Opaque::ffi_init(|slot| unsafe {
                bindings::rdma_helper_sema_init(slot, count.into())
            }),
        })
    }

    /// Takes a unit, sleeping uninterruptibly until there is one.
    pub fn down(&self) {
        // SAFETY: By the invariant the semaphore is initialized.
        unsafe { bindings::down(self.inner.get()) };
    }

    /// Takes a unit likewise, but fails with `EINTR` if the task is killed while it sleeps.
    pub fn down_killable(&self) -> Result {
        // SAFETY: By the invariant the semaphore is initialized.
        kernel::error::to_result(unsafe { bindings::down_killable(self.inner.get()) })
    }

    /// Gives a unit to the first waiter, or keeps it. This may be called in any context.
    pub fn up(&self) {
        // SAFETY: By the invariant the semaphore is initialized.
        unsafe { bindings::up(self.inner.get()) };
    }
}
