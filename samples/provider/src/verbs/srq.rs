// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Shared receive queues.

use super::{
    cq::{self, allocate_ring},
    domain::{Home, Pd},
    plain, Message,
};
use crate::{
    error::{check, pointer, status, Result, EINVAL, EOPNOTSUPP},
    queue::work::WorkQueue,
    raw::{
        buffer::{Buffer, Resource},
        lock::Lock,
        object::Object,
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
    pub receiver: Lock<Receiver>,
    home: Home,
}

pub struct Receiver {
    pub queue: WorkQueue,
    buffer: Buffer,
}

/// `infix` is what the capacities have in their names, after `max_`.
pub fn receive_ring(infix: &str, requests: u32, sges: u32) -> Result<Ring> {
    Ring::for_receives(requests, sges).ok_or_else(|| {
        EINVAL.because(format_args!(
            "max_{infix}wr is {requests} and max_{infix}sge is {sges}, but the limits are \
             {MAX_WORK_REQUESTS} and {MAX_SGES}"
        ))
    })
}

pub unsafe extern "C" fn create(
    pd: *mut sys::ibv_pd,
    attributes: *mut sys::ibv_srq_init_attr,
) -> *mut sys::ibv_srq {
    // SAFETY: The verbs contract.
    unsafe {
        let mut extended = sys::ibv_srq_init_attr_ex {
            srq_context: (*attributes).srq_context,
            attr: (*attributes).attr,
            comp_mask: sys::IBV_SRQ_INIT_ATTR_PD,
            pd,
            ..Default::default()
        };
        let srq = create_extended((*pd).context, &mut extended);
        (*attributes).attr = extended.attr;
        srq
    }
}

pub unsafe extern "C" fn create_extended(
    context: *mut sys::ibv_context,
    attributes: *mut sys::ibv_srq_init_attr_ex,
) -> *mut sys::ibv_srq {
    pointer("ibv_create_srq", || {
        // SAFETY: The verbs contract.
        let attributes = unsafe { &mut *attributes };
        let has = |field| attributes.comp_mask & field != 0;
        if has(sys::IBV_SRQ_INIT_ATTR_TYPE) && attributes.srq_type != sys::IBV_SRQT_BASIC {
            require!(
                attributes.srq_type == sys::IBV_SRQT_XRC,
                EOPNOTSUPP,
                "srq_type must be BASIC or XRC"
            );
            require!(
                !attributes.xrcd.is_null() && !attributes.cq.is_null(),
                EINVAL,
                "an XRC SRQ needs both xrcd and cq"
            );
        }
        require!(
            has(sys::IBV_SRQ_INIT_ATTR_PD),
            EINVAL,
            "comp_mask lacks IBV_SRQ_INIT_ATTR_PD"
        );
        // SAFETY: The verbs contract.
        let home = Home::of(unsafe { Pd::required(attributes.pd) }?);
        let geometry = receive_ring("", attributes.attr.max_wr, attributes.attr.max_sge)?;
        // SAFETY: `State` keeps the three together, and drops the home last.
        let (ring, buffer, request) = unsafe { allocate_ring(&home, Resource::Srq, geometry) }?;
        let queue = WorkQueue::new(ring);
        let receiver = Lock::new(Receiver { queue, buffer }, home.threads);
        let srq = Srq::create(State { receiver, home })?;

        let (mut request, mut reply) = (Message::new(request), Message::new(SrqReply::default()));
        // SAFETY: The verbs contract.
        check(unsafe {
            command!(
                ibv_cmd_create_srq_ex(context, srq.header(), attributes),
                request,
                reply
            )
        })?;
        // SAFETY: The program does not have the header yet.
        let header = unsafe { &mut *srq.header() };
        header.srq.srq_context = attributes.srq_context;
        header.srq.pd = attributes.pd;
        header.srq_num = reply.private.number;
        Ok(srq.release())
    })
}

pub unsafe extern "C" fn modify(
    handle: *mut sys::ibv_srq,
    attributes: *mut sys::ibv_srq_attr,
    mask: c_int,
) -> c_int {
    status("ibv_modify_srq", || {
        // SAFETY: The verbs contract.
        let (srq, attributes) = unsafe { (Srq::at(handle), &mut *attributes) };
        if mask as u32 & sys::IBV_SRQ_MAX_WR == 0 {
            let mut request = plain();
            // SAFETY: The verbs contract; the request has the size given.
            return check(unsafe {
                sys::ibv_cmd_modify_srq(handle, attributes, mask, request.start(), request.bytes())
            });
        }

        let sges = srq.receiver.lock().queue.geometry().receive_sges();
        let geometry = receive_ring("", attributes.max_wr, sges)?;
        // SAFETY: The ring and the buffer replace the old ones together, or drop together.
        let (ring, buffer, request) = unsafe { allocate_ring(&srq.home, Resource::Srq, geometry) }?;
        let mut request = Message::new(request);
        let mut receiver = srq.receiver.lock();
        // SAFETY: The verbs contract; the request has the size given.
        check(unsafe {
            sys::ibv_cmd_modify_srq(handle, attributes, mask, request.start(), request.bytes())
        })?;
        receiver.queue.move_to(ring);
        receiver.buffer = buffer;
        attributes.max_wr = geometry.depth();
        Ok(())
    })
}

pub unsafe extern "C" fn query(
    srq: *mut sys::ibv_srq,
    attributes: *mut sys::ibv_srq_attr,
) -> c_int {
    let mut request = plain();
    // SAFETY: The verbs contract; the request has the size given.
    let code = unsafe { sys::ibv_cmd_query_srq(srq, attributes, request.start(), request.bytes()) };
    status("ibv_query_srq", || check(code))
}

pub unsafe extern "C" fn number(srq: *mut sys::ibv_srq, number: *mut u32) -> c_int {
    // SAFETY: The verbs contract.
    unsafe { number.write((*Srq::at(srq).header()).srq_num) };
    0
}

pub unsafe extern "C" fn destroy(srq: *mut sys::ibv_srq) -> c_int {
    // SAFETY: The verbs contract, under which the CQ of an XRC SRQ outlives it.
    status("ibv_destroy_srq", || unsafe {
        let srq = Srq::destroy(srq, sys::ibv_cmd_destroy_srq)?;
        let header = &*srq.header();
        // The completions of any other SRQ went with its QPs.
        if header.srq_type == sys::IBV_SRQT_XRC {
            cq::purge(header.cq, |entry| {
                entry.queue == Queue::SharedReceive as u8 && entry.srq == header.srq_num
            });
        }
        Ok(())
    })
}
