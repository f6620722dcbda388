// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Address handles. The kernel checks one; its path then travels in each send that names it.

use super::{context, plain};
use crate::{
    error::{check, pointer, status, Result},
    explain,
    raw::object::Object,
    sys,
};
use ferro_abi::{limits::MAX_24_BITS, qp::Path, work::Datagram};
use std::ffi::c_int;

type AddressHandle = Object<sys::ibv_ah, Path>;

pub fn path(attributes: &sys::ibv_ah_attr) -> Path {
    let local = Path {
        destination_lid: attributes.dlid,
        port: attributes.port_num,
        service_level: attributes.sl,
        source_path_bits: attributes.src_path_bits,
        static_rate: attributes.static_rate,
        ..Default::default()
    };
    if attributes.is_global == 0 {
        return local;
    }
    let route = &attributes.grh;
    Path {
        global: 1,
        // SAFETY: Both members of the union are the same sixteen plain bytes.
        destination_gid: unsafe { route.dgid.raw },
        flow_label: route.flow_label,
        source_gid_index: route.sgid_index,
        hop_limit: route.hop_limit,
        traffic_class: route.traffic_class,
        ..local
    }
}

pub unsafe extern "C" fn create(
    pd: *mut sys::ibv_pd,
    attributes: *mut sys::ibv_ah_attr,
) -> *mut sys::ibv_ah {
    pointer("ibv_create_ah", || {
        // SAFETY: The verbs contract.
        let handle = AddressHandle::create(path(unsafe { &*attributes }))?;
        let mut reply = plain();
        // SAFETY: The verbs contract; the reply has the size given.
        check(unsafe {
            sys::ibv_cmd_create_ah(
                pd,
                handle.header(),
                attributes,
                reply.start(),
                reply.bytes(),
            )
        })
        .map_err(|error| {
            // SAFETY: By the verbs contract the PD and its context are alive.
            explain::address(error, &handle, || unsafe { context::tables((*pd).context) })
        })?;
        Ok(handle.release())
    })
}

pub unsafe extern "C" fn destroy(handle: *mut sys::ibv_ah) -> c_int {
    status("ibv_destroy_ah", || {
        // SAFETY: The verbs contract.
        unsafe { AddressHandle::destroy(handle, sys::ibv_cmd_destroy_ah) }.map(drop)
    })
}

/// The operands of a datagram.
///
/// # Safety
///
/// `handle` is null or a live address handle of ours.
#[inline(always)]
pub unsafe fn datagram(handle: *mut sys::ibv_ah, qpn: u32, qkey: u32) -> Result<Datagram> {
    Ok(Datagram {
        // SAFETY: The caller's promise.
        path: **unsafe { AddressHandle::required(handle) }
            .map_err(|error| error.because(format_args!("the address handle is null")))?,
        // Programs address a multicast group with 32 ones as well as with 24.
        qpn: qpn & MAX_24_BITS,
        qkey,
        ..Default::default()
    })
}
