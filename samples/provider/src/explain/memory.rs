// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Why the kernel refused a verb about memory. It gives only an error number.

use crate::{error::Errno, sys};
use ferro_abi::{limits::PAGE_BYTES, memory::Access, user::MEMORY_COPY_ALIGNMENT};
use libc::{EBADF, EFAULT, EINVAL, ENOENT, ENOMEM, EOPNOTSUPP, EPERM};
use std::ffi::c_int;

const NEEDS_LOCAL_WRITE: &str = "REMOTE_WRITE and REMOTE_ATOMIC need IBV_ACCESS_LOCAL_WRITE too";

fn lacks_local_write(access: Access) -> bool {
    access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
        && !access.contains(Access::LOCAL_WRITE)
}

#[cold]
pub fn reg_mr_failed(error: Errno, start: usize, bytes: usize, access: Access) -> Errno {
    let is_on_demand = access.0 & sys::IBV_ACCESS_ON_DEMAND != 0;
    let cause = match error.0 {
        EINVAL if lacks_local_write(access) => NEEDS_LOCAL_WRITE,
        EINVAL if bytes == 0 => "the length is zero",
        EINVAL if is_on_demand && bytes == usize::MAX => {
            "an implicit region has the address and the iova 0"
        }
        EINVAL => {
            "a flag is unknown, the length exceeds max_mr_size, or the address and the iova \
             differ in their offset within a page"
        }
        EFAULT => "part of the range is not mapped, or is read-only but has a right to write",
        ENOMEM if is_on_demand => "the device has no region left",
        ENOMEM => "it would exceed `ulimit -l`, or the device has no region left",
        EOPNOTSUPP if access.0 & sys::IBV_ACCESS_FLUSH_PERSISTENT != 0 => {
            "the device has no persistent memory"
        }
        EOPNOTSUPP if is_on_demand => "the kernel lacks CONFIG_INFINIBAND_ON_DEMAND_PAGING",
        _ => return error,
    };
    error.because(format_args!(
        "{bytes} bytes at {start:#x} with access {access}: {cause}"
    ))
}

#[cold]
pub fn reg_dmabuf_mr_failed(
    error: Errno,
    fd: c_int,
    [offset, bytes, iova]: [u64; 3],
    access: Access,
) -> Errno {
    let allowed = Access::LOCAL_WRITE
        | Access::REMOTE_WRITE
        | Access::REMOTE_READ
        | Access::REMOTE_ATOMIC
        | Access::RELAXED_ORDERING;
    let cause = match error.0 {
        EINVAL if (offset ^ iova) % PAGE_BYTES as u64 != 0 => {
            "the offset and the iova differ in their offset within a page"
        }
        EINVAL if !allowed.contains(access) => {
            "a dma-buf takes only the rights to read and write, atomics and RELAXED_ORDERING"
        }
        EINVAL if lacks_local_write(access) => NEEDS_LOCAL_WRITE,
        EINVAL if bytes == 0 => "the length is zero",
        EINVAL => "the file is no dma-buf, or the range passes its end or exceeds max_mr_size",
        EBADF => "the file is not open",
        _ => return error,
    };
    error.because(format_args!(
        "{bytes} bytes at offset {offset:#x} of fd {fd} with access {access}: {cause}"
    ))
}

#[cold]
pub fn advise_mr_failed(error: Errno) -> Errno {
    let cause = match error.0 {
        ENOENT => "an lkey is not that of a region with IBV_ACCESS_ON_DEMAND",
        EPERM => "a region is in another PD, or the advice is to write what is read-only",
        EFAULT => "an SGE is not all inside its region, or part of it is not mapped",
        EOPNOTSUPP => "the advice is unknown",
        EINVAL => "a flag is unknown",
        _ => return error,
    };
    error.because(format_args!("{cause}"))
}

#[cold]
pub fn alloc_dm_failed(error: Errno, bytes: usize, alignment: u32) -> Errno {
    let cause = match error.0 {
        EINVAL => "the length is zero, or it or the alignment exceeds max_dm_size",
        ENOMEM => "no gap is that large; all programs share max_dm_size",
        _ => return error,
    };
    error.because(format_args!(
        "{bytes} bytes with log_align_req {alignment}: {cause}"
    ))
}

#[cold]
pub fn dm_copy_failed(error: Errno, offset: u64, bytes: usize) -> Errno {
    let what = format!("{bytes} bytes at offset {offset}");
    match error.0 {
        EINVAL if (offset | bytes as u64) % MEMORY_COPY_ALIGNMENT != 0 => error.because(
            format_args!("{what}: both must be multiples of {MEMORY_COPY_ALIGNMENT}"),
        ),
        EFAULT => error.because(format_args!(
            "{what}: they pass the end of the device memory, or the program's buffer is not mapped"
        )),
        _ => error,
    }
}

#[cold]
pub fn reg_dm_mr_failed(error: Errno, offset: u64, bytes: usize, access: u32) -> Errno {
    let access = Access(access);
    let cause = match error.0 {
        EINVAL if !access.contains(Access::ZERO_BASED) => "it needs IBV_ACCESS_ZERO_BASED",
        EINVAL if lacks_local_write(access) => NEEDS_LOCAL_WRITE,
        EINVAL => "the range passes the end of the device memory, or a flag does not apply to that",
        _ => return error,
    };
    error.because(format_args!(
        "{bytes} bytes at offset {offset} with access {access}: {cause}"
    ))
}
