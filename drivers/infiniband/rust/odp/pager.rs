// SPDX-License-Identifier: GPL-2.0

//! What a device's regions share: the workers that fault pages in, and a table by lkey.

use super::{mirror::Mirror, Fault};
use crate::{bindings, mr::UserRange};
use core::ptr::NonNull;
use kernel::{
    new_mutex, new_spinlock_irq,
    prelude::*,
    rbtree::RBTree,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, Mutex, SpinLockIrq,
    },
    workqueue::Queue,
};

/// Beyond this many prefetches in the background, callers do their own.
const MAX_PREFETCHES: u32 = 64;

/// # Invariants
///
/// The workqueue is live.
struct Workqueue(NonNull<kernel::bindings::workqueue_struct>);

// SAFETY: Any task may queue work, or destroy the queue.
unsafe impl Send for Workqueue {}

impl Drop for Workqueue {
    fn drop(&mut self) {
        // SAFETY: By the invariant the workqueue is live, and nothing can queue to it any more.
        unsafe { bindings::destroy_workqueue(self.0.as_ptr()) };
    }
}

#[pin_data]
struct Workers {
    /// `None` once the device is unregistered.
    #[pin]
    queue: SpinLockIrq<Option<Workqueue>>,
    prefetches: Atomic<u32>,
}

impl Workers {
    fn spawn(&self, work: impl FnOnce() + Send + 'static) -> Result {
        let guard = self.queue.lock();
        let raw = guard.as_ref().ok_or(ENODEV)?.0.as_ptr();
        // SAFETY: By the invariant the workqueue is live while we hold the lock.
        Ok(unsafe { Queue::from_raw(raw) }.try_spawn(GFP_ATOMIC | __GFP_NOWARN, work)?)
    }
}

/// Where a driver reports a region's page faults. It may be cloned, kept for any time and used in
/// any context.
#[derive(Clone)]
pub struct PageFaults {
    mirror: Arc<Mirror>,
    workers: Arc<Workers>,
}

impl PageFaults {
    /// Has a worker answer the fault, through [`PageTable`](super::PageTable), unless the region has
    /// gone by then. A fault that takes long holds up no other.
    ///
    /// # Errors
    ///
    /// `ENOMEM`, after which the driver must report the fault again later.
    pub fn report(&self, fault: Fault) -> Result {
        let mirror = self.mirror.clone();
        self.workers.spawn(move || mirror.resolve(&fault))
    }
}

/// What `ibv_advise_mr` needs to know of a region.
#[derive(Clone)]
pub(super) struct Listing {
    pub(super) mirror: Arc<Mirror>,
    /// With the IOVA that work requests use.
    pub(super) range: UserRange,
    /// The address of its `ib_pd`.
    pub(super) pd: usize,
}

pub(super) type Listings = Arc<Mutex<RBTree<u32, Listing>>>;

/// Dropping it waits for the workers, so that none outlives its module.
pub(crate) struct Pager {
    workers: Arc<Workers>,
    /// By lkey.
    pub(super) listings: Listings,
}

impl Pager {
    pub(crate) fn new() -> Result<Self> {
        // SAFETY: The function has no precondition.
        let raw = unsafe { bindings::rdma_helper_alloc_fault_workqueue() };
        // INVARIANT: It has just been allocated.
        let queue = Workqueue(NonNull::new(raw.cast()).ok_or(ENOMEM)?);
        let workers = pin_init!(Workers {
            queue <- new_spinlock_irq!(Some(queue)),
            prefetches: Atomic::new(0),
        });
        Ok(Self {
            workers: Arc::pin_init(workers, GFP_KERNEL)?,
            listings: Arc::pin_init(new_mutex!(RBTree::new()), GFP_KERNEL)?,
        })
    }

    pub(super) fn faults_of(&self, mirror: &Arc<Mirror>) -> PageFaults {
        PageFaults {
            mirror: mirror.clone(),
            workers: self.workers.clone(),
        }
    }

    /// Has a worker run a prefetch, unless too many wait already.
    pub(super) fn try_in_background(&self, prefetch: impl FnOnce() + Send + 'static) -> Result {
        let (count, workers) = (&self.workers.prefetches, self.workers.clone());
        let work = move || {
            prefetch();
            workers.prefetches.fetch_sub(1, Relaxed);
        };
        let spawned = match count.fetch_add(1, Relaxed) {
            ..MAX_PREFETCHES => self.workers.spawn(work),
            _ => Err(EAGAIN),
        };
        spawned.inspect_err(|_| _ = count.fetch_sub(1, Relaxed))
    }
}

impl Drop for Pager {
    fn drop(&mut self) {
        let queue = self.workers.queue.lock().take();
        drop(queue);
    }
}
