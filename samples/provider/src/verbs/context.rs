// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Contexts, and queries about the device.

use super::{ah, cq, dm, domain, is_within, memory, plain, post, qp, qp_create, srq, Message};
use crate::{
    error::{check, ensure, errno_verb, pointer_verb, print_diagnostic, Errno, Result, EINVAL},
    explain::PortTables,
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

/// An `ibv_context` is the last field of its `verbs_context`, not the first.
fn header_of(context: *mut sys::ibv_context) -> *mut sys::verbs_context {
    let offset = offset_of!(sys::verbs_context, context);
    context.wrapping_byte_sub(offset).cast()
}

/// # Safety
///
/// `context` is live for `'a`.
#[inline(always)]
pub unsafe fn doorbell<'a>(context: *mut sys::ibv_context) -> &'a DoorbellPage {
    // SAFETY: `header_of` recovers the handle that `create` made from a `Context`, which is live.
    unsafe { Context::from_handle(header_of(context)) }
}

/// # Safety
///
/// As for [`create`].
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
        // SAFETY: `create` passes a header that libibverbs has initialized with an open uverbs
        // file.
        let result = unsafe { command!(ibv_cmd_get_context(header), request, reply) };
        match reply.private.version {
            USER_ABI_VERSION => result,
            0 if result.is_err() => result,
            version => {
                print_diagnostic(format_args!(
                    "the driver has ABI version {version} but this provider has version \
                     {USER_ABI_VERSION}; install both from one release"
                ));
                result.and(Err(Errno(libc::EPROTONOSUPPORT)))
            }
        }
    };
    // SAFETY: `verbs_open_device` passes our device, and transfers the file that it has opened.
    pointer_verb("ibv_open_device", || unsafe {
        create(device, command_fd, attach)
    })
}

/// # Safety
///
/// As for [`create`].
pub unsafe extern "C" fn import(
    device: *mut sys::ibv_device,
    command_fd: c_int,
) -> *mut sys::verbs_context {
    let attach = |header: *mut sys::verbs_context| {
        // SAFETY: `create` passes an initialized header, and the driver's attributes may be null.
        check(unsafe { sys::ibv_cmd_query_context(&raw mut (*header).context, ptr::null_mut()) })
    };
    // SAFETY: `ibv_import_device` passes our device, and the file that the program handed over.
    pointer_verb("ibv_import_device", || unsafe {
        create(device, command_fd, attach)
    })
}

/// Makes a context, which `attach` connects to the kernel's. A failure closes `command_fd`.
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
    // SAFETY: The caller's device is valid and its descriptor is ours to hand over. The null
    // pointer is an offset: a `Context` starts with its `verbs_context`.
    let memory = unsafe {
        sys::_verbs_init_and_alloc_context(device, command_fd, bytes, ptr::null_mut(), driver)
    };
    let header = NonNull::new(memory).ok_or_else(Errno::last)?.cast();
    match attach(header.as_ptr()).and_then(|()| DoorbellPage::map(command_fd)) {
        // SAFETY: libibverbs initialized the header in a `calloc` block of the size of a `Context`,
        // and has kept no pointer to it. `verbs_set_ops` copies the table.
        Ok(page) => unsafe {
            sys::verbs_set_ops(header.as_ptr(), &operations());
            Ok(Context::from_header(header, page).into_handle())
        },
        // SAFETY: This undoes the initialization and the `calloc`; nobody has seen the context.
        Err(error) => unsafe {
            sys::verbs_uninit_context(header.as_ptr());
            libc::free(memory);
            Err(error)
        },
    }
}

/// # Safety
///
/// `context` is live, and neither it nor its objects are used again.
unsafe extern "C" fn close(context: *mut sys::ibv_context) {
    // SAFETY: `create` made this `Context`, and the program gives it up. `verbs_uninit_context`
    // frees what the header points to, but not the header, which goes when `context` drops.
    unsafe {
        let context = Context::reclaim(header_of(context));
        sys::verbs_uninit_context(context.header());
    }
}

/// # Safety
///
/// `context` is live, `input` is null or readable, and `attr` has `attr_size` writable bytes.
unsafe extern "C" fn query_device(
    context: *mut sys::ibv_context,
    input: *const sys::ibv_query_device_ex_input,
    attr: *mut sys::ibv_device_attr_ex,
    attr_size: usize,
) -> c_int {
    errno_verb("ibv_query_device", || {
        let mut reply = sys::ib_uverbs_ex_query_device_resp::default();
        let mut reply_bytes = size_of_val(&reply);
        // SAFETY: The context is live, the command writes at most `attr_size` bytes of `attr`, and
        // `reply_bytes` is the size of `reply`.
        check(unsafe {
            sys::ibv_cmd_query_device_any(
                context,
                input,
                attr,
                attr_size,
                &mut reply,
                &mut reply_bytes,
            )
        })?;
        // SAFETY: The command has checked that `attr` includes `orig_attr`, and zeroed it.
        let mut text = unsafe { &mut (*attr).orig_attr.fw_ver }.as_mut_bytes();
        let [major, minor, patch] = [32, 16, 0].map(|shift| (reply.base.fw_ver >> shift) as u16);
        write!(text, "{major}.{minor}.{patch}").map_err(|_| EINVAL)
    })
}

/// # Safety
///
/// `context` is live, and `attr` is writable.
unsafe extern "C" fn query_port(
    context: *mut sys::ibv_context,
    port: u8,
    attr: *mut sys::ibv_port_attr,
) -> c_int {
    // SAFETY: The context is live, and libibverbs passes a whole `ibv_port_attr` to fill in.
    errno_verb("ibv_query_port", || unsafe {
        command!(ibv_cmd_query_port(context, port, attr), plain())
    })
}

/// Queries the number of ports, the sizes of their tables, and the GIDs of one.
///
/// # Safety
///
/// `context` is live.
pub unsafe fn port_tables(context: *mut sys::ibv_context, number: u8) -> Option<PortTables> {
    let (mut device, mut port) = (sys::ibv_device_attr_ex::default(), Default::default());
    let bytes = size_of_val(&device);
    // SAFETY: `context` is live, and both outputs are locals of the full size.
    let is_answered = unsafe {
        query_device(context, ptr::null(), &mut device, bytes) == 0
            && query_port(context, 1, &mut port) == 0
    };
    let sizes = is_answered.then_some(Tables {
        ports: device.orig_attr.phys_port_cnt,
        pkeys: port.pkey_tbl_len,
        gids: port.gid_tbl_len as u16,
        is_roce: u32::from(port.link_layer) == sys::IBV_LINK_LAYER_ETHERNET,
    })?;
    let entry = |index: u8| {
        let mut gid = sys::ibv_gid::default();
        // SAFETY: `context` is live, and the output is a local, of which any bytes are valid.
        let gid = unsafe {
            sys::ibv_query_gid(context, number, index.into(), &mut gid);
            gid.raw
        };
        // An empty InfiniBand entry may have the subnet prefix.
        let own_part = if sizes.is_roce { &gid[..] } else { &gid[8..] };
        own_part
            .iter()
            .any(|&byte| byte != 0)
            .then_some((index, gid))
    };
    let gids = (0..=u8::MAX)
        .take(sizes.gids.into())
        .filter_map(entry)
        .collect();
    Some(PortTables { sizes, gids })
}

/// # Safety
///
/// `context` is live, and `values` is readable and writable.
unsafe extern "C" fn query_clock(
    context: *mut sys::ibv_context,
    values: *mut sys::ibv_values_ex,
) -> c_int {
    // SAFETY: The context is live, and `values` is the caller's to lend for this call.
    let (page, values) = unsafe { (doorbell(context), &mut *values) };
    errno_verb("ibv_query_rt_values_ex", || {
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

        alloc_pd: Some(domain::alloc_pd),
        alloc_parent_domain: Some(domain::alloc_parent_domain),
        dealloc_pd: Some(domain::dealloc_pd),
        import_pd: Some(domain::import_pd),
        unimport_pd: Some(domain::unimport_pd),
        alloc_td: Some(domain::alloc_td),
        dealloc_td: Some(domain::dealloc_td),
        open_xrcd: Some(domain::open_xrcd),
        close_xrcd: Some(domain::close_xrcd),

        reg_mr: Some(memory::reg_mr),
        reg_dmabuf_mr: Some(memory::reg_dmabuf_mr),
        advise_mr: Some(memory::advise_mr),
        rereg_mr: Some(memory::rereg_mr),
        dereg_mr: Some(memory::dereg_mr),
        import_mr: Some(memory::import_mr),
        unimport_mr: Some(memory::unimport_mr),
        alloc_mw: Some(memory::alloc_mw),
        dealloc_mw: Some(memory::dealloc_mw),

        alloc_dm: Some(dm::alloc),
        free_dm: Some(dm::free),
        import_dm: Some(dm::import),
        unimport_dm: Some(dm::unimport),
        reg_dm_mr: Some(dm::register),

        create_ah: Some(ah::create_ah),
        destroy_ah: Some(ah::destroy_ah),

        create_cq: Some(cq::create),
        create_cq_ex: Some(cq::create_extended),
        resize_cq: Some(cq::resize),
        modify_cq: Some(cq::modify),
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

        post_send: Some(post::post_send),
        post_recv: Some(post::post_recv),
        post_srq_recv: Some(post::post_srq_recv),
        bind_mw: Some(post::bind_mw),
        ..Default::default()
    }
}
