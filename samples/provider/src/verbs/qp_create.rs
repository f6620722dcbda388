// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Creating and opening queue pairs.

use super::{
    domain::Pd,
    is_within, plain,
    qp::{Qp, State},
    srq::receive_ring,
    wr, Message,
};
use crate::{
    error::{check, ensure, pointer_verb, Result, EINVAL, EOPNOTSUPP},
    queue::{batch::BatchQueue, send::SendQueue, work::WorkQueue},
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

type InitAttr = sys::ibv_qp_init_attr_ex;

/// # Safety
///
/// `pd` is live, and `attr` is as for [`create_extended`].
pub unsafe extern "C" fn create(
    pd: *mut sys::ibv_pd,
    attr: *mut sys::ibv_qp_init_attr,
) -> *mut sys::ibv_qp {
    // SAFETY: The PD is live, and `attr` is the caller's to lend for this call.
    let (context, attr) = unsafe { ((*pd).context, &mut *attr) };
    let mut extended = InitAttr {
        qp_context: attr.qp_context,
        send_cq: attr.send_cq,
        recv_cq: attr.recv_cq,
        srq: attr.srq,
        cap: attr.cap,
        qp_type: attr.qp_type,
        sq_sig_all: attr.sq_sig_all,
        comp_mask: sys::IBV_QP_INIT_ATTR_PD,
        pd,
        ..Default::default()
    };
    // SAFETY: `extended` holds only the caller's live handles, and `context` is the PD's.
    let qp = unsafe { create_extended(context, &mut extended) };
    attr.cap = extended.cap;
    qp
}

/// Rejects unsupported options, and null handles that libibverbs would dereference.
fn validate(attr: &InitAttr) -> Result<QpType> {
    const FIELDS: u32 = sys::IBV_QP_INIT_ATTR_PD
        | sys::IBV_QP_INIT_ATTR_XRCD
        | sys::IBV_QP_INIT_ATTR_CREATE_FLAGS
        | sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    let has = |field| attr.comp_mask & field != 0;
    let qp_type = match attr.qp_type {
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
        is_within(attr.comp_mask, FIELDS),
        EOPNOTSUPP,
        "the device lacks bits {:#x} of comp_mask",
        attr.comp_mask & !FIELDS
    );
    if has(sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) {
        let unsupported = attr.send_ops_flags & !u64::from(wr::supported_send_ops(qp_type));
        require!(
            unsupported == 0,
            EOPNOTSUPP,
            "{qp_type} QPs lack bits {unsupported:#x} of send_ops_flags"
        );
    }
    let has_pd_and_cq = has(sys::IBV_QP_INIT_ATTR_PD) && !attr.send_cq.is_null();
    let has_xrcd = has(sys::IBV_QP_INIT_ATTR_XRCD) && !attr.xrcd.is_null();
    let (is_complete, needs) = match qp_type.sends() {
        true => (has_pd_and_cq, "pd and send_cq"),
        false => (has_xrcd, "xrcd"),
    };
    require!(
        is_complete,
        EINVAL,
        "{qp_type} QPs need {needs}, and the bit for the domain in comp_mask"
    );
    require!(
        !(qp_type.receives() && attr.recv_cq.is_null()),
        EINVAL,
        "recv_cq is null"
    );
    Ok(qp_type)
}

/// Allocates the SQ and RQ of any QP but an XRC target.
fn make_queues(pd: &Pd, qp_type: QpType, attr: &InitAttr) -> Result<(State, QpRequest)> {
    let cap = attr.cap;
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
        receive: (qp_type.receives() && attr.srq.is_null())
            .then(|| receive_ring("recv_", cap.max_recv_wr, cap.max_recv_sge))
            .transpose()?,
    };
    let buffer = pd.allocator().allocate(Resource::Qp, rings.bytes())?;
    let queue = |offset, ring| {
        // SAFETY: `receive_offset` is the end of the send ring, so the two do not overlap, and
        // `State` holds the buffer for as long as the queues.
        unsafe { SharedRing::within(&buffer, offset, ring) }.map(WorkQueue::new)
    };
    let sq = BatchQueue::new(SendQueue::new(queue(0, sends)?, qp_type));
    let rq = rings
        .receive
        .map(|ring| queue(rings.receive_offset(), ring))
        .transpose()?;

    let request = QpRequest {
        address: buffer.address(),
        rings: rings.shapes(),
        ..Default::default()
    };
    let receive_cq = match qp_type.receives() {
        true if attr.recv_cq != attr.send_cq => attr.recv_cq,
        _ => ptr::null_mut(),
    };
    let state = State {
        sq: Some(Lock::new(sq, pd.threading())),
        rq: rq.map(|queue| Lock::new(queue, pd.threading())),
        cqs: [attr.send_cq, receive_cq],
        _buffer: Some(buffer),
    };
    Ok((state, request))
}

/// # Safety
///
/// `context` is live, `attr` is readable and writable, and its handles are null or live.
pub unsafe extern "C" fn create_extended(
    context: *mut sys::ibv_context,
    attr: *mut InitAttr,
) -> *mut sys::ibv_qp {
    pointer_verb("ibv_create_qp", || {
        // SAFETY: `attr` is the caller's to lend, and the verb returns the real capacities in it.
        let attr = unsafe { &mut *attr };
        let qp_type = validate(attr)?;
        let (state, request) = match qp_type.sends() {
            // SAFETY: `validate` saw `comp_mask` name `pd`, so it is null or a live `Pd`.
            true => make_queues(unsafe { Pd::from_nullable(attr.pd) }?, qp_type, attr)?,
            false => (State::XRC_TARGET, QpRequest::default()),
        };
        let qp = Qp::create(state)?;

        let (mut request, mut reply) = (Message::new(request), plain());
        let request_bytes = match qp_type.sends() {
            true => request.size(),
            false => size_of_val(&request.standard),
        };
        // SAFETY: The handles that this QP type needs are live, and not null after `validate` and
        // `make_queues`. The header is a new `verbs_qp`, and neither size exceeds its message.
        check(unsafe {
            sys::ibv_cmd_create_qp_ex2(
                context,
                qp.header(),
                attr,
                request.as_mut_ptr(),
                request_bytes,
                reply.as_mut_ptr(),
                reply.size(),
            )
        })?;
        if qp_type.sends() && attr.comp_mask & sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0 {
            // SAFETY: A `verbs_qp` starts with an `ibv_qp_ex`, and nobody else has this one yet.
            unsafe {
                (*qp.header()).comp_mask |= sys::VERBS_QP_EX;
                wr::install(&mut *qp.header().cast());
            }
        }
        Ok(qp.into_handle())
    })
}

/// # Safety
///
/// `context` is live, `attr` is readable, and its XRCD is null or live.
pub unsafe extern "C" fn open(
    context: *mut sys::ibv_context,
    attr: *mut sys::ibv_qp_open_attr,
) -> *mut sys::ibv_qp {
    pointer_verb("ibv_open_qp", || {
        // SAFETY: The caller's `attr` is readable.
        ensure(!unsafe { (*attr).xrcd }.is_null(), EINVAL)?;
        let qp = Qp::create(State::XRC_TARGET)?;
        let header_bytes = size_of::<sys::verbs_qp>() as c_int;
        // SAFETY: The context is live, the XRCD is live and not null, and the new header has
        // `header_bytes`.
        unsafe {
            command!(
                ibv_cmd_open_qp(context, qp.header(), header_bytes, attr),
                plain(),
                plain()
            )
        }?;
        Ok(qp.into_handle())
    })
}
