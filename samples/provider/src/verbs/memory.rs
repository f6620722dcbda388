// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Memory regions (MRs) and memory windows (MWs).

use super::plain;
use crate::{
    error::{check, ensure, errno_verb, pointer_verb, Result, EINVAL},
    explain,
    raw::object::Object,
    sys,
};
use ferro_abi::{
    memory::{Access, KEY_TAG_MASK},
    work::Bind,
};
use std::ffi::{c_int, c_void};

pub type Mr = Object<sys::verbs_mr, ()>;
type Mw = Object<sys::ibv_mw, ()>;

/// # Safety
///
/// `pd` is live, and the program lets the device access the range as `access` says.
pub unsafe extern "C" fn reg_mr(
    pd: *mut sys::ibv_pd,
    start: *mut c_void,
    bytes: usize,
    iova: u64,
    access: c_int,
) -> *mut sys::ibv_mr {
    pointer_verb("ibv_reg_mr", || {
        let mr = Mr::create(())?;
        // SAFETY: The PD is live and the header is a new `verbs_mr`. Only the kernel follows
        // `start`, and it checks the range.
        unsafe {
            command!(
                ibv_cmd_reg_mr(pd, start, bytes, iova, access, mr.header()),
                plain(),
                plain()
            )
        }
        .map_err(|error| {
            explain::reg_mr_failed(error, start.addr(), bytes, Access(access as u32))
        })?;
        Ok(mr.into_handle())
    })
}

/// # Safety
///
/// `pd` is live.
pub unsafe extern "C" fn reg_dmabuf_mr(
    pd: *mut sys::ibv_pd,
    offset: u64,
    bytes: usize,
    iova: u64,
    fd: c_int,
    access: c_int,
) -> *mut sys::ibv_mr {
    pointer_verb("ibv_reg_dmabuf_mr", || {
        let mr = Mr::create(())?;
        // SAFETY: The PD is live, the header is a new `verbs_mr`, and the kernel checks the rest.
        check(unsafe {
            sys::ibv_cmd_reg_dmabuf_mr(pd, offset, bytes, iova, fd, access, mr.header())
        })
        .map_err(|error| {
            explain::reg_dmabuf_mr_failed(
                error,
                fd,
                [offset, bytes as u64, iova],
                Access(access as u32),
            )
        })?;
        Ok(mr.into_handle())
    })
}

/// # Safety
///
/// `pd` is live, and `sges` has `count` entries.
pub unsafe extern "C" fn advise_mr(
    pd: *mut sys::ibv_pd,
    advice: sys::ib_uverbs_advise_mr_advice,
    flags: u32,
    sges: *mut sys::ibv_sge,
    count: u32,
) -> c_int {
    errno_verb("ibv_advise_mr", || {
        // SAFETY: The PD is live, and the command only reads the `count` SGEs.
        check(unsafe { sys::ibv_cmd_advise_mr(pd, advice, flags, sges, count) })
            .map_err(explain::advise_mr_failed)
    })
}

/// # Safety
///
/// `mr` is live, and what `changes` names is as for [`reg_mr`], except that `pd` may be null.
pub unsafe extern "C" fn rereg_mr(
    mr: *mut sys::verbs_mr,
    changes: c_int,
    pd: *mut sys::ibv_pd,
    start: *mut c_void,
    bytes: usize,
    access: c_int,
) -> c_int {
    errno_verb("ibv_rereg_mr", || {
        let changes = changes as u32;
        ensure(
            changes & sys::IBV_REREG_MR_CHANGE_PD == 0 || !pd.is_null(),
            EINVAL,
        )?;
        let iova = start.addr() as u64;
        // SAFETY: The MR is live. The command follows `pd` only with `CHANGE_PD`, for which it
        // was checked above. Only the kernel follows `start`.
        unsafe {
            command!(
                ibv_cmd_rereg_mr(mr, changes, start, bytes, iova, access, pd),
                plain(),
                plain()
            )
        }
        .map_err(
            |error| match changes & sys::IBV_REREG_MR_CHANGE_TRANSLATION {
                0 => error,
                _ => explain::reg_mr_failed(error, start.addr(), bytes, Access(access as u32)),
            },
        )
    })
}

/// # Safety
///
/// `mr` is live, and is not used again if this succeeds.
pub unsafe extern "C" fn dereg_mr(mr: *mut sys::verbs_mr) -> c_int {
    errno_verb("ibv_dereg_mr", || {
        // SAFETY: Every verb that makes a region makes an `Mr`, and the program gives it up.
        unsafe { Mr::destroy(mr, sys::ibv_cmd_dereg_mr) }.map(drop)
    })
}

/// # Safety
///
/// `pd` is live.
pub unsafe extern "C" fn import_mr(pd: *mut sys::ibv_pd, handle: u32) -> *mut sys::ibv_mr {
    pointer_verb("ibv_import_mr", || {
        let mr = Mr::create(())?;
        // SAFETY: The PD is live, the header is a new `verbs_mr`, and the kernel checks `handle`.
        check(unsafe { sys::ibv_cmd_query_mr(pd, mr.header(), handle) })?;
        Ok(mr.into_handle())
    })
}

/// # Safety
///
/// `mr` is live, and is not used again.
pub unsafe extern "C" fn unimport_mr(mr: *mut sys::ibv_mr) {
    // SAFETY: `import_mr` made this handle as an `Mr`, and the program gives it up.
    drop(unsafe { Mr::reclaim(mr) });
}

/// # Safety
///
/// `pd` is live.
pub unsafe extern "C" fn alloc_mw(
    pd: *mut sys::ibv_pd,
    kind: sys::ibv_mw_type,
) -> *mut sys::ibv_mw {
    pointer_verb("ibv_alloc_mw", || {
        // The request has one byte for the type, so an invalid value could truncate to a valid one.
        ensure(
            matches!(kind, sys::IBV_MW_TYPE_1 | sys::IBV_MW_TYPE_2),
            EINVAL,
        )?;
        let mw = Mw::create(())?;
        // SAFETY: The PD is live, and the header is a new `ibv_mw` for the command to fill in.
        unsafe { command!(ibv_cmd_alloc_mw(pd, kind, mw.header()), plain(), plain()) }?;
        Ok(mw.into_handle())
    })
}

/// # Safety
///
/// `mw` is live, and is not used again if this succeeds.
pub unsafe extern "C" fn dealloc_mw(mw: *mut sys::ibv_mw) -> c_int {
    errno_verb("ibv_dealloc_mw", || {
        // SAFETY: `alloc_mw` made this handle as an `Mw`, and the program gives it up.
        unsafe { Mw::destroy(mw, sys::ibv_cmd_dealloc_mw) }.map(drop)
    })
}

/// `key`, with its tag (the low byte) taken from `tagged`.
pub fn retag(key: u32, tagged: u32) -> u32 {
    key & !KEY_TAG_MASK | tagged & KEY_TAG_MASK
}

/// The operands of a WQE that binds `mw` as `info` says and gives it the tag of `new_key`.
///
/// # Safety
///
/// `mw` and `info.mr` are each null or live.
pub unsafe fn bind_operands(
    mw: *mut sys::ibv_mw,
    new_key: u32,
    info: &sys::ibv_mw_bind_info,
) -> Result<Bind> {
    // SAFETY: `as_ref` handles null. Otherwise both are live, and only their keys are read.
    let (mw, mr) = unsafe { (mw.as_ref().ok_or(EINVAL)?, info.mr.as_ref()) };
    require!(
        mr.is_some() || info.length == 0,
        EINVAL,
        "bind_info.mr is null"
    );
    Ok(Bind {
        address: info.addr,
        bytes: info.length,
        window_key: retag(mw.rkey, new_key),
        region_key: mr.map_or(0, |mr| mr.lkey),
        access: Access(info.mw_access_flags),
        ..Default::default()
    })
}
