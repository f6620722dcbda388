// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Contexts, and queries about the device.

use super::{address, cq, domain, is_within, memory, plain, post, qp, qp_create, srq, Message};
use crate::{
    error::{check, complain, ensure, pointer, status, Errno, Result, EINVAL},
    raw::{doorbell::DoorbellPage, object::Object},
    sys,
};
use ferro_abi::{
    qp::Tables,
    user::{ContextReply, ContextRequest, USER_ABI_VERSION},
};
use std::{
    ffi::{c_int, c_void},
    io::Write,
    mem::offset_of,
    ptr::{self, NonNull},
};
use zerocopy::IntoBytes;

type Context = Object<sys::verbs_context, DoorbellPage>;

/// Unlike other handles, a context's points to the end of its header.
fn header_of(context: *mut sys::ibv_context) -> *mut sys::verbs_context {
    let offset = offset_of!(sys::verbs_context, context);
    context.wrapping_byte_sub(offset).cast()
}

/// # Safety
///
/// `context` is one of ours, and stays open for `'a`.
#[inline(always)]
pub unsafe fn doorbell<'a>(context: *mut sys::ibv_context) -> &'a DoorbellPage {
    // SAFETY: The caller's promise.
    unsafe { Context::at(header_of(context)) }
}

pub unsafe extern "C" fn open(
    device: *mut sys::ibv_device,
    command_fd: c_int,
    _: *mut c_void,
) -> *mut sys::verbs_context {
    let attach = |header| {
        let mut request = Message::new(ContextRequest {
            version: USER_ABI_VERSION,
            ..Default::default()
        });
        let mut reply = Message::new(ContextReply::default());
        // SAFETY: The header is initialised.
        let outcome = check(unsafe { command!(ibv_cmd_get_context(header), request, reply) });
        match reply.private.version {
            USER_ABI_VERSION => outcome,
            0 if outcome.is_err() => outcome,
            version => {
                complain(format_args!(
                    "the driver has ABI version {version} but this provider has version \
                     {USER_ABI_VERSION}; install both from one release"
                ));
                outcome.and(Err(Errno(libc::EPROTONOSUPPORT)))
            }
        }
    };
    // SAFETY: libibverbs passes a device of ours and gives us its open file.
    pointer("ibv_open_device", || unsafe {
        create(device, command_fd, attach)
    })
}

pub unsafe extern "C" fn import(
    device: *mut sys::ibv_device,
    command_fd: c_int,
) -> *mut sys::verbs_context {
    let attach = |header: *mut sys::verbs_context| {
        // SAFETY: The header is initialised, and the driver takes no private attribute.
        check(unsafe { sys::ibv_cmd_query_context(&raw mut (*header).context, ptr::null_mut()) })
    };
    // SAFETY: libibverbs passes a device of ours and gives us its open file.
    pointer("ibv_import_device", || unsafe {
        create(device, command_fd, attach)
    })
}

/// Makes a context, which `attach` ties to the kernel's. A failure closes `command_fd`.
///
/// # Safety
///
/// `device` is one of ours, and the caller owns `command_fd`.
unsafe fn create(
    device: *mut sys::ibv_device,
    command_fd: c_int,
    attach: impl FnOnce(*mut sys::verbs_context) -> Result,
) -> Result<*mut sys::verbs_context> {
    let (bytes, driver) = (size_of::<Context>(), sys::RDMA_DRIVER_UNKNOWN);
    // SAFETY: The caller's promise. The null pointer says that the header is at offset zero.
    let memory = unsafe {
        sys::_verbs_init_and_alloc_context(device, command_fd, bytes, ptr::null_mut(), driver)
    };
    let header = NonNull::new(memory).ok_or_else(Errno::last)?.cast();
    match attach(header.as_ptr()).and_then(|()| DoorbellPage::map(command_fd)) {
        // SAFETY: The header is initialised, and came from `calloc` with the size of a `Context`.
        Ok(page) => unsafe {
            sys::verbs_set_ops(header.as_ptr(), &operations());
            Ok(Context::complete(header, page).release())
        },
        // SAFETY: As above, and nothing else refers to it.
        Err(error) => unsafe {
            sys::verbs_uninit_context(header.as_ptr());
            libc::free(memory);
            Err(error)
        },
    }
}

unsafe extern "C" fn close(context: *mut sys::ibv_context) {
    // SAFETY: The verbs contract.
    unsafe {
        let context = Context::reclaim(header_of(context));
        sys::verbs_uninit_context(context.header());
    }
}

unsafe extern "C" fn query_device(
    context: *mut sys::ibv_context,
    input: *const sys::ibv_query_device_ex_input,
    attributes: *mut sys::ibv_device_attr_ex,
    attributes_bytes: usize,
) -> c_int {
    status("ibv_query_device", || {
        let mut reply = sys::ib_uverbs_ex_query_device_resp::default();
        let mut reply_bytes = size_of_val(&reply);
        // SAFETY: The verbs contract; the reply has the size given.
        check(unsafe {
            sys::ibv_cmd_query_device_any(
                context,
                input,
                attributes,
                attributes_bytes,
                &mut reply,
                &mut reply_bytes,
            )
        })?;
        // SAFETY: The command has checked that `attributes` includes `orig_attr`, and zeroed it.
        let mut text = unsafe { &mut (*attributes).orig_attr.fw_ver }.as_mut_bytes();
        let [major, minor, patch] = [32, 16, 0].map(|shift| (reply.base.fw_ver >> shift) as u16);
        write!(text, "{major}.{minor}.{patch}").map_err(|_| EINVAL)
    })
}

unsafe extern "C" fn query_port(
    context: *mut sys::ibv_context,
    port: u8,
    attributes: *mut sys::ibv_port_attr,
) -> c_int {
    let mut request = plain();
    // SAFETY: The verbs contract; the request has the size given.
    let code = unsafe {
        sys::ibv_cmd_query_port(context, port, attributes, request.start(), request.bytes())
    };
    status("ibv_query_port", || check(code))
}

/// Asks the kernel for the sizes of the device's tables.
///
/// # Safety
///
/// `context` is alive.
pub unsafe fn tables(context: *mut sys::ibv_context) -> Option<Tables> {
    let (mut device, mut port) = (sys::ibv_device_attr_ex::default(), Default::default());
    let bytes = size_of_val(&device);
    // SAFETY: The caller's promise, and both structures are whole and ours.
    let is_answered = unsafe {
        query_device(context, std::ptr::null(), &mut device, bytes) == 0
            && query_port(context, 1, &mut port) == 0
    };
    is_answered.then_some(Tables {
        ports: device.orig_attr.phys_port_cnt,
        pkeys: port.pkey_tbl_len,
        gids: port.gid_tbl_len as u16,
    })
}

unsafe extern "C" fn query_clock(
    context: *mut sys::ibv_context,
    values: *mut sys::ibv_values_ex,
) -> c_int {
    // SAFETY: The verbs contract.
    let (page, values) = unsafe { (doorbell(context), &mut *values) };
    status("ibv_query_rt_values_ex", || {
        ensure(
            is_within(values.comp_mask, sys::IBV_VALUES_MASK_RAW_CLOCK),
            EINVAL,
        )?;
        if values.comp_mask != 0 {
            // Programs expect the whole count of ticks in `tv_nsec`, as other adapters put it.
            values.raw_clock.tv_sec = 0;
            values.raw_clock.tv_nsec = page.clock() as _;
        }
        Ok(())
    })
}

/// libibverbs answers `EOPNOTSUPP` for the verbs that are left out.
fn operations() -> sys::verbs_context_ops {
    sys::verbs_context_ops {
        free_context: Some(close),
        query_device_ex: Some(query_device),
        query_port: Some(query_port),
        query_rt_values: Some(query_clock),

        alloc_pd: Some(domain::alloc),
        alloc_parent_domain: Some(domain::alloc_parent),
        dealloc_pd: Some(domain::dealloc),
        import_pd: Some(domain::import),
        unimport_pd: Some(domain::unimport),
        alloc_td: Some(domain::alloc_thread),
        dealloc_td: Some(domain::dealloc_thread),
        open_xrcd: Some(domain::open_xrc),
        close_xrcd: Some(domain::close_xrc),

        reg_mr: Some(memory::register),
        rereg_mr: Some(memory::reregister),
        dereg_mr: Some(memory::deregister),
        import_mr: Some(memory::import),
        unimport_mr: Some(memory::unimport),
        alloc_mw: Some(memory::alloc_window),
        dealloc_mw: Some(memory::dealloc_window),

        create_ah: Some(address::create),
        destroy_ah: Some(address::destroy),

        create_cq: Some(cq::create),
        create_cq_ex: Some(cq::create_extended),
        resize_cq: Some(cq::resize),
        destroy_cq: Some(cq::destroy),
        poll_cq: Some(cq::poll),
        req_notify_cq: Some(cq::arm),

        create_srq: Some(srq::create),
        create_srq_ex: Some(srq::create_extended),
        modify_srq: Some(srq::modify),
        query_srq: Some(srq::query),
        get_srq_num: Some(srq::number),
        destroy_srq: Some(srq::destroy),

        create_qp: Some(qp_create::create),
        create_qp_ex: Some(qp_create::create_extended),
        open_qp: Some(qp_create::open),
        modify_qp: Some(qp::modify),
        query_qp: Some(qp::query),
        query_qp_data_in_order: Some(qp::data_in_order),
        destroy_qp: Some(qp::destroy),
        attach_mcast: Some(qp::attach),
        detach_mcast: Some(qp::detach),

        post_send: Some(post::send),
        post_recv: Some(post::receive),
        post_srq_recv: Some(post::shared_receive),
        bind_mw: Some(post::bind_window),
        ..Default::default()
    }
}
