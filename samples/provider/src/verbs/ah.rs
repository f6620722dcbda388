// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Address handles. The kernel validates an AH; the provider copies its path into each UD WQE.

use super::{context, Message};
use crate::{
    error::{check, errno_verb, pointer_verb, Result},
    explain,
    raw::object::Object,
    sys,
};
use ferro_abi::{limits::MAX_24_BITS, port::Mac, qp::Path, user::AhReply, work::Datagram};
use std::ffi::c_int;

struct Destination {
    path: Path,
    /// On RoCE, the next hop.
    mac: Mac,
}

type Ah = Object<sys::ibv_ah, Destination>;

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
        let path = path(unsafe { &*attr });
        let mut ah = Ah::create(Destination {
            path,
            mac: Mac::default(),
        })?;
        let mut reply = Message::new(AhReply::default());
        // SAFETY: The command reads the live PD and `attr`, and fills in the new AH's header.
        unsafe { command!(ibv_cmd_create_ah(pd, ah.header(), attr), reply) }.map_err(|error| {
            // SAFETY: The PD is live, and its context stays open for longer.
            explain::create_ah_failed(error, &path, || unsafe {
                context::port_tables((*pd).context, path.port)
            })
        })?;
        // Only RoCE has a next hop, and there the kernel has taken the hop limit from the route.
        if reply.private.destination_mac != Mac::default() {
            *ah.state_mut() = Destination {
                path: Path {
                    hop_limit: reply.private.hop_limit,
                    ..path
                },
                mac: reply.private.destination_mac,
            };
        }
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
    // SAFETY: Unless it is null, `ah` is an `Ah` that stays live while its path is copied.
    let ah = unsafe { Ah::from_nullable(ah) }
        .map_err(|error| error.because(format_args!("the address handle is null")))?;
    Ok(Datagram {
        path: ah.path,
        destination_mac: ah.mac,
        // Programs write the multicast QPN as 0xffffffff as well as 0xffffff.
        qpn: qpn & MAX_24_BITS,
        qkey,
        ..Default::default()
    })
}
