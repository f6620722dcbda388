// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Registration with libibverbs.

use super::context;
use crate::{error::pointer_verb, raw::object::Object, sys};
use ferro_abi::{
    registers::{DEVICE_ID, VENDOR_ID},
    user::USER_ABI_VERSION,
};
use std::ptr;

type Device = Object<sys::verbs_device, ()>;

const fn match_entry(kind: u32, vendor: u16, device: u16) -> sys::verbs_match_ent {
    sys::verbs_match_ent {
        driver_data: ptr::null_mut(),
        u: sys::verbs_match_ent__bindgen_ty_1 { driver_id: 0 },
        vendor,
        device,
        kind: kind as u8,
    }
}

const MATCHES: &[sys::verbs_match_ent] = &[
    match_entry(sys::VERBS_MATCH_PCI, VENDOR_ID, DEVICE_ID),
    match_entry(sys::VERBS_MATCH_SENTINEL, 0, 0),
];

/// libibverbs rejects a driver of another ABI version, with a warning that names both.
const OPERATIONS: &sys::verbs_device_ops = &sys::verbs_device_ops {
    name: c"ferro".as_ptr(),
    match_min_abi_version: USER_ABI_VERSION,
    match_max_abi_version: USER_ABI_VERSION,
    match_table: MATCHES.as_ptr(),
    static_providers: ptr::null_mut(),
    match_device: None,
    alloc_context: Some(context::open),
    import_context: Some(context::import),
    alloc_device: Some(alloc),
    uninit_device: Some(free),
};

#[used]
#[link_section = ".init_array"]
static REGISTER_ON_LOAD: extern "C" fn() = register;

extern "C" fn register() {
    // SAFETY: libibverbs keeps the pointer, and the table and all that it points to are static.
    unsafe { sys::verbs_register_driver(OPERATIONS) }
}

extern "C" fn alloc(_: *mut sys::verbs_sysfs_dev) -> *mut sys::verbs_device {
    pointer_verb("ibv_get_device_list", || {
        Ok(Device::create(())?.into_handle())
    })
}

/// # Safety
///
/// `device` came from [`alloc`], and is not used again.
unsafe extern "C" fn free(device: *mut sys::verbs_device) {
    // SAFETY: `alloc` made it as a `Device`, and libibverbs has dropped its last reference.
    drop(unsafe { Device::reclaim(device) });
}
