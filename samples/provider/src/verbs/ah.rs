// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Address handles. The kernel validates an AH; the provider copies its path into each UD WQE.

use super::{context, plain};
use crate::{
    error::{check, errno_verb, pointer_verb, Result},
    explain,
    raw::object::Object,
    sys,
};
use ferro_abi::{limits::MAX_24_BITS, qp::Path, work::Datagram};
use std::ffi::c_int;

type Ah = Object<sys::ibv_ah, Path>;

pub fn path(attr: &sys::ibv_ah_attr) -> Path {
    let local = Path {
        destination_lid: attr.dlid,
        port: attr.port_num,
        service_level: attr.sl,
        source_path_bits: attr.src_path_bits,
        static_rate: attr.static_rate,
        ..Default::default()
    };
    if attr.is_global == 0 {
        return local;
    }
    let grh = &attr.grh;
    Path {
        global: 1,
        // SAFETY: Both members of the union cover all sixteen bytes, and any bits are valid.
        destination_gid: unsafe { grh.dgid.raw },
        flow_label: grh.flow_label,
        source_gid_index: grh.sgid_index,
        hop_limit: grh.hop_limit,
        traffic_class: grh.traffic_class,
        ..local
    }
}

/// # Safety
///
/// `pd` is live, and `attr` is readable.
pub unsafe extern "C" fn create_ah(
    pd: *mut sys::ibv_pd,
    attr: *mut sys::ibv_ah_attr,
) -> *mut sys::ibv_ah {
    pointer_verb("ibv_create_ah", || {
        // SAFETY: The caller's `attr` is readable, and is only copied here.
        let ah = Ah::create(path(unsafe { &*attr }))?;
        // SAFETY: The command reads the live PD and `attr`, and fills in the new AH's header.
        unsafe { command!(ibv_cmd_create_ah(pd, ah.header(), attr), plain()) }.map_err(
            |error| {
                // SAFETY: The PD is live, and its context stays open for longer.
                explain::create_ah_failed(error, &ah, || unsafe {
                    context::table_sizes((*pd).context)
                })
            },
        )?;
        Ok(ah.into_handle())
    })
}

/// # Safety
///
/// `ah` is live, and is not used again if this succeeds.
pub unsafe extern "C" fn destroy_ah(ah: *mut sys::ibv_ah) -> c_int {
    errno_verb("ibv_destroy_ah", || {
        // SAFETY: `create_ah` made this handle as an `Ah`, and the program gives it up.
        unsafe { Ah::destroy(ah, sys::ibv_cmd_destroy_ah) }.map(drop)
    })
}

/// The operands of a UD send WQE.
///
/// # Safety
///
/// `ah` is null or a live AH.
#[inline(always)]
pub unsafe fn ud_operands(ah: *mut sys::ibv_ah, qpn: u32, qkey: u32) -> Result<Datagram> {
    Ok(Datagram {
        // SAFETY: Unless it is null, `ah` is an `Ah` that stays live while its path is copied.
        path: **unsafe { Ah::from_nullable(ah) }
            .map_err(|error| error.because(format_args!("the address handle is null")))?,
        // Programs write the multicast QPN as 0xffffffff as well as 0xffffff.
        qpn: qpn & MAX_24_BITS,
        qkey,
        ..Default::default()
    })
}
