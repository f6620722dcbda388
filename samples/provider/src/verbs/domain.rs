// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Protection, parent, thread and XRC domains.

use super::{is_within, plain};
use crate::{
    error::{check, ensure, errno_verb, pointer_verb, Result, EINVAL},
    raw::{
        buffer::{Allocator, Callbacks},
        lock::Threading,
        object::{Object, UseCount, UseRef},
    },
    sys,
};
use std::{ffi::c_int, ptr};

pub type Pd = Object<sys::ibv_pd, Domain>;
type Td = Object<sys::ibv_td, UseCount>;
type Xrcd = Object<sys::verbs_xrcd, ()>;

#[derive(Default)]
pub struct Domain {
    /// For a PD, its parent domains. For a parent domain, the allocators of its queues.
    users: UseCount,
    parent: Option<Parent>,
}

/// What a parent domain adds to the protection domain whose handle it shares.
struct Parent {
    _protection: UseRef,
    thread: Option<UseRef>,
    callbacks: Option<Callbacks>,
}

impl Pd {
    pub fn is_parent(&self) -> bool {
        self.parent.is_some()
    }

    /// Whether the queues made in this domain need locks.
    pub fn threading(&self) -> Threading {
        let has_td = self.parent.as_ref().is_some_and(|p| p.thread.is_some());
        match has_td {
            // SAFETY: By ibv_alloc_td(3), the program serializes all use of a TD's objects.
            true => unsafe { Threading::single() },
            false => Threading::MULTI,
        }
    }

    /// The allocator for the queues made in this domain. It keeps a parent domain alive.
    pub fn allocator(&self) -> Allocator {
        let Some(parent) = &self.parent else {
            return Allocator::default();
        };
        // SAFETY: `dealloc_pd` and `unimport_pd` free a `Pd` only when its count is zero, and the
        // callbacks are those that the program gave for this parent domain.
        unsafe { Allocator::new(self.header(), self.users.add(), parent.callbacks) }
    }
}

/// # Safety
///
/// `context` is live.
pub unsafe extern "C" fn alloc_pd(context: *mut sys::ibv_context) -> *mut sys::ibv_pd {
    pointer_verb("ibv_alloc_pd", || {
        let pd = Pd::create(Domain::default())?;
        // SAFETY: The context is live, and the header is a new `ibv_pd` for the command to fill in.
        unsafe { command!(ibv_cmd_alloc_pd(context, pd.header()), plain(), plain()) }?;
        Ok(pd.into_handle())
    })
}

/// Makes an imported PD or a parent domain, which share a PD that the kernel already has.
fn wrap_kernel_pd(
    context: *mut sys::ibv_context,
    handle: u32,
    parent: Option<Parent>,
) -> Result<*mut sys::ibv_pd> {
    let users = UseCount::default();
    let pd = Pd::create(Domain { users, parent })?;
    // SAFETY: The object was just created, so nothing else can reach its header.
    unsafe { pd.header().write(sys::ibv_pd { context, handle }) };
    Ok(pd.into_handle())
}

pub extern "C" fn import_pd(context: *mut sys::ibv_context, handle: u32) -> *mut sys::ibv_pd {
    pointer_verb("ibv_import_pd", || wrap_kernel_pd(context, handle, None))
}

/// # Safety
///
/// `attr` is readable, its PD and TD are null or live, and its callbacks follow the man page.
pub unsafe extern "C" fn alloc_parent_domain(
    context: *mut sys::ibv_context,
    attr: *mut sys::ibv_parent_domain_init_attr,
) -> *mut sys::ibv_pd {
    const ALLOCATORS: u32 = sys::IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS;
    const CONTEXT: u32 = sys::IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
    pointer_verb("ibv_alloc_parent_domain", || {
        // SAFETY: The caller's `attr` is readable, and is not kept beyond this call.
        let attr = unsafe { &*attr };
        // SAFETY: `attr.pd` is null or a live `Pd`.
        let protection = unsafe { Pd::from_nullable(attr.pd) }?;
        // SAFETY: `attr.td` is null or a live `Td`.
        let thread = unsafe { Td::from_nullable(attr.td) }.ok();
        // SAFETY: A PD's header is written only before the program gets the handle.
        let shared = unsafe { protection.header().read() };
        ensure(shared.context == context && !protection.is_parent(), EINVAL)?;
        ensure(is_within(attr.comp_mask, ALLOCATORS | CONTEXT), EINVAL)?;

        let callbacks = match attr.comp_mask & ALLOCATORS {
            0 => None,
            _ => Some(Callbacks {
                context: match attr.comp_mask & CONTEXT {
                    0 => ptr::null_mut(),
                    _ => attr.pd_context,
                },
                alloc: attr.alloc.ok_or(EINVAL)?,
                free: attr.free.ok_or(EINVAL)?,
            }),
        };
        // SAFETY: A `Pd` or `Td` never moves, and each verb that frees one checks its count first.
        let parent = unsafe {
            Parent {
                _protection: protection.users.add(),
                thread: thread.map(|thread| thread.add()),
                callbacks,
            }
        };
        wrap_kernel_pd(context, shared.handle, Some(parent))
    })
}

/// # Safety
///
/// `pd` is live, and is not used again if this succeeds.
pub unsafe extern "C" fn dealloc_pd(pd: *mut sys::ibv_pd) -> c_int {
    // SAFETY: The program gives up this live `Pd`. It is freed only if no `UseRef` points to it.
    errno_verb("ibv_dealloc_pd", || unsafe {
        Pd::from_handle(pd).users.ensure_unused()?;
        if !Pd::from_handle(pd).is_parent() {
            check(sys::ibv_cmd_dealloc_pd(pd))?;
        }
        drop(Pd::reclaim(pd));
        Ok(())
    })
}

/// # Safety
///
/// `pd` is live, and is not used again.
pub unsafe extern "C" fn unimport_pd(pd: *mut sys::ibv_pd) {
    // This verb cannot fail, so a domain that is still in use is leaked.
    // SAFETY: The program gives up this imported `Pd`. It is freed only if no `UseRef` is left.
    unsafe {
        if Pd::from_handle(pd).users.ensure_unused().is_ok() {
            drop(Pd::reclaim(pd));
        }
    }
}

/// # Safety
///
/// `attr` is readable.
pub unsafe extern "C" fn alloc_td(
    context: *mut sys::ibv_context,
    attr: *mut sys::ibv_td_init_attr,
) -> *mut sys::ibv_td {
    pointer_verb("ibv_alloc_td", || {
        // SAFETY: The caller's `attr` is readable.
        ensure(unsafe { (*attr).comp_mask } == 0, EINVAL)?;
        let domain = Td::create(UseCount::default())?;
        // SAFETY: The object was just created, so nothing else can reach its header.
        unsafe { domain.header().write(sys::ibv_td { context }) };
        Ok(domain.into_handle())
    })
}

/// # Safety
///
/// `domain` is live, and is not used again if this succeeds.
pub unsafe extern "C" fn dealloc_td(domain: *mut sys::ibv_td) -> c_int {
    // SAFETY: The program gives up this live `Td`. It is freed only if no `UseRef` points to it.
    errno_verb("ibv_dealloc_td", || unsafe {
        Td::from_handle(domain).ensure_unused()?;
        drop(Td::reclaim(domain));
        Ok(())
    })
}

/// # Safety
///
/// `context` is live, and `attr` is readable.
pub unsafe extern "C" fn open_xrcd(
    context: *mut sys::ibv_context,
    attr: *mut sys::ibv_xrcd_init_attr,
) -> *mut sys::ibv_xrcd {
    pointer_verb("ibv_open_xrcd", || {
        let xrcd = Xrcd::create(())?;
        let header_bytes = size_of::<sys::verbs_xrcd>() as c_int;
        // SAFETY: The context is live, `attr` is readable, and the new header has `header_bytes`.
        unsafe {
            command!(
                ibv_cmd_open_xrcd(context, xrcd.header(), header_bytes, attr),
                plain(),
                plain()
            )
        }?;
        Ok(xrcd.into_handle())
    })
}

/// # Safety
///
/// `xrcd` is live, and is not used again if this succeeds.
pub unsafe extern "C" fn close_xrcd(xrcd: *mut sys::ibv_xrcd) -> c_int {
    errno_verb("ibv_close_xrcd", || {
        // SAFETY: `open_xrcd` made this handle as an `Xrcd`, and the program gives it up.
        unsafe { Xrcd::destroy(xrcd.cast(), sys::ibv_cmd_close_xrcd) }.map(drop)
    })
}
