// SPDX-License-Identifier: GPL-2.0

//! The entry points for consumers in the kernel.

use super::{list::List, mad, Arm, Completions, KernelVerbs, ReceiveRequests, SendRequests};
use crate::{
    bindings,
    cq::CqObject,
    mr::{boxed, Access, MrObject},
    object::errno,
    pd::PdObject,
    qp,
    srq::SrqRef,
    verbs::slot,
};
use kernel::{error::from_result, prelude::*, sync::atomic::Relaxed};

pub(crate) const fn install<T: KernelVerbs>(ops: &mut bindings::ib_device_ops) {
    const { assert!(T::HAS_ALLOCATE_REGION == T::HAS_SET_PAGE) };
    ops.post_send = Some(post_send::<T>);
    ops.post_recv = Some(post_receive::<T>);
    ops.post_srq_recv = slot(T::HAS_POST_SHARED_RECEIVE, Some(post_shared_receive::<T>));
    ops.poll_cq = Some(poll::<T>);
    ops.req_notify_cq = Some(arm::<T>);
    ops.pre_destroy_cq = Some(silence::<T>);
    ops.get_dma_mr = Some(register_dma::<T>);
    ops.alloc_mr = slot(T::HAS_ALLOCATE_REGION, Some(allocate::<T>));
    ops.map_mr_sg = slot(T::HAS_SET_PAGE, Some(map_pages::<T>));
    ops.process_mad = slot(T::HAS_PROCESS_MAD, Some(mad::process::<T>));
}

/// # Safety
///
/// Only a consumer calls this, as `post_send` of a device registered for `T`.
unsafe extern "C" fn post_send<T: KernelVerbs>(
    qp: *mut bindings::ib_qp,
    first: *const bindings::ib_send_wr,
    failed: *mut *const bindings::ib_send_wr,
) -> c_int {
    // SAFETY: The consumer passes a live QP.
    let (data, state) = unsafe { qp::parts::<T>(qp) };
    // SAFETY: The consumer passes a list of requests for that QP, and keeps it during the call.
    let mut requests = unsafe { SendRequests::new(List::new(first), state.qp_type) };
    let result = T::post_send(data, &mut requests);
    // SAFETY: `ib_post_send` always passes room to name a request.
    unsafe { requests.list.outcome(result, failed) }
}

/// # Safety
///
/// Only a consumer calls this, as `post_recv` of a device registered for `T`.
unsafe extern "C" fn post_receive<T: KernelVerbs>(
    qp: *mut bindings::ib_qp,
    first: *const bindings::ib_recv_wr,
    failed: *mut *const bindings::ib_recv_wr,
) -> c_int {
    // SAFETY: The consumer passes a live QP and a list of requests, and keeps both during the call.
    let ((data, _), list) = unsafe { (qp::parts::<T>(qp), List::new(first)) };
    let mut requests = ReceiveRequests(list);
    let result = T::post_receive(data, &mut requests);
    // SAFETY: `ib_post_recv` always passes room to name a request.
    unsafe { requests.0.outcome(result, failed) }
}

/// # Safety
///
/// Only a consumer calls this, as `post_srq_recv` of a device registered for `T`.
unsafe extern "C" fn post_shared_receive<T: KernelVerbs>(
    srq: *mut bindings::ib_srq,
    first: *const bindings::ib_recv_wr,
    failed: *mut *const bindings::ib_recv_wr,
) -> c_int {
    // SAFETY: The consumer passes a live SRQ and a list of requests, and keeps both during the
    // call.
    let (srq, list) = unsafe { (SrqRef::optional(srq), List::new(first)) };
    let mut requests = ReceiveRequests(list);
    let result = srq.map_or(Err(EINVAL), |srq| {
        T::post_shared_receive(srq, &mut requests)
    });
    // SAFETY: `ib_post_srq_recv` always passes room to name a request.
    unsafe { requests.0.outcome(result, failed) }
}

/// # Safety
///
/// Only the core calls this, as `poll_cq` of a device registered for `T`.
unsafe extern "C" fn poll<T: KernelVerbs>(
    cq: *mut bindings::ib_cq,
    room: c_int,
    out: *mut bindings::ib_wc,
) -> c_int {
    // SAFETY: The consumer passes a live CQ, and room for `room` completions.
    let (data, mut out) = unsafe { (CqObject::<T>::data(cq), Completions::new(out, room)) };
    let result = T::poll(data, &mut out);
    // Completions that were taken before a failure must not be lost.
    from_result(|| match out.count() {
        0 => result.map(|()| 0),
        count => Ok(count),
    })
}

/// # Safety
///
/// Only the core calls this, as `req_notify_cq` of a device registered for `T`.
unsafe extern "C" fn arm<T: KernelVerbs>(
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
    from_result(|| Ok((T::arm(data, arm)? && report_missed).into()))
}

/// Stops events before the core cancels the work that they would queue again.
///
/// # Safety
///
/// Only the core calls this, as `pre_destroy_cq` of a device registered for `T`.
unsafe extern "C" fn silence<T: KernelVerbs>(cq: *mut bindings::ib_cq) -> c_int {
    // SAFETY: The core passes a live CQ.
    unsafe { CqObject::<T>::state(cq) }.close();
    0
}

/// # Safety
///
/// Only the core calls this, as `get_dma_mr` of a device registered for `T`.
unsafe extern "C" fn register_dma<T: KernelVerbs>(
    pd: *mut bindings::ib_pd,
    access: c_int,
) -> *mut bindings::ib_mr {
    // SAFETY: The core passes a live domain of our device.
    let pd = unsafe { PdObject::<T>::data(pd) };
    boxed::<T, _>((0, 0), || T::register_dma(pd, Access(access as u32)))
}

/// # Safety
///
/// Only the core calls this, as `alloc_mr` of a device registered for `T`.
unsafe extern "C" fn allocate<T: KernelVerbs>(
    pd: *mut bindings::ib_pd,
    kind: bindings::ib_mr_type,
    max_pages: u32,
) -> *mut bindings::ib_mr {
    if kind != bindings::IB_MR_TYPE_MEM_REG {
        return EOPNOTSUPP.to_ptr();
    }
    // SAFETY: The core passes a live domain of our device.
    let pd = unsafe { PdObject::<T>::data(pd) };
    boxed::<T, _>((0, 0), || T::allocate_region(pd, max_pages))
}

/// # Safety
///
/// Only the core calls this, as `map_mr_sg` of a device registered for `T`.
unsafe extern "C" fn map_pages<T: KernelVerbs>(
    mr: *mut bindings::ib_mr,
    list: *mut bindings::scatterlist,
    entries: c_int,
    offset: *mut c_uint,
) -> c_int {
    // SAFETY: The core passes a live region, and a mapped list that we hand on as it is.
    unsafe {
        MrObject::<T>::state(mr).pages.store(0, Relaxed);
        bindings::ib_sg_to_pages(mr, list, entries, offset, Some(note_page::<T>))
    }
}

/// # Safety
///
/// Only `ib_sg_to_pages` calls this, for [`map_pages`].
unsafe extern "C" fn note_page<T: KernelVerbs>(mr: *mut bindings::ib_mr, address: u64) -> c_int {
    // SAFETY: This is the live region that `map_pages` got.
    let (data, pages) = unsafe { (MrObject::<T>::data(mr), &MrObject::<T>::state(mr).pages) };
    let index = pages.load(Relaxed);
    errno(|| T::set_page(data, index, address).map(|()| pages.store(index + 1, Relaxed)))
}
