// SPDX-License-Identifier: GPL-2.0

//! XRC domains.

use crate::{
    bindings,
    object::{errno, Object},
    registration::driver_of,
    udata::Udata,
    Driver,
};
use kernel::prelude::*;

/// A device with XRC domains. [`Verbs::with_xrcd`](crate::Verbs::with_xrcd) enables them.
pub trait HasXrcd: Driver {
    /// An XRC domain.
    type Xrcd: Operations<Self>;
}

borrowed! {
    /// An XRC domain, which dereferences to [`HasXrcd::Xrcd`].
    pub struct XrcdRef(ib_xrcd): HasXrcd::Xrcd in XrcdObject;
}

/// A driver's XRC domain. Processes share it, so it may outlive the context that created it.
#[vtable]
pub trait Operations<T: Driver>: Send + Sync + Sized {
    /// Creates a domain; `udata` is `None` for a caller in the kernel.
    fn create(driver: &T, udata: Option<&Udata<'_, T>>) -> Result<impl PinInit<Self, Error>>;
}

type XrcdObject<T> = Object<bindings::ib_xrcd, <T as HasXrcd>::Xrcd>;

pub(crate) const fn install<T: HasXrcd>(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_xrcd = XrcdObject::<T>::SIZE;
    ops.alloc_xrcd = Some(create::<T>);
    ops.dealloc_xrcd = Some(destroy::<T>);
}

/// # Safety
///
/// Only the core calls this, as `alloc_xrcd` of a device registered for `T`.
unsafe extern "C" fn create<T: HasXrcd>(
    xrcd: *mut bindings::ib_xrcd,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a new domain of our device, and the call's udata.
    let (driver, udata) = unsafe {
        (
            driver_of::<T>((*xrcd).device),
            Udata::optional((*xrcd).device, udata),
        )
    };
    errno(|| {
        let data = T::Xrcd::create(driver, udata.as_ref())?;
        // SAFETY: The core allocated `size_ib_xrcd` bytes, and frees them after `destroy`.
        unsafe { XrcdObject::<T>::init(xrcd, (), data) }.map(drop)
    })
}

/// # Safety
///
/// Only the core calls this, as `dealloc_xrcd` of a device registered for `T`.
unsafe extern "C" fn destroy<T: HasXrcd>(
    xrcd: *mut bindings::ib_xrcd,
    _: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core destroys a domain that `create` made once, after its last use.
    unsafe { XrcdObject::<T>::drop_in_place(xrcd) };
    0
}
