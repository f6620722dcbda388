// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use crate::{
    bindings,
    completion::Completions,
    event::{CqEvents, Keeper},
    object::{errno, Object},
    registration::driver_of,
    udata::Udata,
    Driver,
};
use kernel::{error::from_result, prelude::*};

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

/// Which completion an armed CQ reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arm {
    /// The next one.
    Any,
    /// The next one that is solicited or failed.
    Solicited,
}

/// A driver's completion queue. It is dropped after the QPs and SRQs that use it.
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
        Err(EOPNOTSUPP)
    }

    /// Moves completions of a kernel queue to `out`, while that has room. It must not sleep.
    fn poll(&self, out: &mut Completions<'_>) -> Result;

    /// Arms a kernel queue, and says whether completions may be waiting. It must not sleep.
    fn arm(&self, arm: Arm) -> Result<bool>;
}

pub(crate) type CqObject<T> = Object<bindings::ib_cq, <T as Driver>::Cq, Keeper<bindings::ib_cq>>;

pub(crate) fn install<T: Driver>(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_cq = CqObject::<T>::SIZE;
    ops.create_cq = Some(create::<T>);
    ops.resize_user_cq = Some(resize::<T>);
    ops.poll_cq = Some(poll::<T>);
    ops.req_notify_cq = Some(arm::<T>);
    ops.pre_destroy_cq = Some(silence::<T>);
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
/// Only the core calls this, as `poll_cq` of a device registered for `T`.
unsafe extern "C" fn poll<T: Driver>(
    cq: *mut bindings::ib_cq,
    room: c_int,
    out: *mut bindings::ib_wc,
) -> c_int {
    // SAFETY: The consumer passes a live CQ, and room for `room` completions.
    let (data, mut out) = unsafe { (CqObject::<T>::data(cq), Completions::new(cq, out, room)) };
    let result = data.poll(&mut out);
    // Completions that were taken before a failure must not be lost.
    from_result(|| match out.count() {
        0 => result.map(|()| 0),
        count => Ok(count),
    })
}

/// # Safety
///
/// Only the core calls this, as `req_notify_cq` of a device registered for `T`.
unsafe extern "C" fn arm<T: Driver>(
    cq: *mut bindings::ib_cq,
    flags: bindings::ib_cq_notify_flags,
) -> c_int {
    // SAFETY: The consumer passes a live CQ, and by arming it shows that its handlers are ready.
    // The gate is closed before the CQ is freed.
    let data = unsafe {
        CqObject::<T>::state(cq).open();
        CqObject::<T>::data(cq)
    };
    let arm = match flags & bindings::IB_CQ_SOLICITED_MASK {
        bindings::IB_CQ_SOLICITED => Arm::Solicited,
        _ => Arm::Any,
    };
    let report_missed = flags & bindings::IB_CQ_REPORT_MISSED_EVENTS != 0;
    from_result(|| Ok((data.arm(arm)? && report_missed).into()))
}

/// Stops events before the core cancels the work that they would queue again.
///
/// # Safety
///
/// Only the core calls this, as `pre_destroy_cq` of a device registered for `T`.
unsafe extern "C" fn silence<T: Driver>(cq: *mut bindings::ib_cq) -> c_int {
    // SAFETY: The core passes a live CQ.
    unsafe { CqObject::<T>::state(cq) }.close();
    0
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
