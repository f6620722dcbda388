// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Queue pairs: modifying, querying and destroying them.

use super::{ah, context, cq, plain, Message};
use crate::{
    error::{check, errno_verb, print_diagnostic, Errno, Result, EINVAL},
    explain,
    queue::{batch::BatchQueue, work::WorkQueue},
    raw::{buffer::Buffer, lock::Lock, object::Object},
    sys,
};
use ferro_abi::{
    qp::{QpMask, QpState},
    range::OutOfRange,
    user::Refusal,
};
use std::{
    ffi::c_int,
    ptr,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

pub type Qp = Object<sys::verbs_qp, State>;

/// Lock order: CQ, then QP, because a program may post during an extended poll.
pub struct State {
    pub sq: Option<Lock<BatchQueue>>,
    pub rq: Option<Lock<WorkQueue>>,
    /// Its send CQ and, if different, its receive CQ. Null where there is none.
    pub cqs: [*mut sys::ibv_cq; 2],
    /// The memory of both rings.
    pub _buffer: Option<Buffer>,
}

impl State {
    pub const XRC_TARGET: Self = Self {
        sq: None,
        rq: None,
        cqs: [ptr::null_mut(); 2],
        _buffer: None,
    };

    /// # Safety
    ///
    /// The CQs in `cqs` are live.
    unsafe fn purge_completions(&self, number: u32) {
        // SAFETY: Each of `cqs` is null, or live by this function's contract.
        let purge = |cq| unsafe { cq::purge(cq, |entry| entry.qpn == number) };
        let successes: u32 = self.cqs.map(purge).iter().sum();
        if successes > 0 && explain::is_enabled() {
            print_diagnostic(format_args!(
                "QP {number:#x} was destroyed or reset with successful completions unpolled, \
                 and {successes} went with it"
            ));
        }
    }
}

impl Qp {
    #[inline(always)]
    fn ibv_qp(&self) -> *mut sys::ibv_qp {
        self.header().cast()
    }

    /// The state that the program last set or queried. The device may since have moved to SQE or
    /// ERR, which accept WRs as RTS does.
    #[inline(always)]
    fn cached_state(&self) -> sys::ibv_qp_state {
        // SAFETY: The header lives as long as `self`, and its state is an aligned 32-bit word.
        // libibverbs may store to it from another thread, with a plain C assignment. That compiles
        // to one aligned store, as a relaxed atomic one does.
        unsafe { AtomicU32::from_ptr(&raw mut (*self.ibv_qp()).state) }.load(Relaxed)
    }

    #[inline(always)]
    pub fn check_can_send(&self) -> Result {
        require!(
            self.cached_state() >= sys::IBV_QPS_RTS,
            EINVAL,
            "QP {:#x} is in {}, and takes sends only from RTS on",
            self.number(),
            explain::state(self.cached_state())
        );
        Ok(())
    }

    #[inline(always)]
    pub fn check_can_receive(&self) -> Result {
        require!(
            self.cached_state() != sys::IBV_QPS_RESET,
            EINVAL,
            "QP {:#x} is in RESET, and takes receives only from INIT on",
            self.number()
        );
        Ok(())
    }

    #[inline(always)]
    fn number(&self) -> u32 {
        // SAFETY: The header lives as long as `self`, and `qp_num` is written only at creation.
        unsafe { (*self.ibv_qp()).qp_num }
    }

    #[inline(always)]
    pub fn ring_doorbell(&self) {
        // SAFETY: Creation set `context` to one of ours, which stays open while the QP is in use.
        unsafe { context::doorbell((*self.ibv_qp()).context) }.ring(self.number());
    }

    fn reset_queues(&self) {
        if let Some(sq) = &self.sq {
            sq.lock().queue.work.reset();
        }
        if let Some(rq) = &self.rq {
            rq.lock().reset();
        }
        // SAFETY: The kernel refuses to destroy the CQs of a live QP.
        unsafe { self.purge_completions(self.number()) };
    }
}

/// # Safety
///
/// `handle` is a live QP, and the fields of `attr` that `mask` names are set. For RESET, this
/// thread has no batch open on the QP and no extended poll on its CQs.
pub unsafe extern "C" fn modify(
    handle: *mut sys::ibv_qp,
    attr: *mut sys::ibv_qp_attr,
    mask: c_int,
) -> c_int {
    // SAFETY: `ibv_modify_qp` found this function through `handle`, so it is a live `Qp`.
    let qp = unsafe { Qp::from_handle(handle) };
    let explaining = explain::is_enabled();
    let (mut request, mut reply) = (plain(), Message::new(Refusal::default()));
    let reply_bytes = match explaining {
        true => reply.size(),
        false => size_of_val(&reply.standard),
    };
    // Only the extended command has room for the driver's reason, and passes `RATE_LIMIT` on for
    // the driver to refuse. The plain one has no reply, so it cannot fail after the QP has changed.
    let result = if explaining || mask as u32 >= sys::IBV_QP_RATE_LIMIT {
        let (size, reply) = (request.size(), reply.as_mut_ptr());
        // SAFETY: The QP is live and the command reads the fields of `attr` that `mask` names.
        // `size` is that of the request, and `reply_bytes` is at most that of the reply.
        check(unsafe {
            sys::ibv_cmd_modify_qp_ex(
                handle,
                attr,
                mask,
                request.as_mut_ptr(),
                size,
                reply,
                reply_bytes,
            )
        })
    } else {
        // SAFETY: The QP is live and the command reads the fields of `attr` that `mask` names.
        unsafe { command!(ibv_cmd_modify_qp(handle, attr, mask), plain()) }
    };

    let mask = QpMask(mask as u32);
    let new_state = mask.contains(QpMask::STATE).then(|| {
        // SAFETY: The mask has `STATE`, so the program has set this field.
        unsafe { (*attr).qp_state }
    });
    match result {
        Ok(()) if new_state == Some(sys::IBV_QPS_RESET) => qp.reset_queues(),
        Err(error) if explaining => {
            let field = || {
                // SAFETY: The QP is live and so is its context. The program has set the fields that
                // `mask` names.
                unsafe { core_refusal((*handle).context, attr, mask, error) }
            };
            let line = explain::modify_qp_failed(qp.number(), mask, error, &reply.private, field);
            print_diagnostic(format_args!("{line}"));
        }
        _ => {}
    }
    result.map_or_else(Errno::set_errno, |()| 0)
}

/// What is wrong with the first bad attribute, among those that ib_core checks before the driver.
///
/// # Safety
///
/// `context` is live. The fields of `attr` that `mask` names are initialized. No other is read.
unsafe fn core_refusal(
    context: *mut sys::ibv_context,
    attr: *const sys::ibv_qp_attr,
    mask: QpMask,
    error: Errno,
) -> Option<String> {
    // SAFETY: The caller guarantees that the context is live.
    let tables_of = |port| unsafe { context::port_tables(context, port) };
    let sizes = tables_of(1)?.sizes;
    let check =
        |field, value: u32, allowed| Some(OutOfRange::check(field, value, allowed)?.to_string());
    let (states, ports) = (|| 0..QpState::ALL.len() as u32, || sizes.port_numbers());
    let path = |attr: &sys::ibv_ah_attr, prefix| {
        tables_of(attr.port_num)?.diagnose(&ah::path(attr), prefix, error)
    };
    // SAFETY: Each arm reads only fields of its own attribute, and runs only if the mask has that.
    let check_attribute = |attribute| unsafe {
        match mask & attribute {
            QpMask::STATE => check("qp_state", (*attr).qp_state, states()),
            QpMask::CUR_STATE => check("cur_qp_state", (*attr).cur_qp_state, states()),
            QpMask::PORT => check("port_num", (*attr).port_num.into(), ports()),
            QpMask::AV => path(&(*attr).ah_attr, "ah_attr."),
            QpMask::ALT_PATH if sizes.is_roce => {
                Some("Linux has no alternate paths on RoCE".into())
            }
            QpMask::ALT_PATH => check("alt_port_num", (*attr).alt_port_num.into(), ports())
                .or(path(&(*attr).alt_ah_attr, "alt_ah_attr.")),
            _ => None,
        }
    };
    (0..u32::BITS)
        .map(|place| QpMask(1 << place))
        .find_map(check_attribute)
}

/// # Safety
///
/// `qp` is live, and `attr` and `init_attr` are writable.
pub unsafe extern "C" fn query(
    qp: *mut sys::ibv_qp,
    attr: *mut sys::ibv_qp_attr,
    mask: c_int,
    init_attr: *mut sys::ibv_qp_init_attr,
) -> c_int {
    // The mask is only a hint of the minimum to return, but libibverbs rejects unknown bits, as in
    // a mask of all ones.
    let wanted = QpMask(mask as u32) & QpMask::KNOWN.without(QpMask::RATE_LIMIT);
    let wanted = wanted.0 as c_int;
    // SAFETY: The QP is live, and both `attr` and `init_attr` are the caller's writable outputs.
    errno_verb("ibv_query_qp", || unsafe {
        command!(ibv_cmd_query_qp(qp, attr, wanted, init_attr), plain())?;
        if QpMask(mask as u32).contains(QpMask::RATE_LIMIT) {
            (*attr).rate_limit = 0;
        }
        Ok(())
    })
}

/// The device writes a message in address order, except into an MR with relaxed ordering, which
/// ibv_query_qp_data_in_order(3) excludes from the answer.
pub extern "C" fn data_in_order(_: *mut sys::ibv_qp, opcode: sys::ibv_wr_opcode, _: u32) -> c_int {
    match opcode {
        sys::IBV_WR_RDMA_WRITE
        | sys::IBV_WR_RDMA_WRITE_WITH_IMM
        | sys::IBV_WR_RDMA_READ
        | sys::IBV_WR_SEND
        | sys::IBV_WR_SEND_WITH_IMM
        | sys::IBV_WR_SEND_WITH_INV => sys::IBV_QUERY_QP_DATA_IN_ORDER_WHOLE_MSG as c_int,
        _ => 0,
    }
}

/// # Safety
///
/// `qp` is live, and `gid` is readable.
pub unsafe extern "C" fn attach(qp: *mut sys::ibv_qp, gid: *const sys::ibv_gid, lid: u16) -> c_int {
    errno_verb("ibv_attach_mcast", || {
        // SAFETY: The QP is live, and the command only copies the sixteen bytes at `gid`.
        check(unsafe { sys::ibv_cmd_attach_mcast(qp, gid, lid) })
    })
}

/// # Safety
///
/// As for [`attach`].
pub unsafe extern "C" fn detach(qp: *mut sys::ibv_qp, gid: *const sys::ibv_gid, lid: u16) -> c_int {
    errno_verb("ibv_detach_mcast", || {
        // SAFETY: The QP is live, and `gid` is a readable GID that the command does not keep.
        check(unsafe { sys::ibv_cmd_detach_mcast(qp, gid, lid) })
    })
}

/// # Safety
///
/// The QP and its CQs are live, this thread has no extended poll open on them, and the QP is not
/// used again if this succeeds.
pub unsafe extern "C" fn destroy(handle: *mut sys::ibv_qp) -> c_int {
    // SAFETY: The program gives up this live `Qp`. It may not destroy the QP's CQs until this call
    // has returned.
    errno_verb("ibv_destroy_qp", || unsafe {
        let number = Qp::from_handle(handle).number();
        Qp::destroy(handle, sys::ibv_cmd_destroy_qp)?.purge_completions(number);
        Ok(())
    })
}
