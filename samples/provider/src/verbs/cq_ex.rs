// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Extended polling. A batch holds the CQ's lock from `ibv_start_poll` to `ibv_end_poll`.

use super::cq::{service_level, Cq, Poller};
use crate::{error::EINVAL, raw::lock::Guard, sys};
use std::{ffi::c_int, mem::ManuallyDrop};

/// The poller of an open batch. Dropping the result leaves the CQ locked.
///
/// # Safety
///
/// `cq` is a live CQ, on which [`start`] has succeeded in this thread and [`end`] has not followed.
/// No earlier result is still in use.
#[inline(always)]
unsafe fn resume<'a>(cq: *mut sys::ibv_cq_ex) -> ManuallyDrop<Guard<'a, Poller>> {
    // SAFETY: `cq` is live, and a successful `start` left it locked for this thread.
    ManuallyDrop::new(unsafe { Cq::from_handle(cq).poller.resume() })
}

/// Makes the next CQE the current one. Its slot goes back to the device at once.
///
/// # Safety
///
/// `cq` is live, and `poller` is its own.
#[inline(always)]
unsafe fn advance(cq: *mut sys::ibv_cq_ex, poller: &mut Poller) -> c_int {
    let Poller { queue, current } = poller;
    match queue.poll(1, |_, cqe| *current = *cqe) {
        Ok(0) => libc::ENOENT,
        Ok(_) => {
            // SAFETY: Only the thread in a batch uses these fields, and `poller` shows that is us.
            unsafe { ((*cq).wr_id, (*cq).status) = (current.id, current.status.into()) };
            0
        }
        Err(error) => error.report("ibv_next_poll"),
    }
}

/// # Safety
///
/// `cq` is a live CQ, and `attr` is null or readable.
unsafe extern "C" fn start(cq: *mut sys::ibv_cq_ex, attr: *mut sys::ibv_poll_cq_attr) -> c_int {
    // SAFETY: `install` puts this function only in CQs of ours; the caller keeps both valid.
    let (state, attr) = unsafe { (Cq::from_handle(cq), attr.as_ref()) };
    if attr.is_some_and(|attr| attr.comp_mask != 0) {
        return EINVAL.report("ibv_start_poll");
    }
    let mut poller = state.poller.lock();
    // SAFETY: `poller` was just taken from `cq`.
    let code = unsafe { advance(cq, &mut poller) };
    if code == 0 {
        poller.leave_locked();
    }
    code
}

/// # Safety
///
/// As for [`resume`].
unsafe extern "C" fn next(cq: *mut sys::ibv_cq_ex) -> c_int {
    // SAFETY: ibv_create_cq_ex(3) allows this call only in a batch, and the poller is `cq`'s.
    unsafe { advance(cq, &mut resume(cq)) }
}

/// # Safety
///
/// As for [`resume`].
unsafe extern "C" fn end(cq: *mut sys::ibv_cq_ex) {
    // SAFETY: ibv_create_cq_ex(3) allows this call once for each `ibv_start_poll` that succeeded.
    drop(ManuallyDrop::into_inner(unsafe { resume(cq) }));
}

/// Makes the `ibv_wc_read_*` entry point for a field of the current CQE.
macro_rules! reader {
    ($($field:tt).+ as $type:ty) => {{
        /// # Safety
        ///
        /// As for [`resume`].
        unsafe extern "C" fn read(cq: *mut sys::ibv_cq_ex) -> $type {
            // SAFETY: There is a current CQE to read only inside the caller's own batch.
            unsafe { resume(cq) }.current.$($field).+.into()
        }
        Some(read)
    }};
}

/// # Safety
///
/// As for [`resume`].
unsafe extern "C" fn read_sl(cq: *mut sys::ibv_cq_ex) -> u8 {
    // SAFETY: There is a current CQE to read only inside the caller's own batch.
    service_level(&unsafe { resume(cq) }.current)
}

pub fn install(cq: &mut sys::ibv_cq_ex) {
    cq.start_poll = Some(start);
    cq.next_poll = Some(next);
    cq.end_poll = Some(end);
    cq.read_opcode = reader!(opcode as sys::ibv_wc_opcode);
    cq.read_vendor_err = reader!(vendor_error as u32);
    cq.read_byte_len = reader!(bytes as u32);
    cq.read_imm_data = reader!(immediate_or_key as u32);
    cq.read_qp_num = reader!(qpn as u32);
    cq.read_src_qp = reader!(source_qpn as u32);
    cq.read_wc_flags = reader!(flags.0 as u32);
    cq.read_slid = reader!(source_lid as u32);
    cq.read_sl = Some(read_sl);
    cq.read_dlid_path_bits = reader!(path_bits as u8);
    cq.read_completion_ts = reader!(timestamp as u64);
}
