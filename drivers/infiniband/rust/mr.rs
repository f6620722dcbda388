// SPDX-License-Identifier: GPL-2.0

//! Memory regions. Unlike other objects, the driver's side allocates them.

use crate::{
    bindings, dmabuf,
    object::{errno, Object},
    odp,
    pd::PdObject,
    udata::Udata,
    verbs::slot,
    Driver,
};
use core::mem::MaybeUninit;
use kernel::{
    error::VTABLE_DEFAULT_ERROR,
    prelude::*,
    sync::{atomic::Atomic, Arc},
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
        ON_DEMAND = IB_ACCESS_ON_DEMAND,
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

/// Who keeps a region's memory mapped.
pub(crate) enum Backing {
    /// The driver, if anyone.
    Own,
    OnDemand(Arc<odp::Region>),
    Dmabuf(#[expect(dead_code, reason = "it is only dropped")] dmabuf::Attachment),
}

pub(crate) struct State {
    /// How many pages have been noted for the next fast registration.
    pub(crate) pages: Atomic<u32>,
    pub(crate) backing: Backing,
}

pub(crate) type MrObject<T> = Object<bindings::ib_mr, <T as HasMr>::Mr, State>;

pub(crate) const fn install<T: HasMr>(ops: &mut bindings::ib_device_ops) {
    // Those of on-demand paging pass every other region on to these.
    if ops.reg_user_mr.is_none() {
        ops.reg_user_mr = Some(register_user::<T>);
        ops.rereg_user_mr = slot(T::Mr::HAS_REREGISTER, Some(reregister::<T>));
    }
    ops.dereg_mr = Some(deregister::<T>);
}

/// Makes a region with this IOVA and length, which [`deregister`] frees. `backing` is called last,
/// and only if nothing fails.
pub(crate) fn make<T: HasMr, I: PinInit<T::Mr, Error>>(
    (iova, bytes): (u64, u64),
    create: impl FnOnce() -> Result<I>,
    backing: impl FnOnce() -> Backing,
) -> Result<*mut bindings::ib_mr> {
    let mut memory = KBox::<MrObject<T>>::new_uninit(GFP_KERNEL | __GFP_ZERO)?;
    let data = create()?;
    let state = || State {
        pages: Atomic::new(0),
        backing: backing(),
    };
    // SAFETY: The box has the object's size, and is leaked on success.
    let keys = unsafe { MrObject::<T>::init_with(memory.as_mut_ptr().cast(), state, data) }?.keys();
    let mr = KBox::into_raw(memory).cast::<bindings::ib_mr>();
    // SAFETY: The header is zeroed, and ours until we return it.
    unsafe {
        ((*mr).lkey, (*mr).rkey) = (keys.local, keys.remote);
        ((*mr).iova, (*mr).length) = (iova, bytes);
    }
    Ok(mr)
}

/// The same for a region whose memory is the driver's concern, with an error as a pointer.
pub(crate) fn boxed<T: HasMr, I: PinInit<T::Mr, Error>>(
    span: (u64, u64),
    create: impl FnOnce() -> Result<I>,
) -> *mut bindings::ib_mr {
    make::<T, I>(span, create, || Backing::Own).unwrap_or_else(Error::to_ptr)
}

/// # Safety
///
/// Only the core calls this, as `reg_user_mr` of a device registered for `T`.
pub(crate) unsafe extern "C" fn register_user<T: HasMr>(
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
    boxed::<T, _>((iova, bytes), || {
        T::Mr::register_user(pd, range, Access(access as u32), &udata)
    })
}

/// # Safety
///
/// Only the core calls this, as `rereg_user_mr` of a device registered for `T`.
pub(crate) unsafe extern "C" fn reregister<T: HasMr>(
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
        let (backing, windows) = unsafe {
            (
                &MrObject::<T>::state(mr).backing,
                PdObject::<T>::state((*mr).pd),
            )
        };
        // The core lets no window be bound to a dma-buf.
        let may_refuse = !matches!(backing, Backing::Dmabuf(_));
        let finish = || {
            // SAFETY: The region is still live.
            let ask = || unsafe { MrObject::<T>::data(mr) }.deregister();
            // A refusal must end when the windows do, or the core would abandon the region and its
            // PD.
            if let Some((Err(refusal), true)) = may_refuse.then(|| windows.during(ask)) {
                return Err(refusal);
            }
            // SAFETY: The region is a box that `make` leaked, and success makes this its last use.
            unsafe {
                MrObject::<T>::drop_in_place(mr);
                drop(KBox::from_raw(mr.cast::<MaybeUninit<MrObject<T>>>()));
            }
            Ok(())
        };
        match backing {
            Backing::OnDemand(region) => region.clone().close(finish),
            _ => finish(),
        }
    })
}
