// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The `ibv_wr_*` functions. A batch holds the SQ lock from `ibv_wr_start` to `ibv_wr_complete`
//! or `ibv_wr_abort`.

use super::{ah, array, memory, post, qp::Qp};
use crate::{
    error::{errno_verb, Result, EINVAL},
    queue::{batch::BatchQueue, send::is_supported},
    raw::lock::Guard,
    sys::{self, ibv_ah, ibv_data_buf, ibv_mw, ibv_mw_bind_info, ibv_qp_ex, ibv_sge},
};
use ferro_abi::{
    qp::QpType,
    work::{Remote, SendOpcode, Sge},
    Layout,
};
use std::{
    ffi::{c_int, c_void},
    mem::ManuallyDrop,
};
use zerocopy::IntoBytes;
use SendOpcode::*;

/// The `send_ops_flags` that a QP of this type can be created with.
pub fn supported_send_ops(qp_type: QpType) -> u32 {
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
    .filter(|&(opcode, _)| !qp_type.sends() || is_supported(opcode, qp_type))
    .fold(0, |flags, (_, flag)| flags | flag)
}

/// The open batch of a QP. Dropping it leaves the SQ locked.
///
/// Invariant: `qp` is the live QP that `sq` belongs to.
struct Batch<'a> {
    qp: *mut ibv_qp_ex,
    sq: ManuallyDrop<Guard<'a, BatchQueue>>,
}

impl Batch<'_> {
    /// # Safety
    ///
    /// `qp` is a live QP on which this thread has called [`start`] and has not ended the batch.
    /// There is no other `Batch` for it.
    #[inline(always)]
    unsafe fn resume(qp: *mut ibv_qp_ex) -> Option<Self> {
        // SAFETY: `qp` is live, and `start` left its SQ locked for this thread.
        let sq = ManuallyDrop::new(unsafe { Qp::from_handle(qp).sq.as_ref()?.resume() });
        Some(Self { qp, sq })
    }

    /// Starts a WQE, with the `wr_id` and `wr_flags` that the program has stored in the QP.
    #[inline(always)]
    fn begin(mut self, opcode: SendOpcode, immediate_or_key: u32, operands: Result<impl Layout>) {
        // SAFETY: The QP is live by the invariant. Only the thread in the batch sets these fields.
        let (wr_id, flags) = unsafe { ((*self.qp).wr_id, (*self.qp).wr_flags) };
        self.sq.begin(opcode, wr_id, flags);
        self.sq.edit(|_, wqe| {
            wqe.header.immediate_or_key = immediate_or_key;
            let place = wqe.header.operands.as_mut_bytes();
            operands?.write_to(place).map_err(|_| EINVAL)
        });
    }

    #[inline(always)]
    fn begin_without_operands(self, opcode: SendOpcode, immediate_or_key: u32) {
        self.begin(opcode, immediate_or_key, Ok(Remote::default()));
    }

    #[inline(always)]
    fn set_sges(mut self, sges: Result<&[Sge]>) {
        self.sq.edit(|sq, wqe| sq.set_sges(wqe, sges?));
    }

    #[inline(always)]
    fn set_inline<'a>(mut self, buffers: impl Iterator<Item = &'a [u8]>) {
        self.sq.edit(|sq, wqe| sq.set_inline(wqe, buffers));
    }
}

#[inline(always)]
fn remote(rkey: u32, address: u64, operand: u64, compare: u64) -> Result<Remote> {
    Ok(Remote {
        address,
        key: rkey,
        operand,
        compare,
        ..Default::default()
    })
}

/// Makes the C entry point of a WR builder or setter, from a closure over the open [`Batch`].
macro_rules! entry {
    (|$batch:pat_param $(, $argument:ident: $type:ty)*| $body:expr) => {{
        /// # Safety
        ///
        /// As for [`Batch::resume`]. The other arguments are as ibv_wr_post(3) requires.
        unsafe extern "C" fn call(qp: *mut ibv_qp_ex $(, $argument: $type)*) {
            // SAFETY: ibv_wr_post(3) allows this call only inside the caller's own batch, and each
            // earlier call has dropped its `Batch`.
            if let Some($batch) = unsafe { Batch::resume(qp) } {
                $body
            }
        }
        Some(call)
    }};
}

pub fn install(qp: &mut ibv_qp_ex) {
    qp.wr_start = Some(start);
    qp.wr_complete = Some(complete);
    qp.wr_abort = entry!(|batch| ManuallyDrop::into_inner(batch.sq).abort());
    install_builders(qp);
    install_setters(qp);
}

fn install_builders(qp: &mut ibv_qp_ex) {
    qp.wr_send = entry!(|b| b.begin_without_operands(Send, 0));
    qp.wr_send_imm = entry!(|b, imm: u32| b.begin_without_operands(SendWithImmediate, imm));
    qp.wr_send_inv = entry!(|b, rkey: u32| b.begin_without_operands(SendWithInvalidate, rkey));
    qp.wr_local_inv = entry!(|b, rkey: u32| b.begin_without_operands(LocalInvalidate, rkey));
    // No QP can be created with TSO. This fails the batch, where a null pointer would crash.
    qp.wr_send_tso = entry!(|mut b, _header: *mut c_void, _size: u16, _mss: u16| {
        b.sq.edit(|_, _| Err(EINVAL))
    });
    qp.wr_rdma_read = entry!(|b, rkey: u32, va: u64| b.begin(Read, 0, remote(rkey, va, 0, 0)));
    qp.wr_rdma_write = entry!(|b, rkey: u32, va: u64| b.begin(Write, 0, remote(rkey, va, 0, 0)));
    qp.wr_rdma_write_imm = entry!(|b, rkey: u32, va: u64, imm: u32| {
        b.begin(WriteWithImmediate, imm, remote(rkey, va, 0, 0))
    });
    qp.wr_atomic_cmp_swp = entry!(|b, rkey: u32, va: u64, compare: u64, swap: u64| {
        b.begin(CompareSwap, 0, remote(rkey, va, swap, compare))
    });
    qp.wr_atomic_fetch_add = entry!(|b, rkey: u32, va: u64, add: u64| {
        b.begin(FetchAdd, 0, remote(rkey, va, add, 0))
    });
    qp.wr_atomic_write = entry!(|b, rkey: u32, va: u64, value: *const c_void| {
        // SAFETY: The program passes the eight bytes to write, at any alignment.
        let value = unsafe { value.cast::<u64>().read_unaligned() };
        b.begin(AtomicWrite, 0, remote(rkey, va, value, 0))
    });
    qp.wr_flush = entry!(|b, rkey: u32, va: u64, len: usize, kind: u8, level: u8| {
        b.begin(Flush, 0, flush_operands(rkey, va, len, kind, level))
    });
    qp.wr_bind_mw = entry!(
        |b, mw: *mut ibv_mw, rkey: u32, to: *const ibv_mw_bind_info| {
            // SAFETY: The program passes a live MW, and bind information whose MR is live or null.
            let operands = unsafe { memory::bind_operands(mw, rkey, &*to) };
            b.begin(BindWindow, 0, operands)
        }
    );
}

fn install_setters(qp: &mut ibv_qp_ex) {
    qp.wr_set_ud_addr = entry!(|mut b, ah: *mut ibv_ah, qpn: u32, qkey: u32| {
        // SAFETY: The program may not destroy the AH before this WR completes.
        b.sq.set_destination(unsafe { ah::ud_operands(ah, qpn, qkey) })
    });
    qp.wr_set_xrc_srqn = entry!(|mut b, srqn: u32| b.sq.set_srq(srqn));
    qp.wr_set_sge = entry!(|b, key: u32, address: u64, bytes: u32| {
        b.set_sges(Ok(&[Sge {
            address,
            bytes,
            key,
            reserved: [],
        }]))
    });
    qp.wr_set_sge_list = entry!(|b, count: usize, list: *const ibv_sge| {
        // SAFETY: The program passes `count` SGEs, which are copied before this call returns.
        b.set_sges(unsafe { post::sges(list, count) })
    });
    qp.wr_set_inline_data = entry!(|b, data: *mut c_void, len: usize| {
        // SAFETY: The program passes `len` readable bytes, which are copied during this call.
        b.set_inline([unsafe { array(data.cast(), len) }].into_iter())
    });
    qp.wr_set_inline_data_list = entry!(|b, count: usize, list: *const ibv_data_buf| {
        // SAFETY: The program passes `count` descriptors, valid during this call.
        let list = unsafe { array(list, count) };
        // SAFETY: Each describes readable bytes of the program, which are copied during this call.
        let bytes = |buffer: &ibv_data_buf| unsafe { array(buffer.addr.cast(), buffer.length) };
        b.set_inline(list.iter().map(bytes))
    });
}

#[inline(always)]
fn flush_operands(key: u32, address: u64, len: usize, kind: u8, level: u8) -> Result<Remote> {
    let flush_bytes = match u32::try_from(len) {
        Err(_) if u32::from(level) == sys::IBV_FLUSH_MR => 0,
        len => len.map_err(|_| EINVAL)?,
    };
    Ok(Remote {
        address,
        key,
        flush_bytes,
        flush_type: kind,
        flush_level: level,
        ..Default::default()
    })
}

/// # Safety
///
/// `qp` is a live QP.
unsafe extern "C" fn start(qp: *mut ibv_qp_ex) {
    // SAFETY: `install` puts this function only in QPs of ours, and the caller keeps `qp` alive.
    if let Some(sq) = &unsafe { Qp::from_handle(qp) }.sq {
        sq.lock().leave_locked();
    }
}

/// # Safety
///
/// As for [`Batch::resume`].
unsafe extern "C" fn complete(qp: *mut ibv_qp_ex) -> c_int {
    errno_verb("ibv_wr_complete", || {
        // SAFETY: The QP is live, and ibv_wr_post(3) pairs this call with an `ibv_wr_start`.
        let (qp, batch) = unsafe { (Qp::from_handle(qp), Batch::resume(qp).ok_or(EINVAL)?) };
        ManuallyDrop::into_inner(batch.sq).complete(qp.check_can_send(), || qp.ring_doorbell())
    })
}
