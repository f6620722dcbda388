// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Extended polling. A batch holds the CQ's lock from `ibv_start_poll` to `ibv_end_poll`.

use super::cq::{Cq, Poller};
use crate::{error::EINVAL, sys};
use std::ffi::c_int;

/// Moves on to the next completion, which leaves the ring at once.
///
/// # Safety
///
/// `poller` is that of `cq`.
#[inline(always)]
unsafe fn step(cq: *mut sys::ibv_cq_ex, poller: &mut Poller) -> c_int {
    let Poller { queue, current, .. } = poller;
    match queue.take(1, |_, entry| *current = *entry) {
        Ok(0) => libc::ENOENT,
        Ok(_) => {
            // SAFETY: The CQ is alive, and its lock covers these fields.
            unsafe { ((*cq).wr_id, (*cq).status) = (current.id, current.status.into()) };
            0
        }
        Err(error) => error.refuse("ibv_next_poll"),
    }
}

unsafe extern "C" fn start(
    cq: *mut sys::ibv_cq_ex,
    attributes: *mut sys::ibv_poll_cq_attr,
) -> c_int {
    // SAFETY: The verbs contract.
    unsafe {
        if attributes
            .as_ref()
            .is_some_and(|given| given.comp_mask != 0)
        {
            return EINVAL.refuse("ibv_start_poll");
        }
        let mut poller = Cq::at(cq).poller.lock();
        let outcome = step(cq, &mut poller);
        if outcome == 0 {
            poller.keep();
        }
        outcome
    }
}

unsafe extern "C" fn next(cq: *mut sys::ibv_cq_ex) -> c_int {
    // SAFETY: By the verbs contract `start` has kept the lock.
    unsafe { Cq::at(cq).poller.with_kept(|poller| step(cq, poller)) }
}

unsafe extern "C" fn end(cq: *mut sys::ibv_cq_ex) {
    // SAFETY: By the verbs contract `start` has kept the lock.
    drop(unsafe { Cq::at(cq).poller.resume() });
}

/// A function that returns a field of the current completion.
macro_rules! reader {
    ($($field:tt).+ as $type:ty) => {{
        unsafe extern "C" fn read(cq: *mut sys::ibv_cq_ex) -> $type {
            // SAFETY: By the verbs contract `start` has kept the lock.
            unsafe { Cq::at(cq).poller.with_kept(|poller| poller.current.$($field).+.into()) }
        }
        Some(read)
    }};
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
    cq.read_sl = reader!(service_level as u8);
    cq.read_dlid_path_bits = reader!(path_bits as u8);
    cq.read_completion_ts = reader!(timestamp as u64);
}
