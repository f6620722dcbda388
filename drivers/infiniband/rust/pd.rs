// SPDX-License-Identifier: GPL-2.0

//! Protection domains.

use crate::{
    bindings,
    mw::WindowCount,
    object::{errno, Object},
    registration::driver_of,
    udata::Udata,
    Driver,
};
use kernel::prelude::*;

/// A driver's protection domain. It is dropped after every object that belongs to it.
#[vtable]
pub trait Operations<T: Driver>: Send + Sync + Sized {
    /// Creates a domain; `udata` is `None` for a caller in the kernel.
    fn create(driver: &T, udata: Option<&Udata<'_, T>>) -> Result<impl PinInit<Self, Error>>;
}

pub(crate) type PdObject<T> = Object<bindings::ib_pd, <T as Driver>::Pd, WindowCount>;

pub(crate) const fn install<T: Driver>(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_pd = PdObject::<T>::SIZE;
    ops.alloc_pd = Some(create::<T>);
    ops.dealloc_pd = Some(destroy::<T>);
}

/// # Safety
///
/// Only the core calls this, as `alloc_pd` of a device registered for `T`.
unsafe extern "C" fn create<T: Driver>(
    pd: *mut bindings::ib_pd,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a new domain of our device, and the call's udata.
    let (driver, udata) = unsafe {
        (
            driver_of::<T>((*pd).device),
            Udata::optional((*pd).device, udata),
        )
    };
    errno(|| {
        let data = T::Pd::create(driver, udata.as_ref())?;
        // SAFETY: The core allocated `size_ib_pd` bytes, and frees them after `destroy`.
        unsafe { PdObject::<T>::init(pd, WindowCount::new(), data) }.map(drop)
    })
}

/// # Safety
///
/// Only the core calls this, as `dealloc_pd` of a device registered for `T`.
unsafe extern "C" fn destroy<T: Driver>(
    pd: *mut bindings::ib_pd,
    _: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core destroys a domain that `create` made once, after its last use.
    unsafe { PdObject::<T>::drop_in_place(pd) };
    0
}
