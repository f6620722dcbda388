// SPDX-License-Identifier: GPL-2.0 OR MIT

//! On-demand paging: implicit regions, prefetching, and ways to take pages from a device.

use crate::{
    error::check_errno, handle::Handle, memory::check_mapped, sys, Access, Memory, Mr, Pd, Result,
    Sge,
};
use std::{ffi::c_int, ptr};

/// `enum ibv_advise_mr_advice`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    Read = sys::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH as isize,
    Write = sys::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE as isize,
    /// Only the pages that the process has already.
    NoFault = sys::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT as isize,
}

/// What the process may do with a page. Anything more ends it with `SIGSEGV`.
#[derive(Clone, Copy, Debug)]
pub enum Protection {
    None = libc::PROT_NONE as isize,
    Read = libc::PROT_READ as isize,
    ReadWrite = (libc::PROT_READ | libc::PROT_WRITE) as isize,
}

impl Pd {
    /// Registers the whole address space. The result's offsets are those of `view`.
    ///
    /// # Safety
    ///
    /// Its keys are used only for a [`Memory`], or for addresses at which nothing is mapped.
    pub unsafe fn register_implicit(&self, view: &Memory, access: Access) -> Result<Mr> {
        let access = (access | Access::ON_DEMAND).bits();
        // SAFETY: The PD is live, and the new MR holds it. The caller vouches for the memory.
        let handle = unsafe {
            let mr = sys::ibv_reg_mr_iova2(self.0.raw(), ptr::null_mut(), usize::MAX, 0, access);
            Handle::adopt("ibv_reg_mr", mr, sys::ibv_dereg_mr)
        }?;
        Ok(Mr::new(handle.with_parent(self), view, view.address()))
    }

    /// Prefetches pages, and if `flush` is set waits for that.
    pub fn advise(&self, advice: Advice, flush: bool, sges: &[Sge]) -> Result {
        let (mut sges, flags) = (sges.to_vec(), flush.into());
        let (list, count) = (sges.as_mut_ptr(), sges.len() as u32);
        // SAFETY: The PD is live, the list is a local, and prefetching changes no byte.
        unsafe { call!(ibv_advise_mr(self.0.raw(), advice as _, flags, list, count)) }
    }
}

/// These need a view of whole pages.
impl Memory {
    pub(crate) fn advise(&self, advice: c_int) -> Result {
        // SAFETY: The pages are our own, and no reference to them exists.
        let code = unsafe { libc::madvise(self.pointer(0, 0).cast(), self.size(), advice) };
        check_errno("madvise", code).map(drop)
    }

    /// Frees the pages. Private ones then read as zeros.
    pub fn discard(&self) -> Result {
        self.advise(libc::MADV_DONTNEED)
    }

    /// Asks for transparent huge pages.
    pub fn prefer_huge_pages(&self) -> Result {
        self.advise(libc::MADV_HUGEPAGE)
    }

    pub fn protect(&self, protection: Protection) -> Result {
        let start = self.pointer(0, 0).cast();
        // SAFETY: The pages are our own, and no reference to them exists.
        check_errno("mprotect", unsafe {
            libc::mprotect(start, self.size(), protection as c_int)
        })
        .map(drop)
    }

    /// Moves private pages to a new address, and leaves zeros here.
    pub fn move_away(&self) -> Result<Self> {
        let (new, len) = (Self::sparse(self.size())?, self.size());
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP;
        // SAFETY: Both ranges are our own and stay mapped, and no reference to either exists.
        let moved = unsafe {
            libc::mremap(
                self.pointer(0, 0).cast(),
                len,
                len,
                flags,
                new.pointer(0, 0),
            )
        };
        check_mapped("mremap", moved).map(|()| new)
    }
}
