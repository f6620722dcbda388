// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Memory regions and memory windows.

use super::plain;
use crate::{
    error::{check, ensure, pointer, status, Result, EINVAL},
    explain,
    raw::object::Object,
    sys,
};
use ferro_abi::{
    memory::{Access, KEY_TAG_MASK},
    work::Bind,
};
use std::ffi::{c_int, c_void};

type Region = Object<sys::verbs_mr, ()>;
type Window = Object<sys::ibv_mw, ()>;

pub unsafe extern "C" fn register(
    pd: *mut sys::ibv_pd,
    start: *mut c_void,
    bytes: usize,
    iova: u64,
    access: c_int,
) -> *mut sys::ibv_mr {
    pointer("ibv_reg_mr", || {
        let region = Region::create(())?;
        let (mut request, mut reply) = (plain(), plain());
        // SAFETY: The verbs contract.
        check(unsafe {
            command!(
                ibv_cmd_reg_mr(pd, start, bytes, iova, access, region.header()),
                request,
                reply
            )
        })
        .map_err(|error| {
            explain::registration(error, start.addr(), bytes, Access(access as u32))
        })?;
        Ok(region.release())
    })
}

pub unsafe extern "C" fn reregister(
    region: *mut sys::verbs_mr,
    changes: c_int,
    pd: *mut sys::ibv_pd,
    start: *mut c_void,
    bytes: usize,
    access: c_int,
) -> c_int {
    status("ibv_rereg_mr", || {
        let changes = changes as u32;
        ensure(
            changes & sys::IBV_REREG_MR_CHANGE_PD == 0 || !pd.is_null(),
            EINVAL,
        )?;
        let iova = start.addr() as u64;
        let (mut request, mut reply) = (plain(), plain());
        // SAFETY: The verbs contract.
        check(unsafe {
            command!(
                ibv_cmd_rereg_mr(region, changes, start, bytes, iova, access, pd),
                request,
                reply
            )
        })
        .map_err(
            |error| match changes & sys::IBV_REREG_MR_CHANGE_TRANSLATION {
                0 => error,
                _ => explain::registration(error, start.addr(), bytes, Access(access as u32)),
            },
        )
    })
}

pub unsafe extern "C" fn deregister(region: *mut sys::verbs_mr) -> c_int {
    status("ibv_dereg_mr", || {
        // SAFETY: The verbs contract.
        unsafe { Region::destroy(region, sys::ibv_cmd_dereg_mr) }.map(drop)
    })
}

pub unsafe extern "C" fn import(pd: *mut sys::ibv_pd, handle: u32) -> *mut sys::ibv_mr {
    pointer("ibv_import_mr", || {
        let region = Region::create(())?;
        // SAFETY: The verbs contract.
        check(unsafe { sys::ibv_cmd_query_mr(pd, region.header(), handle) })?;
        Ok(region.release())
    })
}

pub unsafe extern "C" fn unimport(region: *mut sys::ibv_mr) {
    // SAFETY: The verbs contract.
    drop(unsafe { Region::reclaim(region) });
}

pub unsafe extern "C" fn alloc_window(
    pd: *mut sys::ibv_pd,
    kind: sys::ibv_mw_type,
) -> *mut sys::ibv_mw {
    pointer("ibv_alloc_mw", || {
        // The request has one byte for the type, so a wild value could pass for a good one.
        ensure(
            matches!(kind, sys::IBV_MW_TYPE_1 | sys::IBV_MW_TYPE_2),
            EINVAL,
        )?;
        let window = Window::create(())?;
        let (mut request, mut reply) = (plain(), plain());
        // SAFETY: The verbs contract.
        check(unsafe { command!(ibv_cmd_alloc_mw(pd, kind, window.header()), request, reply) })?;
        Ok(window.release())
    })
}

pub unsafe extern "C" fn dealloc_window(window: *mut sys::ibv_mw) -> c_int {
    status("ibv_dealloc_mw", || {
        // SAFETY: The verbs contract.
        unsafe { Window::destroy(window, sys::ibv_cmd_dealloc_mw) }.map(drop)
    })
}

/// The key of a window, with the tag of `tagged`.
pub fn retag(key: u32, tagged: u32) -> u32 {
    key & !KEY_TAG_MASK | tagged & KEY_TAG_MASK
}

/// The operands that bind `window` as `target` says and give it the tag of `new_key`.
///
/// # Safety
///
/// `window` and the region in `target` are each null or alive.
pub unsafe fn bind(
    window: *mut sys::ibv_mw,
    new_key: u32,
    target: &sys::ibv_mw_bind_info,
) -> Result<Bind> {
    // SAFETY: The caller's promise.
    let (window, region) = unsafe { (window.as_ref().ok_or(EINVAL)?, target.mr.as_ref()) };
    require!(
        region.is_some() || target.length == 0,
        EINVAL,
        "bind_info.mr is null"
    );
    Ok(Bind {
        address: target.addr,
        bytes: target.length,
        window_key: retag(window.rkey, new_key),
        region_key: region.map_or(0, |region| region.lkey),
        access: Access(target.mw_access_flags),
        ..Default::default()
    })
}
