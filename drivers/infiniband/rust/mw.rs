// SPDX-License-Identifier: GPL-2.0

//! Memory windows. Only user space has them, and it binds them through its own send queues.

use crate::{
    bindings,
    mr::HasMr,
    object::{errno, Object},
    pd::PdObject,
    udata::Udata,
    Driver,
};
use kernel::{
    prelude::*,
    sync::atomic::{Acquire, Atomic, Full},
};

c_enum! {
    /// How a window is bound and invalidated.
    pub enum WindowType {
        One = IB_MW_TYPE_1,
        Two = IB_MW_TYPE_2,
    }
}

/// A device with memory windows. [`Verbs::with_mw`](crate::Verbs::with_mw) enables them.
pub trait HasMw: HasMr {
    /// A memory window.
    type Mw: Operations<Self>;
}

/// A driver's memory window.
#[vtable]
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

/// Counts a domain's windows, from before the driver creates one until after it has dropped it.
pub(crate) struct WindowCount {
    added: Atomic<u64>,
    removed: Atomic<u64>,
}

impl WindowCount {
    pub(crate) fn new() -> Self {
        Self {
            added: Atomic::new(0),
            removed: Atomic::new(0),
        }
    }

    /// Runs `work`, and says whether the domain had a window at any moment of it.
    pub(crate) fn during<R>(&self, work: impl FnOnce() -> R) -> (R, bool) {
        let removed_before = self.removed.load(Acquire);
        let result = work();
        (result, self.added.load(Acquire) != removed_before)
    }
}

type MwObject<T> = Object<bindings::ib_mw, <T as HasMw>::Mw>;

pub(crate) const fn install<T: HasMw>(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_mw = MwObject::<T>::SIZE;
    ops.alloc_mw = Some(create::<T>);
    ops.dealloc_mw = Some(destroy::<T>);
}

/// # Safety
///
/// Only the core calls this, as `alloc_mw` of a device registered for `T`.
unsafe extern "C" fn create<T: HasMw>(
    mw: *mut bindings::ib_mw,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a new window in a domain of our device, and the call's udata.
    let (pd, windows, kind, udata) = unsafe {
        (
            PdObject::<T>::data((*mw).pd),
            PdObject::<T>::state((*mw).pd),
            (*mw).type_,
            Udata::optional((*mw).device, udata),
        )
    };
    // A program can guess the key, and bind the window before this call returns.
    windows.added.fetch_add(1, Full);
    let status = errno(|| {
        let udata = udata.ok_or(EINVAL)?;
        let data = T::Mw::create(pd, kind.try_into()?, &udata)?;
        // SAFETY: The core allocated `size_ib_mw` bytes, and frees them after `destroy`. The key
        // is the driver's to set.
        unsafe { (*mw).rkey = MwObject::<T>::init(mw, (), data)?.key() };
        Ok(())
    });
    if status != 0 {
        windows.removed.fetch_add(1, Full);
    }
    status
}

/// # Safety
///
/// Only the core calls this, as `dealloc_mw` of a device registered for `T`.
unsafe extern "C" fn destroy<T: HasMw>(mw: *mut bindings::ib_mw) -> c_int {
    // SAFETY: The core destroys a window that `create` made once, after its last use.
    // Its domain outlives it.
    unsafe {
        MwObject::<T>::drop_in_place(mw);
        PdObject::<T>::state((*mw).pd).removed.fetch_add(1, Full);
    }
    0
}
