// SPDX-License-Identifier: GPL-2.0

//! User memory that is pinned and mapped for DMA.

use crate::{
    bindings,
    mr::{Access, Changes},
    Driver,
};
use core::ptr::NonNull;
use kernel::{
    device::{Bound, Device},
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::aref::ARef,
};

/// A pinned range of a process's memory, from [`Udata::pin`](crate::udata::Udata::pin).
///
/// Dropping it unmaps and unpins the pages, so as with [`kernel::dma::Coherent`] the device's
/// access has to end first.
///
/// # Invariants
///
/// `raw` is a live umem of plain pinned pages, which nothing changes until it is released.
pub struct Umem<'a> {
    raw: NonNull<bindings::ib_umem>,
    /// Releasing the umem looks at the RDMA device, and unmaps through its parent.
    _device: ARef<Device>,
    _parent: &'a Device<Bound>,
}

// SAFETY: A umem may be released by any task.
unsafe impl Send for Umem<'_> {}
// SAFETY: Shared references only read what never changes.
unsafe impl Sync for Umem<'_> {}

/// A run of bytes that is contiguous on the bus.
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
            _device: own,
            _parent: parent,
        })
    }

    /// Checks that a region over these pages may be changed so.
    ///
    /// # Errors
    ///
    /// `EACCES` if it would keep pages that were pinned for reading, and gain a right to write.
    pub fn check_reregistration<T: Driver>(&self, changes: &Changes<'_, T>) -> Result {
        let flag = |is_set: bool, flag| if is_set { flag } else { 0 };
        let flags = flag(changes.range.is_some(), bindings::IB_MR_REREG_TRANS)
            | flag(changes.access.is_some(), bindings::IB_MR_REREG_ACCESS);
        let access = changes.access.unwrap_or_default().0;
        // SAFETY: By the invariant the umem is live, and the function only reads it.
        to_result(unsafe {
            bindings::ib_umem_check_rereg(self.raw.as_ptr(), flags as c_int, access as c_int)
        })
    }

    /// Copies `bytes` to `offset` in the range, from any task. The device must not be using them.
    ///
    /// # Errors
    ///
    /// `EACCES` if the pages were pinned for reading; `EINVAL` if the bytes do not fit.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result {
        // SAFETY: By the invariant the umem is valid and does not change.
        let umem = unsafe { self.raw.as_ref() };
        if umem.writable() == 0 {
            return Err(EACCES);
        }
        if offset > umem.length || bytes.len() > umem.length - offset {
            return Err(EINVAL);
        }
        let table = &umem.sgt_append.sgt;
        let skip = umem.address % kernel::page::PAGE_SIZE + offset;
        // SAFETY: The table's `orig_nents` entries are user pages that are pinned for writing, so
        // no Rust reference points into them. The function only reads the table and `bytes`.
        let copied = unsafe {
            bindings::sg_pcopy_from_buffer(
                table.sgl,
                table.orig_nents,
                bytes.as_ptr().cast(),
                bytes.len(),
                skip.try_into()?,
            )
        };
        (copied == bytes.len()).then_some(()).ok_or(EFAULT)
    }

    /// The range's exact bytes, in order. Pages that are adjacent on the bus share a segment.
    pub fn segments(&self) -> impl Iterator<Item = Segment> + '_ {
        // SAFETY: By the invariant the umem is mapped and does not change while `self` is borrowed.
        unsafe { segments_of(self.raw.as_ptr()) }
    }
}

/// The exact bytes of a umem's range.
///
/// # Safety
///
/// `umem` is mapped for DMA, and does not change while the result is used.
pub(crate) unsafe fn segments_of(umem: *const bindings::ib_umem) -> impl Iterator<Item = Segment> {
    // SAFETY: The caller vouches for the umem.
    let umem = unsafe { &*umem };
    let table = &umem.sgt_append.sgt;
    let mut entry = table.sgl;
    let mapped = (0..table.nents).map(move |_| {
        // SAFETY: The table has `nents` mapped entries, which by the contract are still there.
        let (address, bytes) = unsafe {
            let mapped = (bindings::sg_dma_address(entry), bindings::sg_dma_len(entry));
            entry = bindings::sg_next(entry);
            mapped
        };
        Segment {
            address,
            bytes: bytes.into(),
        }
    });
    let skip = umem.address % kernel::page::PAGE_SIZE;
    trim(mapped, skip as u64, umem.length as u64)
}

/// Cuts runs to the `length` bytes that follow the first `skip`.
fn trim(
    pages: impl Iterator<Item = Segment>,
    mut skip: u64,
    mut length: u64,
) -> impl Iterator<Item = Segment> {
    let cut = move |run: Segment| {
        let skipped = skip.min(run.bytes);
        let segment = Segment {
            address: run.address + skipped,
            bytes: (run.bytes - skipped).min(length),
        };
        skip -= skipped;
        length -= segment.bytes;
        segment
    };
    pages.map(cut).filter(|segment| segment.bytes != 0)
}

impl Drop for Umem<'_> {
    fn drop(&mut self) {
        // SAFETY: By the invariant the umem is live, and we hold the devices that it points to.
        unsafe { bindings::ib_umem_release(self.raw.as_ptr()) };
    }
}

#[cfg(CONFIG_INFINIBAND_RUST_KUNIT_TEST)]
#[kunit_tests(rdma_umem)]
mod tests {
    use super::*;

    #[test]
    fn segments_cover_exactly_the_range() {
        let segment = |&(address, bytes): &(u64, u64)| Segment { address, bytes };
        let runs = [(0x8000, 0x2000), (0x1000, 0x1000), (0x5000, 0x1000)];
        for (skip, length, expected) in [
            (0, 0x4000, &runs[..]),
            (0x2001, 1, &[(0x1001, 1)]),
            (0xfff, 1, &[(0x8fff, 1)]),
            (1, 0x1fff, &[(0x8001, 0x1fff)]),
            (1, 0x2000, &[(0x8001, 0x1fff), (0x1000, 1)]),
            (
                0x800,
                0x3000,
                &[(0x8800, 0x1800), (0x1000, 0x1000), (0x5000, 0x800)],
            ),
        ] {
            let trimmed = trim(runs.iter().map(segment), skip, length);
            assert!(trimmed.eq(expected.iter().map(segment)));
        }
    }
}
