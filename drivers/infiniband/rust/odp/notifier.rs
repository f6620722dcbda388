// SPDX-License-Identifier: GPL-2.0

//! Learning of changes to a process's page table, and reading that table.

use super::mirror::Mirror;
use crate::bindings;
use core::ops::Range;
use kernel::{
    error::to_result,
    mm::MmWithUser,
    page::PAGE_SIZE,
    prelude::*,
    sync::Arc,
    time::{msecs_to_jiffies, Msecs},
    types::Opaque,
};

/// How long to keep reading a range that keeps changing, before the caller tries a smaller one.
const RETRY_TIME: Msecs = 100;

/// What to ask of each page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Demand {
    /// Nothing: take what is there.
    None,
    Read,
    Write,
}

/// Calls [`Mirror::invalidate`] before any page of a range is taken from the process, or loses a
/// right. Dropping it waits for such a call, so that must not be done under the mirror's mutex.
///
/// # Invariants
///
/// `raw` is inserted for `range`, with [`OPERATIONS`].
#[repr(C)]
#[pin_data(PinnedDrop)]
pub(super) struct Notifier {
    #[pin]
    raw: Opaque<bindings::mmu_interval_notifier>,
    mirror: Arc<Mirror>,
    range: Range<usize>,
}

// SAFETY: Any task may remove a notifier.
unsafe impl Send for Notifier {}
// SAFETY: The core locks what it shares of a notifier, and the mirror's mutex covers its sequence.
unsafe impl Sync for Notifier {}

const OPERATIONS: &bindings::mmu_interval_notifier_ops = &bindings::mmu_interval_notifier_ops {
    invalidate: Some(invalidate),
    invalidate_start: None,
    invalidate_finish: None,
};

/// The pages of a notifier's range at one moment, as HMM describes them.
pub(super) struct Snapshot<'a> {
    notifier: &'a Notifier,
    sequence: c_ulong,
    pfns: KVec<c_ulong>,
}

impl Notifier {
    /// `range` is whole pages.
    pub(super) fn new(
        mirror: &Arc<Mirror>,
        mm: &MmWithUser,
        range: Range<usize>,
    ) -> Result<Pin<KBox<Self>>> {
        let (start, bytes) = (range.start, range.len());
        // The callback may run at once, so the other fields come first.
        let init = try_pin_init!(Self {
            mirror: mirror.clone(),
            range,
            // SAFETY: The slot is pinned, and is removed when it is dropped. `mm` has a user.
            raw <- Opaque::try_ffi_init(|slot: *mut bindings::mmu_interval_notifier| unsafe {
                slot.write_bytes(0, 1);
                to_result(bindings::rdma_helper_notifier_insert(
                    slot,
                    mm.as_raw(),
                    start,
                    bytes,
                    OPERATIONS,
                ))
            }),
        });
        KBox::pin_init(init, GFP_KERNEL)
    }

    /// Reads the range, faulting in what `demand` needs. `EBUSY` if it keeps changing.
    ///
    /// # Safety
    ///
    /// The address space that `self` was made for has a user during the call.
    pub(super) unsafe fn read(&self, demand: Demand) -> Result<Snapshot<'_>> {
        let mut pfns = KVec::from_elem(0, self.range.len() / PAGE_SIZE, GFP_KERNEL)?;
        let flags = match demand {
            Demand::None => 0,
            Demand::Read => bindings::HMM_PFN_REQ_FAULT,
            Demand::Write => bindings::HMM_PFN_REQ_FAULT | bindings::HMM_PFN_REQ_WRITE,
        };
        let mut range = bindings::hmm_range {
            notifier: self.raw.get(),
            start: self.range.start,
            end: self.range.end,
            hmm_pfns: pfns.as_mut_ptr(),
            default_flags: flags as c_ulong,
            ..Default::default()
        };
        // SAFETY: The notifier is inserted for this range, `pfns` has a word for each page of it,
        // and the caller keeps the address space.
        to_result(unsafe {
            bindings::rdma_helper_hmm_range_fault(&mut range, msecs_to_jiffies(RETRY_TIME))
        })?;
        Ok(Snapshot {
            notifier: self,
            sequence: range.notifier_seq,
            pfns,
        })
    }
}

impl Snapshot<'_> {
    pub(super) fn start(&self) -> usize {
        self.notifier.range.start
    }

    /// Whether the first page is part of a huge page of at least `bytes`.
    pub(super) fn starts_in_page_of(&self, bytes: usize) -> bool {
        // SAFETY: The function only takes a field out of the word.
        let order = |&pfn| unsafe { bindings::rdma_helper_hmm_pfn_to_map_order(pfn) };
        self.pfns
            .first()
            .is_some_and(|pfn| PAGE_SIZE << order(pfn) >= bytes)
    }

    /// The pages, unless an invalidation has begun since they were read. Under the mirror's mutex
    /// that stays true, and they are the process's until [`Mirror::invalidate`] is called for them.
    pub(super) fn pages_if_current(&self) -> Option<&[c_ulong]> {
        // SAFETY: By the invariant the notifier is inserted.
        let is_stale = unsafe {
            bindings::rdma_helper_notifier_read_retry(self.notifier.raw.get(), self.sequence)
        };
        (!is_stale).then_some(&self.pfns)
    }
}

#[pinned_drop]
impl PinnedDrop for Notifier {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: By the invariant the notifier is inserted.
        unsafe { bindings::rdma_helper_notifier_remove(self.raw.get()) };
    }
}

/// # Safety
///
/// Only the memory manager calls this, for the `raw` of a [`Notifier`].
unsafe extern "C" fn invalidate(
    raw: *mut bindings::mmu_interval_notifier,
    range: *const bindings::mmu_notifier_range,
    sequence: c_ulong,
) -> bool {
    // SAFETY: The range is valid during the call.
    if !unsafe { bindings::rdma_helper_notifier_range_blockable(range) } {
        return false;
    }
    // SAFETY: `raw` is the first field of a notifier, whose mirror is set before it is inserted and
    // dropped after its removal has waited for us.
    let (mirror, range) = unsafe {
        (
            &(*raw.cast::<Notifier>()).mirror,
            (*range).start..(*range).end,
        )
    };
    // SAFETY: The notifier is inserted, and the mirror calls this under its mutex.
    mirror.invalidate(range, || unsafe {
        bindings::rdma_helper_notifier_set_seq(raw, sequence)
    });
    true
}
