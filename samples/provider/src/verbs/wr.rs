// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The `ibv_wr_*` functions. A batch holds the send queue's lock from `ibv_wr_start` to its end.
//!
//! Here the verbs contract also says that every call but `start` is made within a batch.

use super::{address, array, memory, post, qp::Qp};
use crate::{
    error::{status, Result, EINVAL},
    queue::{batch::Sender, send::is_offered},
    sys,
};
use ferro_abi::{
    qp::QpType,
    work::{Remote, SendOpcode, Sge},
    Layout,
};
use std::ffi::{c_int, c_void};
use zerocopy::IntoBytes;

type Handle = *mut sys::ibv_qp_ex;

/// The `send_ops_flags` that such a QP can be created with.
pub fn operations(qp_type: QpType) -> u32 {
    use SendOpcode::*;
    [
        (Write, sys::IBV_QP_EX_WITH_RDMA_WRITE),
        (WriteWithImmediate, sys::IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM),
        (Send, sys::IBV_QP_EX_WITH_SEND),
        (SendWithImmediate, sys::IBV_QP_EX_WITH_SEND_WITH_IMM),
        (Read, sys::IBV_QP_EX_WITH_RDMA_READ),
        (CompareSwap, sys::IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP),
        (FetchAdd, sys::IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD),
        (LocalInvalidate, sys::IBV_QP_EX_WITH_LOCAL_INV),
        (BindWindow, sys::IBV_QP_EX_WITH_BIND_MW),
        (SendWithInvalidate, sys::IBV_QP_EX_WITH_SEND_WITH_INV),
        (Flush, sys::IBV_QP_EX_WITH_FLUSH),
        (AtomicWrite, sys::IBV_QP_EX_WITH_ATOMIC_WRITE),
    ]
    .into_iter()
    // Programs ask for the same operations at both ends of an XRC connection.
    .filter(|&(opcode, _)| !qp_type.sends() || is_offered(opcode, qp_type))
    .fold(0, |flags, (_, flag)| flags | flag)
}

pub fn install(qp: &mut sys::ibv_qp_ex) {
    qp.wr_start = Some(start);
    qp.wr_complete = Some(complete);
    qp.wr_abort = Some(abort);
    qp.wr_send = Some(send);
    qp.wr_send_imm = Some(with_word::<{ SendOpcode::SendWithImmediate as u8 }>);
    qp.wr_send_inv = Some(with_word::<{ SendOpcode::SendWithInvalidate as u8 }>);
    qp.wr_local_inv = Some(with_word::<{ SendOpcode::LocalInvalidate as u8 }>);
    qp.wr_send_tso = Some(send_segmented);
    qp.wr_rdma_write = Some(write);
    qp.wr_rdma_write_imm = Some(write_with_immediate);
    qp.wr_rdma_read = Some(read);
    qp.wr_atomic_cmp_swp = Some(compare_swap);
    qp.wr_atomic_fetch_add = Some(fetch_add);
    qp.wr_atomic_write = Some(atomic_write);
    qp.wr_flush = Some(flush);
    qp.wr_bind_mw = Some(bind_window);
    qp.wr_set_ud_addr = Some(set_destination);
    qp.wr_set_xrc_srqn = Some(set_srq);
    qp.wr_set_sge = Some(set_sge);
    qp.wr_set_sge_list = Some(set_sges);
    qp.wr_set_inline_data = Some(set_inline);
    qp.wr_set_inline_data_list = Some(set_inline_list);
}

unsafe extern "C" fn start(qp: Handle) {
    // SAFETY: The verbs contract.
    if let Some(sender) = &unsafe { Qp::at(qp) }.sender {
        sender.lock().keep();
    }
}

unsafe extern "C" fn complete(qp: Handle) -> c_int {
    status("ibv_wr_complete", || {
        // SAFETY: The verbs contract.
        let qp = unsafe { Qp::at(qp) };
        // SAFETY: By the verbs contract `start` has kept the lock.
        let mut sender = unsafe { qp.sender.as_ref().ok_or(EINVAL)?.resume() };
        sender.complete(qp.takes_sends(), || qp.ring_doorbell())
    })
}

unsafe extern "C" fn abort(qp: Handle) {
    // SAFETY: By the verbs contract `start` has kept the lock.
    unsafe {
        if let Some(sender) = &Qp::at(qp).sender {
            sender.resume().abort();
        }
    }
}

/// # Safety
///
/// This thread is within a batch on `qp`.
#[inline(always)]
unsafe fn in_batch(qp: Handle, action: impl FnOnce(&mut Sender)) {
    // SAFETY: The caller's promise, so `start` has kept the lock.
    unsafe {
        if let Some(sender) = &Qp::at(qp).sender {
            sender.with_kept(action);
        }
    }
}

/// Starts a request, with the id and flags that the program has left in the QP.
///
/// # Safety
///
/// As for [`in_batch`].
#[inline(always)]
unsafe fn begin(
    qp: Handle,
    opcode: SendOpcode,
    immediate_or_key: u32,
    operands: Result<impl Layout>,
) {
    // SAFETY: The caller's promise; the lock covers the two fields.
    unsafe {
        in_batch(
            qp,
            #[inline(always)]
            |sender| {
                sender.begin(opcode, (*qp).wr_id, (*qp).wr_flags);
                sender.edit(|_, draft| {
                    draft.header.immediate_or_key = immediate_or_key;
                    operands?
                        .write_to(draft.header.operands.as_mut_bytes())
                        .map_err(|_| EINVAL)
                });
            },
        );
    }
}

#[inline(always)]
fn remote(key: u32, address: u64, operand: u64, compare: u64) -> Result<Remote> {
    Ok(Remote {
        address,
        key,
        operand,
        compare,
        ..Default::default()
    })
}

unsafe extern "C" fn send(qp: Handle) {
    // SAFETY: The verbs contract.
    unsafe { begin(qp, SendOpcode::Send, 0, Ok(Remote::default())) }
}

/// The builders whose only argument is immediate data or a key.
unsafe extern "C" fn with_word<const OPCODE: u8>(qp: Handle, word: u32) {
    if let Some(opcode) = SendOpcode::from_raw(OPCODE) {
        // SAFETY: The verbs contract.
        unsafe { begin(qp, opcode, word, Ok(Remote::default())) }
    }
}

/// No QP can be created with TSO, so this fails the batch where a null pointer would crash.
unsafe extern "C" fn send_segmented(qp: Handle, _: *mut c_void, _: u16, _: u16) {
    // SAFETY: The verbs contract.
    unsafe { in_batch(qp, |sender| sender.edit(|_, _| Err(EINVAL))) }
}

unsafe extern "C" fn write(qp: Handle, key: u32, address: u64) {
    // SAFETY: The verbs contract.
    unsafe { begin(qp, SendOpcode::Write, 0, remote(key, address, 0, 0)) }
}

unsafe extern "C" fn write_with_immediate(qp: Handle, key: u32, address: u64, immediate: u32) {
    let operands = remote(key, address, 0, 0);
    // SAFETY: The verbs contract.
    unsafe { begin(qp, SendOpcode::WriteWithImmediate, immediate, operands) }
}

unsafe extern "C" fn read(qp: Handle, key: u32, address: u64) {
    // SAFETY: The verbs contract.
    unsafe { begin(qp, SendOpcode::Read, 0, remote(key, address, 0, 0)) }
}

unsafe extern "C" fn compare_swap(qp: Handle, key: u32, address: u64, compare: u64, swap: u64) {
    let operands = remote(key, address, swap, compare);
    // SAFETY: The verbs contract.
    unsafe { begin(qp, SendOpcode::CompareSwap, 0, operands) }
}

unsafe extern "C" fn fetch_add(qp: Handle, key: u32, address: u64, addend: u64) {
    // SAFETY: The verbs contract.
    unsafe { begin(qp, SendOpcode::FetchAdd, 0, remote(key, address, addend, 0)) }
}

unsafe extern "C" fn atomic_write(qp: Handle, key: u32, address: u64, value: *const c_void) {
    // SAFETY: The verbs contract, under which `value` points to eight bytes.
    unsafe {
        let operands = remote(key, address, value.cast::<u64>().read_unaligned(), 0);
        begin(qp, SendOpcode::AtomicWrite, 0, operands);
    }
}

unsafe extern "C" fn flush(qp: Handle, key: u32, address: u64, bytes: usize, kind: u8, level: u8) {
    let flush_bytes = match u32::try_from(bytes) {
        Err(_) if u32::from(level) == sys::IBV_FLUSH_MR => Ok(0),
        bytes => bytes.map_err(|_| EINVAL),
    };
    let operands = flush_bytes.map(|flush_bytes| Remote {
        address,
        key,
        flush_bytes,
        flush_type: kind,
        flush_level: level,
        ..Default::default()
    });
    // SAFETY: The verbs contract.
    unsafe { begin(qp, SendOpcode::Flush, 0, operands) }
}

unsafe extern "C" fn bind_window(
    qp: Handle,
    window: *mut sys::ibv_mw,
    key: u32,
    target: *const sys::ibv_mw_bind_info,
) {
    // SAFETY: The verbs contract.
    unsafe {
        begin(
            qp,
            SendOpcode::BindWindow,
            0,
            memory::bind(window, key, &*target),
        )
    }
}

unsafe extern "C" fn set_destination(qp: Handle, handle: *mut sys::ibv_ah, qpn: u32, qkey: u32) {
    // SAFETY: The verbs contract.
    unsafe {
        let destination = address::datagram(handle, qpn, qkey);
        in_batch(qp, |sender| sender.set_destination(destination));
    }
}

unsafe extern "C" fn set_srq(qp: Handle, srq: u32) {
    // SAFETY: The verbs contract.
    unsafe { in_batch(qp, |sender| sender.set_srq(srq)) }
}

/// # Safety
///
/// As for [`in_batch`].
#[inline(always)]
unsafe fn gather(qp: Handle, sges: Result<&[Sge]>) {
    // SAFETY: The caller's promise.
    unsafe {
        in_batch(qp, |sender| {
            sender.edit(|queue, draft| queue.set_sges(draft, sges?))
        })
    }
}

unsafe extern "C" fn set_sge(qp: Handle, key: u32, address: u64, bytes: u32) {
    let sge = Sge {
        address,
        bytes,
        key,
        reserved: [],
    };
    // SAFETY: The verbs contract.
    unsafe { gather(qp, Ok(&[sge])) }
}

unsafe extern "C" fn set_sges(qp: Handle, count: usize, list: *const sys::ibv_sge) {
    // SAFETY: The verbs contract.
    unsafe { gather(qp, post::sges(list, count)) }
}

unsafe extern "C" fn set_inline(qp: Handle, addr: *mut c_void, length: usize) {
    // SAFETY: The verbs contract.
    unsafe { set_inline_list(qp, 1, &sys::ibv_data_buf { addr, length }) }
}

unsafe extern "C" fn set_inline_list(qp: Handle, count: usize, list: *const sys::ibv_data_buf) {
    // SAFETY: The verbs contract, under which each buffer is the program's own memory.
    unsafe {
        let buffers = array(list, count).iter();
        let pieces = buffers.map(|buffer| array(buffer.addr.cast(), buffer.length));
        in_batch(qp, |sender| {
            sender.edit(|queue, draft| queue.set_inline(draft, pieces))
        });
    }
}
