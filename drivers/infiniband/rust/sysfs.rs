// SPDX-License-Identifier: GPL-2.0

//! The files that identify an adapter in sysfs. The core leaves them to drivers, but tools expect
//! them of every device.

use crate::{bindings, registration::driver_of, Driver};
use core::{marker::PhantomData, ptr};
use kernel::prelude::*;

type Show = unsafe extern "C" fn(
    *mut bindings::device,
    *mut bindings::device_attribute,
    *mut c_char,
) -> isize;

const fn read_only(name: &'static CStr, show: Show) -> bindings::device_attribute {
    let mut file: bindings::device_attribute = pin_init::zeroed();
    file.attr.name = kernel::str::as_char_ptr_in_const_context(name);
    file.attr.mode = 0o444;
    file.__bindgen_anon_1.show = Some(show);
    file
}

struct Files<T>(PhantomData<T>);

impl<T: Driver> Files<T> {
    const ADAPTER_TYPE: &'static bindings::device_attribute =
        &read_only(c"hca_type", adapter_type::<T>);
    const REVISION: &'static bindings::device_attribute = &read_only(c"hw_rev", revision::<T>);
    const BOARD_ID: &'static bindings::device_attribute = &read_only(c"board_id", board_id::<T>);

    const LIST: &'static [*const bindings::attribute; 4] = &[
        &Self::ADAPTER_TYPE.attr,
        &Self::REVISION.attr,
        &Self::BOARD_ID.attr,
        ptr::null(),
    ];

    const GROUP: &'static bindings::attribute_group = &{
        let mut group: bindings::attribute_group = pin_init::zeroed();
        group.__bindgen_anon_2.attrs_const = Self::LIST.as_ptr();
        group
    };
}

pub(crate) const fn install<T: Driver>(ops: &mut bindings::ib_device_ops) {
    ops.device_group = Files::<T>::GROUP;
}

/// # Safety
///
/// `page` is the buffer of a `show` callback.
unsafe fn emit_line(page: *mut c_char, text: &CStr) -> isize {
    // SAFETY: The caller passes sysfs' page, and the format takes one C string.
    unsafe { bindings::sysfs_emit(page, c"%s\n".as_char_ptr(), text.as_char_ptr()) as isize }
}

/// # Safety
///
/// Only sysfs calls this, as `show`.
unsafe extern "C" fn adapter_type<T: Driver>(
    _: *mut bindings::device,
    _: *mut bindings::device_attribute,
    page: *mut c_char,
) -> isize {
    // SAFETY: This is a `show` callback, and `page` is its buffer.
    unsafe { emit_line(page, T::ADAPTER_TYPE) }
}

/// # Safety
///
/// Only sysfs calls this, as `show`.
unsafe extern "C" fn board_id<T: Driver>(
    _: *mut bindings::device,
    _: *mut bindings::device_attribute,
    page: *mut c_char,
) -> isize {
    // SAFETY: This is a `show` callback, and `page` is its buffer.
    unsafe { emit_line(page, T::BOARD_ID) }
}

/// # Safety
///
/// Only sysfs calls this, as `show` of a file of a device registered for `T`.
unsafe extern "C" fn revision<T: Driver>(
    device: *mut bindings::device,
    _: *mut bindings::device_attribute,
    page: *mut c_char,
) -> isize {
    // SAFETY: The core puts the group on our device and on its copies in other namespaces, from
    // which the helper finds the owner. Unregistering removes the files, and waits for readers.
    let driver = unsafe { driver_of::<T>(bindings::rdma_helper_device_from(device)) };
    let revision: c_uint = driver.query_device().properties.hw_ver;
    // SAFETY: `page` is this callback's buffer, and the format takes one unsigned number.
    unsafe { bindings::sysfs_emit(page, c"%x\n".as_char_ptr(), revision) as isize }
}
