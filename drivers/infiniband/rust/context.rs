// SPDX-License-Identifier: GPL-2.0

//! User contexts: a process's handle on the device.

use crate::{
    bindings,
    mmap::{self, Mappings, Offers},
    object::{errno, Object},
    registration::driver_of,
    udata::Udata,
    Driver,
};
use core::cell::Cell;
use kernel::prelude::*;

/// A driver's context. It is dropped after every object that was created in it.
#[vtable]
pub trait Operations<T: Driver>: Send + Sync + Sized {
    /// Opens a context.
    fn create(
        driver: &T,
        mappings: &Mappings,
        udata: &Udata<'_, T>,
    ) -> Result<impl PinInit<Self, Error>>;
}

pub(crate) type ContextObject<T> =
    Object<bindings::ib_ucontext, <T as Driver>::Context, Cell<Offers>>;

pub(crate) const fn install<T: Driver>(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_ucontext = ContextObject::<T>::SIZE;
    ops.alloc_ucontext = Some(create::<T>);
    ops.dealloc_ucontext = Some(destroy::<T>);
    ops.query_ucontext = Some(query);
    // Having this callback is what lets a device go away while processes have it open.
    ops.disassociate_ucontext = Some(disassociate);
    ops.mmap = Some(mmap::map);
    ops.mmap_free = Some(mmap::free);
}

/// # Safety
///
/// Only the core calls this, as `alloc_ucontext` of a device registered for `T`.
unsafe extern "C" fn create<T: Driver>(
    context: *mut bindings::ib_ucontext,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a new context of our device, and the call's udata. The mappings end
    // up in the context, or are dropped before we return.
    let (driver, udata, mappings) = unsafe {
        let device = (*context).device;
        (
            driver_of::<T>(device),
            Udata::before_context(device, udata),
            Mappings::new(context),
        )
    };
    errno(|| {
        let udata = udata.ok_or(EINVAL)?;
        let data = T::Context::create(driver, &mappings, &udata)?;
        // SAFETY: The core allocated `size_ib_ucontext` bytes, and frees them after `destroy`.
        // The initializer may make offers too, so they are moved in after it has run.
        unsafe {
            ContextObject::<T>::init(context, Cell::default(), data)?;
            ContextObject::<T>::state(context).set(mappings.take());
        }
        Ok(())
    })
}

/// # Safety
///
/// Only the core calls this, as `dealloc_ucontext` of a device registered for `T`.
unsafe extern "C" fn destroy<T: Driver>(context: *mut bindings::ib_ucontext) {
    // SAFETY: The core destroys a context that `create` made once, after its last use.
    unsafe { ContextObject::<T>::drop_in_place(context) };
}

/// Lets another process import the context. The core supplies the whole answer.
extern "C" fn query(_: *mut bindings::ib_ucontext, _: *mut bindings::uverbs_attr_bundle) -> c_int {
    0
}

/// The core has revoked the mappings, and destroys the context next.
extern "C" fn disassociate(_: *mut bindings::ib_ucontext) {}
