// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Shared receive queues.

use super::{cq, domain::Pd, plain, Message};
use crate::{
    error::{check, errno_verb, pointer_verb, Result, EINVAL, EOPNOTSUPP},
    queue::work::WorkQueue,
    raw::{
        buffer::{Allocator, Resource},
        lock::Lock,
        object::Object,
        ring::SharedRing,
    },
    sys,
};
use ferro_abi::{
    completion::Queue,
    limits::{MAX_SGES, MAX_WORK_REQUESTS},
    ring::Ring,
    user::SrqReply,
};
use std::ffi::c_int;

pub type Srq = Object<sys::verbs_srq, State>;

pub struct State {
    pub queue: Lock<WorkQueue>,
    allocator: Allocator,
}

/// The geometry of an RQ or SRQ. `infix` completes the names `max_wr` and `max_sge` in the error.
pub fn receive_ring(infix: &str, requests: u32, sges: u32) -> Result<Ring> {
    Ring::for_receives(requests, sges).ok_or_else(|| {
        EINVAL.because(format_args!(
            "max_{infix}wr is {requests} and max_{infix}sge is {sges}, but the limits are \
             {MAX_WORK_REQUESTS} and {MAX_SGES}"
        ))
    })
}

/// # Safety
///
/// `pd` is live, and `attr` is readable and writable.
pub unsafe extern "C" fn create(
    pd: *mut sys::ibv_pd,
    attr: *mut sys::ibv_srq_init_attr,
) -> *mut sys::ibv_srq {
    // SAFETY: `attr` is readable and writable, and `extended` names only the live PD.
    unsafe {
        let mut extended = sys::ibv_srq_init_attr_ex {
            srq_context: (*attr).srq_context,
            attr: (*attr).attr,
            comp_mask: sys::IBV_SRQ_INIT_ATTR_PD,
            pd,
            ..Default::default()
        };
        let srq = create_extended((*pd).context, &mut extended);
        (*attr).attr = extended.attr;
        srq
    }
}

/// # Safety
///
/// `context` is live, `attr` is readable and writable, and its handles are null or live.
pub unsafe extern "C" fn create_extended(
    context: *mut sys::ibv_context,
    attr: *mut sys::ibv_srq_init_attr_ex,
) -> *mut sys::ibv_srq {
    pointer_verb("ibv_create_srq", || {
        // SAFETY: `attr` is the caller's to lend, and the verb returns the real capacities in it.
        let attr = unsafe { &mut *attr };
        let has = |field| attr.comp_mask & field != 0;
        if has(sys::IBV_SRQ_INIT_ATTR_TYPE) && attr.srq_type != sys::IBV_SRQT_BASIC {
            require!(
                attr.srq_type == sys::IBV_SRQT_XRC,
                EOPNOTSUPP,
                "srq_type must be BASIC or XRC"
            );
            require!(
                !attr.xrcd.is_null() && !attr.cq.is_null(),
                EINVAL,
                "an XRC SRQ needs both xrcd and cq"
            );
        }
        require!(
            has(sys::IBV_SRQ_INIT_ATTR_PD),
            EINVAL,
            "comp_mask lacks IBV_SRQ_INIT_ATTR_PD"
        );
        // SAFETY: `comp_mask` names `pd`, so it is null or a live `Pd`.
        let pd = unsafe { Pd::from_nullable(attr.pd) }?;
        let allocator = pd.allocator();
        let geometry = receive_ring("", attr.attr.max_wr, attr.attr.max_sge)?;
        let (ring, request) = SharedRing::allocate(&allocator, Resource::Srq, geometry)?;
        let queue = Lock::new(WorkQueue::new(ring), pd.threading());
        let srq = Srq::create(State { queue, allocator })?;

        let (mut request, mut reply) = (Message::new(request), Message::new(SrqReply::default()));
        let header = srq.header();
        // SAFETY: The PD, and an XRC SRQ's XRCD and CQ, are live and were checked for null above.
        // The header is a new `verbs_srq`.
        unsafe { command!(ibv_cmd_create_srq_ex(context, header, attr), request, reply) }?;
        // SAFETY: The command has returned, and the program does not have the handle yet.
        let header = unsafe { &mut *header };
        header.srq.srq_context = attr.srq_context;
        header.srq.pd = attr.pd;
        header.srq_num = reply.private.number;
        Ok(srq.into_handle())
    })
}

/// # Safety
///
/// `handle` is a live SRQ, and `attr` is readable and writable.
pub unsafe extern "C" fn modify(
    handle: *mut sys::ibv_srq,
    attr: *mut sys::ibv_srq_attr,
    mask: c_int,
) -> c_int {
    errno_verb("ibv_modify_srq", || {
        // SAFETY: The handle is a live `Srq`, and `attr` is the caller's to lend for this call.
        let (srq, attr) = unsafe { (Srq::from_handle(handle), &mut *attr) };
        if mask as u32 & sys::IBV_SRQ_MAX_WR == 0 {
            // SAFETY: The SRQ is live, and the command only reads `attr`.
            return unsafe { command!(ibv_cmd_modify_srq(handle, attr, mask), plain()) };
        }

        let sges = srq.queue.lock().geometry().receive_sges();
        let geometry = receive_ring("", attr.max_wr, sges)?;
        let (ring, request) = SharedRing::allocate(&srq.allocator, Resource::Srq, geometry)?;
        let mut request = Message::new(request);
        let mut queue = srq.queue.lock();
        // SAFETY: The SRQ is live, and its lock keeps us off the old ring during the device's copy.
        unsafe { command!(ibv_cmd_modify_srq(handle, attr, mask), request) }?;
        queue.switch_ring(ring);
        attr.max_wr = geometry.depth();
        Ok(())
    })
}

/// # Safety
///
/// `srq` is live, and `attr` is writable.
pub unsafe extern "C" fn query(srq: *mut sys::ibv_srq, attr: *mut sys::ibv_srq_attr) -> c_int {
    // SAFETY: The SRQ is live, and `attr` is the caller's writable output.
    errno_verb("ibv_query_srq", || unsafe {
        command!(ibv_cmd_query_srq(srq, attr), plain())
    })
}

/// # Safety
///
/// `srq` is live, and `number` is writable.
pub unsafe extern "C" fn number(srq: *mut sys::ibv_srq, number: *mut u32) -> c_int {
    // SAFETY: The `Srq` is live, `srq_num` is written only at creation, and `number` is writable.
    unsafe { number.write((*Srq::from_handle(srq).header()).srq_num) };
    0
}

/// # Safety
///
/// The SRQ and its CQ, if any, are live, this thread has no extended poll open on that, and the SRQ
/// is not used again if this succeeds.
pub unsafe extern "C" fn destroy(srq: *mut sys::ibv_srq) -> c_int {
    // SAFETY: The program gives up this live `Srq`, so nothing else writes its header. It may not
    // destroy an XRC SRQ's CQ until this call has returned.
    errno_verb("ibv_destroy_srq", || unsafe {
        let srq = Srq::destroy(srq, sys::ibv_cmd_destroy_srq)?;
        let header = &*srq.header();
        // The CQEs of a basic SRQ were purged with its QPs.
        if header.srq_type == sys::IBV_SRQT_XRC {
            cq::purge(header.cq, |cqe| {
                cqe.queue == Queue::SharedReceive as u8 && cqe.srq == header.srq_num
            });
        }
        Ok(())
    })
}
