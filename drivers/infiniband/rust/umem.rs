// SPDX-License-Identifier: GPL-2.0

//! User memory that is pinned and mapped for DMA.

use crate::{bindings, mr::Access};
use core::ptr::NonNull;
use kernel::{
    device::{Bound, Device},
    error::from_err_ptr,
    prelude::*,
    sync::aref::ARef,
};

/// A pinned range of a process's memory, from [`Udata::pin`](crate::udata::Udata::pin).
///
/// The driver must stop the device's access to it before dropping it.
///
/// # Invariants
///
/// `raw` is a live umem of plain pinned pages, which nothing changes until it is released.
pub struct Umem<'a> {
    raw: NonNull<bindings::ib_umem>,
    writable: bool,
    /// Releasing the umem looks at the RDMA device, and unmaps through its parent.
    _device: ARef<Device>,
    _parent: &'a Device<Bound>,
}

// SAFETY: A umem may be released by any task.
unsafe impl Send for Umem<'_> {}
// SAFETY: Shared references only read what never changes.
unsafe impl Sync for Umem<'_> {}

/// A run of a [`Umem`]'s bytes that is contiguous on the bus.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// The bus address of the first byte.
    pub address: u64,
    /// The length, which is not zero.
    pub bytes: u64,
}

impl<'a> Umem<'a> {
    /// # Safety
    ///
    /// `device` is registered, and the current task is making a system call on it.
    pub(crate) unsafe fn new(
        device: *mut bindings::ib_device,
        parent: &'a Device<Bound>,
        address: usize,
        bytes: usize,
        access: Access,
    ) -> Result<Self> {
        // SAFETY: A registered device is alive, and its parent does not change.
        let (own, dma_device) = unsafe {
            (
                Device::get_device(bindings::rdma_helper_device_of(device)),
                (*device).dma_device,
            )
        };
        if dma_device != crate::support::raw_device(parent) {
            return Err(EINVAL);
        }
        // SAFETY: The device is registered, and the current task has an address space.
        let raw = from_err_ptr(unsafe {
            bindings::rdma_helper_umem_get_va(device, address, bytes, access.0 as c_int)
        })?;
        // INVARIANT: The function makes only plain umems; it refuses on-demand paging.
        Ok(Self {
            raw: NonNull::new(raw).ok_or(ENOMEM)?,
            writable: access.needs_writable_memory(),
            _device: own,
            _parent: parent,
        })
    }

    /// Whether the pages were pinned in a way that lets the device have these rights to them.
    pub fn permits(&self, access: Access) -> bool {
        self.writable || !access.needs_writable_memory()
    }

    /// The range's exact bytes, in order. Pages that are adjacent on the bus share a segment.
    pub fn segments(&self) -> impl Iterator<Item = Segment> + '_ {
        // SAFETY: By the invariant the umem is valid and does not change.
        let umem = unsafe { self.raw.as_ref() };
        let table = &umem.sgt_append.sgt;
        let mut entry = table.sgl;
        let mut skip = (umem.address % kernel::page::PAGE_SIZE) as u64;
        let mut left = umem.length as u64;
        (0..table.nents)
            .map(move |_| {
                // SAFETY: The table has `nents` mapped entries, and `self` is borrowed.
                let (address, bytes) = unsafe {
                    let mapped = (bindings::sg_dma_address(entry), bindings::sg_dma_len(entry));
                    entry = bindings::sg_next(entry);
                    mapped
                };
                let segment = Segment {
                    address: address + skip,
                    bytes: (u64::from(bytes) - skip).min(left),
                };
                skip = 0;
                left -= segment.bytes;
                segment
            })
            .filter(|segment| segment.bytes != 0)
    }
}

impl Drop for Umem<'_> {
    fn drop(&mut self) {
        // SAFETY: By the invariant the umem is live, and we hold the devices that it points to.
        unsafe { bindings::ib_umem_release(self.raw.as_ptr()) };
    }
}
