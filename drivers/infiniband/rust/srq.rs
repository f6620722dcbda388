// SPDX-License-Identifier: GPL-2.0

//! Shared receive queues.

use crate::{
    bindings,
    cq::CqObject,
    event::{Keeper, SrqEvents},
    object::{errno, Object},
    pd::PdObject,
    udata::Udata,
    verbs::slot,
    xrcd::XrcdRef,
    Driver,
};
use kernel::{error::VTABLE_DEFAULT_ERROR, prelude::*};

/// A device with shared receive queues. [`Verbs::with_srq`](crate::Verbs::with_srq) enables them.
pub trait HasSrq: Driver {
    /// A shared receive queue.
    type Srq: Operations<Self>;
}

borrowed! {
    /// A shared receive queue, which dereferences to [`HasSrq::Srq`].
    pub struct SrqRef(ib_srq): HasSrq::Srq in SrqObject;
}

/// What a new SRQ is asked to be.
pub struct SrqInit<'a, T: Driver> {
    /// The domain of its buffers.
    pub pd: &'a T::Pd,
    /// For an XRC SRQ, its domain and the CQ of its completions.
    pub xrc: Option<(XrcdRef<'a, T>, &'a T::Cq)>,
    /// The fewest requests that it must hold.
    pub requests: u32,
    /// The fewest SGEs that each must hold.
    pub sges: u32,
    /// Where to report its events.
    pub events: SrqEvents,
}

/// A driver's shared receive queue. It is dropped after the QPs that use it.
#[vtable]
pub trait Operations<T: Driver>: Send + Sync + Sized {
    /// Creates a queue; `udata` is `None` for a caller in the kernel.
    fn create(
        init: SrqInit<'_, T>,
        udata: Option<&Udata<'_, T>>,
    ) -> Result<impl PinInit<Self, Error>>;

    /// The number by which XRC packets name the queue.
    fn number(&self) -> u32;

    /// How many requests the queue holds, and how many SGEs each.
    fn capacity(&self) -> (u32, u32);

    /// The limit that is armed, or zero.
    fn limit(&self) -> Result<u32> {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Resizes the queue, arms its limit, or both; on failure neither.
    fn modify(
        &self,
        _requests: Option<u32>,
        _limit: Option<u32>,
        _udata: Option<&Udata<'_, T>>,
    ) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }
}

type SrqObject<T> = Object<bindings::ib_srq, <T as HasSrq>::Srq, Keeper<bindings::ib_srq>>;

pub(crate) const fn install<T: HasSrq>(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_srq = SrqObject::<T>::SIZE;
    ops.create_srq = Some(create::<T>);
    ops.modify_srq = slot(T::Srq::HAS_MODIFY, Some(modify::<T>));
    ops.query_srq = slot(T::Srq::HAS_LIMIT, Some(query::<T>));
    ops.destroy_srq = Some(destroy::<T>);
}

/// # Safety
///
/// Only the core calls this, as `create_srq` of a device registered for `T`.
unsafe extern "C" fn create<T: HasSrq>(
    srq: *mut bindings::ib_srq,
    raw: *mut bindings::ib_srq_init_attr,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a new SRQ in a domain of our device, attributes for us to update,
    // and the call's udata.
    let (pd, raw, udata) = unsafe {
        (
            PdObject::<T>::data((*srq).pd),
            &mut *raw,
            Udata::optional((*srq).device, udata),
        )
    };
    errno(|| {
        let xrc = match raw.srq_type {
            bindings::IB_SRQT_BASIC => None,
            // SAFETY: For this type the union holds the domain. Both objects are null or live.
            bindings::IB_SRQT_XRC => Some(unsafe {
                let xrcd = XrcdRef::optional(raw.ext.__bindgen_anon_1.xrc.xrcd);
                xrcd.zip(CqObject::<T>::optional(raw.ext.cq))
                    .ok_or(EINVAL)?
            }),
            _ => return Err(EOPNOTSUPP),
        };
        let keeper = Keeper::new(srq, ())?;
        let events = SrqEvents(keeper.0.clone());
        let init = SrqInit {
            pd,
            xrc,
            requests: raw.attr.max_wr,
            sges: raw.attr.max_sge,
            events,
        };
        let data = T::Srq::create(init, udata.as_ref())?;
        // SAFETY: The core allocated `size_ib_srq` bytes, and frees them after `destroy`.
        let data = unsafe { SrqObject::<T>::init(srq, keeper, data) }?;
        (raw.attr.max_wr, raw.attr.max_sge) = data.capacity();
        // SAFETY: The number is the driver's to set, and the core has put the handler in place.
        unsafe {
            (*srq).ext.__bindgen_anon_1.xrc.srq_num = data.number();
            SrqObject::<T>::state(srq).open();
        }
        Ok(())
    })
}

/// # Safety
///
/// Only the core calls this, as `modify_srq` of a device registered for `T`.
unsafe extern "C" fn modify<T: HasSrq>(
    srq: *mut bindings::ib_srq,
    raw: *mut bindings::ib_srq_attr,
    mask: bindings::ib_srq_attr_mask,
    udata: *mut bindings::ib_udata,
) -> c_int {
    if mask & !(bindings::IB_SRQ_MAX_WR | bindings::IB_SRQ_LIMIT) != 0 {
        return EINVAL.to_errno();
    }
    // SAFETY: The core passes a live SRQ, the call's udata, and attributes in which the fields
    // that the mask names are set.
    let (data, udata, requests, limit) = unsafe {
        (
            SrqObject::<T>::data(srq),
            Udata::optional((*srq).device, udata),
            (mask & bindings::IB_SRQ_MAX_WR != 0).then(|| (*raw).max_wr),
            (mask & bindings::IB_SRQ_LIMIT != 0).then(|| (*raw).srq_limit),
        )
    };
    errno(|| data.modify(requests, limit, udata.as_ref()))
}

/// # Safety
///
/// Only the core calls this, as `query_srq` of a device registered for `T`.
unsafe extern "C" fn query<T: HasSrq>(
    srq: *mut bindings::ib_srq,
    raw: *mut bindings::ib_srq_attr,
) -> c_int {
    // SAFETY: The core passes a live SRQ.
    let data = unsafe { SrqObject::<T>::data(srq) };
    errno(|| {
        let ((max_wr, max_sge), srq_limit) = (data.capacity(), data.limit()?);
        // SAFETY: The core passes room for the attributes.
        unsafe {
            raw.write(bindings::ib_srq_attr {
                max_wr,
                max_sge,
                srq_limit,
            })
        };
        Ok(())
    })
}

/// # Safety
///
/// Only the core calls this, as `destroy_srq` of a device registered for `T`.
unsafe extern "C" fn destroy<T: HasSrq>(
    srq: *mut bindings::ib_srq,
    _: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core destroys an SRQ that `create` made once, after its last use.
    unsafe { SrqObject::<T>::drop_in_place(srq) };
    0
}
