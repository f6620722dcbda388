// SPDX-License-Identifier: GPL-2.0

//! Ports and their tables.

use crate::{
    bindings,
    object::errno,
    registration::{driver_of, shared_of},
    verbs::slot,
    Driver,
};
use kernel::{num::Bounded, prelude::*};

/// A global identifier, in the order of the wire.
pub type Gid = [u8; 16];

/// What a device's ports speak.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkLayer {
    /// InfiniBand.
    Infiniband,
    /// RoCEv2, which needs [`HasRoce`](crate::roce::HasRoce).
    Roce,
}

c_enum! {
    /// The logical state of a port.
    pub enum PortState {
        Down = IB_PORT_DOWN,
        Init = IB_PORT_INIT,
        Armed = IB_PORT_ARMED,
        Active = IB_PORT_ACTIVE,
    }
}

c_enum! {
    /// The most payload that a packet carries.
    pub enum Mtu {
        Bytes256 = IB_MTU_256,
        Bytes512 = IB_MTU_512,
        Bytes1024 = IB_MTU_1024,
        Bytes2048 = IB_MTU_2048,
        Bytes4096 = IB_MTU_4096,
    }
}

c_fields! {
    /// The plain numbers of a port, coded as in InfiniBand's PortInfo.
    pub struct PortProperties: ib_port_attr {
        port_cap_flags: u32,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        lid: u32,
        sm_lid: u32,
        sm_sl: u8,
        max_vl_num: u8,
        subnet_timeout: u8,
        active_width: u8,
        active_speed: u16,
        phys_state: u8,
    }
}

/// A port as it is now.
#[derive(Clone, Copy, Debug)]
pub struct PortAttributes {
    /// The logical state.
    pub state: PortState,
    /// The largest MTU that the port supports.
    pub max_mtu: Mtu,
    /// The MTU of the link.
    pub active_mtu: Mtu,
    /// How many of the low bits of its LID are path bits.
    pub lmc: Bounded<u8, 3>,
    /// Everything else.
    pub properties: PortProperties,
}

pub(crate) const fn install<T: Driver>(ops: &mut bindings::ib_device_ops) {
    ops.get_port_immutable = Some(immutable::<T>);
    ops.get_link_layer = Some(link_layer::<T>);
    ops.query_port = Some(query::<T>);
    ops.modify_port = slot(T::HAS_MODIFY_PORT_CAPABILITIES, Some(modify::<T>));
    ops.query_gid = Some(query_gid::<T>);
    ops.query_pkey = Some(query_pkey::<T>);
}

/// # Safety
///
/// Only the core calls this, as `get_port_immutable` of a device registered for `T`.
unsafe extern "C" fn immutable<T: Driver>(
    device: *mut bindings::ib_device,
    _port: u32,
    raw: *mut bindings::ib_port_immutable,
) -> c_int {
    // SAFETY: The core passes our device and a zeroed structure to fill in.
    let (config, raw) = unsafe { (&shared_of::<T>(device).config, &mut *raw) };
    raw.pkey_tbl_len = config.pkeys.into();
    raw.gid_tbl_len = config.gids.into();
    let is_managed = T::VERBS.ops.process_mad.is_some();
    raw.core_cap_flags = match (config.link_layer, is_managed) {
        (LinkLayer::Infiniband, true) => bindings::RDMA_CORE_PORT_IBA_IB,
        (LinkLayer::Infiniband, false) => bindings::RDMA_CORE_CAP_PROT_IB,
        (LinkLayer::Roce, true) => bindings::RDMA_CORE_PORT_IBA_ROCE_UDP_ENCAP,
        (LinkLayer::Roce, false) => {
            bindings::RDMA_CORE_CAP_PROT_ROCE_UDP_ENCAP | bindings::RDMA_CORE_CAP_ETH_AH
        }
    };
    raw.max_mad_size = if is_managed {
        bindings::IB_MGMT_MAD_SIZE
    } else {
        0
    };
    0
}

/// # Safety
///
/// Only the core calls this, as `get_link_layer` of a device registered for `T`.
unsafe extern "C" fn link_layer<T: Driver>(
    device: *mut bindings::ib_device,
    _port: u32,
) -> bindings::rdma_link_layer {
    // SAFETY: The core passes our device.
    match unsafe { shared_of::<T>(device) }.config.link_layer {
        LinkLayer::Infiniband => bindings::IB_LINK_LAYER_INFINIBAND,
        LinkLayer::Roce => bindings::IB_LINK_LAYER_ETHERNET,
    }
}

/// # Safety
///
/// Only the core calls this, as `query_port` of a device registered for `T`.
unsafe extern "C" fn query<T: Driver>(
    device: *mut bindings::ib_device,
    port: u32,
    raw: *mut bindings::ib_port_attr,
) -> c_int {
    // SAFETY: The core passes our device and zeroed attributes to fill in.
    let (shared, raw) = unsafe { (shared_of::<T>(device), &mut *raw) };
    errno(|| {
        let attributes = shared.driver.query_port(port)?;
        attributes.properties.store(raw);
        raw.lmc = attributes.lmc.get();
        raw.state = attributes.state as u32;
        raw.max_mtu = attributes.max_mtu as u32;
        raw.active_mtu = attributes.active_mtu as u32;
        raw.set_ip_gids((shared.config.link_layer == LinkLayer::Roce).into());
        // The core sized its caches by the first answer and indexes them by this one.
        raw.pkey_tbl_len = shared.config.pkeys;
        raw.gid_tbl_len = shared.config.gids.into();
        Ok(())
    })
}

/// # Safety
///
/// Only the core calls this, as `modify_port` of a device registered for `T`.
unsafe extern "C" fn modify<T: Driver>(
    device: *mut bindings::ib_device,
    port: u32,
    mask: c_int,
    change: *mut bindings::ib_port_modify,
) -> c_int {
    // SAFETY: The core passes our device and the change to make.
    let (driver, change) = unsafe { (driver_of::<T>(device), &*change) };
    errno(|| match mask {
        0 => driver.modify_port_capabilities(
            port,
            change.set_port_cap_mask,
            change.clr_port_cap_mask,
        ),
        _ => Err(EOPNOTSUPP),
    })
}

/// # Safety
///
/// Only the core calls this, as `query_gid` of a device registered for `T`.
unsafe extern "C" fn query_gid<T: Driver>(
    device: *mut bindings::ib_device,
    port: u32,
    index: c_int,
    gid: *mut bindings::ib_gid,
) -> c_int {
    errno(|| {
        // SAFETY: The core passes our device.
        let raw = unsafe { driver_of::<T>(device) }.query_gid(port, index.try_into()?)?;
        // SAFETY: The core passes room for a GID.
        unsafe { gid.write(bindings::ib_gid { raw }) };
        Ok(())
    })
}

/// # Safety
///
/// Only the core calls this, as `query_pkey` of a device registered for `T`.
unsafe extern "C" fn query_pkey<T: Driver>(
    device: *mut bindings::ib_device,
    port: u32,
    index: u16,
    pkey: *mut u16,
) -> c_int {
    errno(|| {
        // SAFETY: The core passes our device, and room for a P_Key.
        unsafe { pkey.write(driver_of::<T>(device).query_pkey(port, index)?) };
        Ok(())
    })
}
