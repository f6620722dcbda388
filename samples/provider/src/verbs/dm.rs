// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Device memory (DM). No BAR shows it, so each copy is a system call.

use super::memory::Mr;
use crate::{
    error::{check, errno_verb, pointer_verb, Errno, Result, EINVAL},
    explain,
    raw::object::{Object, Owned},
    sys,
};
use ferro_abi::user::{MemoryCopy, MEMORY_COPY_HANDLE, MEMORY_COPY_METHOD};
use std::{
    ffi::{c_int, c_uint, c_void},
    ptr,
};

type Dm = Object<sys::verbs_dm, ()>;

/// `RDMA_VERBS_IOCTL`.
const VERBS_IOCTL: libc::Ioctl = libc::_IOWR::<sys::ib_uverbs_ioctl_hdr>(0x1b, 1);

/// A call of the driver's method. libibverbs builds these only with macros.
#[repr(C)]
struct Call {
    header: sys::ib_uverbs_ioctl_hdr,
    attributes: [sys::ib_uverbs_attr; 2],
}

/// Has the driver copy.
///
/// # Safety
///
/// `dm` has a live context, and the caller's `request.bytes` at `request.address` may be read, and
/// unless `request.write` is set also written.
unsafe fn copy(dm: *mut sys::ibv_dm, request: MemoryCopy) -> Result {
    // SAFETY: The caller vouches for the handle and its context.
    let (handle, fd) = unsafe { ((*dm).handle, (*(*dm).context).cmd_fd) };
    let attribute = |attr_id, len: usize, data| {
        let mut attribute = sys::ib_uverbs_attr {
            attr_id,
            len: len as u16,
            flags: sys::UVERBS_ATTR_F_MANDATORY as u16,
            ..Default::default()
        };
        attribute.__bindgen_anon_1.data = data;
        attribute
    };
    let address = (&raw const request).expose_provenance() as u64;
    let mut call = Call {
        header: sys::ib_uverbs_ioctl_hdr {
            length: size_of::<Call>() as u16,
            object_id: sys::UVERBS_OBJECT_DM as u16,
            method_id: MEMORY_COPY_METHOD,
            num_attrs: 2,
            driver_id: sys::RDMA_DRIVER_UNKNOWN,
            ..Default::default()
        },
        attributes: [
            attribute(MEMORY_COPY_HANDLE, 0, handle.into()),
            attribute(
                sys::UVERBS_ATTR_UHW_IN as u16,
                size_of_val(&request),
                address,
            ),
        ],
    };
    // SAFETY: The kernel accesses `call`, `request`, and the memory that the caller vouches for.
    match unsafe { libc::ioctl(fd, VERBS_IOCTL, &raw mut call) } {
        0 => Ok(()),
        _ => Err(Errno::last()),
    }
}

/// # Safety
///
/// As for [`copy`].
unsafe fn copy_verb(
    verb: &str,
    dm: *mut sys::ibv_dm,
    offset: u64,
    host: *const c_void,
    bytes: usize,
    write: bool,
) -> c_int {
    let request = MemoryCopy {
        offset,
        address: host.expose_provenance() as u64,
        bytes: bytes as u64,
        write: write.into(),
        ..Default::default()
    };
    errno_verb(verb, || {
        // SAFETY: The contract is the same.
        unsafe { copy(dm, request) }.map_err(|error| explain::dm_copy_failed(error, offset, bytes))
    })
}

/// # Safety
///
/// `dm` is live, and `from` has `bytes` readable bytes.
unsafe extern "C" fn write(
    dm: *mut sys::ibv_dm,
    offset: u64,
    from: *const c_void,
    bytes: usize,
) -> c_int {
    // SAFETY: A write only reads `from`.
    unsafe { copy_verb("ibv_memcpy_to_dm", dm, offset, from, bytes, true) }
}

/// # Safety
///
/// `dm` is live, and `to` has `bytes` writable bytes.
unsafe extern "C" fn read(
    to: *mut c_void,
    dm: *mut sys::ibv_dm,
    offset: u64,
    bytes: usize,
) -> c_int {
    // SAFETY: The caller lets us write `to`.
    unsafe { copy_verb("ibv_memcpy_from_dm", dm, offset, to, bytes, false) }
}

/// An object that has yet to get the kernel's handle.
fn new_dm(context: *mut sys::ibv_context) -> Result<Owned<sys::verbs_dm, ()>> {
    let dm = Dm::create(())?;
    // SAFETY: The header is a new `verbs_dm`, which nobody else has.
    let header = unsafe { &mut (*dm.header()).dm };
    header.memcpy_to_dm = Some(write);
    header.memcpy_from_dm = Some(read);
    (header.context, header.comp_mask) = (context, sys::IBV_DM_MASK_HANDLE);
    Ok(dm)
}

/// # Safety
///
/// `context` is live, and `attr` is readable.
pub unsafe extern "C" fn alloc(
    context: *mut sys::ibv_context,
    attr: *mut sys::ibv_alloc_dm_attr,
) -> *mut sys::ibv_dm {
    pointer_verb("ibv_alloc_dm", || {
        // SAFETY: The caller's attributes are readable.
        let attr = unsafe { &*attr };
        require!(attr.comp_mask == 0, EINVAL, "comp_mask must be 0");
        let dm = new_dm(context)?;
        // SAFETY: The context is live, the header is a `verbs_dm`, and the link may be null.
        check(unsafe { sys::ibv_cmd_alloc_dm(context, attr, dm.header(), ptr::null_mut()) })
            .map_err(|error| explain::alloc_dm_failed(error, attr.length, attr.log_align_req))?;
        Ok(dm.into_handle())
    })
}

/// # Safety
///
/// `dm` is live, and is not used again if this succeeds.
pub unsafe extern "C" fn free(dm: *mut sys::ibv_dm) -> c_int {
    errno_verb("ibv_free_dm", || {
        // SAFETY: `new_dm` made this handle as a `Dm`, and the program gives it up.
        unsafe { Dm::destroy(dm.cast(), sys::ibv_cmd_free_dm) }.map(drop)
    })
}

/// # Safety
///
/// `context` is live.
pub unsafe extern "C" fn import(context: *mut sys::ibv_context, handle: u32) -> *mut sys::ibv_dm {
    pointer_verb("ibv_import_dm", || {
        let dm = new_dm(context)?;
        let header = dm.header();
        // SAFETY: The header is ours, with a live context. A copy of nothing only checks the handle.
        unsafe {
            ((*header).handle, (*header).dm.handle) = (handle, handle);
            copy(header.cast(), MemoryCopy::default())
        }?;
        Ok(dm.into_handle())
    })
}

/// # Safety
///
/// `dm` is live, and is not used again.
pub unsafe extern "C" fn unimport(dm: *mut sys::ibv_dm) {
    // SAFETY: `new_dm` made this handle as a `Dm`, and the program gives it up.
    drop(unsafe { Dm::reclaim(dm) });
}

/// # Safety
///
/// `pd` and `dm` are live.
pub unsafe extern "C" fn register(
    pd: *mut sys::ibv_pd,
    dm: *mut sys::ibv_dm,
    offset: u64,
    bytes: usize,
    access: c_uint,
) -> *mut sys::ibv_mr {
    pointer_verb("ibv_reg_dm_mr", || {
        let mr = Mr::create(())?;
        // SAFETY: The PD is live, `dm` starts a `verbs_dm`, the header is a new `verbs_mr`, and the
        // link may be null.
        check(unsafe {
            sys::ibv_cmd_reg_dm_mr(
                pd,
                dm.cast(),
                offset,
                bytes,
                access,
                mr.header(),
                ptr::null_mut(),
            )
        })
        .map_err(|error| explain::reg_dm_mr_failed(error, offset, bytes, access))?;
        Ok(mr.into_handle())
    })
}
