// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Completion queues.

use super::{
    cq_ex,
    domain::{Home, Pd},
    is_within, plain, Message,
};
use crate::{
    error::{check, pointer, status, Result, EINVAL, EIO, EOPNOTSUPP},
    queue::completion::{self, CompletionQueue},
    raw::{
        buffer::{Buffer, Resource},
        lock::{Lock, Threads},
        object::Object,
        ring::{SharedRing, Words},
    },
    sys,
};
use ferro_abi::{completion::Completion, limits::MAX_COMPLETIONS, ring::Ring, user::RingRequest};
use std::ffi::c_int;

pub type Cq = Object<sys::verbs_cq, State>;

pub struct State {
    pub poller: Lock<Poller>,
    /// Locked apart, so that a program can arm in the middle of an extended poll. It is taken
    /// after `poller`.
    arming: Lock<Words>,
    home: Home,
}

pub struct Poller {
    pub queue: CompletionQueue,
    /// Where an extended poll stands.
    pub current: Completion,
    buffer: Buffer,
}

/// A new ring in a buffer of its own, and the request that tells the driver of it.
///
/// # Safety
///
/// The ring is not used after the buffer drops, and the buffer drops before `home`.
pub unsafe fn allocate_ring(
    home: &Home,
    resource: Resource,
    geometry: Ring,
) -> Result<(SharedRing, Buffer, RingRequest)> {
    // SAFETY: The caller's promise.
    let buffer = unsafe { home.allocate(resource, geometry.bytes()) }?;
    // SAFETY: The caller's promise, and the buffer has no other ring.
    let ring = unsafe { SharedRing::new(&buffer, 0, geometry) }?;
    let request = RingRequest {
        address: buffer.address(),
        ring: geometry.shape(),
        ..Default::default()
    };
    Ok((ring, buffer, request))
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

pub unsafe extern "C" fn create(
    context: *mut sys::ibv_context,
    entries: c_int,
    channel: *mut sys::ibv_comp_channel,
    vector: c_int,
) -> *mut sys::ibv_cq {
    // A negative number becomes one that is far too large.
    let mut attributes = sys::ibv_cq_init_attr_ex {
        cqe: entries as u32,
        channel,
        comp_vector: vector as u32,
        ..Default::default()
    };
    // SAFETY: The verbs contract.
    unsafe { create_extended(context, &mut attributes) }.cast()
}

/// Checks the options of a new CQ, and finds its home.
///
/// # Safety
///
/// The verbs contract covers `attributes`.
unsafe fn home(attributes: &sys::ibv_cq_init_attr_ex) -> Result<Home> {
    const FIELDS: u32 = sys::IBV_WC_STANDARD_FLAGS | sys::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
    const FLAGS: u32 = sys::IBV_CREATE_CQ_ATTR_SINGLE_THREADED;
    let flags = match attributes.comp_mask & sys::IBV_CQ_INIT_ATTR_MASK_FLAGS {
        0 => 0,
        _ => attributes.flags,
    };
    require!(
        is_within(attributes.wc_flags, FIELDS) && is_within(flags, FLAGS),
        EOPNOTSUPP,
        "the device lacks bits {:#x} of wc_flags and {:#x} of flags",
        attributes.wc_flags & !u64::from(FIELDS),
        flags & !FLAGS
    );

    let mut home = Home::DEFAULT;
    if attributes.comp_mask & sys::IBV_CQ_INIT_ATTR_MASK_PD != 0 {
        // SAFETY: The caller's promise.
        let pd = unsafe { Pd::required(attributes.parent_domain) }?;
        require!(pd.is_parent(), EINVAL, "parent_domain is a plain PD");
        home = Home::of(pd);
    }
    if flags & sys::IBV_CREATE_CQ_ATTR_SINGLE_THREADED != 0 {
        // SAFETY: With this flag the program promises to use one thread at a time.
        home.threads = unsafe { Threads::one() };
    }
    Ok(home)
}

pub unsafe extern "C" fn create_extended(
    context: *mut sys::ibv_context,
    attributes: *mut sys::ibv_cq_init_attr_ex,
) -> *mut sys::ibv_cq_ex {
    pointer("ibv_create_cq", || {
        // SAFETY: The verbs contract.
        let (home, entries) = unsafe { (home(&*attributes)?, (*attributes).cqe) };
        let geometry = geometry(entries)?;
        // SAFETY: `State` keeps the three together, and drops the home last.
        let (ring, buffer, request) = unsafe { allocate_ring(&home, Resource::Cq, geometry) }?;
        let arming = Lock::new(ring.words, Threads::MANY);
        let poller = Poller {
            queue: CompletionQueue::new(ring),
            current: Completion::default(),
            buffer,
        };
        let poller = Lock::new(poller, home.threads);
        let cq = Cq::create(State {
            poller,
            arming,
            home,
        })?;

        let (mut request, mut reply) = (Message::new(request), plain());
        // SAFETY: The verbs contract; the messages have the sizes given.
        check(unsafe {
            sys::ibv_cmd_create_cq_ex(
                context,
                attributes,
                cq.header(),
                request.start(),
                request.bytes(),
                reply.start(),
                reply.bytes(),
                0,
            )
        })?;
        // SAFETY: The header is a union with an `ibv_cq_ex`, and the program does not have it yet.
        cq_ex::install(unsafe { &mut *cq.header().cast() });
        Ok(cq.release())
    })
}

pub unsafe extern "C" fn resize(handle: *mut sys::ibv_cq, entries: c_int) -> c_int {
    status("ibv_resize_cq", || {
        // SAFETY: The verbs contract.
        let cq = unsafe { Cq::at(handle) };
        let geometry = geometry(entries as u32)?;
        // SAFETY: The ring and the buffer replace the old ones together, or drop together.
        let (ring, buffer, request) = unsafe { allocate_ring(&cq.home, Resource::Cq, geometry) }?;
        let (mut request, mut reply) = (Message::new(request), plain());

        let (mut poller, mut arming) = (cq.poller.lock(), cq.arming.lock());
        let has_moved = poller.queue.watch_move(&ring);
        // SAFETY: The verbs contract.
        let code = unsafe { command!(ibv_cmd_resize_cq(handle, entries), request, reply) };
        // ib_core can still fail once the device has moved, when it copies its reply.
        if !has_moved(&ring) {
            return check(code).and(Err(EIO));
        }
        // SAFETY: The verbs contract.
        unsafe { (*handle).cqe = geometry.depth() as c_int };
        *arming = ring.words;
        poller.queue.move_to(ring);
        poller.buffer = buffer;
        Ok(())
    })
}

pub unsafe extern "C" fn destroy(cq: *mut sys::ibv_cq) -> c_int {
    status("ibv_destroy_cq", || {
        // SAFETY: The verbs contract.
        unsafe { Cq::destroy(cq, sys::ibv_cmd_destroy_cq) }.map(drop)
    })
}

/// Removes the completions of a QP or an SRQ that has been reset or destroyed. Returns how many
/// of them had succeeded.
///
/// # Safety
///
/// `cq` is null or a live CQ of ours.
pub unsafe fn purge(cq: *mut sys::ibv_cq, is_stale: impl Fn(&Completion) -> bool) -> u32 {
    // SAFETY: The caller's promise.
    unsafe { Cq::required(cq) }.map_or(0, |cq| cq.poller.lock().queue.purge(is_stale))
}

#[inline(always)]
fn work_completion(entry: &Completion) -> sys::ibv_wc {
    sys::ibv_wc {
        wr_id: entry.id,
        status: entry.status.into(),
        opcode: entry.opcode.into(),
        vendor_err: entry.vendor_error,
        byte_len: entry.bytes,
        __bindgen_anon_1: sys::ibv_wc__bindgen_ty_1 {
            imm_data: entry.immediate_or_key,
        },
        qp_num: entry.qpn,
        src_qp: entry.source_qpn,
        wc_flags: entry.flags.0.into(),
        pkey_index: entry.pkey_index,
        slid: entry.source_lid,
        sl: entry.service_level,
        dlid_path_bits: entry.path_bits,
    }
}

pub unsafe extern "C" fn poll(cq: *mut sys::ibv_cq, room: c_int, out: *mut sys::ibv_wc) -> c_int {
    // SAFETY: The verbs contract.
    let mut poller = unsafe { Cq::at(cq) }.poller.lock();
    let taken = poller.queue.take(room.max(0) as u32, |position, entry| {
        // SAFETY: By the verbs contract `out` has `room` places, and `position` is less.
        unsafe { out.add(position).write(work_completion(entry)) }
    });
    taken.map_or_else(|error| -error.refuse("ibv_poll_cq"), |count| count as c_int)
}

pub unsafe extern "C" fn arm(cq: *mut sys::ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: The verbs contract.
    let cq = unsafe { Cq::at(cq) };
    completion::arm(&mut cq.arming.lock(), solicited_only != 0);
    0
}
