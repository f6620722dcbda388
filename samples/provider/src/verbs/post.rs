// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Posting lists of work requests. The requests before a bad one are posted.

use super::{address, array, memory, qp::Qp, srq::Srq};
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

/// A program's SGEs, which are laid out as the device's are.
///
/// # Safety
///
/// As for [`array()`].
#[inline(always)]
pub unsafe fn sges<'a>(list: *const sys::ibv_sge, count: impl TryInto<u32>) -> Result<&'a [Sge]> {
    let count = count
        .try_into()
        .map_err(|_| EINVAL.because(format_args!("num_sge is negative")))?;
    // SAFETY: The caller's promise, and the assertion above.
    Ok(unsafe { array(list.cast(), count as usize) })
}

/// The operands of a request on a connected QP.
///
/// # Safety
///
/// The members of the unions in `request` that its opcode and `qp_type` call for are valid.
#[inline(always)]
unsafe fn operands(
    opcode: SendOpcode,
    qp_type: QpType,
    request: &sys::ibv_send_wr,
) -> Result<[u64; 6]> {
    use SendOpcode::*;
    let mut remote = Remote::default();
    // SAFETY: The caller's promise.
    unsafe {
        match opcode {
            Send | SendWithImmediate | SendWithInvalidate | LocalInvalidate => {}
            Write | WriteWithImmediate | Read => {
                (remote.address, remote.key) = (request.wr.rdma.remote_addr, request.wr.rdma.rkey);
            }
            CompareSwap | FetchAdd => {
                let atomic = &request.wr.atomic;
                (remote.address, remote.key) = (atomic.remote_addr, atomic.rkey);
                (remote.operand, remote.compare) = match opcode {
                    CompareSwap => (atomic.swap, atomic.compare_add),
                    _ => (atomic.compare_add, 0),
                };
            }
            BindWindow => {
                let bind = &request.__bindgen_anon_2.bind_mw;
                return Ok(transmute!(memory::bind(
                    bind.mw,
                    bind.rkey,
                    &bind.bind_info
                )?));
            }
            // `ibv_send_wr` has no fields for their operands.
            Flush | AtomicWrite | FastRegister => {
                return Err(EINVAL.because(format_args!("{opcode:?} needs the ibv_wr_* functions")))
            }
        }
        if qp_type == QpType::XrcInitiator {
            remote.srq = request.qp_type.xrc.remote_srqn;
        }
    }
    Ok(transmute!(remote))
}

/// # Safety
///
/// The verbs contract covers `request`.
#[inline(always)]
unsafe fn push_send(queue: &mut SendQueue, request: &sys::ibv_send_wr) -> Result {
    use SendOpcode::*;
    let opcode = u8::try_from(request.opcode)
        .ok()
        .and_then(SendOpcode::from_raw)
        .ok_or_else(|| {
            EINVAL.because(format_args!("the device has no opcode {}", request.opcode))
        })?;
    let mut draft = queue.begin(opcode, request.wr_id, request.send_flags)?;
    // SAFETY: The program has set the members that the opcode and the QP's type call for. The
    // SGEs of an inline request name its own memory.
    unsafe {
        if matches!(
            opcode,
            WriteWithImmediate | SendWithImmediate | SendWithInvalidate | LocalInvalidate
        ) {
            draft.header.immediate_or_key = request.__bindgen_anon_1.imm_data;
        }
        draft.header.operands = if queue.qp_type().is_datagram() {
            let to = &request.wr.ud;
            transmute!(address::datagram(to.ah, to.remote_qpn, to.remote_qkey)?)
        } else {
            operands(opcode, queue.qp_type(), request)?
        };
        let sges = sges(request.sg_list, request.num_sge)?;
        if request.send_flags & sys::IBV_SEND_INLINE == 0 {
            queue.set_sges(&mut draft, sges)?;
        } else {
            let bytes = |sge: &Sge| {
                array(
                    with_exposed_provenance(sge.address as usize),
                    sge.bytes as usize,
                )
            };
            queue.set_inline(&mut draft, sges.iter().map(bytes))?;
        }
    }
    queue.finish(&draft)
}

/// Pushes a list of receives, and leaves `next` at the first that was not taken.
///
/// # Safety
///
/// The verbs contract covers the list.
#[inline(always)]
unsafe fn push_receives(queue: &mut WorkQueue, next: &mut *mut sys::ibv_recv_wr) -> Result {
    // SAFETY: The caller's promise.
    while let Some(request) = unsafe { next.as_ref() } {
        // SAFETY: The caller's promise.
        queue.push_receive(request.wr_id, unsafe {
            sges(request.sg_list, request.num_sge)
        }?)?;
        *next = request.next;
    }
    Ok(())
}

/// Runs `post` on a list, and on failure reports the request at which it stopped.
///
/// # Safety
///
/// `bad` is null or may be written.
#[inline(always)]
unsafe fn post_list<Request>(
    verb: &str,
    mut next: *mut Request,
    bad: *mut *mut Request,
    post: impl FnOnce(&mut *mut Request) -> Result,
) -> c_int {
    let Err(error) = post(&mut next) else {
        return 0;
    };
    if !bad.is_null() {
        // SAFETY: The caller's promise.
        unsafe { bad.write(next) };
    }
    error.refuse(verb)
}

pub unsafe extern "C" fn send(
    qp: *mut sys::ibv_qp,
    list: *mut sys::ibv_send_wr,
    bad: *mut *mut sys::ibv_send_wr,
) -> c_int {
    // SAFETY: The verbs contract.
    unsafe {
        let qp = Qp::at(qp);
        post_list("ibv_post_send", list, bad, |next| {
            qp.takes_sends()?;
            let queue = &mut qp
                .sender
                .as_ref()
                .ok_or_else(|| EINVAL.because(format_args!("an XRC_RECV QP cannot send")))?
                .lock()
                .queue;
            let mut outcome = Ok(());
            while let Some(request) = next.as_ref() {
                outcome = push_send(queue, request);
                if outcome.is_err() {
                    break;
                }
                *next = request.next;
            }
            queue.work.submit(|| qp.ring_doorbell());
            outcome
        })
    }
}

pub unsafe extern "C" fn receive(
    qp: *mut sys::ibv_qp,
    list: *mut sys::ibv_recv_wr,
    bad: *mut *mut sys::ibv_recv_wr,
) -> c_int {
    // SAFETY: The verbs contract.
    unsafe {
        let qp = Qp::at(qp);
        post_list("ibv_post_recv", list, bad, |next| {
            qp.takes_receives()?;
            let mut queue = qp
                .receiver
                .as_ref()
                .ok_or_else(|| {
                    EINVAL.because(format_args!(
                        "the QP has no receive queue: use ibv_post_srq_recv"
                    ))
                })?
                .lock();
            let outcome = push_receives(&mut queue, next);
            queue.submit(|| qp.ring_doorbell());
            outcome
        })
    }
}

pub unsafe extern "C" fn shared_receive(
    srq: *mut sys::ibv_srq,
    list: *mut sys::ibv_recv_wr,
    bad: *mut *mut sys::ibv_recv_wr,
) -> c_int {
    // SAFETY: The verbs contract.
    unsafe {
        post_list("ibv_post_srq_recv", list, bad, |next| {
            let mut receiver = Srq::at(srq).receiver.lock();
            let outcome = push_receives(&mut receiver.queue, next);
            receiver.queue.publish();
            outcome
        })
    }
}

/// Binds a window of type 1, whose next key is the provider's to choose.
pub unsafe extern "C" fn bind_window(
    qp: *mut sys::ibv_qp,
    window: *mut sys::ibv_mw,
    bind: *mut sys::ibv_mw_bind,
) -> c_int {
    // SAFETY: The verbs contract.
    let (key, bind) = unsafe { ((*window).rkey, &*bind) };
    let new_key = memory::retag(key, key.wrapping_add(1));
    let mut request = sys::ibv_send_wr {
        wr_id: bind.wr_id,
        opcode: sys::IBV_WR_BIND_MW,
        send_flags: bind.send_flags,
        ..Default::default()
    };
    request.__bindgen_anon_2.bind_mw = sys::ibv_send_wr__bindgen_ty_4__bindgen_ty_1 {
        mw: window,
        rkey: new_key,
        bind_info: bind.bind_info,
    };
    // SAFETY: The verbs contract, and the request is whole.
    unsafe {
        let code = send(qp, &mut request, ptr::null_mut());
        if code == 0 {
            (*window).rkey = new_key;
        }
        code
    }
}
