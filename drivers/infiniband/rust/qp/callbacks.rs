// SPDX-License-Identifier: GPL-2.0

//! The core's entry points for queue pairs.

use super::{
    mask, Capacity, Modification, Operations, QpAttributes, QpFlags, QpInit, QpMask, QpState,
    QpType,
};
use crate::{
    ah::check_source_gid,
    bindings,
    completion::Routes,
    cq::CqObject,
    event::{Keeper, QpEvents},
    object::{errno, Object},
    pd::PdObject,
    registration::driver_of,
    restrack::Details,
    srq::SrqObject,
    udata::Udata,
    work::{Queue, ReceiveRequests, SendRequests},
    xrcd::XrcdObject,
    Driver,
};
use kernel::prelude::*;

/// What a QP was created as.
struct State {
    keeper: Keeper<bindings::ib_qp, Routes>,
    qp_type: QpType,
    signalling: bindings::ib_sig_type,
    flags: QpFlags,
    has_srq: bool,
}

type QpObject<T> = Object<bindings::ib_qp, <T as Driver>::Qp, State>;

pub(crate) fn install<T: Driver>(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_qp = QpObject::<T>::SIZE;
    ops.create_qp = Some(create::<T>);
    ops.modify_qp = Some(modify::<T>);
    ops.query_qp = Some(query::<T>);
    ops.post_send = Some(post_send::<T>);
    ops.post_recv = Some(post_receive::<T>);
    ops.attach_mcast = Some(attach::<T>);
    ops.detach_mcast = Some(detach::<T>);
    ops.fill_res_qp_entry = Some(describe::<T>);
    ops.destroy_qp = Some(destroy::<T>);
}

/// The driver's data and ours. Each process that opens an XRC target has a bare `ib_qp` of its
/// own, which only points to the real one.
///
/// # Safety
///
/// `qp` is a QP of a device registered for `T`, and lives for `'a`.
unsafe fn parts<'a, T: Driver>(qp: *const bindings::ib_qp) -> (&'a T::Qp, &'a State) {
    // SAFETY: The real QP was made by `create`, and outlives those that point to it.
    unsafe {
        (
            QpObject::<T>::data((*qp).real_qp),
            QpObject::<T>::state((*qp).real_qp),
        )
    }
}

/// # Safety
///
/// Only the core calls this, as `create_qp` of a device registered for `T`.
unsafe extern "C" fn create<T: Driver>(
    qp: *mut bindings::ib_qp,
    raw: *mut bindings::ib_qp_init_attr,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a new QP of our device, attributes for us to update, and the call's
    // udata.
    let (driver, raw, udata) = unsafe {
        (
            driver_of::<T>((*qp).device),
            &mut *raw,
            Udata::optional((*qp).device, udata),
        )
    };
    errno(|| {
        let qp_type = QpType::try_from(raw.qp_type).map_err(|_| EOPNOTSUPP)?;
        if !raw.rwq_ind_tbl.is_null() {
            return Err(EOPNOTSUPP);
        }
        let has_srq = !raw.srq.is_null();
        // SAFETY: The SRQ is a live one of our device.
        let srq = has_srq.then(|| &unsafe { SrqObject::<T>::state(raw.srq) }.0.extra);
        let signal_all = raw.sq_sig_type == bindings::IB_SIGNAL_ALL_WR;
        let routes = Routes {
            send: (Queue::own(), raw.send_cq.addr()),
            receive: (
                srq.map_or_else(Queue::own, Queue::share),
                raw.recv_cq.addr(),
            ),
            is_datagram: matches!(qp_type, QpType::Ud | QpType::Smi | QpType::Gsi),
            signal_all,
        };
        let wanted = Capacity::load(&raw.cap);
        let keeper = Keeper::new(qp, routes)?;
        let flags = QpFlags(raw.create_flags);
        // SAFETY: Each object is null, or a live one of our device.
        let init = unsafe {
            QpInit {
                qp_type,
                pd: PdObject::<T>::optional((*qp).pd),
                send_cq: CqObject::<T>::optional(raw.send_cq),
                receive_cq: CqObject::<T>::optional(raw.recv_cq),
                srq: SrqObject::<T>::optional(raw.srq),
                xrcd: XrcdObject::<T>::optional(raw.xrcd),
                capacity: wanted,
                signal_all,
                flags,
                port: raw.port_num,
                events: QpEvents(keeper.0.clone()),
            }
        };
        let data = T::Qp::create(driver, init, udata.as_ref())?;
        let state = State {
            keeper,
            qp_type,
            signalling: raw.sq_sig_type,
            flags,
            has_srq,
        };
        // SAFETY: The core allocated `size_ib_qp` bytes, and frees them after `destroy`.
        let data = unsafe { QpObject::<T>::init(qp, state, data) }?;
        let capacity = data.capacity();
        // Consumers size their arrays by the answer and fill them as far as they asked. For one
        // that uses its RDMA read and write helpers, the core divides by the number of SGEs.
        if !capacity.covers(wanted, qp_type, has_srq)
            || (raw.cap.max_rdma_ctxs != 0 && capacity.max_send_sge == 0)
        {
            // SAFETY: The object is initialized, and after our failure the core only frees it.
            unsafe { QpObject::<T>::drop_in_place(qp) };
            return Err(EINVAL);
        }
        capacity.store(&mut raw.cap);
        let number = match qp_type {
            QpType::Smi => 0,
            QpType::Gsi => 1,
            _ => data.number(),
        };
        // SAFETY: The number is the driver's to set.
        unsafe { (*qp).qp_num = number };
        Ok(())
    })
}

/// # Safety
///
/// Only the core calls this, as `modify_qp` of a device registered for `T`.
unsafe extern "C" fn modify<T: Driver>(
    qp: *mut bindings::ib_qp,
    raw: *mut bindings::ib_qp_attr,
    core_mask: c_int,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a live QP, and the call's udata.
    let ((data, state), udata) = unsafe { (parts::<T>(qp), Udata::optional((*qp).device, udata)) };
    // SAFETY: The core finishes setting up a QP's handlers only after `create`, but before anyone
    // can modify it. The gate is closed before the QP is freed.
    unsafe { state.keeper.open() };
    let core_mask = QpMask(core_mask as u32);
    errno(|| {
        let mask = match &udata {
            Some(udata) => {
                let reread = QpMask(udata.reread_core_word(mask::OFFSET_IN_REQUEST)?);
                // SAFETY: uverbs zeroes the attributes before it fills them in.
                let new_state = unsafe { (*raw).qp_state }.try_into().ok();
                mask::recover(reread, core_mask, state.qp_type, new_state)?
            }
            None => core_mask,
        };
        if core_mask.contains(QpMask::AV) {
            // SAFETY: The core prepares each address that its mask names.
            unsafe { check_source_gid(&(*raw).ah_attr) }?;
        }
        if core_mask.contains(QpMask::ALT_PATH) {
            // SAFETY: The core prepares each address that its mask names.
            unsafe { check_source_gid(&(*raw).alt_ah_attr) }?;
        }
        // SAFETY: A caller in the kernel sets what its mask names, and uverbs sets everything.
        let attributes = unsafe { QpAttributes::load(raw, mask | core_mask) };
        data.modify(&Modification {
            mask,
            core_mask,
            attributes,
            udata,
        })?;
        if mask.contains(QpMask::STATE) && attributes.settings.qp_state == QpState::Reset as u32 {
            let routes = &state.keeper.0.extra;
            routes.send.0.end_all();
            routes.receive.0.end_all();
        }
        Ok(())
    })
}

/// # Safety
///
/// Only the core calls this, as `query_qp` of a device registered for `T`.
unsafe extern "C" fn query<T: Driver>(
    qp: *mut bindings::ib_qp,
    raw: *mut bindings::ib_qp_attr,
    _wanted: c_int,
    raw_init: *mut bindings::ib_qp_init_attr,
) -> c_int {
    // SAFETY: The core passes a live QP.
    let (data, state) = unsafe { parts::<T>(qp) };
    errno(|| {
        let attributes = data.query()?.to_raw(data.capacity());
        // SAFETY: The core passes room for both structures, and these fields of a QP never change.
        unsafe {
            raw_init.write(bindings::ib_qp_init_attr {
                qp_context: (*qp).qp_context,
                send_cq: (*qp).send_cq,
                recv_cq: (*qp).recv_cq,
                srq: (*qp).srq,
                cap: attributes.cap,
                sq_sig_type: state.signalling,
                qp_type: state.qp_type as u32,
                create_flags: state.flags.0,
                ..Default::default()
            });
            raw.write(attributes);
        }
        Ok(())
    })
}

/// # Safety
///
/// Only the core calls this, as `post_send` of a device registered for `T`.
unsafe extern "C" fn post_send<T: Driver>(
    qp: *mut bindings::ib_qp,
    list: *const bindings::ib_send_wr,
    failed: *mut *const bindings::ib_send_wr,
) -> c_int {
    // SAFETY: The consumer passes a live QP.
    let (data, state) = unsafe { parts::<T>(qp) };
    let routes = &state.keeper.0.extra;
    // SAFETY: The consumer passes a list of requests for that QP.
    unsafe {
        SendRequests::post(
            list,
            failed,
            &routes.send.0,
            routes.is_datagram,
            |requests| data.post_send(requests),
        )
    }
}

/// # Safety
///
/// Only the core calls this, as `post_recv` of a device registered for `T`.
unsafe extern "C" fn post_receive<T: Driver>(
    qp: *mut bindings::ib_qp,
    list: *const bindings::ib_recv_wr,
    failed: *mut *const bindings::ib_recv_wr,
) -> c_int {
    // SAFETY: The consumer passes a live QP.
    let (data, state) = unsafe { parts::<T>(qp) };
    let post = |requests: &mut ReceiveRequests<'_>| match state.has_srq {
        true => Err(EINVAL),
        false => data.post_receive(requests),
    };
    // SAFETY: The consumer passes a list of requests for that QP.
    unsafe { ReceiveRequests::post(list, failed, &state.keeper.0.extra.receive.0, post) }
}

/// # Safety
///
/// Only the core calls this, as `attach_mcast` of a device registered for `T`.
unsafe extern "C" fn attach<T: Driver>(
    qp: *mut bindings::ib_qp,
    gid: *mut bindings::ib_gid,
    lid: u16,
) -> c_int {
    // SAFETY: The core passes a live QP, and a GID that may be unaligned.
    let (data, gid) = unsafe { (parts::<T>(qp).0, *gid.cast()) };
    errno(|| data.attach_multicast(gid, lid))
}

/// # Safety
///
/// Only the core calls this, as `detach_mcast` of a device registered for `T`.
unsafe extern "C" fn detach<T: Driver>(
    qp: *mut bindings::ib_qp,
    gid: *mut bindings::ib_gid,
    lid: u16,
) -> c_int {
    // SAFETY: The core passes a live QP, and a GID that may be unaligned.
    let (data, gid) = unsafe { (parts::<T>(qp).0, *gid.cast()) };
    errno(|| data.detach_multicast(gid, lid))
}

/// # Safety
///
/// Only the core calls this, as `fill_res_qp_entry` of a device registered for `T`.
unsafe extern "C" fn describe<T: Driver>(
    message: *mut bindings::sk_buff,
    qp: *mut bindings::ib_qp,
) -> c_int {
    // SAFETY: The core passes its reply, and a QP whose destruction waits for this call.
    errno(|| unsafe { Details::append(message, |details| parts::<T>(qp).0.describe(details)) })
}

/// # Safety
///
/// Only the core calls this, as `destroy_qp` of a device registered for `T`.
unsafe extern "C" fn destroy<T: Driver>(
    qp: *mut bindings::ib_qp,
    _: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core destroys a real QP that `create` made once, after its last use.
    unsafe { QpObject::<T>::drop_in_place(qp) };
    0
}
