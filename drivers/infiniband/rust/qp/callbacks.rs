// SPDX-License-Identifier: GPL-2.0

//! The core's entry points for queue pairs.

use super::{
    mask, Capacity, Modification, Operations, QpAttributes, QpFlags, QpInit, QpMask, QpType,
};
use crate::{
    ah::check_source_gid,
    bindings,
    cq::CqObject,
    event::{Keeper, QpEvents},
    object::{errno, Object},
    pd::PdObject,
    registration::driver_of,
    restrack::Details,
    srq::SrqRef,
    udata::Udata,
    verbs::slot,
    xrcd::XrcdRef,
    Driver,
};
use kernel::{prelude::*, sync::atomic::Atomic};

/// What a QP was created as.
pub(crate) struct State {
    keeper: Keeper<bindings::ib_qp>,
    pub(crate) qp_type: QpType,
    signalling: bindings::ib_sig_type,
    flags: QpFlags,
    /// Whether it is in a counter set, or on its way into one.
    pub(crate) is_counted: Atomic<bool>,
}

type QpObject<T> = Object<bindings::ib_qp, <T as Driver>::Qp, State>;

pub(crate) const fn install<T: Driver>(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_qp = QpObject::<T>::SIZE;
    ops.create_qp = Some(create::<T>);
    ops.modify_qp = Some(modify::<T>);
    ops.query_qp = Some(query::<T>);
    const { assert!(T::Qp::HAS_ATTACH_MULTICAST == T::Qp::HAS_DETACH_MULTICAST) };
    ops.attach_mcast = slot(T::Qp::HAS_ATTACH_MULTICAST, Some(attach::<T>));
    ops.detach_mcast = slot(T::Qp::HAS_DETACH_MULTICAST, Some(detach::<T>));
    ops.fill_res_qp_entry = slot(T::Qp::HAS_DESCRIBE, Some(describe::<T>));
    ops.destroy_qp = Some(destroy::<T>);
}

/// The driver's data and ours. Each process that opens an XRC target has a bare `ib_qp` of its
/// own, which only points to the real one.
///
/// # Safety
///
/// `qp` is a QP of a device registered for `T`, and lives for `'a`.
pub(crate) unsafe fn parts<'a, T: Driver>(qp: *const bindings::ib_qp) -> (&'a T::Qp, &'a State) {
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
        let keeper = Keeper::new(qp, ())?;
        let flags = QpFlags(raw.create_flags);
        // SAFETY: Each object is null, or a live one of our device.
        let init = unsafe {
            QpInit {
                qp_type,
                pd: PdObject::<T>::optional((*qp).pd),
                send_cq: CqObject::<T>::optional(raw.send_cq),
                receive_cq: CqObject::<T>::optional(raw.recv_cq),
                // The core takes no reference to an SRQ that a program names for a target.
                srq: SrqRef::optional(raw.srq).filter(|_| qp_type != QpType::XrcTarget),
                xrcd: XrcdRef::optional(raw.xrcd),
                capacity: Capacity::load(&raw.cap),
                signal_all: raw.sq_sig_type == bindings::IB_SIGNAL_ALL_WR,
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
            is_counted: Atomic::new(false),
        };
        // SAFETY: The core allocated `size_ib_qp` bytes, and frees them after `destroy`.
        let data = unsafe { QpObject::<T>::init(qp, state, data) }?;
        data.capacity().store(&mut raw.cap);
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
            // SAFETY: With udata the caller is uverbs, and these are its arguments.
            Some(udata) => unsafe { mask::of_user(raw, core_mask, state.qp_type, udata) }?,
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
        })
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
    let status = errno(|| data.detach_multicast(gid, lid));
    // After an error uverbs forgets the membership but can never destroy the QP. It then frees what
    // the QP's event handlers use, with their gates still open.
    // SAFETY: The QP is live, and this field never changes.
    match unsafe { (*qp).uobject }.is_null() {
        true => status,
        false => 0,
    }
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
