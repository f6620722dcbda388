// SPDX-License-Identifier: GPL-2.0

//! A completion that can be waited for again and again, with a time limit.

use crate::bindings;
use kernel::{
    prelude::*,
    time::{msecs_to_jiffies, Msecs},
    types::Opaque,
};

/// Wakes one task, from any context. Signals that nobody waits for are counted, and remembered.
///
/// # Invariants
///
/// `inner` is an initialized `struct completion`.
#[pin_data]
pub struct Signal {
    #[pin]
    inner: Opaque<bindings::completion>,
}

// SAFETY: A completion belongs to no task.
unsafe impl Send for Signal {}
// SAFETY: A completion has a lock of its own.
unsafe impl Sync for Signal {}

impl Signal {
    /// A signal that has not been raised.
    pub fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            // SAFETY: The slot is valid for writes, and pinned.
            inner <- Opaque::ffi_init(|slot| unsafe { bindings::init_completion(slot) }),
        })
    }

    /// Wakes the first waiter.
    pub fn raise(&self) {
        // SAFETY: By the invariant the completion is initialized.
        unsafe { bindings::complete(self.inner.get()) };
    }

    /// Forgets earlier signals.
    pub fn clear(&self) {
        // SAFETY: By the invariant the completion is initialized.
        while unsafe { bindings::try_wait_for_completion(self.inner.get()) } {}
    }

    /// Sleeps, uninterruptibly, until the signal is raised or the time is up.
    pub fn wait(&self, limit: Msecs) {
        // SAFETY: By the invariant the completion is initialized.
        unsafe { bindings::wait_for_completion_timeout(self.inner.get(), msecs_to_jiffies(limit)) };
    }

    /// Sleeps likewise, but fails with `EINTR` if the task is being killed.
    pub fn wait_killable(&self, limit: Msecs) -> Result {
        let jiffies = msecs_to_jiffies(limit);
        // SAFETY: By the invariant the completion is initialized.
        match unsafe { bindings::wait_for_completion_killable_timeout(self.inner.get(), jiffies) } {
            ..0 => Err(EINTR),
            0.. => Ok(()),
        }
    }
}
