// SPDX-License-Identifier: GPL-2.0

//! Device memory. Only user space has it.

use crate::{
    bindings,
    mr::{boxed, Access, HasMr},
    object::{errno, Object},
    pd::PdObject,
    registration::driver_of,
    udata::Udata,
};
use core::mem::MaybeUninit;
use kernel::prelude::*;

/// The method of `UVERBS_OBJECT_DM` that reaches [`Operations::call`].
pub const CALL_METHOD: u16 = bindings::RDMA_HELPER_METHOD_DM_CALL as u16;
/// Its attribute for the block's handle. It also takes `UHW_IN` and `UHW_OUT`.
pub const CALL_HANDLE: u16 = bindings::RDMA_HELPER_ATTR_DM_CALL_HANDLE as u16;

/// A device with memory of its own. [`Verbs::with_dm`](crate::Verbs::with_dm) enables it.
pub trait HasDm: HasMr {
    /// A block of device memory.
    type Dm: Operations<Self>;

    /// The size of the largest block.
    fn device_memory_bytes(&self) -> u64;
}

/// A driver's block of device memory. It is dropped after its regions.
#[vtable]
pub trait Operations<T: HasMr>: Send + Sync + Sized {
    /// Allocates a block at a multiple of two to the power of `alignment`. Neither number has been
    /// checked.
    fn create(driver: &T, bytes: u64, alignment: u32) -> Result<impl PinInit<Self, Error>>;

    /// Registers a part of the block, as a zero-based region. The core has checked the bounds.
    fn register(
        &self,
        pd: &T::Pd,
        offset: u64,
        bytes: u64,
        access: Access,
    ) -> Result<impl PinInit<T::Mr, Error>>;

    /// Serves [`CALL_METHOD`]. The core has no verb that reads or writes device memory, so a
    /// provider that cannot map it uses this.
    fn call(&self, udata: &Udata<'_, T>) -> Result;
}

/// The header starts with its `ib_dm`.
type DmObject<T> = Object<bindings::rdma_helper_dm, <T as HasDm>::Dm>;

pub(crate) const fn install<T: HasDm>(ops: &mut bindings::ib_device_ops) {
    ops.alloc_dm = Some(create::<T>);
    ops.reg_dm_mr = Some(register::<T>);
    ops.dealloc_dm = Some(destroy::<T>);
}

/// # Safety
///
/// Only the core calls this, as `alloc_dm` of a device registered for `T`.
unsafe extern "C" fn create<T: HasDm>(
    device: *mut bindings::ib_device,
    _: *mut bindings::ib_ucontext,
    raw: *mut bindings::ib_dm_alloc_attr,
    _: *mut bindings::uverbs_attr_bundle,
) -> *mut bindings::ib_dm {
    // SAFETY: The core passes our device, and the block's attributes.
    let (driver, raw) = unsafe { (driver_of::<T>(device), &*raw) };
    let make = || {
        let mut memory = KBox::<DmObject<T>>::new_uninit(GFP_KERNEL | __GFP_ZERO)?;
        let data = T::Dm::create(driver, raw.length, raw.alignment)?;
        // SAFETY: The box has the object's size, and is leaked on success.
        unsafe { DmObject::<T>::init(memory.as_mut_ptr().cast(), (), data) }?;
        let dm = KBox::into_raw(memory).cast::<bindings::rdma_helper_dm>();
        // SAFETY: The header is zeroed, and ours until we return it.
        unsafe { (*dm).call = Some(call::<T>) };
        Ok(dm.cast())
    };
    make().unwrap_or_else(Error::to_ptr)
}

/// # Safety
///
/// Only the core calls this, as `reg_dm_mr` of a device registered for `T`.
unsafe extern "C" fn register<T: HasDm>(
    pd: *mut bindings::ib_pd,
    dm: *mut bindings::ib_dm,
    raw: *mut bindings::ib_dm_mr_attr,
    _: *mut bindings::uverbs_attr_bundle,
) -> *mut bindings::ib_mr {
    // SAFETY: The core passes a live domain and block of our device, and the region's attributes.
    let (pd, data, raw) = unsafe {
        (
            PdObject::<T>::data(pd),
            DmObject::<T>::data(dm.cast()),
            &*raw,
        )
    };
    let access = Access(raw.access_flags);
    if access.contains(Access::ON_DEMAND) {
        return EINVAL.to_ptr();
    }
    boxed::<T, _>((0, raw.length), || {
        data.register(pd, raw.offset, raw.length, access)
    })
}

/// # Safety
///
/// Only the handler of [`CALL_METHOD`] calls this, for a block that [`create`] made for `T`.
unsafe extern "C" fn call<T: HasDm>(
    dm: *mut bindings::rdma_helper_dm,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core keeps the block during the method, and the handler passes the call's udata.
    let (data, udata) = unsafe {
        (
            DmObject::<T>::data(dm),
            Udata::optional((*dm).dm.device, udata),
        )
    };
    errno(|| data.call(&udata.ok_or(EINVAL)?))
}

/// # Safety
///
/// Only the core calls this, as `dealloc_dm` of a device registered for `T`.
unsafe extern "C" fn destroy<T: HasDm>(
    dm: *mut bindings::ib_dm,
    _: *mut bindings::uverbs_attr_bundle,
) -> c_int {
    // SAFETY: The block is a box that `create` leaked, and this is its last use.
    unsafe {
        DmObject::<T>::drop_in_place(dm.cast());
        drop(KBox::from_raw(dm.cast::<MaybeUninit<DmObject<T>>>()));
    }
    0
}
