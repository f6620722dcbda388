// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Memory regions and windows.

use crate::{
    error::check_errno,
    handle::{raw_or_null, Handle},
    sys, Access, Memory, MwType, Pd, Result,
};
use std::{ffi::c_int, ops::Deref, ptr};

pub use sys::ibv_sge as Sge;

/// An address in a peer's memory, with its rkey.
#[derive(Clone, Copy, Debug, Default)]
pub struct Remote {
    pub addr: u64,
    pub rkey: u32,
}

/// A memory region. It gives access to the [`Memory`] that it keeps mapped.
pub struct Mr {
    pub(crate) handle: Handle<sys::ibv_mr>,
    memory: Memory,
    iova: u64,
}

/// A memory window.
pub struct Mw(pub(crate) Handle<sys::ibv_mw>);

/// # Safety
///
/// `mr` was imported, and is not used again.
unsafe extern "C" fn unimport_mr(mr: *mut sys::ibv_mr) -> c_int {
    // SAFETY: The caller gives up an imported MR, and this is the verb that releases one.
    unsafe { sys::ibv_unimport_mr(mr) };
    0
}

impl Pd {
    pub fn register(&self, memory: &Memory, access: Access) -> Result<Mr> {
        self.register_at(memory, memory.address(), access)
    }

    /// Registers `memory` so that work requests find its first byte at `iova`.
    pub fn register_at(&self, memory: &Memory, iova: u64, access: Access) -> Result<Mr> {
        let start = memory.pointer(0, 0).cast();
        // SAFETY: The PD is live. `Memory` lends no references, so the device may write to it, and
        // the new MR holds both.
        let handle = unsafe {
            let mr = sys::ibv_reg_mr_iova2(self.0.raw(), start, memory.size(), iova, access.bits());
            Handle::adopt("ibv_reg_mr", mr, sys::ibv_dereg_mr)
        }?;
        Ok(Mr::new(handle.with_parent(self), memory, iova))
    }

    /// Imports an MR of the PD that this one was imported from.
    pub fn import_mr(&self, original: &Mr) -> Result<Mr> {
        let number = field!(original.handle, handle);
        // SAFETY: The PD is live. The new MR holds it and the original, whose handle it uses.
        let handle = unsafe { adopt!(ibv_import_mr(self.0.raw(), number), unimport_mr) }?;
        Ok(Mr {
            handle: handle.with_parent(self).with_parent(&original.handle),
            memory: original.memory.clone(),
            iova: original.iova,
        })
    }

    pub fn alloc_mw(&self, kind: MwType) -> Result<Mw> {
        // SAFETY: The PD is live, and the new MW holds it as a parent.
        let mw = unsafe { adopt!(ibv_alloc_mw(self.0.raw(), kind.0), sys::ibv_dealloc_mw) }?;
        Ok(Mw(mw.with_parent(self)))
    }
}

impl Mr {
    pub(crate) fn new(handle: Handle<sys::ibv_mr>, memory: &Memory, iova: u64) -> Self {
        Self {
            handle: handle.with_parent(memory),
            memory: memory.clone(),
            iova,
        }
    }

    pub fn lkey(&self) -> u32 {
        field!(self.handle, lkey)
    }

    /// An SGE with this MR's lkey. The range is not checked.
    pub fn sge(&self, offset: usize, len: usize) -> Sge {
        let length = len.try_into().expect("an entry is shorter than 4 GiB");
        Sge {
            addr: self.at(offset).addr,
            length,
            lkey: self.lkey(),
        }
    }

    /// The remote address and rkey of the byte at `offset`.
    pub fn at(&self, offset: usize) -> Remote {
        Remote {
            addr: self.iova.wrapping_add(offset as u64),
            rkey: field!(self.handle, rkey),
        }
    }

    /// Deregisters the MR, or returns it if that fails.
    pub fn deregister(self) -> std::result::Result<(), Self> {
        self.handle
            .destroy()
            .map_err(|handle| Self { handle, ..self })
    }

    /// Changes whichever of the MR's PD, memory and access flags are given.
    pub fn reregister(
        &mut self,
        pd: Option<&Pd>,
        memory: Option<&Memory>,
        access: Option<Access>,
    ) -> Result {
        let flags = pd.map_or(0, |_| sys::IBV_REREG_MR_CHANGE_PD)
            | memory.map_or(0, |_| sys::IBV_REREG_MR_CHANGE_TRANSLATION)
            | access.map_or(0, |_| sys::IBV_REREG_MR_CHANGE_ACCESS);
        let (start, len) = memory.map_or((ptr::null_mut(), 0), |memory| {
            (memory.pointer(0, 0), memory.size())
        });
        // After a failure the MR may use either, so it holds both the old and the new.
        self.handle.add_parent(&(pd.cloned(), memory.cloned()));
        let pd = raw_or_null(pd.map(|pd| &pd.0));
        let access = access.unwrap_or_default().bits() as c_int;
        // SAFETY: The MR is live and borrowed exclusively, and now holds the new PD and memory.
        let code = unsafe {
            sys::ibv_rereg_mr(
                self.handle.raw(),
                flags as c_int,
                pd,
                start.cast(),
                len,
                access,
            )
        };
        check_errno("ibv_rereg_mr", code)?;
        if let Some(memory) = memory {
            self.iova = memory.address();
            self.memory = memory.clone();
        }
        Ok(())
    }
}

impl Deref for Mr {
    type Target = Memory;

    fn deref(&self) -> &Memory {
        &self.memory
    }
}

impl Mw {
    /// Stores the rkey that a type 2 bind has given the MW, as some providers need.
    pub fn set_rkey(&self, rkey: u32) {
        // SAFETY: The handle keeps the MW live, and an MW is never leased to another thread.
        unsafe { (*self.0.raw()).rkey = rkey };
    }

    /// The key from allocation, from `ibv_bind_mw`, or from [`Self::set_rkey`].
    pub fn rkey(&self) -> u32 {
        field!(self.0, rkey)
    }
}
