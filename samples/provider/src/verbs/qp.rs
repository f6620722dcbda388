// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Queue pairs: modifying, querying and destroying them.

use super::{address, context, cq, domain::Home, plain, Message};
use crate::{
    error::{check, complain, status, Errno, Result, EINVAL},
    explain,
    queue::{batch::Sender, work::WorkQueue},
    raw::{buffer::Buffer, lock::Lock, object::Object},
    sys,
};
use ferro_abi::{
    qp::{QpMask, QpState, Tables},
    range::OutOfRange,
    user::Refusal,
};
use std::{ffi::c_int, ptr};

pub type Qp = Object<sys::verbs_qp, State>;

/// No lock of a QP is held while one of a CQ is taken: a program may post during an extended poll.
pub struct State {
    pub sender: Option<Lock<Sender>>,
    pub receiver: Option<Lock<WorkQueue>>,
    /// The distinct CQs that take its completions; the rest are null.
    pub cqs: [*mut sys::ibv_cq; 2],
    pub _memory: Option<(Buffer, Home)>,
}

impl State {
    pub const XRC_TARGET: Self = Self {
        sender: None,
        receiver: None,
        cqs: [ptr::null_mut(); 2],
        _memory: None,
    };

    /// # Safety
    ///
    /// The CQs are alive.
    unsafe fn purge_completions(&self, number: u32) {
        // SAFETY: The caller's promise.
        let purge = |cq| unsafe { cq::purge(cq, |entry| entry.qpn == number) };
        let successes: u32 = self.cqs.map(purge).iter().sum();
        if successes > 0 && explain::is_wanted() {
            complain(format_args!(
                "QP {number:#x} was destroyed or reset with successful completions unpolled, \
                 and {successes} went with it"
            ));
        }
    }
}

impl Qp {
    #[inline(always)]
    fn public(&self) -> *mut sys::ibv_qp {
        self.header().cast()
    }

    /// The state that the program last set or queried. The device may since have moved to SQE or
    /// ERR, which take work as RTS does.
    #[inline(always)]
    fn known_state(&self) -> sys::ibv_qp_state {
        // SAFETY: The header is alive. libibverbs stores this aligned word whole.
        unsafe { (&raw const (*self.public()).state).read_volatile() }
    }

    #[inline(always)]
    pub fn takes_sends(&self) -> Result {
        require!(
            self.known_state() >= sys::IBV_QPS_RTS,
            EINVAL,
            "QP {:#x} is in {}, and takes sends only from RTS on",
            self.number(),
            explain::state(self.known_state())
        );
        Ok(())
    }

    #[inline(always)]
    pub fn takes_receives(&self) -> Result {
        require!(
            self.known_state() != sys::IBV_QPS_RESET,
            EINVAL,
            "QP {:#x} is in RESET, and takes receives only from INIT on",
            self.number()
        );
        Ok(())
    }

    #[inline(always)]
    fn number(&self) -> u32 {
        // SAFETY: The header is alive, and the number does not change.
        unsafe { (*self.public()).qp_num }
    }

    #[inline(always)]
    pub fn ring_doorbell(&self) {
        // SAFETY: A QP's context is one of ours and, by the verbs contract, outlives it.
        unsafe { context::doorbell((*self.public()).context) }.ring(self.number());
    }

    fn start_over(&self) {
        if let Some(sender) = &self.sender {
            sender.lock().queue.work.reset();
        }
        if let Some(receiver) = &self.receiver {
            receiver.lock().reset();
        }
        // SAFETY: The kernel refuses to destroy the CQs of a live QP.
        unsafe { self.purge_completions(self.number()) };
    }
}

pub unsafe extern "C" fn modify(
    handle: *mut sys::ibv_qp,
    attributes: *mut sys::ibv_qp_attr,
    mask: c_int,
) -> c_int {
    // SAFETY: The verbs contract.
    let qp = unsafe { Qp::at(handle) };
    let explaining = explain::is_wanted();
    let (mut request, mut reply) = (plain(), Message::new(Refusal::default()));
    let reply_bytes = match explaining {
        true => reply.bytes(),
        false => size_of_val(&reply.standard),
    };
    // Only the extended command has room for a reason, and lets a rate limit through to be refused.
    // The plain one has no reply, so it cannot fail after the QP has changed.
    let outcome = check(if explaining || mask as u32 >= sys::IBV_QP_RATE_LIMIT {
        // SAFETY: The verbs contract; the messages have at least the sizes given.
        unsafe {
            sys::ibv_cmd_modify_qp_ex(
                handle,
                attributes,
                mask,
                request.start(),
                request.bytes(),
                reply.start(),
                reply_bytes,
            )
        }
    } else {
        let mut request = plain();
        // SAFETY: The verbs contract; the request has the size given.
        unsafe {
            sys::ibv_cmd_modify_qp(handle, attributes, mask, request.start(), request.bytes())
        }
    });

    let mask = QpMask(mask as u32);
    let new_state = mask.contains(QpMask::STATE).then(|| {
        // SAFETY: The verbs contract.
        unsafe { (*attributes).qp_state }
    });
    match outcome {
        Ok(()) if new_state == Some(sys::IBV_QPS_RESET) => qp.start_over(),
        Err(error) if explaining => {
            let field = || {
                // SAFETY: By the verbs contract the QP and its context are alive, and the program
                // has set the attributes that the mask names.
                unsafe { out_of_range(attributes, mask, context::tables((*handle).context)?) }
            };
            let line = explain::refused_modify(qp.number(), mask, error, &reply.private, field);
            complain(format_args!("{line}"));
        }
        _ => {}
    }
    outcome.map_or_else(Errno::raise, |()| 0)
}

/// The first value that is out of range, of the kinds that ib_core checks before the driver can.
///
/// # Safety
///
/// The fields of `given` that `mask` names are initialized. No other is read.
unsafe fn out_of_range(
    given: *const sys::ibv_qp_attr,
    mask: QpMask,
    tables: Tables,
) -> Option<OutOfRange> {
    let check = OutOfRange::check;
    let (states, ports) = (|| 0..QpState::ALL.len() as u32, || tables.port_numbers());
    let path = |given, prefix| Some(address::path(given).out_of_range(tables)?.within(prefix));
    // SAFETY: Each arm reads only fields of its own attribute, and runs only if the mask has that.
    let check_attribute = |attribute| unsafe {
        match mask & attribute {
            QpMask::STATE => check("qp_state", (*given).qp_state, states()),
            QpMask::CUR_STATE => check("cur_qp_state", (*given).cur_qp_state, states()),
            QpMask::PORT => check("port_num", (*given).port_num.into(), ports()),
            QpMask::AV => path(&(*given).ah_attr, "ah_attr."),
            QpMask::ALT_PATH => check("alt_port_num", (*given).alt_port_num.into(), ports())
                .or(path(&(*given).alt_ah_attr, "alt_ah_attr.")),
            _ => None,
        }
    };
    (0..u32::BITS)
        .map(|place| QpMask(1 << place))
        .find_map(check_attribute)
}

pub unsafe extern "C" fn query(
    qp: *mut sys::ibv_qp,
    attributes: *mut sys::ibv_qp_attr,
    mask: c_int,
    creation: *mut sys::ibv_qp_init_attr,
) -> c_int {
    // The mask is only the least that the program wants, and libibverbs refuses a wide one, such
    // as all ones, outright.
    let wanted = QpMask(mask as u32) & QpMask::KNOWN.without(QpMask::RATE_LIMIT);
    let mut request = plain();
    // SAFETY: The verbs contract; the request has the size given.
    status("ibv_query_qp", || unsafe {
        check(sys::ibv_cmd_query_qp(
            qp,
            attributes,
            wanted.0 as c_int,
            creation,
            request.start(),
            request.bytes(),
        ))?;
        if QpMask(mask as u32).contains(QpMask::RATE_LIMIT) {
            (*attributes).rate_limit = 0;
        }
        Ok(())
    })
}

/// The device writes a message in address order, except into a region with relaxed ordering, which
/// the man page leaves out of the answer.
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

pub unsafe extern "C" fn attach(qp: *mut sys::ibv_qp, gid: *const sys::ibv_gid, lid: u16) -> c_int {
    status("ibv_attach_mcast", || {
        // SAFETY: The verbs contract.
        check(unsafe { sys::ibv_cmd_attach_mcast(qp, gid, lid) })
    })
}

pub unsafe extern "C" fn detach(qp: *mut sys::ibv_qp, gid: *const sys::ibv_gid, lid: u16) -> c_int {
    status("ibv_detach_mcast", || {
        // SAFETY: The verbs contract.
        check(unsafe { sys::ibv_cmd_detach_mcast(qp, gid, lid) })
    })
}

pub unsafe extern "C" fn destroy(handle: *mut sys::ibv_qp) -> c_int {
    // SAFETY: The verbs contract, under which the CQs outlive this call.
    status("ibv_destroy_qp", || unsafe {
        let number = Qp::at(handle).number();
        Qp::destroy(handle, sys::ibv_cmd_destroy_qp)?.purge_completions(number);
        Ok(())
    })
}
