// SPDX-License-Identifier: GPL-2.0

//! Memory regions. Unlike other objects, the driver's side allocates them.

use crate::{
    bindings,
    object::{errno, Object},
    pd::PdObject,
    udata::Udata,
    verbs::slot,
    Driver,
};
use core::mem::MaybeUninit;
use kernel::{error::VTABLE_DEFAULT_ERROR, prelude::*, sync::atomic::Atomic};

c_flags! {
    /// Access rights, and options of a registration.
    pub struct Access(u32) {
        LOCAL_WRITE = IB_ACCESS_LOCAL_WRITE,
        REMOTE_WRITE = IB_ACCESS_REMOTE_WRITE,
        REMOTE_READ = IB_ACCESS_REMOTE_READ,
        REMOTE_ATOMIC = IB_ACCESS_REMOTE_ATOMIC,
        MW_BIND = IB_ACCESS_MW_BIND,
        ZERO_BASED = IB_ZERO_BASED,
        HUGETLB = IB_ACCESS_HUGETLB,
        FLUSH_GLOBAL = IB_ACCESS_FLUSH_GLOBAL,
        FLUSH_PERSISTENT = IB_ACCESS_FLUSH_PERSISTENT,
        RELAXED_ORDERING = IB_ACCESS_RELAXED_ORDERING,
    }
}

/// A range of a process's memory to register. Nothing in it has been checked.
#[derive(Clone, Copy, Debug)]
pub struct UserRange {
    /// Where it starts in the process.
    pub address: u64,
    /// Its length.
    pub bytes: u64,
    /// The address by which work requests name its first byte.
    pub iova: u64,
}

/// What a re-registration changes.
pub struct Changes<'a, T: Driver> {
    /// The new memory.
    pub range: Option<UserRange>,
    /// The new protection domain.
    pub pd: Option<&'a T::Pd>,
    /// The new rights.
    pub access: Option<Access>,
}

/// The keys of a region.
#[derive(Clone, Copy, Debug)]
pub struct Keys {
    /// For local work requests.
    pub local: u32,
    /// For remote ones.
    pub remote: u32,
}

/// A device with memory regions. [`Verbs::with_mr`](crate::Verbs::with_mr) enables them.
pub trait HasMr: Driver {
    /// A memory region.
    type Mr: Operations<Self>;
}

/// A driver's memory region.
#[vtable]
pub trait Operations<T: Driver>: Send + Sync + Sized {
    /// Registers a process's memory.
    fn register_user(
        pd: &T::Pd,
        range: UserRange,
        access: Access,
        udata: &Udata<'_, T>,
    ) -> Result<impl PinInit<Self, Error>>;

    /// The region's first keys.
    fn keys(&self) -> Keys;

    /// Changes a user's region under the same keys: all of it, or on failure none.
    ///
    /// The caller need not be the process that registered it, so only a new range may be pinned.
    /// [`Umem::check_reregistration`](crate::umem::Umem::check_reregistration) says whether the old
    /// pages will do.
    fn reregister(&self, _changes: Changes<'_, T>, _udata: &Udata<'_, T>) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Runs before the region is dropped, and may refuse if a window is bound to it. A refusal is
    /// ignored if the PD had no window during the call.
    fn deregister(&self) -> Result {
        Ok(())
    }
}

/// The state is the number of pages noted for the next fast registration.
pub(crate) type MrObject<T> = Object<bindings::ib_mr, <T as HasMr>::Mr, Atomic<u32>>;

pub(crate) const fn install<T: HasMr>(ops: &mut bindings::ib_device_ops) {
    ops.reg_user_mr = Some(register_user::<T>);
    ops.rereg_user_mr = slot(T::Mr::HAS_REREGISTER, Some(reregister::<T>));
    ops.dereg_mr = Some(deregister::<T>);
}

/// Makes a region with a zeroed header, which [`deregister`] frees.
pub(crate) fn boxed<T: HasMr, I: PinInit<T::Mr, Error>>(
    create: impl FnOnce() -> Result<I>,
) -> *mut bindings::ib_mr {
    let make = || {
        let mut memory = KBox::<MrObject<T>>::new_uninit(GFP_KERNEL | __GFP_ZERO)?;
        let data = create()?;
        let mr = memory.as_mut_ptr().cast::<bindings::ib_mr>();
        // SAFETY: The box has the object's size, and is leaked on success.
        let keys = unsafe { MrObject::<T>::init(mr, Atomic::new(0), data) }?.keys();
        let mr = KBox::into_raw(memory).cast::<bindings::ib_mr>();
        // SAFETY: The header is zeroed, and ours until we return it.
        unsafe { ((*mr).lkey, (*mr).rkey) = (keys.local, keys.remote) };
        Ok(mr)
    };
    make().unwrap_or_else(Error::to_ptr)
}

/// # Safety
///
/// Only the core calls this, as `reg_user_mr` of a device registered for `T`.
unsafe extern "C" fn register_user<T: HasMr>(
    pd: *mut bindings::ib_pd,
    address: u64,
    bytes: u64,
    iova: u64,
    access: c_int,
    dma_handle: *mut bindings::ib_dmah,
    udata: *mut bindings::ib_udata,
) -> *mut bindings::ib_mr {
    // SAFETY: The core passes a live domain of our device, and the call's udata.
    let (pd, udata) = unsafe {
        (
            PdObject::<T>::data(pd),
            Udata::optional((*pd).device, udata),
        )
    };
    let Some(udata) = udata.filter(|_| dma_handle.is_null()) else {
        return EOPNOTSUPP.to_ptr();
    };
    let range = UserRange {
        address,
        bytes,
        iova,
    };
    boxed::<T, _>(|| T::Mr::register_user(pd, range, Access(access as u32), &udata))
}

/// # Safety
///
/// Only the core calls this, as `rereg_user_mr` of a device registered for `T`.
unsafe extern "C" fn reregister<T: HasMr>(
    mr: *mut bindings::ib_mr,
    flags: c_int,
    address: u64,
    bytes: u64,
    iova: u64,
    access: c_int,
    pd: *mut bindings::ib_pd,
    udata: *mut bindings::ib_udata,
) -> *mut bindings::ib_mr {
    // SAFETY: The core passes a live region and domain of our device, and the call's udata.
    let (data, pd, udata) = unsafe {
        (
            MrObject::<T>::data(mr),
            PdObject::<T>::data(pd),
            Udata::optional((*mr).device, udata),
        )
    };
    let has = |flag| flags as u32 & flag != 0;
    let changes = Changes {
        range: has(bindings::IB_MR_REREG_TRANS).then_some(UserRange {
            address,
            bytes,
            iova,
        }),
        pd: has(bindings::IB_MR_REREG_PD).then_some(pd),
        access: has(bindings::IB_MR_REREG_ACCESS).then_some(Access(access as u32)),
    };
    match udata
        .ok_or(EINVAL)
        .and_then(|udata| data.reregister(changes, &udata))
    {
        // Null tells the core that the region was changed in place.
        Ok(()) => core::ptr::null_mut(),
        Err(error) => error.to_ptr(),
    }
}

/// # Safety
///
/// Only the core calls this, as `dereg_mr` of a device registered for `T`.
unsafe extern "C" fn deregister<T: HasMr>(
    mr: *mut bindings::ib_mr,
    _: *mut bindings::ib_udata,
) -> c_int {
    errno(|| {
        // SAFETY: The core passes a live region, in a live domain.
        let (data, windows) = unsafe { (MrObject::<T>::data(mr), PdObject::<T>::state((*mr).pd)) };
        // A refusal must end when the windows do, or the core would abandon the region and its PD.
        if let (Err(refusal), true) = windows.during(|| data.deregister()) {
            return Err(refusal);
        }
        // SAFETY: The region is a box that `boxed` leaked, and success makes this its last use.
        unsafe {
            MrObject::<T>::drop_in_place(mr);
            drop(KBox::from_raw(mr.cast::<MaybeUninit<MrObject<T>>>()));
        }
        Ok(())
    })
}
