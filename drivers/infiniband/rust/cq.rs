// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use crate::{
    bindings,
    event::{CqEvents, Keeper},
    object::{errno, Object},
    registration::driver_of,
    udata::Udata,
    verbs::slot,
    Driver,
};
use kernel::{error::VTABLE_DEFAULT_ERROR, prelude::*};

c_flags! {
    /// Options of a new CQ.
    pub struct CqFlags(u32) {
        TIMESTAMPS = IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION,
        IGNORE_OVERRUN = IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN,
    }
}

/// What a new CQ is asked to be.
pub struct CqInit {
    /// The fewest entries that it must hold.
    pub entries: u32,
    /// The completion vector for its events. The driver checks the range.
    pub vector: u32,
    /// Options. The driver refuses those that it does not know.
    pub flags: CqFlags,
    /// Where to report its events.
    pub events: CqEvents,
}

/// A driver's completion queue. It is dropped after the QPs and SRQs that use it.
#[vtable]
pub trait Operations<T: Driver>: Send + Sync + Sized {
    /// Creates a queue; `udata` is `None` for a caller in the kernel.
    fn create(
        driver: &T,
        init: CqInit,
        udata: Option<&Udata<'_, T>>,
    ) -> Result<impl PinInit<Self, Error>>;

    /// How many entries the queue holds.
    fn capacity(&self) -> u32;

    /// Makes a user's queue hold at least `entries`.
    fn resize(&self, _entries: u32, _udata: &Udata<'_, T>) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Holds each completion event back for `count` entries or `period` microseconds, whichever
    /// comes first. With this method the core moderates its own queues adaptively.
    fn moderate(&self, _count: u16, _period: u16) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }
}

pub(crate) type CqObject<T> = Object<bindings::ib_cq, <T as Driver>::Cq, Keeper<bindings::ib_cq>>;

pub(crate) const fn install<T: Driver>(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_cq = CqObject::<T>::SIZE;
    ops.create_cq = Some(create::<T>);
    ops.resize_user_cq = slot(T::Cq::HAS_RESIZE, Some(resize::<T>));
    ops.modify_cq = slot(T::Cq::HAS_MODERATE, Some(moderate::<T>));
    ops.destroy_cq = Some(destroy::<T>);
}

/// # Safety
///
/// `cq` is a live CQ of a device registered for `T`, in a verb that may change its size.
unsafe fn publish_capacity<T: Driver>(cq: *mut bindings::ib_cq) {
    // SAFETY: The CQ is live, and the field is the driver's to set. Resizes may race, so the
    // store is an atomic one.
    unsafe {
        let capacity = CqObject::<T>::data(cq)
            .capacity()
            .try_into()
            .unwrap_or(c_int::MAX);
        kernel::sync::atomic::atomic_store(
            &raw mut (*cq).cqe,
            capacity,
            kernel::sync::atomic::Relaxed,
        );
    }
}

/// # Safety
///
/// Only the core calls this, as `create_cq` of a device registered for `T`.
unsafe extern "C" fn create<T: Driver>(
    cq: *mut bindings::ib_cq,
    raw: *const bindings::ib_cq_init_attr,
    bundle: *mut bindings::uverbs_attr_bundle,
) -> c_int {
    // SAFETY: The core passes a new CQ of our device, its attributes, and the call's bundle, which
    // starts with its udata.
    let (driver, raw, udata) = unsafe {
        (
            driver_of::<T>((*cq).device),
            &*raw,
            Udata::optional((*cq).device, bundle.cast()),
        )
    };
    errno(|| {
        let keeper = Keeper::new(cq, ())?;
        let events = CqEvents(keeper.0.clone());
        let init = CqInit {
            entries: raw.cqe,
            vector: raw.comp_vector,
            flags: CqFlags(raw.flags),
            events,
        };
        let data = T::Cq::create(driver, init, udata.as_ref())?;
        // SAFETY: The core allocated `size_ib_cq` bytes, and frees them after `destroy`. A user's
        // CQ comes with its handlers in place; the kernel's get theirs before they are armed.
        unsafe {
            CqObject::<T>::init(cq, keeper, data)?;
            publish_capacity::<T>(cq);
            if udata.is_some() {
                CqObject::<T>::state(cq).open();
            }
        }
        Ok(())
    })
}

/// # Safety
///
/// Only the core calls this, as `resize_user_cq` of a device registered for `T`.
unsafe extern "C" fn resize<T: Driver>(
    cq: *mut bindings::ib_cq,
    entries: c_uint,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a live CQ, and the call's udata.
    let (data, udata) = unsafe {
        (
            CqObject::<T>::data(cq),
            Udata::optional((*cq).device, udata),
        )
    };
    errno(|| {
        data.resize(entries, &udata.ok_or(EINVAL)?)?;
        // SAFETY: As above.
        unsafe { publish_capacity::<T>(cq) };
        Ok(())
    })
}

/// # Safety
///
/// Only the core calls this, as `modify_cq` of a device registered for `T`.
unsafe extern "C" fn moderate<T: Driver>(
    cq: *mut bindings::ib_cq,
    count: u16,
    period: u16,
) -> c_int {
    // SAFETY: The core passes a live CQ of our device.
    errno(|| unsafe { CqObject::<T>::data(cq) }.moderate(count, period))
}

/// # Safety
///
/// Only the core calls this, as `destroy_cq` of a device registered for `T`.
unsafe extern "C" fn destroy<T: Driver>(
    cq: *mut bindings::ib_cq,
    _: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core destroys a CQ that `create` made once, after its last use.
    unsafe { CqObject::<T>::drop_in_place(cq) };
    0
}
