// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Protection, parent, thread and XRC domains.

use super::{is_within, plain};
use crate::{
    error::{check, ensure, pointer, status, Result, EINVAL},
    raw::{
        buffer::{Allocator, Buffer, Resource},
        lock::Threads,
        object::{Object, Use, Users},
    },
    sys,
};
use std::{ffi::c_int, ptr};

pub type Pd = Object<sys::ibv_pd, Domain>;
type ThreadDomain = Object<sys::ibv_td, Users>;
type Xrcd = Object<sys::verbs_xrcd, ()>;

#[derive(Default)]
pub struct Domain {
    /// Parent domains of a protection domain, or queues of a parent domain.
    users: Users,
    parent: Option<Parent>,
}

/// What a parent domain adds to the protection domain whose handle it shares.
struct Parent {
    _protection: Use,
    thread: Option<Use>,
    /// Its `pd` is filled in on use.
    allocator: Option<Allocator>,
}

impl Pd {
    pub fn is_parent(&self) -> bool {
        self.parent.is_some()
    }
}

/// Where a queue gets its memory and how it is locked. It keeps its parent domain alive, so it is
/// declared after the buffers that it gives out.
pub struct Home {
    pub threads: Threads,
    allocator: Option<Allocator>,
    _parent: Option<Use>,
}

impl Home {
    pub const DEFAULT: Self = Self {
        threads: Threads::MANY,
        allocator: None,
        _parent: None,
    };

    pub fn of(pd: &Pd) -> Self {
        let Some(parent) = &pd.parent else {
            return Self::DEFAULT;
        };
        Self {
            threads: match parent.thread {
                // SAFETY: With a thread domain the program promises to use one thread at a time.
                Some(_) => unsafe { Threads::one() },
                None => Threads::MANY,
            },
            allocator: parent.allocator.map(|allocator| Allocator {
                pd: pd.header(),
                ..allocator
            }),
            // SAFETY: `dealloc` and `unimport` check the count.
            _parent: Some(unsafe { pd.users.add() }),
        }
    }

    /// # Safety
    ///
    /// The buffer drops before `self`.
    pub unsafe fn allocate(&self, resource: Resource, bytes: usize) -> Result<Buffer> {
        match self.allocator {
            // SAFETY: The callbacks are good while their parent domain lives, which `self` ensures.
            Some(allocator) => unsafe { Buffer::custom(allocator, resource, bytes) },
            None => Buffer::map(bytes),
        }
    }
}

pub unsafe extern "C" fn alloc(context: *mut sys::ibv_context) -> *mut sys::ibv_pd {
    pointer("ibv_alloc_pd", || {
        let pd = Pd::create(Domain::default())?;
        let (mut request, mut reply) = (plain(), plain());
        // SAFETY: The verbs contract.
        check(unsafe { command!(ibv_cmd_alloc_pd(context, pd.header()), request, reply) })?;
        Ok(pd.release())
    })
}

/// Makes a domain for a PD that the kernel already has.
fn share(
    context: *mut sys::ibv_context,
    handle: u32,
    parent: Option<Parent>,
) -> Result<*mut sys::ibv_pd> {
    let users = Users::default();
    let pd = Pd::create(Domain { users, parent })?;
    // SAFETY: The header is ours alone.
    unsafe { pd.header().write(sys::ibv_pd { context, handle }) };
    Ok(pd.release())
}

pub extern "C" fn import(context: *mut sys::ibv_context, handle: u32) -> *mut sys::ibv_pd {
    pointer("ibv_import_pd", || share(context, handle, None))
}

pub unsafe extern "C" fn alloc_parent(
    context: *mut sys::ibv_context,
    attributes: *mut sys::ibv_parent_domain_init_attr,
) -> *mut sys::ibv_pd {
    const ALLOCATORS: u32 = sys::IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS;
    const CONTEXT: u32 = sys::IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
    pointer("ibv_alloc_parent_domain", || {
        // SAFETY: The verbs contract.
        let attributes = unsafe { &*attributes };
        // SAFETY: The verbs contract.
        let (protection, thread) = unsafe {
            (
                Pd::required(attributes.pd)?,
                ThreadDomain::required(attributes.td).ok(),
            )
        };
        // SAFETY: The header of a PD does not change.
        let shared = unsafe { protection.header().read() };
        ensure(shared.context == context && !protection.is_parent(), EINVAL)?;
        ensure(
            is_within(attributes.comp_mask, ALLOCATORS | CONTEXT),
            EINVAL,
        )?;

        let allocator = match attributes.comp_mask & ALLOCATORS {
            0 => None,
            _ => Some(Allocator {
                pd: ptr::null_mut(),
                context: match attributes.comp_mask & CONTEXT {
                    0 => ptr::null_mut(),
                    _ => attributes.pd_context,
                },
                alloc: attributes.alloc.ok_or(EINVAL)?,
                free: attributes.free.ok_or(EINVAL)?,
            }),
        };
        // SAFETY: Neither kind of domain is freed without a check of its count.
        let parent = unsafe {
            Parent {
                _protection: protection.users.add(),
                thread: thread.map(|thread| thread.add()),
                allocator,
            }
        };
        share(context, shared.handle, Some(parent))
    })
}

pub unsafe extern "C" fn dealloc(pd: *mut sys::ibv_pd) -> c_int {
    // SAFETY: The verbs contract, and no `Use` is left.
    status("ibv_dealloc_pd", || unsafe {
        Pd::at(pd).users.ensure_none()?;
        if !Pd::at(pd).is_parent() {
            check(sys::ibv_cmd_dealloc_pd(pd))?;
        }
        drop(Pd::reclaim(pd));
        Ok(())
    })
}

pub unsafe extern "C" fn unimport(pd: *mut sys::ibv_pd) {
    // This verb cannot fail, so a domain that is still in use is leaked.
    // SAFETY: The verbs contract, and no `Use` is left.
    unsafe {
        if Pd::at(pd).users.ensure_none().is_ok() {
            drop(Pd::reclaim(pd));
        }
    }
}

pub unsafe extern "C" fn alloc_thread(
    context: *mut sys::ibv_context,
    attributes: *mut sys::ibv_td_init_attr,
) -> *mut sys::ibv_td {
    pointer("ibv_alloc_td", || {
        // SAFETY: The verbs contract.
        ensure(unsafe { (*attributes).comp_mask } == 0, EINVAL)?;
        let domain = ThreadDomain::create(Users::default())?;
        // SAFETY: The header is ours alone.
        unsafe { domain.header().write(sys::ibv_td { context }) };
        Ok(domain.release())
    })
}

pub unsafe extern "C" fn dealloc_thread(domain: *mut sys::ibv_td) -> c_int {
    // SAFETY: The verbs contract, and no `Use` is left.
    status("ibv_dealloc_td", || unsafe {
        ThreadDomain::at(domain).ensure_none()?;
        drop(ThreadDomain::reclaim(domain));
        Ok(())
    })
}

pub unsafe extern "C" fn open_xrc(
    context: *mut sys::ibv_context,
    attributes: *mut sys::ibv_xrcd_init_attr,
) -> *mut sys::ibv_xrcd {
    pointer("ibv_open_xrcd", || {
        let xrcd = Xrcd::create(())?;
        let header_bytes = size_of::<sys::verbs_xrcd>() as c_int;
        let (mut request, mut reply) = (plain(), plain());
        // SAFETY: The verbs contract; the header has the size given.
        check(unsafe {
            command!(
                ibv_cmd_open_xrcd(context, xrcd.header(), header_bytes, attributes),
                request,
                reply
            )
        })?;
        Ok(xrcd.release())
    })
}

pub unsafe extern "C" fn close_xrc(xrcd: *mut sys::ibv_xrcd) -> c_int {
    status("ibv_close_xrcd", || {
        // SAFETY: The verbs contract.
        unsafe { Xrcd::destroy(xrcd.cast(), sys::ibv_cmd_close_xrcd) }.map(drop)
    })
}
