// SPDX-License-Identifier: GPL-2.0

//! The workers that fault pages in. A fault may last for ever, so each user has only a share.

use super::{mirror::Mirror, Fault};
use crate::bindings;
use core::ptr::NonNull;
use kernel::{
    alloc::Flags,
    new_spinlock_irq,
    prelude::*,
    rbtree::{RBTree, RBTreeNode, RBTreeNodeReservation},
    sync::{Arc, SpinLockIrq},
    workqueue::Queue,
};

/// An eighth of what a workqueue can run at once.
const WORKERS_PER_USER: u32 = 256;
const WAITING_PER_USER: u32 = 65536;
const MAX_PREFETCHES: u32 = 64;

fn atomic() -> Flags {
    GFP_ATOMIC | __GFP_NOWARN
}

/// # Invariants
///
/// The workqueue is live.
struct Workqueue(NonNull<kernel::bindings::workqueue_struct>);

// SAFETY: Any task may queue work, or destroy the queue.
unsafe impl Send for Workqueue {}

impl Workqueue {
    fn new(is_urgent: bool) -> Result<Self> {
        // SAFETY: The function has no precondition.
        let raw = unsafe { bindings::rdma_helper_alloc_paging_workqueue(is_urgent) };
        // INVARIANT: It has just been allocated.
        Ok(Self(NonNull::new(raw.cast()).ok_or(ENOMEM)?))
    }

    fn spawn(&self, work: impl FnOnce() + Send + 'static) -> Result {
        // SAFETY: By the invariant the workqueue is live.
        Ok(unsafe { Queue::from_raw(self.0.as_ptr()) }.try_spawn(atomic(), work)?)
    }
}

impl Drop for Workqueue {
    fn drop(&mut self) {
        // SAFETY: By the invariant the workqueue is live, and nothing can queue to it any more.
        unsafe { bindings::destroy_workqueue(self.0.as_ptr()) };
    }
}

struct Queues {
    /// Its workers run ahead of a program that spins on its CQ.
    faults: Workqueue,
    prefetches: Workqueue,
}

/// One user's. A fault that waits has a worker on its way, unless the user has all it may.
#[derive(Clone, Copy, Default)]
struct Load {
    workers: u32,
    waiting: u32,
}

struct State {
    /// `None` once stopped.
    queues: Option<Queues>,
    /// Of each user that has a worker.
    loads: RBTree<u32, Load>,
    /// By user, and then in the order of their arrival.
    waiting: RBTree<(u32, u64), (Arc<Mirror>, Fault)>,
    arrivals: u64,
    prefetches: u32,
}

#[pin_data]
pub(super) struct Workers {
    #[pin]
    state: SpinLockIrq<State>,
}

impl Workers {
    pub(super) fn new() -> Result<Arc<Self>> {
        let state = State {
            queues: Some(Queues {
                faults: Workqueue::new(true)?,
                prefetches: Workqueue::new(false)?,
            }),
            loads: RBTree::new(),
            waiting: RBTree::new(),
            arrivals: 0,
            prefetches: 0,
        };
        Arc::pin_init(
            pin_init!(Self { state <- new_spinlock_irq!(state) }),
            GFP_KERNEL,
        )
    }

    /// Waits for all work, and takes no more.
    pub(super) fn stop(&self) {
        let queues = self.state.lock().queues.take();
        drop(queues);
    }

    /// Has a worker resolve the fault.
    pub(super) fn resolve(self: &Arc<Self>, mirror: &Arc<Mirror>, fault: Fault) -> Result {
        let (state, user) = (&mut *self.state.lock(), mirror.user);
        let queues = state.queues.as_ref().ok_or(ENODEV)?;
        let mut load = state.loads.get(&user).copied().unwrap_or_default();
        if load.waiting == WAITING_PER_USER {
            return Err(EAGAIN);
        }
        let entry = RBTreeNode::new((user, state.arrivals), (mirror.clone(), fault), atomic())?;
        let room = RBTreeNodeReservation::new(atomic())?;
        if load.workers < WORKERS_PER_USER {
            let this = self.clone();
            queues.faults.spawn(move || {
                while let Some((mirror, fault)) = this.next_fault_of(user) {
                    mirror.resolve(&fault);
                }
            })?;
            load.workers += 1;
        }
        load.waiting += 1;
        state.arrivals += 1;
        state.loads.insert(room.into_node(user, load));
        state.waiting.insert(entry);
        Ok(())
    }

    /// If there is none, the calling worker no longer counts.
    fn next_fault_of(&self, user: u32) -> Option<(Arc<Mirror>, Fault)> {
        let state = &mut *self.state.lock();
        let load = state.loads.get_mut(&user)?;
        if load.waiting == 0 {
            load.workers -= 1;
            if load.workers == 0 {
                state.loads.remove(&user);
            }
            return None;
        }
        load.waiting -= 1;
        let (_, oldest) = state
            .waiting
            .cursor_lower_bound_mut(&(user, 0))?
            .remove_current();
        Some(oldest.to_key_value().1)
    }

    /// Has a worker run a prefetch, unless too many wait already.
    pub(super) fn prefetch(self: &Arc<Self>, prefetch: impl FnOnce() + Send + 'static) -> Result {
        let (state, this) = (&mut *self.state.lock(), self.clone());
        let queues = state
            .queues
            .as_ref()
            .filter(|_| state.prefetches < MAX_PREFETCHES);
        queues.ok_or(EAGAIN)?.prefetches.spawn(move || {
            prefetch();
            this.state.lock().prefetches -= 1;
        })?;
        state.prefetches += 1;
        Ok(())
    }
}
