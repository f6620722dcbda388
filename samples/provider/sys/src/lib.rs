// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Bindings of libibverbs' private interface for providers.
//!
//! Where that differs between releases of rdma-core, this crate has the oldest form. Each later
//! argument is an optional pointer.

#[allow(warnings, clippy::all, clippy::pedantic, clippy::restriction)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/driver.rs"));
}

pub use generated::*;

use std::ffi::c_int;

extern "C" {
    /// Offers a provider to libibverbs, which keeps the pointer.
    #[link_name = concat!("verbs_register_driver_", env!("PRIVATE_ABI"))]
    pub fn verbs_register_driver(operations: *const verbs_device_ops);
}

/// # Safety
///
/// As for libibverbs' function of this name.
pub unsafe fn ibv_cmd_get_context(
    context: *mut verbs_context,
    request: *mut ibv_get_context,
    request_bytes: usize,
    reply: *mut ib_uverbs_get_context_resp,
    reply_bytes: usize,
) -> c_int {
    // SAFETY: The caller vouches for its arguments, and null stands for no capability files.
    unsafe {
        generated::ibv_cmd_get_context(
            context,
            request,
            request_bytes,
            #[cfg(since_57)]
            std::ptr::null_mut(),
            reply,
            reply_bytes,
        )
    }
}

/// # Safety
///
/// As for libibverbs' function of this name.
#[expect(clippy::too_many_arguments, reason = "it mirrors the C function")]
pub unsafe fn ibv_cmd_create_cq_ex(
    context: *mut ibv_context,
    attributes: *const ibv_cq_init_attr_ex,
    cq: *mut verbs_cq,
    request: *mut ibv_create_cq_ex,
    request_bytes: usize,
    reply: *mut ib_uverbs_ex_create_cq_resp,
    reply_bytes: usize,
    flags: u32,
) -> c_int {
    // SAFETY: The caller vouches for its arguments, and null stands for no buffer of the program's.
    unsafe {
        generated::ibv_cmd_create_cq_ex(
            context,
            attributes,
            #[cfg(since_59)]
            std::ptr::null_mut(),
            cq,
            request,
            request_bytes,
            reply,
            reply_bytes,
            flags,
        )
    }
}

/// # Safety
///
/// As for libibverbs' function of this name.
pub unsafe fn ibv_cmd_create_qp_ex2(
    context: *mut ibv_context,
    qp: *mut verbs_qp,
    attributes: *mut ibv_qp_init_attr_ex,
    request: *mut ibv_create_qp_ex,
    request_bytes: usize,
    reply: *mut ib_uverbs_ex_create_qp_resp,
    reply_bytes: usize,
) -> c_int {
    // SAFETY: The caller vouches for its arguments, and the last one is optional.
    unsafe {
        generated::ibv_cmd_create_qp_ex2(
            context,
            qp,
            attributes,
            request,
            request_bytes,
            reply,
            reply_bytes,
            #[cfg(since_64)]
            std::ptr::null_mut(),
        )
    }
}

/// # Safety
///
/// As for libibverbs' function of this name.
pub unsafe fn ibv_cmd_reg_dmabuf_mr(
    pd: *mut ibv_pd,
    offset: u64,
    bytes: usize,
    iova: u64,
    fd: c_int,
    access: c_int,
    mr: *mut verbs_mr,
) -> c_int {
    // SAFETY: The caller vouches for its arguments, and null stands for no driver's attributes.
    unsafe {
        generated::ibv_cmd_reg_dmabuf_mr(
            pd,
            offset,
            bytes,
            iova,
            fd,
            access,
            mr,
            #[cfg(since_54)]
            std::ptr::null_mut(),
        )
    }
}
