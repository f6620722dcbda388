// SPDX-License-Identifier: GPL-2.0

//! Device memory that a context's process may map.

use crate::bindings;
use core::{cell::Cell, ptr::NonNull};
use kernel::{
    device::{Bound, Device},
    error::to_result,
    page::{PAGE_SHIFT, PAGE_SIZE},
    prelude::*,
    types::Opaque,
};

/// Whole pages of a device's registers, which stay the driver's for `'a`.
#[derive(Clone, Copy)]
pub struct IoPages<'a> {
    first_frame: usize,
    bytes: usize,
    device: &'a Device<Bound>,
}

impl<'a> IoPages<'a> {
    /// Part of a PCI BAR. Fails with `EINVAL` unless it is whole pages within a memory BAR that has
    /// been given an address.
    #[cfg(CONFIG_PCI)]
    pub fn of_bar(
        device: &'a kernel::pci::Device<Bound>,
        bar: u32,
        offset: usize,
        bytes: usize,
    ) -> Result<Self> {
        let pci = crate::support::raw_pci_device(device);
        // SAFETY: The device is valid, and its resources do not move while a driver is bound.
        let resource = unsafe { (*pci).resource.get(bar as usize) }.ok_or(EINVAL)?;
        // The start of any other resource may be the address of RAM.
        let is_memory = resource.flags & bindings::IORESOURCE_MEM as c_ulong != 0;
        if !is_memory || resource.parent.is_null() {
            return Err(EINVAL);
        }
        let end = offset.checked_add(bytes).ok_or(EINVAL)?;
        if bytes == 0 || end as u64 > device.resource_len(bar)? {
            return Err(EINVAL);
        }
        let start = usize::try_from(resource.start)? + offset;
        if (start | bytes) % PAGE_SIZE != 0 {
            return Err(EINVAL);
        }
        Ok(Self {
            first_frame: start >> PAGE_SHIFT,
            bytes,
            device: device.as_ref(),
        })
    }
}

/// An entry in the core's table. The core counts references to it, and [`free`] gets the last.
#[repr(C)]
struct Entry {
    header: Opaque<bindings::rdma_user_mmap_entry>,
    first_frame: usize,
    bytes: usize,
}

/// The context's own reference to an [`Entry`].
pub(crate) struct Offer(NonNull<bindings::rdma_user_mmap_entry>);

pub(crate) type Offers = KVec<Offer>;

impl Drop for Offer {
    fn drop(&mut self) {
        // SAFETY: The entry was inserted, and its context is alive, since that owns the offer.
        unsafe { bindings::rdma_user_mmap_entry_remove(self.0.as_ptr()) };
    }
}

/// What a new context offers to `mmap`. The offers last as long as the context; when the device
/// goes away first, the core replaces the process's mappings with harmless pages.
pub struct Mappings {
    context: *mut bindings::ib_ucontext,
    offers: Cell<KVec<Offer>>,
}

impl Mappings {
    /// # Safety
    ///
    /// `context` outlives the result.
    pub(crate) unsafe fn new(context: *mut bindings::ib_ucontext) -> Self {
        Self {
            context,
            offers: Cell::new(KVec::new()),
        }
    }

    /// The offers made so far, for the context to keep.
    pub(crate) fn take(&self) -> Offers {
        self.offers.take()
    }

    /// Lets the process map `pages`, uncached, at `offset`, which is aligned to a page.
    ///
    /// The pages must be those of the registration's parent, which outlasts every mapping.
    pub fn offer_io(&self, offset: u64, pages: IoPages<'_>) -> Result {
        // SAFETY: The context is alive, and its device's parent does not change.
        let parent = unsafe { (*(*self.context).device).dma_device };
        if offset % PAGE_SIZE as u64 != 0 || parent != crate::support::raw_device(pages.device) {
            return Err(EINVAL);
        }
        let page = u32::try_from(offset >> PAGE_SHIFT)?;
        let entry = Entry {
            header: Opaque::zeroed(),
            first_frame: pages.first_frame,
            bytes: pages.bytes,
        };
        let entry = NonNull::from(KBox::leak(KBox::new(entry, GFP_KERNEL)?));
        // SAFETY: The context is alive, and the entry stays in place until `free`.
        let inserted = to_result(unsafe {
            let header = entry.as_ptr().cast();
            bindings::rdma_user_mmap_entry_insert_range(
                self.context,
                header,
                pages.bytes,
                page,
                page,
            )
        });
        if inserted.is_err() {
            // SAFETY: The core did not take the entry, so the box is still ours.
            drop(unsafe { KBox::from_raw(entry.as_ptr()) });
            return inserted;
        }
        let mut offers = self.take();
        let kept = offers.push(Offer(entry.cast()), GFP_KERNEL);
        self.offers.set(offers);
        Ok(kept?)
    }
}

/// # Safety
///
/// Only the core calls this, as `mmap` of a device registered through this crate.
pub(crate) unsafe extern "C" fn map(
    context: *mut bindings::ib_ucontext,
    vma: *mut bindings::vm_area_struct,
) -> c_int {
    // SAFETY: The core passes a live context and a new VMA.
    let header = unsafe { bindings::rdma_user_mmap_entry_get(context, vma) };
    if header.is_null() {
        return EINVAL.to_errno();
    }
    let entry = header.cast::<Entry>();
    // SAFETY: Every entry of our contexts is an `Entry`, we hold a reference to this one until the
    // last line, and its frames were checked to be a device's registers.
    unsafe {
        let protection = bindings::rdma_helper_pgprot_noncached(vma);
        let (frame, bytes) = ((*entry).first_frame, (*entry).bytes);
        let status = bindings::rdma_user_mmap_io(context, vma, frame, bytes, protection, header);
        bindings::rdma_user_mmap_entry_put(header);
        status
    }
}

/// # Safety
///
/// Only the core calls this, as `mmap_free` of a device registered through this crate.
pub(crate) unsafe extern "C" fn free(header: *mut bindings::rdma_user_mmap_entry) {
    // SAFETY: The entry is a box leaked by `offer_io`, and its last reference is gone.
    drop(unsafe { KBox::from_raw(header.cast::<Entry>()) });
}
