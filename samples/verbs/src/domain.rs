// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Protection, parent and XRC domains, and address handles.

use crate::{
    handle::{field, raw_or_null, Handle},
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

/// A domain of XRC targets and their SRQs.
#[derive(Clone)]
pub struct Xrcd {
    pub(crate) handle: Handle<sys::ibv_xrcd>,
    pub(crate) context: Context,
}

/// An address handle.
#[derive(Clone)]
pub struct Ah(pub(crate) Handle<sys::ibv_ah>);

/// Supplies a parent domain's queue memory, and remembers what is in use.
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
        // SAFETY: By this function's contract.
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
        // SAFETY: By this function's contract.
        let list = unsafe { &*list.cast::<RefCell<Vec<Memory>>>() };
        list.borrow_mut()
            .retain(|memory| memory.address() != start as u64);
    }
}

/// # Safety
///
/// `pd` was imported, and is not used again.
unsafe extern "C" fn unimport_pd(pd: *mut sys::ibv_pd) -> c_int {
    // SAFETY: By this function's contract.
    unsafe { sys::ibv_unimport_pd(pd) };
    0
}

impl Context {
    pub fn alloc_pd(&self) -> Result<Pd> {
        // SAFETY: The context is live and the domain is new.
        let pd = unsafe {
            Handle::adopt(
                "ibv_alloc_pd",
                sys::ibv_alloc_pd(self.0.raw()),
                sys::ibv_dealloc_pd,
            )
        }?;
        Ok(Pd(pd.keeping(self)))
    }

    /// Imports a domain of the context that this one was imported from.
    pub fn import_pd(&self, original: &Pd) -> Result<Pd> {
        let number = field!(original.0, handle);
        // SAFETY: The context is live and the imported domain is new.
        let pd = unsafe {
            Handle::adopt(
                "ibv_import_pd",
                sys::ibv_import_pd(self.0.raw(), number),
                unimport_pd,
            )
        }?;
        Ok(Pd(pd.keeping(self).keeping(original)))
    }

    /// Opens a domain that nobody else can reach.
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
        // SAFETY: The context is live and the domain's handle is new.
        let handle = unsafe {
            Handle::adopt(
                "ibv_open_xrcd",
                sys::ibv_open_xrcd(self.0.raw(), &mut attr),
                sys::ibv_close_xrcd,
            )
        }?;
        Ok(Xrcd {
            handle: handle.keeping(self),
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
            // SAFETY: The context is live and the domain is new. No object leaves its thread.
            unsafe {
                Handle::adopt(
                    "ibv_alloc_td",
                    sys::ibv_alloc_td(context, &mut attr),
                    sys::ibv_dealloc_td,
                )
            }
        });
        let td = td.transpose()?.map(|td| td.keeping(self));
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
        // SAFETY: All that `attr` points to is live, and is kept for as long as the new domain.
        let parent = unsafe {
            Handle::adopt(
                "ibv_alloc_parent_domain",
                sys::ibv_alloc_parent_domain(context, &mut attr),
                sys::ibv_dealloc_pd,
            )
        }?;
        Ok(Pd(parent
            .keeping(&td)
            .keeping(self)
            .keeping(&allocator.cloned())))
    }

    pub fn create_ah(&self, path: Path) -> Result<Ah> {
        // SAFETY: The domain is live and the address handle is new.
        let ah = unsafe {
            Handle::adopt(
                "ibv_create_ah",
                sys::ibv_create_ah(self.0.raw(), &mut path.into()),
                sys::ibv_destroy_ah,
            )
        }?;
        Ok(Ah(ah.keeping(self)))
    }

    /// The way back to the sender of a datagram, whose buffer starts with room for a GRH.
    pub fn reply_ah(&self, received: &Completion, buffer: &Memory, port: u8) -> Result<Ah> {
        let mut wc = sys::ibv_wc {
            wc_flags: if received.grh { sys::IBV_WC_GRH } else { 0 },
            slid: received.slid,
            sl: received.sl,
            ..Default::default()
        };
        let header = buffer.pointer(0, size_of::<sys::ibv_grh>());
        // SAFETY: The range is mapped, and a GRH is plain bytes.
        let mut grh = unsafe { header.cast::<sys::ibv_grh>().read_unaligned() };
        // SAFETY: The domain is live and the address handle is new.
        let ah = unsafe {
            Handle::adopt(
                "ibv_create_ah_from_wc",
                sys::ibv_create_ah_from_wc(self.0.raw(), &mut wc, &mut grh, port),
                sys::ibv_destroy_ah,
            )
        }?;
        Ok(Ah(ah.keeping(self)))
    }
}
