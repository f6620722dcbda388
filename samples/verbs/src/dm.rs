// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Device memory.

use crate::{handle::Handle, sys, Access, Context, Memory, Mr, Pd, Result, PAGE};
use std::ffi::c_int;

/// A block of device memory.
#[derive(Clone)]
pub struct Dm(pub(crate) Handle<sys::ibv_dm>);

/// # Safety
///
/// `dm` was imported, and is not used again.
unsafe extern "C" fn unimport_dm(dm: *mut sys::ibv_dm) -> c_int {
    // SAFETY: The caller gives up an imported block, and this is the verb that releases one.
    unsafe { sys::ibv_unimport_dm(dm) };
    0
}

impl Context {
    pub fn alloc_dm(&self, length: usize, log_align_req: u32) -> Result<Dm> {
        let mut attr = sys::ibv_alloc_dm_attr {
            length,
            log_align_req,
            comp_mask: 0,
        };
        // SAFETY: The context is live, `attr` is a local, and the new block holds the context.
        let dm = unsafe { adopt!(ibv_alloc_dm(self.0.raw(), &mut attr), sys::ibv_free_dm) }?;
        Ok(Dm(dm.with_parent(self)))
    }

    /// Imports a block of the context that this one was imported from.
    pub fn import_dm(&self, kernel_handle: u32) -> Result<Dm> {
        // SAFETY: The context is live, the kernel checks the handle, and the result holds the context.
        let dm = unsafe { adopt!(ibv_import_dm(self.0.raw(), kernel_handle), unimport_dm) }?;
        Ok(Dm(dm.with_parent(self)))
    }
}

impl Dm {
    pub fn kernel_handle(&self) -> u32 {
        field!(self.0, handle)
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result {
        let from = bytes.as_ptr().cast();
        // SAFETY: The block is live, and the call reads only the slice.
        unsafe {
            call!(ibv_memcpy_to_dm(
                self.0.raw(),
                offset as u64,
                from,
                bytes.len()
            ))
        }
    }

    pub fn read(&self, offset: usize, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        let to = bytes.as_mut_ptr().cast();
        // SAFETY: The block is live, and the call writes only the `len` bytes of the vector.
        unsafe { call!(ibv_memcpy_from_dm(to, self.0.raw(), offset as u64, len)) }.map(|()| bytes)
    }
}

impl Pd {
    /// Registers a part of a block. The process has no view of it, so the MR's [`Memory`] is empty.
    pub fn register_dm(&self, dm: &Dm, offset: usize, len: usize, access: Access) -> Result<Mr> {
        let (pd, block) = (self.0.raw(), dm.0.raw());
        // SAFETY: The PD and the block are live, and the new MR holds both.
        let handle = unsafe {
            adopt!(
                ibv_reg_dm_mr(pd, block, offset as u64, len, access.bits()),
                sys::ibv_dereg_mr
            )
        }?;
        let no_view = Memory::new(PAGE)?.slice(0, 0);
        Ok(Mr::new(
            handle.with_parent(self).with_parent(dm),
            &no_view,
            0,
        ))
    }
}
