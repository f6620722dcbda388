// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The libibverbs provider of the sample driver. It passes each verb to the kernel as it is.
//!
//! # Safety
//!
//! Only libibverbs calls these functions, each as the operation of its name. So the objects that
//! they get are live ones from here, and the attributes are valid during the call.

use ferro_provider_sys::*;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

/// Calls an `ibv_cmd_*` function, and adds a zeroed message and its size for each name after the
/// `;`.
macro_rules! command {
    ($name:ident($($argument:expr),*; $($message:ident),+)) => {{
        $(let mut $message = Default::default(); let $message = (size_of_val(&$message), &raw mut $message);)+
        $name($($argument,)* $($message.1, $message.0),+)
    }};
}

const fn match_entry(kind: u32, modalias: *const std::ffi::c_char) -> verbs_match_ent {
    verbs_match_ent {
        driver_data: null_mut(),
        u: verbs_match_ent__bindgen_ty_1 { modalias },
        vendor: 0,
        device: 0,
        kind: kind as u8,
    }
}

/// The driver has no id and its device no bus, so the provider goes by the device's name.
const MATCHES: &[verbs_match_ent] = &[
    match_entry(VERBS_MATCH_MODALIAS, c"rdma_device:Nrust_rdma*".as_ptr()),
    match_entry(VERBS_MATCH_SENTINEL, std::ptr::null()),
];

const PROVIDER: &verbs_device_ops = &verbs_device_ops {
    name: c"rust_rdma".as_ptr(),
    match_min_abi_version: 1,
    match_max_abi_version: 1,
    match_table: MATCHES.as_ptr(),
    static_providers: null_mut(),
    match_device: None,
    alloc_context: Some(alloc_context),
    import_context: None,
    alloc_device: Some(alloc_device),
    uninit_device: Some(uninit_device),
};

#[used]
#[link_section = ".init_array"]
static REGISTER_ON_LOAD: extern "C" fn() = register;

extern "C" fn register() {
    // SAFETY: The table and all that it points to are static.
    unsafe { verbs_register_driver(PROVIDER) }
}

/// Allocates an object for `command` to fill in. If that fails, sets `errno` and returns null.
fn create<T: Default>(command: impl FnOnce(*mut T) -> c_int) -> *mut T {
    let object = Box::into_raw(Box::default());
    match command(object) {
        0 => object,
        // SAFETY: libibverbs has not kept the box, and `errno` is this thread's own.
        error => unsafe {
            drop(Box::from_raw(object));
            *libc::__errno_location() = error;
            null_mut()
        },
    }
}

/// Frees an object from [`create`] if `status`, that of destroying it in the kernel, is zero.
unsafe fn free<T>(status: c_int, object: *mut T) -> c_int {
    if status == 0 {
        // SAFETY: The object is a box from `create`, and the program has given it up.
        drop(unsafe { Box::from_raw(object) });
    }
    status
}

extern "C" fn alloc_device(_: *mut verbs_sysfs_dev) -> *mut verbs_device {
    create(|_| 0)
}

unsafe extern "C" fn uninit_device(device: *mut verbs_device) {
    // SAFETY: The device is from `alloc_device`, and its last reference is gone.
    unsafe { free(0, device) };
}

unsafe extern "C" fn alloc_context(
    device: *mut ibv_device,
    fd: c_int,
    _: *mut c_void,
) -> *mut verbs_context {
    let (bytes, driver) = (size_of::<verbs_context>(), RDMA_DRIVER_UNKNOWN);
    // SAFETY: The device is ours, and the call takes over its open uverbs file.
    let memory = unsafe { _verbs_init_and_alloc_context(device, fd, bytes, null_mut(), driver) };
    let context = memory.cast::<verbs_context>();
    if context.is_null() {
        return context;
    }
    // SAFETY: The context has just been initialized.
    if unsafe { command!(ibv_cmd_get_context(context; request, reply)) } != 0 {
        // SAFETY: Nobody has seen the context.
        unsafe { free_context(&raw mut (*context).context) };
        return null_mut();
    }
    let operations = verbs_context_ops {
        free_context: Some(free_context),
        query_device_ex: Some(query_device_ex),
        query_port: Some(query_port),
        alloc_pd: Some(alloc_pd),
        dealloc_pd: Some(dealloc_pd),
        create_cq: Some(create_cq),
        destroy_cq: Some(destroy_cq),
        create_qp: Some(create_qp),
        modify_qp: Some(modify_qp),
        query_qp: Some(query_qp),
        destroy_qp: Some(destroy_qp),
        ..Default::default()
    };
    // SAFETY: The context is initialized, and the table is copied.
    unsafe { verbs_set_ops(context, &operations) };
    context
}

unsafe extern "C" fn free_context(context: *mut ibv_context) {
    // SAFETY: The context is a field of a `verbs_context` from `calloc`, and is not used again.
    unsafe {
        let whole = context.byte_sub(std::mem::offset_of!(verbs_context, context));
        verbs_uninit_context(whole.cast());
        libc::free(whole.cast());
    }
}

unsafe extern "C" fn query_device_ex(
    context: *mut ibv_context,
    input: *const ibv_query_device_ex_input,
    attributes: *mut ibv_device_attr_ex,
    bytes: usize,
) -> c_int {
    // SAFETY: The arguments are the verb's, and the raw reply is optional.
    unsafe { ibv_cmd_query_device_any(context, input, attributes, bytes, null_mut(), null_mut()) }
}

unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    port: u8,
    attributes: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: The context is live, and there is room for the attributes.
    unsafe { command!(ibv_cmd_query_port(context, port, attributes; request)) }
}

unsafe extern "C" fn alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    // SAFETY: The context is live, and the PD is new.
    create(|pd| unsafe { command!(ibv_cmd_alloc_pd(context, pd; request, reply)) })
}

unsafe extern "C" fn dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: The PD is a live one from `alloc_pd`.
    unsafe { free(ibv_cmd_dealloc_pd(pd), pd) }
}

unsafe extern "C" fn create_cq(
    context: *mut ibv_context,
    entries: c_int,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> *mut ibv_cq {
    // SAFETY: The context is live, the channel is null or live, and the CQ is new.
    create(|cq| unsafe {
        command!(ibv_cmd_create_cq(context, entries, channel, vector, cq; request, reply))
    })
}

unsafe extern "C" fn destroy_cq(cq: *mut ibv_cq) -> c_int {
    // SAFETY: The CQ is a live one from `create_cq`.
    unsafe { free(ibv_cmd_destroy_cq(cq), cq) }
}

unsafe extern "C" fn create_qp(pd: *mut ibv_pd, init: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    // SAFETY: The PD and what the attributes name are live, and the QP is new.
    create(|qp| unsafe { command!(ibv_cmd_create_qp(pd, qp, init; request, reply)) })
}

unsafe extern "C" fn modify_qp(
    qp: *mut ibv_qp,
    attributes: *mut ibv_qp_attr,
    mask: c_int,
) -> c_int {
    // SAFETY: The QP is live, and the attributes that the mask names are set.
    unsafe { command!(ibv_cmd_modify_qp(qp, attributes, mask; request)) }
}

unsafe extern "C" fn query_qp(
    qp: *mut ibv_qp,
    attributes: *mut ibv_qp_attr,
    mask: c_int,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: The QP is live, and there is room for both structures.
    unsafe { command!(ibv_cmd_query_qp(qp, attributes, mask, init; request)) }
}

unsafe extern "C" fn destroy_qp(qp: *mut ibv_qp) -> c_int {
    // SAFETY: The QP is a live one from `create_qp`.
    unsafe { free(ibv_cmd_destroy_qp(qp), qp) }
}
