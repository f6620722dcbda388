// SPDX-License-Identifier: GPL-2.0

//! Work that repeats until it is dropped, and so may borrow.

use crate::bindings;
use kernel::{
    prelude::*,
    time::{msecs_to_jiffies, Msecs},
    types::Opaque,
};

/// Something to do now and then, in a context that may sleep.
pub trait Task: Send + Sync {
    /// Does it, and says how long to wait before the next time.
    fn run(&self) -> Msecs;
}

/// Runs a [`Task`] on the system workqueue. Dropping it waits for a run that has begun.
///
/// # Invariants
///
/// `work` is initialized to call `tick`.
#[repr(C)]
#[pin_data(PinnedDrop)]
pub struct Periodic<T: Task> {
    #[pin]
    work: Opaque<bindings::delayed_work>,
    task: T,
}

// SAFETY: The task is `Send`, and the work may be cancelled from any thread.
unsafe impl<T: Task> Send for Periodic<T> {}
// SAFETY: A shared reference gives access to nothing.
unsafe impl<T: Task> Sync for Periodic<T> {}

impl<T: Task> Periodic<T> {
    /// Starts running `task`.
    ///
    /// # Safety
    ///
    /// The result must be dropped, not leaked, before anything that `task` borrows goes away, and
    /// before its module is unloaded.
    pub unsafe fn start(task: T) -> impl PinInit<Self> {
        pin_init!(&this in Self {
            task,
            // SAFETY: The slot is valid for writes, and pinned.
            work <- Opaque::ffi_init(|slot| unsafe {
                bindings::rdma_helper_init_delayed_work(slot, Some(Self::tick))
            }),
            _: {
                // SAFETY: Both fields are initialized, `work` is the first, and nothing can fail
                // after this.
                unsafe { bindings::rdma_helper_queue_delayed_work(this.as_ptr().cast(), 0) };
            },
        })
    }

    /// # Safety
    ///
    /// Only the workqueue calls this, for the `work` of a `Periodic<T>`.
    unsafe extern "C" fn tick(work: *mut bindings::work_struct) {
        // SAFETY: The work is the first field of the delayed work, which is the first of `Self`.
        // Dropping `Self` waits for us.
        let this = unsafe { &*work.cast::<Self>() };
        let delay = msecs_to_jiffies(this.task.run());
        // SAFETY: By the invariant the work is initialized. Once it is disabled this does nothing.
        unsafe { bindings::rdma_helper_queue_delayed_work(this.work.get(), delay) };
    }
}

#[pinned_drop]
impl<T: Task> PinnedDrop for Periodic<T> {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: By the invariant the work is initialized.
        unsafe { bindings::disable_delayed_work_sync(self.work.get()) };
    }
}
