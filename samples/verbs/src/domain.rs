// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Protection, parent and XRC domains, and address handles.

use crate::{
    handle::{raw_or_null, Handle},
    sys, Completion, Context, Memory, Path, Result, PAGE,
};
use std::{
    cell::RefCell,
    ffi::{c_int, c_void},
    fs::File,
    os::fd::AsRawFd,
    ptr,
    rc::Rc,
};

/// A protection domain, or a parent domain.
#[derive(Clone)]
pub struct Pd(pub(crate) Handle<sys::ibv_pd>);

/// An XRC domain, which holds XRC target QPs and their SRQs.
#[derive(Clone)]
pub struct Xrcd {
    pub(crate) handle: Handle<sys::ibv_xrcd>,
    pub(crate) context: Context,
}

/// An address handle.
#[derive(Clone)]
pub struct Ah(pub(crate) Handle<sys::ibv_ah>);

/// A parent domain's allocator for queue memory, which records the buffers in use.
#[derive(Clone, Default)]
pub struct Allocator(Rc<RefCell<Vec<Memory>>>);

impl Allocator {
    /// The buffers that the provider holds, oldest first.
    pub fn buffers(&self) -> Vec<Memory> {
        self.0.borrow().clone()
    }

    /// # Safety
    ///
    /// `list` points to the list of a live allocator of this thread.
    unsafe extern "C" fn alloc(
        _: *mut sys::ibv_pd,
        list: *mut c_void,
        size: usize,
        alignment: usize,
        _: u64,
    ) -> *mut c_void {
        // SAFETY: `pd_context` is this list, which the parent domain holds and uses on one thread.
        let list = unsafe { &*list.cast::<RefCell<Vec<Memory>>>() };
        match Memory::new(size) {
            Ok(memory) if alignment <= PAGE => {
                let start = memory.pointer(0, size);
                list.borrow_mut().push(memory);
                start.cast()
            }
            _ => ptr::null_mut(),
        }
    }

    /// # Safety
    ///
    /// As for [`Self::alloc`].
    unsafe extern "C" fn free(_: *mut sys::ibv_pd, list: *mut c_void, start: *mut c_void, _: u64) {
        // SAFETY: The provider passes the `pd_context` that it gave to `alloc`, still held by the
        // domain.
        let list = unsafe { &*list.cast::<RefCell<Vec<Memory>>>() };
        list.borrow_mut()
            .retain(|memory| memory.address() != start as u64);
    }
}

/// # Safety
///
/// `pd` was imported, and is not used again.
unsafe extern "C" fn unimport_pd(pd: *mut sys::ibv_pd) -> c_int {
    // SAFETY: The caller gives up an imported PD, and this is the verb that releases one.
    unsafe { sys::ibv_unimport_pd(pd) };
    0
}

impl Context {
    pub fn alloc_pd(&self) -> Result<Pd> {
        // SAFETY: The context is live, and the new PD holds it as a parent.
        let pd = unsafe { adopt!(ibv_alloc_pd(self.0.raw()), sys::ibv_dealloc_pd) }?;
        Ok(Pd(pd.with_parent(self)))
    }

    /// Imports a PD of the context that this one was imported from.
    pub fn import_pd(&self, original: &Pd) -> Result<Pd> {
        let number = field!(original.0, handle);
        // SAFETY: The context is live. The new PD holds it and the original, whose handle it uses.
        let pd = unsafe { adopt!(ibv_import_pd(self.0.raw(), number), unimport_pd) }?;
        Ok(Pd(pd.with_parent(self).with_parent(original)))
    }

    /// Opens an XRC domain that no other process can open.
    pub fn private_xrcd(&self) -> Result<Xrcd> {
        self.open_xrcd(-1, libc::O_CREAT)
    }

    /// Opens the domain that belongs to `file`, with `O_CREAT` and `O_EXCL` as asked.
    pub fn shared_xrcd(&self, file: &File, create: bool, exclusive: bool) -> Result<Xrcd> {
        let flags =
            if create { libc::O_CREAT } else { 0 } | if exclusive { libc::O_EXCL } else { 0 };
        self.open_xrcd(file.as_raw_fd(), flags)
    }

    fn open_xrcd(&self, fd: c_int, oflags: c_int) -> Result<Xrcd> {
        let comp_mask = sys::IBV_XRCD_INIT_ATTR_FD | sys::IBV_XRCD_INIT_ATTR_OFLAGS;
        let mut attr = sys::ibv_xrcd_init_attr {
            comp_mask,
            fd,
            oflags,
        };
        let raw = self.0.raw();
        // SAFETY: The context is live, the kernel checks `fd`, and the new XRCD holds the context.
        let handle = unsafe { adopt!(ibv_open_xrcd(raw, &mut attr), sys::ibv_close_xrcd) }?;
        Ok(Xrcd {
            handle: handle.with_parent(self),
            context: self.clone(),
        })
    }
}

impl Pd {
    /// A parent domain over this one, with a new thread domain and an allocator as asked.
    pub fn parent(&self, thread_domain: bool, allocator: Option<&Allocator>) -> Result<Pd> {
        let context = field!(self.0, context);
        let td = thread_domain.then(|| {
            let mut attr = sys::ibv_td_init_attr::default();
            // SAFETY: A PD holds its context. Parent domains are never leased, so the objects of
            // the thread domain stay on this thread.
            unsafe { adopt!(ibv_alloc_td(context, &mut attr), sys::ibv_dealloc_td) }
        });
        let td = td.transpose()?.map(|td| td.with_parent(self));
        let mut attr = sys::ibv_parent_domain_init_attr {
            pd: self.0.raw(),
            td: raw_or_null(td.as_ref()),
            ..Default::default()
        };
        if let Some(allocator) = allocator {
            attr.comp_mask = sys::IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS
                | sys::IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
            attr.alloc = Some(Allocator::alloc);
            attr.free = Some(Allocator::free);
            attr.pd_context = Rc::as_ptr(&allocator.0).cast_mut().cast();
        }
        // SAFETY: `attr` points to the PD, the TD and the allocator's list, which the result holds.
        let parent = unsafe {
            adopt!(
                ibv_alloc_parent_domain(context, &mut attr),
                sys::ibv_dealloc_pd
            )
        }?;
        Ok(Pd(parent
            .with_parent(&td)
            .with_parent(self)
            .with_parent(&allocator.cloned())))
    }

    pub fn create_ah(&self, path: Path) -> Result<Ah> {
        let (pd, mut attr) = (self.0.raw(), path.into());
        // SAFETY: The PD is live, the attributes are a local copy, and the new AH holds the PD.
        let ah = unsafe { adopt!(ibv_create_ah(pd, &mut attr), sys::ibv_destroy_ah) }?;
        Ok(Ah(ah.with_parent(self)))
    }

    /// An AH for replying to a UD message. `buffer` starts with the 40 bytes for its GRH.
    pub fn reply_ah(&self, received: &Completion, buffer: &Memory, port: u8) -> Result<Ah> {
        let mut wc = sys::ibv_wc {
            wc_flags: if received.grh { sys::IBV_WC_GRH } else { 0 },
            slid: received.slid,
            sl: received.sl,
            ..Default::default()
        };
        let header = buffer.pointer(0, size_of::<sys::ibv_grh>());
        // SAFETY: `pointer` has checked that the range is mapped, and any bits are a valid GRH.
        let mut grh = unsafe { header.cast::<sys::ibv_grh>().read_unaligned() };
        // SAFETY: The PD is live, `wc` and `grh` are locals, and the new AH holds the PD.
        let ah = unsafe {
            adopt!(
                ibv_create_ah_from_wc(self.0.raw(), &mut wc, &mut grh, port),
                sys::ibv_destroy_ah
            )
        }?;
        Ok(Ah(ah.with_parent(self)))
    }
}
