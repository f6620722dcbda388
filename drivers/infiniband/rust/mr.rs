// SPDX-License-Identifier: GPL-2.0

//! Memory regions. Unlike other objects, the driver's side allocates them.

use crate::{
    bindings,
    object::{errno, Object},
    pd::PdObject,
    udata::Udata,
    Driver,
};
use core::mem::MaybeUninit;
use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};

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

/// A driver's memory region.
pub trait Operations<T: Driver>: Send + Sync + Sized {
    /// Registers a process's memory.
    fn register_user(
        pd: &T::Pd,
        range: UserRange,
        access: Access,
        udata: &Udata<'_, T>,
    ) -> Result<impl PinInit<Self, Error>>;

    /// Registers all of memory, by bus address, for a caller in the kernel.
    fn register_dma(pd: &T::Pd, access: Access) -> Result<impl PinInit<Self, Error>>;

    /// Creates an empty region for fast registrations of up to `max_pages` pages.
    fn allocate(_pd: &T::Pd, _max_pages: u32) -> Result<impl PinInit<Self, Error>> {
        Err::<Result<Self>, _>(EOPNOTSUPP)
    }

    /// The region's first keys.
    fn keys(&self) -> Keys;

    /// Changes a user's region under the same keys: all of it, or on failure none.
    ///
    /// The caller need not be the process that registered it, so only a new range may be pinned.
    /// [`Umem::check_reregistration`](crate::umem::Umem::check_reregistration) says whether the old
    /// pages will do.
    fn reregister(&self, _changes: Changes<'_, T>, _udata: &Udata<'_, T>) -> Result {
        Err(EOPNOTSUPP)
    }

    /// Notes a page for the next fast registration. It must not sleep, and fails past the limit.
    fn set_page(&self, _index: u32, _address: u64) -> Result {
        Err(EINVAL)
    }

    /// Runs before the region is dropped, and may refuse if a window is bound to it. A refusal is
    /// ignored if the PD had no window during the call.
    fn deregister(&self) -> Result {
        Ok(())
    }
}

/// The state is the number of pages noted for the next fast registration.
pub(crate) type MrObject<T> = Object<bindings::ib_mr, <T as Driver>::Mr, Atomic<u32>>;

pub(crate) fn install<T: Driver>(ops: &mut bindings::ib_device_ops) {
    ops.reg_user_mr = Some(register_user::<T>);
    ops.get_dma_mr = Some(register_dma::<T>);
    ops.alloc_mr = Some(allocate::<T>);
    ops.rereg_user_mr = Some(reregister::<T>);
    ops.map_mr_sg = Some(map_pages::<T>);
    ops.dereg_mr = Some(deregister::<T>);
}

/// Makes a region with a zeroed header, which [`deregister`] frees.
fn boxed<T: Driver, I: PinInit<T::Mr, Error>>(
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
unsafe extern "C" fn register_user<T: Driver>(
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
/// Only the core calls this, as `get_dma_mr` of a device registered for `T`.
unsafe extern "C" fn register_dma<T: Driver>(
    pd: *mut bindings::ib_pd,
    access: c_int,
) -> *mut bindings::ib_mr {
    // SAFETY: The core passes a live domain of our device.
    let pd = unsafe { PdObject::<T>::data(pd) };
    boxed::<T, _>(|| T::Mr::register_dma(pd, Access(access as u32)))
}

/// # Safety
///
/// Only the core calls this, as `alloc_mr` of a device registered for `T`.
unsafe extern "C" fn allocate<T: Driver>(
    pd: *mut bindings::ib_pd,
    kind: bindings::ib_mr_type,
    max_pages: u32,
) -> *mut bindings::ib_mr {
    if kind != bindings::IB_MR_TYPE_MEM_REG {
        return EOPNOTSUPP.to_ptr();
    }
    // SAFETY: The core passes a live domain of our device.
    let pd = unsafe { PdObject::<T>::data(pd) };
    boxed::<T, _>(|| T::Mr::allocate(pd, max_pages))
}

/// # Safety
///
/// Only the core calls this, as `rereg_user_mr` of a device registered for `T`.
unsafe extern "C" fn reregister<T: Driver>(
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
/// Only the core calls this, as `map_mr_sg` of a device registered for `T`.
unsafe extern "C" fn map_pages<T: Driver>(
    mr: *mut bindings::ib_mr,
    list: *mut bindings::scatterlist,
    entries: c_int,
    offset: *mut c_uint,
) -> c_int {
    // SAFETY: The core passes a live region, and a mapped list that we hand on as it is.
    unsafe {
        MrObject::<T>::state(mr).store(0, Relaxed);
        bindings::ib_sg_to_pages(mr, list, entries, offset, Some(note_page::<T>))
    }
}

/// # Safety
///
/// Only `ib_sg_to_pages` calls this, for [`map_pages`].
unsafe extern "C" fn note_page<T: Driver>(mr: *mut bindings::ib_mr, address: u64) -> c_int {
    // SAFETY: This is the live region that `map_pages` got.
    let (data, pages) = unsafe { (MrObject::<T>::data(mr), MrObject::<T>::state(mr)) };
    let index = pages.load(Relaxed);
    errno(|| {
        data.set_page(index, address)
            .map(|()| pages.store(index + 1, Relaxed))
    })
}

/// # Safety
///
/// Only the core calls this, as `dereg_mr` of a device registered for `T`.
unsafe extern "C" fn deregister<T: Driver>(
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
