// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ibv_post_*`: posting lists of WRs. The WRs before a bad one are posted.

use super::{ah, array, memory, qp::Qp, srq::Srq};
use crate::{
    error::{Result, EINVAL},
    queue::{send::SendQueue, work::WorkQueue},
    sys,
};
use ferro_abi::{
    qp::QpType,
    work::{Remote, SendOpcode, Sge},
};
use std::{
    ffi::c_int,
    mem::offset_of,
    ptr::{self, with_exposed_provenance},
};
use zerocopy::transmute;

const _: () = assert!(
    size_of::<Sge>() == size_of::<sys::ibv_sge>()
        && offset_of!(Sge, address) == offset_of!(sys::ibv_sge, addr)
        && offset_of!(Sge, bytes) == offset_of!(sys::ibv_sge, length)
        && offset_of!(Sge, key) == offset_of!(sys::ibv_sge, lkey)
);

/// A program's SGE list. `ibv_sge` has the layout of the device's SGE.
///
/// # Safety
///
/// As for [`array()`].
#[inline(always)]
pub unsafe fn sges<'a>(list: *const sys::ibv_sge, count: impl TryInto<u32>) -> Result<&'a [Sge]> {
    let count = count
        .try_into()
        .map_err(|_| EINVAL.because(format_args!("num_sge is negative")))?;
    // SAFETY: The caller guarantees `count` SGEs, and the assertion above equates the layouts.
    Ok(unsafe { array(list.cast(), count as usize) })
}

/// The WQE operands of a WR on a connected QP.
///
/// # Safety
///
/// The union members of `wr` that `opcode` and `qp_type` use are set, and a bind's MW and MR are
/// null or live.
#[inline(always)]
unsafe fn operands(opcode: SendOpcode, qp_type: QpType, wr: &sys::ibv_send_wr) -> Result<[u64; 6]> {
    use SendOpcode::*;
    let mut remote = Remote::default();
    // SAFETY: Each arm reads only the union member of its own opcode, and `xrc` is read only on an
    // XRC QP. The caller guarantees that those are set.
    unsafe {
        match opcode {
            Send | SendWithImmediate | SendWithInvalidate | LocalInvalidate => {}
            Write | WriteWithImmediate | Read => {
                (remote.address, remote.key) = (wr.wr.rdma.remote_addr, wr.wr.rdma.rkey);
            }
            CompareSwap | FetchAdd => {
                let atomic = &wr.wr.atomic;
                (remote.address, remote.key) = (atomic.remote_addr, atomic.rkey);
                (remote.operand, remote.compare) = match opcode {
                    CompareSwap => (atomic.swap, atomic.compare_add),
                    _ => (atomic.compare_add, 0),
                };
            }
            BindWindow => {
                let bind = &wr.__bindgen_anon_2.bind_mw;
                let operands = memory::bind_operands(bind.mw, bind.rkey, &bind.bind_info)?;
                return Ok(transmute!(operands));
            }
            // `ibv_send_wr` has no fields for their operands.
            Flush | AtomicWrite | FastRegister => {
                return Err(EINVAL.because(format_args!("{opcode:?} needs the ibv_wr_* functions")))
            }
        }
        if qp_type == QpType::XrcInitiator {
            remote.srq = wr.qp_type.xrc.remote_srqn;
        }
    }
    Ok(transmute!(remote))
}

/// # Safety
///
/// `wr` is filled in as ibv_post_send(3) requires for its opcode and the type of the QP.
#[inline(always)]
unsafe fn push_send(queue: &mut SendQueue, wr: &sys::ibv_send_wr) -> Result {
    use SendOpcode::*;
    let opcode = u8::try_from(wr.opcode)
        .ok()
        .and_then(SendOpcode::from_raw)
        .ok_or_else(|| EINVAL.because(format_args!("the device has no opcode {}", wr.opcode)))?;
    let mut wqe = queue.begin(opcode, wr.wr_id, wr.send_flags)?;
    // SAFETY: Only the union members for this opcode and QP type are read, and ibv_post_send(3) has
    // the program set those, with a live AH. `sg_list` has `num_sge` entries, and for an inline WR
    // they hold readable addresses of this process.
    unsafe {
        if matches!(
            opcode,
            WriteWithImmediate | SendWithImmediate | SendWithInvalidate | LocalInvalidate
        ) {
            wqe.header.immediate_or_key = wr.__bindgen_anon_1.imm_data;
        }
        wqe.header.operands = if queue.qp_type().is_datagram() {
            let to = &wr.wr.ud;
            transmute!(ah::ud_operands(to.ah, to.remote_qpn, to.remote_qkey)?)
        } else {
            operands(opcode, queue.qp_type(), wr)?
        };
        let sges = sges(wr.sg_list, wr.num_sge)?;
        if wr.send_flags & sys::IBV_SEND_INLINE == 0 {
            queue.set_sges(&mut wqe, sges)?;
        } else {
            let bytes = |sge: &Sge| {
                let start = with_exposed_provenance(sge.address as usize);
                array(start, sge.bytes as usize)
            };
            queue.set_inline(&mut wqe, sges.iter().map(bytes))?;
        }
    }
    queue.finish(&wqe)
}

/// Writes a WQE for each WR of a list, and leaves `next` at the first that failed.
///
/// # Safety
///
/// `next` starts a null-terminated list of readable WRs, each with `num_sge` SGEs.
#[inline(always)]
unsafe fn push_receives(queue: &mut WorkQueue, next: &mut *mut sys::ibv_recv_wr) -> Result {
    // SAFETY: `next` is the head of the caller's list or a link in it, so null or readable.
    while let Some(wr) = unsafe { next.as_ref() } {
        // SAFETY: The caller guarantees `num_sge` SGEs, and they are copied on the next line.
        let sges = unsafe { sges(wr.sg_list, wr.num_sge) }?;
        queue.push_receive(wr.wr_id, sges)?;
        *next = wr.next;
    }
    Ok(())
}

/// Runs `post` on a list, and on failure stores in `bad_wr` the WR at which it stopped.
///
/// # Safety
///
/// `bad_wr` is null or may be written.
#[inline(always)]
unsafe fn post_list<Wr>(
    verb: &str,
    mut next: *mut Wr,
    bad_wr: *mut *mut Wr,
    post: impl FnOnce(&mut *mut Wr) -> Result,
) -> c_int {
    let Err(error) = post(&mut next) else {
        return 0;
    };
    if !bad_wr.is_null() {
        // SAFETY: `bad_wr` is not null, so the caller guarantees that it is writable.
        unsafe { bad_wr.write(next) };
    }
    error.report(verb)
}

/// # Safety
///
/// `qp` is live and outside a batch, `list` is as ibv_post_send(3) requires, and `bad_wr` is null
/// or writable.
pub unsafe extern "C" fn post_send(
    qp: *mut sys::ibv_qp,
    list: *mut sys::ibv_send_wr,
    bad_wr: *mut *mut sys::ibv_send_wr,
) -> c_int {
    // SAFETY: The caller's QP is a live `Qp`, and is not kept beyond this call.
    let qp = unsafe { Qp::from_handle(qp) };
    let post = |next: &mut *mut sys::ibv_send_wr| {
        qp.check_can_send()?;
        let no_sq = || EINVAL.because(format_args!("an XRC_RECV QP cannot send"));
        let queue = &mut qp.sq.as_ref().ok_or_else(no_sq)?.lock().queue;
        let mut result = Ok(());
        // SAFETY: `next` is the head of the caller's list or a link in it, so null or readable.
        while let Some(wr) = unsafe { next.as_ref() } {
            // SAFETY: The caller filled in each WR for this QP, whose SQ `queue` is.
            result = unsafe { push_send(queue, wr) };
            if result.is_err() {
                break;
            }
            *next = wr.next;
        }
        queue.work.submit(|| qp.ring_doorbell());
        result
    };
    // SAFETY: `bad_wr` is the caller's output argument, or null from `bind_mw`.
    unsafe { post_list("ibv_post_send", list, bad_wr, post) }
}

/// # Safety
///
/// `qp` is live, `list` is as for [`push_receives`], and `bad_wr` is null or writable.
pub unsafe extern "C" fn post_recv(
    qp: *mut sys::ibv_qp,
    list: *mut sys::ibv_recv_wr,
    bad_wr: *mut *mut sys::ibv_recv_wr,
) -> c_int {
    // SAFETY: `ibv_post_recv` found this function through `qp`, so it is a live `Qp`.
    let qp = unsafe { Qp::from_handle(qp) };
    let no_rq = || {
        EINVAL.because(format_args!(
            "the QP has no receive queue: use ibv_post_srq_recv"
        ))
    };
    let post = |next: &mut _| {
        qp.check_can_receive()?;
        let mut rq = qp.rq.as_ref().ok_or_else(no_rq)?.lock();
        // SAFETY: `next` starts at the caller's list of receive WRs.
        let result = unsafe { push_receives(&mut rq, next) };
        rq.submit(|| qp.ring_doorbell());
        result
    };
    // SAFETY: `bad_wr` is the caller's output argument.
    unsafe { post_list("ibv_post_recv", list, bad_wr, post) }
}

/// # Safety
///
/// `srq` is live, `list` is as for [`push_receives`], and `bad_wr` is null or writable.
pub unsafe extern "C" fn post_srq_recv(
    srq: *mut sys::ibv_srq,
    list: *mut sys::ibv_recv_wr,
    bad_wr: *mut *mut sys::ibv_recv_wr,
) -> c_int {
    // SAFETY: `ibv_post_srq_recv` found this function through `srq`, so it is a live `Srq`. `next`
    // starts at the caller's list of receive WRs, and `bad_wr` is its output argument.
    unsafe {
        post_list("ibv_post_srq_recv", list, bad_wr, |next| {
            let mut queue = Srq::from_handle(srq).queue.lock();
            let result = push_receives(&mut queue, next);
            queue.publish();
            result
        })
    }
}

/// Binds a type 1 MW, whose new rkey the provider chooses.
///
/// # Safety
///
/// `qp` is as for [`post_send`], `mw` is live, and `bind` is readable with a null or live MR.
pub unsafe extern "C" fn bind_mw(
    qp: *mut sys::ibv_qp,
    mw: *mut sys::ibv_mw,
    bind: *mut sys::ibv_mw_bind,
) -> c_int {
    // SAFETY: The MW is live and `bind` is readable; `ibv_bind_mw` has already read both.
    let (key, bind) = unsafe { ((*mw).rkey, &*bind) };
    let new_key = memory::retag(key, key.wrapping_add(1));
    let mut wr = sys::ibv_send_wr {
        wr_id: bind.wr_id,
        opcode: sys::IBV_WR_BIND_MW,
        send_flags: bind.send_flags,
        ..Default::default()
    };
    wr.__bindgen_anon_2.bind_mw = sys::ibv_send_wr__bindgen_ty_4__bindgen_ty_1 {
        mw,
        rkey: new_key,
        bind_info: bind.bind_info,
    };
    // SAFETY: The QP is live, and `wr` is a list of one bind with the caller's live MW and MR. The
    // rkey is a plain field of that MW, which ibv_bind_mw(3) says this call updates.
    unsafe {
        let code = post_send(qp, &mut wr, ptr::null_mut());
        if code == 0 {
            (*mw).rkey = new_key;
        }
        code
    }
}
