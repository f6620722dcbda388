// SPDX-License-Identifier: GPL-2.0

//! Memory windows. Only user space has them, and it binds them through its own send queues.

use crate::{
    bindings,
    object::{errno, unsupported, Object},
    pd::PdObject,
    udata::Udata,
    Driver, Unsupported,
};
use kernel::{prelude::*, sync::atomic::Relaxed};

c_enum! {
    /// How a window is bound and invalidated.
    pub enum WindowType {
        One = IB_MW_TYPE_1,
        Two = IB_MW_TYPE_2,
    }
}

/// A driver's memory window.
pub trait Operations<T: Driver>: Send + Sync + Sized {
    /// Creates a window that is not bound.
    fn create(
        pd: &T::Pd,
        kind: WindowType,
        udata: &Udata<'_, T>,
    ) -> Result<impl PinInit<Self, Error>>;

    /// The window's first remote key.
    fn key(&self) -> u32;
}

impl<T: Driver> Operations<T> for Unsupported {
    fn create(_: &T::Pd, _: WindowType, _: &Udata<'_, T>) -> Result<impl PinInit<Self, Error>> {
        Ok(unsupported())
    }

    fn key(&self) -> u32 {
        0
    }
}

type MwObject<T> = Object<bindings::ib_mw, <T as Driver>::Mw>;

pub(crate) fn install<T: Driver>(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_mw = MwObject::<T>::SIZE;
    ops.alloc_mw = Some(create::<T>);
    ops.dealloc_mw = Some(destroy::<T>);
}

/// # Safety
///
/// Only the core calls this, as `alloc_mw` of a device registered for `T`.
unsafe extern "C" fn create<T: Driver>(
    mw: *mut bindings::ib_mw,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a new window in a domain of our device, and the call's udata.
    let (pd, kind, udata) = unsafe {
        (
            PdObject::<T>::data((*mw).pd),
            (*mw).type_,
            Udata::optional((*mw).device, udata),
        )
    };
    errno(|| {
        let udata = udata.ok_or(EINVAL)?;
        let data = T::Mw::create(pd, kind.try_into()?, &udata)?;
        // SAFETY: The core allocated `size_ib_mw` bytes, and frees them after `destroy`. The key
        // is the driver's to set.
        unsafe { (*mw).rkey = MwObject::<T>::init(mw, (), data)?.key() };
        // SAFETY: The domain is live.
        unsafe { PdObject::<T>::state((*mw).pd) }.fetch_add(1, Relaxed);
        Ok(())
    })
}

/// # Safety
///
/// Only the core calls this, as `dealloc_mw` of a device registered for `T`.
unsafe extern "C" fn destroy<T: Driver>(mw: *mut bindings::ib_mw) -> c_int {
    // SAFETY: The core destroys a window that `create` made once, after its last use.
    // Its domain outlives it.
    unsafe {
        MwObject::<T>::drop_in_place(mw);
        PdObject::<T>::state((*mw).pd).fetch_sub(1, Relaxed);
    }
    0
}
