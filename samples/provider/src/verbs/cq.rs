// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Completion queues.

use super::{cq_ex, domain::Pd, is_within, plain, Message};
use crate::{
    error::{check, errno_verb, pointer_verb, Result, EINVAL, EIO, EOPNOTSUPP},
    queue::completion::{self, CompletionQueue},
    raw::{
        buffer::{Allocator, Resource},
        lock::{Lock, Threading},
        object::Object,
        ring::{ControlWords, SharedRing},
    },
    sys,
};
use ferro_abi::{completion::Completion, limits::MAX_COMPLETIONS, ring::Ring};
use std::ffi::c_int;

pub type Cq = Object<sys::verbs_cq, State>;

pub struct State {
    pub poller: Lock<Poller>,
    /// The control words of `poller`'s ring. They have their own lock, so that a program can arm
    /// the CQ during an extended poll. Lock order: `poller`, then this.
    arm_words: Lock<ControlWords>,
    allocator: Allocator,
}

pub struct Poller {
    pub queue: CompletionQueue,
    /// The CQE that the `ibv_wc_read_*` functions read.
    pub current: Completion,
}

fn geometry(entries: u32) -> Result<Ring> {
    Ring::for_completions(entries)
        .filter(|_| entries > 0)
        .ok_or_else(|| {
            EINVAL.because(format_args!(
                "cqe is {}, but must be from 1 to {MAX_COMPLETIONS}",
                entries as i32
            ))
        })
}

/// # Safety
///
/// `context` is live, and `channel` is null or live.
pub unsafe extern "C" fn create(
    context: *mut sys::ibv_context,
    entries: c_int,
    channel: *mut sys::ibv_comp_channel,
    vector: c_int,
) -> *mut sys::ibv_cq {
    // A negative size becomes a huge one, which is rejected.
    let mut attr = sys::ibv_cq_init_attr_ex {
        cqe: entries as u32,
        channel,
        comp_vector: vector as u32,
        ..Default::default()
    };
    // SAFETY: The context and the channel are the caller's, and `attr` names no parent domain.
    unsafe { create_extended(context, &mut attr) }.cast()
}

/// Validates the options of a new CQ, and returns its allocator and whether it needs locks.
///
/// # Safety
///
/// If `comp_mask` names `parent_domain`, that is null or a live PD.
unsafe fn options(attr: &sys::ibv_cq_init_attr_ex) -> Result<(Allocator, Threading)> {
    const FIELDS: u32 = sys::IBV_WC_STANDARD_FLAGS | sys::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
    const FLAGS: u32 = sys::IBV_CREATE_CQ_ATTR_SINGLE_THREADED;
    let flags = match attr.comp_mask & sys::IBV_CQ_INIT_ATTR_MASK_FLAGS {
        0 => 0,
        _ => attr.flags,
    };
    require!(
        is_within(attr.wc_flags, FIELDS) && is_within(flags, FLAGS),
        EOPNOTSUPP,
        "the device lacks bits {:#x} of wc_flags and {:#x} of flags",
        attr.wc_flags & !u64::from(FIELDS),
        flags & !FLAGS
    );

    let (mut allocator, mut threading) = (Allocator::default(), Threading::MULTI);
    if attr.comp_mask & sys::IBV_CQ_INIT_ATTR_MASK_PD != 0 {
        // SAFETY: `comp_mask` names the field, so it is null or a live `Pd`.
        let pd = unsafe { Pd::from_nullable(attr.parent_domain) }?;
        require!(pd.is_parent(), EINVAL, "parent_domain is a plain PD");
        (allocator, threading) = (pd.allocator(), pd.threading());
    }
    if flags & sys::IBV_CREATE_CQ_ATTR_SINGLE_THREADED != 0 {
        // SAFETY: By ibv_create_cq_ex(3), this flag promises that one thread at a time uses the CQ.
        threading = unsafe { Threading::single() };
    }
    Ok((allocator, threading))
}

/// # Safety
///
/// `context` is live, `attr` is readable, and the handles that it names are null or live.
pub unsafe extern "C" fn create_extended(
    context: *mut sys::ibv_context,
    attr: *mut sys::ibv_cq_init_attr_ex,
) -> *mut sys::ibv_cq_ex {
    pointer_verb("ibv_create_cq", || {
        // SAFETY: The caller's `attr` is readable, and its parent domain, if named, is live.
        let ((allocator, threading), entries) = unsafe { (options(&*attr)?, (*attr).cqe) };
        let (ring, request) = SharedRing::allocate(&allocator, Resource::Cq, geometry(entries)?)?;
        // SAFETY: `State` holds the words with their ring, and `resize` replaces both together.
        let arm_words = unsafe { ring.control_words() };
        let poller = Poller {
            queue: CompletionQueue::new(ring),
            current: Completion::default(),
        };
        let cq = Cq::create(State {
            poller: Lock::new(poller, threading),
            arm_words: Lock::new(arm_words, Threading::MULTI),
            allocator,
        })?;
        let (mut request, mut reply) = (Message::new(request), plain());
        // SAFETY: The context and the channel in `attr` are live, the header is a new `verbs_cq`,
        // and each message goes with its own size.
        check(unsafe {
            sys::ibv_cmd_create_cq_ex(
                context,
                attr,
                cq.header(),
                request.as_mut_ptr(),
                request.size(),
                reply.as_mut_ptr(),
                reply.size(),
                0,
            )
        })?;
        // SAFETY: A `verbs_cq` is a union with an `ibv_cq_ex`, and nobody else has this one yet.
        cq_ex::install(unsafe { &mut *cq.header().cast() });
        Ok(cq.into_handle())
    })
}

/// # Safety
///
/// `handle` is a live CQ on which this thread has no extended poll open.
pub unsafe extern "C" fn resize(handle: *mut sys::ibv_cq, entries: c_int) -> c_int {
    errno_verb("ibv_resize_cq", || {
        // SAFETY: `create_extended` made this handle as a `Cq`, and the caller keeps it live.
        let cq = unsafe { Cq::from_handle(handle) };
        let geometry = geometry(entries as u32)?;
        let (ring, request) = SharedRing::allocate(&cq.allocator, Resource::Cq, geometry)?;
        let mut request = Message::new(request);

        let (mut poller, mut arm_words) = (cq.poller.lock(), cq.arm_words.lock());
        let has_switched = poller.queue.mark_for_resize(&ring);
        // SAFETY: The CQ is live, and its locks keep us off the old ring during the device's copy.
        let result = unsafe { command!(ibv_cmd_resize_cq(handle, entries), request, plain()) };
        // ib_core can fail to copy its reply after the device has switched, so go by the ring.
        if !has_switched(&ring) {
            return result.and(Err(EIO));
        }
        // SAFETY: The CQ is live. Only a resize writes `cqe`, and the locks exclude another.
        unsafe { (*handle).cqe = geometry.depth() as c_int };
        // SAFETY: The ring moves into the same `State` next, with both locks still held.
        *arm_words = unsafe { ring.control_words() };
        poller.queue.switch_ring(ring);
        Ok(())
    })
}

/// # Safety
///
/// `cq` is live, and `attr` is readable.
pub unsafe extern "C" fn modify(cq: *mut sys::ibv_cq, attr: *mut sys::ibv_modify_cq_attr) -> c_int {
    // SAFETY: The CQ is live, and the command only reads `attr`.
    errno_verb("ibv_modify_cq", || unsafe {
        command!(ibv_cmd_modify_cq(cq, attr), plain())
    })
}

/// # Safety
///
/// `cq` is live, and is not used again if this succeeds.
pub unsafe extern "C" fn destroy(cq: *mut sys::ibv_cq) -> c_int {
    errno_verb("ibv_destroy_cq", || {
        // SAFETY: The program gives up this `Cq`. The kernel refuses while a QP or SRQ uses it.
        unsafe { Cq::destroy(cq, sys::ibv_cmd_destroy_cq) }.map(drop)
    })
}

/// Removes the CQEs of a QP or SRQ that was reset or destroyed. Returns how many were successful.
///
/// # Safety
///
/// `cq` is null or a live CQ.
pub unsafe fn purge(cq: *mut sys::ibv_cq, is_stale: impl Fn(&Completion) -> bool) -> u32 {
    // SAFETY: Unless it is null, `cq` is a `Cq` that stays live during the call.
    unsafe { Cq::from_nullable(cq) }.map_or(0, |cq| cq.poller.lock().queue.purge(is_stale))
}

/// For a datagram on RoCE, mlx5, bnxt_re and hns give the packet's type instead of a service level.
/// UCX depends on that to find the destination address in the GRH.
#[inline(always)]
pub fn service_level(cqe: &Completion) -> u8 {
    match cqe.ip_version {
        6 => 1,
        4 => 2,
        _ => cqe.service_level,
    }
}

#[inline(always)]
fn work_completion(cqe: &Completion) -> sys::ibv_wc {
    sys::ibv_wc {
        wr_id: cqe.id,
        status: cqe.status.into(),
        opcode: cqe.opcode.into(),
        vendor_err: cqe.vendor_error,
        byte_len: cqe.bytes,
        __bindgen_anon_1: sys::ibv_wc__bindgen_ty_1 {
            imm_data: cqe.immediate_or_key,
        },
        qp_num: cqe.qpn,
        src_qp: cqe.source_qpn,
        wc_flags: cqe.flags.0.into(),
        pkey_index: cqe.pkey_index,
        slid: cqe.source_lid,
        sl: service_level(cqe),
        dlid_path_bits: cqe.path_bits,
    }
}

/// # Safety
///
/// `cq` is live, this thread has no extended poll open on it, and `out` has `count` entries.
pub unsafe extern "C" fn poll(cq: *mut sys::ibv_cq, count: c_int, out: *mut sys::ibv_wc) -> c_int {
    // SAFETY: `ibv_poll_cq` found this function through `cq`, so it is a live `Cq`.
    let mut poller = unsafe { Cq::from_handle(cq) }.poller.lock();
    let polled = poller.queue.poll(count.max(0) as u32, |position, cqe| {
        // SAFETY: `out` has room for `count` entries, and `poll` delivers at most that many.
        unsafe { out.add(position).write(work_completion(cqe)) }
    });
    polled.map_or_else(|error| -error.report("ibv_poll_cq"), |count| count as c_int)
}

/// # Safety
///
/// `cq` is live.
pub unsafe extern "C" fn arm(cq: *mut sys::ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: `ibv_req_notify_cq` found this function through `cq`, so it is a live `Cq`.
    let cq = unsafe { Cq::from_handle(cq) };
    completion::arm(&mut cq.arm_words.lock(), solicited_only != 0);
    0
}
