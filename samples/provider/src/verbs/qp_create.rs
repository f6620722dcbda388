// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Creating and opening queue pairs.

use super::{
    domain::{Home, Pd},
    is_within, plain,
    qp::{Qp, State},
    srq::receive_ring,
    wr, Message,
};
use crate::{
    error::{check, ensure, pointer, Result, EINVAL, EOPNOTSUPP},
    queue::{batch::Sender, send::SendQueue, work::WorkQueue},
    raw::{buffer::Resource, lock::Lock, ring::SharedRing},
    sys,
};
use ferro_abi::{
    limits::{MAX_INLINE_BYTES, MAX_SGES, MAX_WORK_REQUESTS},
    qp::{QpRings, QpType},
    ring::Ring,
    user::QpRequest,
};
use std::{ffi::c_int, ptr};

type Attributes = sys::ibv_qp_init_attr_ex;

pub unsafe extern "C" fn create(
    pd: *mut sys::ibv_pd,
    attributes: *mut sys::ibv_qp_init_attr,
) -> *mut sys::ibv_qp {
    // SAFETY: The verbs contract.
    let (context, attributes) = unsafe { ((*pd).context, &mut *attributes) };
    let mut extended = Attributes {
        qp_context: attributes.qp_context,
        send_cq: attributes.send_cq,
        recv_cq: attributes.recv_cq,
        srq: attributes.srq,
        cap: attributes.cap,
        qp_type: attributes.qp_type,
        sq_sig_all: attributes.sq_sig_all,
        comp_mask: sys::IBV_QP_INIT_ATTR_PD,
        pd,
        ..Default::default()
    };
    // SAFETY: The verbs contract.
    let qp = unsafe { create_extended(context, &mut extended) };
    attributes.cap = extended.cap;
    qp
}

/// Checks what libibverbs would otherwise follow blindly, and returns the type of the QP.
fn validate(attributes: &Attributes) -> Result<QpType> {
    const FIELDS: u32 = sys::IBV_QP_INIT_ATTR_PD
        | sys::IBV_QP_INIT_ATTR_XRCD
        | sys::IBV_QP_INIT_ATTR_CREATE_FLAGS
        | sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    let has = |field| attributes.comp_mask & field != 0;
    let qp_type = match attributes.qp_type {
        sys::IBV_QPT_RC => QpType::Rc,
        sys::IBV_QPT_UC => QpType::Uc,
        sys::IBV_QPT_UD => QpType::Ud,
        sys::IBV_QPT_XRC_SEND => QpType::XrcInitiator,
        sys::IBV_QPT_XRC_RECV => QpType::XrcTarget,
        other => {
            let error = match other {
                sys::IBV_QPT_RAW_PACKET | sys::IBV_QPT_DRIVER => EOPNOTSUPP,
                _ => EINVAL,
            };
            return Err(error.because(format_args!(
                "qp_type {other} is none of RC, UC, UD, XRC_SEND and XRC_RECV"
            )));
        }
    };
    require!(
        is_within(attributes.comp_mask, FIELDS),
        EOPNOTSUPP,
        "the device lacks bits {:#x} of comp_mask",
        attributes.comp_mask & !FIELDS
    );
    if has(sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) {
        let lacking = attributes.send_ops_flags & !u64::from(wr::operations(qp_type));
        require!(
            lacking == 0,
            EOPNOTSUPP,
            "{qp_type} QPs lack bits {lacking:#x} of send_ops_flags"
        );
    }
    let is_whole = match qp_type.sends() {
        true => has(sys::IBV_QP_INIT_ATTR_PD) && !attributes.send_cq.is_null(),
        false => has(sys::IBV_QP_INIT_ATTR_XRCD) && !attributes.xrcd.is_null(),
    };
    let needs = if qp_type.sends() {
        "pd and send_cq"
    } else {
        "xrcd"
    };
    require!(
        is_whole,
        EINVAL,
        "{qp_type} QPs need {needs}, and the bit for the domain in comp_mask"
    );
    require!(
        !(qp_type.receives() && attributes.recv_cq.is_null()),
        EINVAL,
        "recv_cq is null"
    );
    Ok(qp_type)
}

/// Makes the queues of any QP but an XRC target.
fn make_queues(pd: &Pd, qp_type: QpType, attributes: &Attributes) -> Result<(State, QpRequest)> {
    let cap = attributes.cap;
    let sends = Ring::for_sends(cap.max_send_wr, cap.max_send_sge, cap.max_inline_data)
        .ok_or_else(|| {
            EINVAL.because(format_args!(
                "max_send_wr is {}, max_send_sge is {} and max_inline_data is {}, but the limits \
                 are {MAX_WORK_REQUESTS}, {MAX_SGES} and {MAX_INLINE_BYTES}",
                cap.max_send_wr, cap.max_send_sge, cap.max_inline_data
            ))
        })?;
    let rings = QpRings {
        send: Some(sends),
        receive: (qp_type.receives() && attributes.srq.is_null())
            .then(|| receive_ring("recv_", cap.max_recv_wr, cap.max_recv_sge))
            .transpose()?,
    };
    let home = Home::of(pd);
    // SAFETY: `State` drops the buffer before the home.
    let buffer = unsafe { home.allocate(Resource::Qp, rings.bytes()) }?;
    let queue = |offset, ring| {
        // SAFETY: The rings lie one after the other, and `State` keeps them with their buffer.
        unsafe { SharedRing::new(&buffer, offset, ring) }.map(WorkQueue::new)
    };
    let sender = Sender::new(SendQueue::new(queue(0, sends)?, qp_type));
    let receiver = rings
        .receive
        .map(|ring| queue(rings.receive_offset(), ring))
        .transpose()?;

    let request = QpRequest {
        address: buffer.address(),
        rings: rings.shapes(),
        ..Default::default()
    };
    let receive_cq = match qp_type.receives() {
        true if attributes.recv_cq != attributes.send_cq => attributes.recv_cq,
        _ => ptr::null_mut(),
    };
    let state = State {
        sender: Some(Lock::new(sender, home.threads)),
        receiver: receiver.map(|queue| Lock::new(queue, home.threads)),
        cqs: [attributes.send_cq, receive_cq],
        _memory: Some((buffer, home)),
    };
    Ok((state, request))
}

pub unsafe extern "C" fn create_extended(
    context: *mut sys::ibv_context,
    attributes: *mut Attributes,
) -> *mut sys::ibv_qp {
    pointer("ibv_create_qp", || {
        // SAFETY: The verbs contract.
        let attributes = unsafe { &mut *attributes };
        let qp_type = validate(attributes)?;
        let (state, request) = match qp_type.sends() {
            // SAFETY: The verbs contract.
            true => make_queues(unsafe { Pd::required(attributes.pd) }?, qp_type, attributes)?,
            false => (State::XRC_TARGET, QpRequest::default()),
        };
        let qp = Qp::create(state)?;

        let (mut request, mut reply) = (Message::new(request), plain());
        let request_bytes = match qp_type.sends() {
            true => request.bytes(),
            false => size_of_val(&request.standard),
        };
        // SAFETY: The verbs contract; the messages have at least the sizes given.
        check(unsafe {
            sys::ibv_cmd_create_qp_ex2(
                context,
                qp.header(),
                attributes,
                request.start(),
                request_bytes,
                reply.start(),
                reply.bytes(),
            )
        })?;
        if qp_type.sends() && attributes.comp_mask & sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0 {
            // SAFETY: The program does not have the header yet, which starts with an `ibv_qp_ex`.
            unsafe {
                (*qp.header()).comp_mask |= sys::VERBS_QP_EX;
                wr::install(&mut *qp.header().cast());
            }
        }
        Ok(qp.release())
    })
}

pub unsafe extern "C" fn open(
    context: *mut sys::ibv_context,
    attributes: *mut sys::ibv_qp_open_attr,
) -> *mut sys::ibv_qp {
    pointer("ibv_open_qp", || {
        // SAFETY: The verbs contract.
        ensure(!unsafe { (*attributes).xrcd }.is_null(), EINVAL)?;
        let qp = Qp::create(State::XRC_TARGET)?;
        let header_bytes = size_of::<sys::verbs_qp>() as c_int;
        let (mut request, mut reply) = (plain(), plain());
        // SAFETY: The verbs contract; the header has the size given.
        check(unsafe {
            command!(
                ibv_cmd_open_qp(context, qp.header(), header_bytes, attributes),
                request,
                reply
            )
        })?;
        Ok(qp.release())
    })
}
