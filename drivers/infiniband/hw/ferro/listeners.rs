// SPDX-License-Identifier: GPL-2.0

//! Which object each event's cookie stands for. A cookie is never used twice.

use crate::hca::Hca;
use kernel::{
    new_spinlock_irq,
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, SpinLockIrq,
    },
};
use rdma::{
    event::{CqEvents, QpEvents, SrqEvents},
    odp::PageFaults,
};

/// Where an object's events go.
#[derive(Clone)]
pub(crate) enum Listener {
    Cq {
        events: CqEvents,
        in_kernel: bool,
    },
    Qp {
        events: QpEvents,
        on_kernel_srq: bool,
    },
    Srq(SrqEvents),
    Region(PageFaults),
}

#[pin_data]
pub(crate) struct Listeners {
    #[pin]
    by_cookie: SpinLockIrq<RBTree<u64, Listener>>,
    next_cookie: Atomic<u64>,
}

impl Listeners {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            by_cookie <- new_spinlock_irq!(RBTree::new()),
            next_cookie: Atomic::new(1),
        })
    }

    /// A copy of the listener, so that no handler runs under the table's lock.
    pub(crate) fn find(&self, cookie: u64) -> Option<Listener> {
        self.by_cookie.lock().get(&cookie).cloned()
    }

    /// Copies of all listeners, one at a time.
    pub(crate) fn iter(&self) -> impl Iterator<Item = Listener> + '_ {
        let mut next = 0;
        core::iter::from_fn(move || {
            let table = self.by_cookie.lock();
            let cursor = table.cursor_lower_bound(&next)?;
            let (cookie, listener) = cursor.current();
            next = cookie + 1;
            Some(listener.clone())
        })
    }
}

/// Keeps a listener in the table.
pub(crate) struct Subscription<'a> {
    hca: Arc<Hca<'a>>,
    pub(crate) cookie: u64,
}

impl<'a> Subscription<'a> {
    pub(crate) fn new(hca: &Arc<Hca<'a>>, listener: Listener) -> Result<Self> {
        let cookie = hca.listeners.next_cookie.fetch_add(1, Relaxed);
        let node = RBTreeNode::new(cookie, listener, GFP_KERNEL)?;
        hca.listeners.by_cookie.lock().insert(node);
        Ok(Self {
            hca: hca.clone(),
            cookie,
        })
    }
}

impl Drop for Subscription<'_> {
    fn drop(&mut self) {
        self.hca.listeners.by_cookie.lock().remove(&self.cookie);
    }
}
