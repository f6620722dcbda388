// SPDX-License-Identifier: GPL-2.0

//! Keeping one region's page table in step with its process's.

use super::{
    notifier::{Demand, Notifier, Snapshot},
    pages::{Chunk, Target},
    Fault, PageTable, CHUNK_BYTES,
};
use crate::bindings;
use core::ops::Range;
use kernel::{
    alloc::flags::GFP_KERNEL_ACCOUNT,
    mm::{Mm, MmWithUser},
    new_mutex,
    page::{PAGE_MASK, PAGE_SIZE},
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{
        aref::ARef,
        atomic::{Acquire, Atomic, Release},
        Arc, Mutex,
    },
    types::ScopeGuard,
};

/// Each counts the pages that were mapped or unmapped, except that `_handled` ones count events.
#[derive(Clone, Copy, Default)]
pub(super) struct Statistics {
    pub(super) faults: u64,
    pub(super) faults_handled: u64,
    pub(super) invalidations: u64,
    pub(super) invalidations_handled: u64,
    pub(super) prefetches: u64,
}

/// Why pages are wanted.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Fault,
    Prefetch,
}

/// # Invariants
///
/// While there is a `target`, its table is live, its device is bound, and a notifier for the whole
/// region is inserted. Without one there are no chunks.
struct State {
    target: Option<Target<'static>>,
    /// There as long as `target`, since an interrupt handler must not drop the last reference.
    mm: Option<ARef<Mm>>,
    /// By their first addresses.
    chunks: RBTree<usize, Chunk>,
    statistics: Statistics,
}

// SAFETY: The table is `Sync`, and any task may map memory for the device.
unsafe impl Send for State {}

/// A region's pages. It may outlive the region, and then does nothing.
#[pin_data]
pub(super) struct Mirror {
    /// Who registered it.
    pub(super) user: u32,
    was_opened: Atomic<bool>,
    /// The whole pages that the region touches.
    pub(super) range: Range<usize>,
    pub(super) may_write: bool,
    #[pin]
    state: Mutex<State>,
}

impl Mirror {
    pub(super) fn new(range: Range<usize>, may_write: bool) -> Result<Arc<Self>> {
        let state = State {
            target: None,
            mm: None,
            chunks: RBTree::new(),
            statistics: Statistics::default(),
        };
        let init = pin_init!(Self {
            user: current!().uid().into_raw().val,
            was_opened: Atomic::new(false),
            range,
            may_write,
            state <- new_mutex!(state),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    pub(super) fn is_of(&self, mm: &Mm) -> bool {
        (self.state.lock().mm.as_ref()).is_some_and(|own| own.as_raw() == mm.as_raw())
    }

    pub(super) fn was_opened(&self) -> bool {
        self.was_opened.load(Acquire)
    }

    pub(super) fn statistics(&self) -> Statistics {
        self.state.lock().statistics
    }

    /// Starts to give the device pages.
    ///
    /// # Safety
    ///
    /// This is called once. Until [`Self::close`] has succeeded, `table` stays live, `dma_device`
    /// stays bound, and a [`Notifier`] of `self` for its whole range of `mm` exists.
    pub(super) unsafe fn open(
        &self,
        mm: &Mm,
        table: &dyn PageTable,
        dma_device: *mut bindings::device,
    ) {
        // SAFETY: Only the lifetime changes, and `close` ends every use before the table goes.
        let table =
            unsafe { core::mem::transmute::<&dyn PageTable, &'static dyn PageTable>(table) };
        let mut state = self.state.lock();
        state.mm = Some(mm.into());
        // INVARIANT: The caller vouches for all three.
        state.target = Some(Target {
            table: Some(table),
            dma_device,
        });
        self.was_opened.store(true, Release);
    }

    /// Runs `destroy`, which may drop the table, and if it succeeds lets go of every page.
    pub(super) fn close(&self, destroy: impl FnOnce() -> Result) -> Result {
        let mut state = self.state.lock();
        let Some(target) = state.target.take() else {
            return destroy();
        };
        let gone = Target {
            table: None,
            ..target
        };
        destroy().inspect_err(|_| state.target = Some(target))?;
        for chunk in state.chunks.values_mut() {
            // SAFETY: This is the region's device, which is bound until we return.
            unsafe { chunk.unmap(gone, &self.range) };
        }
        (state.chunks, state.mm) = (RBTree::new(), None);
        Ok(())
    }

    /// Takes a range from the device. `announce` is called under the mutex.
    pub(super) fn invalidate(&self, range: Range<usize>, announce: impl FnOnce()) {
        let state = &mut *self.state.lock();
        announce();
        let Some(target) = state.target else {
            return;
        };
        let mut pages = 0;
        let mut next = state
            .chunks
            .cursor_lower_bound_mut(&chunk_start(range.start));
        while let Some(mut cursor) = next.filter(|cursor| *cursor.current().0 < range.end) {
            let (_, chunk) = cursor.current_mut();
            // SAFETY: By the invariant the target is the region's.
            pages += unsafe { chunk.unmap(target, &range) } as u64;
            next = match chunk.is_empty() {
                // After the last node this moves to the one before, which the filter lets pass.
                true if cursor.peek_next().is_none() => {
                    cursor.remove_current();
                    None
                }
                true => cursor.remove_current().0,
                false => cursor.move_next(),
            };
        }
        state.statistics.invalidations += pages;
        state.statistics.invalidations_handled += u64::from(pages > 0);
    }

    /// Answers a fault with its first page and whatever follows easily, or with the failure.
    pub(super) fn resolve(self: &Arc<Self>, fault: &Fault) {
        let demand = if fault.is_write {
            Demand::Write
        } else {
            Demand::Read
        };
        let fetch = || {
            let start = usize::try_from(fault.address)?;
            let end = start.saturating_add(usize::try_from(fault.bytes.max(1))?);
            self.fetch_start(start..end, demand, Purpose::Fault)
        };
        if let Err(error) = fetch() {
            if let Some(table) = self.state.lock().target.and_then(|target| target.table) {
                table.fail(fault, error);
            }
        }
    }

    /// Gives the device every page of a range that `demand` yields.
    pub(super) fn prefetch(self: &Arc<Self>, mut range: Range<usize>, demand: Demand) -> Result {
        while !range.is_empty() {
            range.start = self.fetch_start(range.clone(), demand, Purpose::Prefetch)?;
        }
        Ok(())
    }

    /// Gives the device at least the first page of `wanted`, and returns how far it got.
    fn fetch_start(
        self: &Arc<Self>,
        wanted: Range<usize>,
        demand: Demand,
        purpose: Purpose,
    ) -> Result<usize> {
        if !self.range.contains(&wanted.start) {
            return Err(EFAULT);
        }
        if demand == Demand::Write && !self.may_write {
            return Err(EPERM);
        }
        let mm = self.state.lock().mm.clone().ok_or(ENOENT)?;
        let mm = mm.mmget_not_zero().ok_or(EFAULT)?;
        // A worker's page tables and chunks count against the process's cgroup.
        // SAFETY: The address space has a user.
        let before = unsafe { bindings::rdma_helper_charge_to(mm.as_raw()) };
        // SAFETY: This ends what the call above began, in the same task.
        let _charging = ScopeGuard::new(|| unsafe { bindings::rdma_helper_end_charging(before) });
        let chunk = chunk_around(wanted.start, &self.range);
        let start = wanted.start & PAGE_MASK;
        let mut pages = (wanted.end.min(chunk.end) - start).div_ceil(PAGE_SIZE);
        let mut huge_page = Some(chunk);
        loop {
            // SAFETY: The function only looks at the current task.
            if unsafe { bindings::rdma_helper_is_being_killed() } {
                return Err(EINTR);
            }
            let range = start..start + pages * PAGE_SIZE;
            match self.fetch(&mm, range, huge_page.take(), demand, purpose) {
                Err(ENOENT) => return Err(ENOENT),
                // A later page may be bad, or the one that keeps changing.
                Err(_) if pages > 1 => pages /= 2,
                Err(EBUSY) => {}
                result => return result,
            }
        }
    }

    /// Gives the device a range within one chunk, or all of `huge_page` if it is in one. Returns
    /// the end of that, `EBUSY` after a race with an invalidation, or `ENOENT` once closed.
    fn fetch(
        self: &Arc<Self>,
        mm: &MmWithUser,
        range: Range<usize>,
        huge_page: Option<Range<usize>>,
        demand: Demand,
        purpose: Purpose,
    ) -> Result<usize> {
        self.state.lock().target.ok_or(ENOENT)?;
        // With the region's own notifier, a change anywhere in the region would make us start
        // again. This one invalidates too, so it does not matter which of the two is called first.
        let notifier = Notifier::new(self, mm, range.clone())?;
        // SAFETY: `mm` has a user while it is borrowed.
        let snapshot = unsafe { notifier.read(demand) }?;
        match huge_page {
            Some(whole) if whole != range && snapshot.starts_in_page_of(CHUNK_BYTES) => self
                .fetch(mm, whole, None, demand, purpose)
                .map_err(|_| EBUSY),
            _ => self.map(&snapshot, purpose).map(|()| range.end),
        }
    }

    fn map(&self, snapshot: &Snapshot<'_>, purpose: Purpose) -> Result {
        let start = chunk_start(snapshot.start());
        let mut guard = self.state.lock();
        let mut spare = None;
        if guard.chunks.get(&start).is_none() {
            // Reclaim takes the mutex.
            drop(guard);
            spare = Some(RBTreeNode::new(
                start,
                Chunk::new(start)?,
                GFP_KERNEL_ACCOUNT,
            )?);
            guard = self.state.lock();
        }
        let State {
            target,
            chunks,
            statistics,
            ..
        } = &mut *guard;
        let target = target.ok_or(ENOENT)?;
        let pfns = snapshot.pages_if_current().ok_or(EBUSY)?;
        if let Some(node) = spare.filter(|_| chunks.get(&start).is_none()) {
            chunks.insert(node);
        }
        let chunk = chunks.get_mut(&start).ok_or(EBUSY)?;
        let count = match purpose {
            Purpose::Fault => &mut statistics.faults,
            Purpose::Prefetch => &mut statistics.prefetches,
        };
        // SAFETY: By the invariant the target is the region's. The pages are current and we hold
        // the mutex, so the region's notifier or the snapshot's unmaps each before it goes.
        let mapped = unsafe { chunk.map(target, snapshot.start(), pfns, self.may_write, count) };
        if chunk.is_empty() {
            chunks.remove(&start);
        }
        statistics.faults_handled += u64::from(purpose == Purpose::Fault && mapped.is_ok());
        // Those two errors mean something else to our caller.
        mapped.map_err(|error| {
            if matches!(error, EBUSY | ENOENT) {
                EIO
            } else {
                error
            }
        })
    }
}

fn chunk_start(address: usize) -> usize {
    address / CHUNK_BYTES * CHUNK_BYTES
}

/// As much of the chunk that has `address` as is within `region`.
fn chunk_around(address: usize, region: &Range<usize>) -> Range<usize> {
    let start = chunk_start(address);
    start.max(region.start)..start.saturating_add(CHUNK_BYTES).min(region.end)
}

#[cfg(CONFIG_INFINIBAND_RUST_KUNIT_TEST)]
#[kunit_tests(rdma_odp_mirror)]
mod tests {
    use super::*;

    #[test]
    fn a_chunk_stays_within_its_region_even_at_the_last_address() {
        let region = PAGE_SIZE..CHUNK_BYTES + PAGE_SIZE;
        assert_eq!(
            chunk_around(CHUNK_BYTES - 1, &region),
            PAGE_SIZE..CHUNK_BYTES
        );
        assert_eq!(chunk_around(CHUNK_BYTES, &region), CHUNK_BYTES..region.end);
        let last = CHUNK_BYTES.wrapping_neg()..PAGE_MASK;
        assert_eq!(chunk_around(PAGE_MASK - 1, &(0..PAGE_MASK)), last);
    }
}
