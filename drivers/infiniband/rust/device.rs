// SPDX-License-Identifier: GPL-2.0

//! The device: what a driver implements, and what it says of its hardware.

use crate::{
    bindings, context, cq,
    object::errno,
    pd,
    port::{Gid, PortAttributes},
    qp,
    registration::{driver_of, shared_of},
    udata::Udata,
    verbs::{slot, Verbs},
};
use core::fmt::Write as _;
use kernel::{error::VTABLE_DEFAULT_ERROR, prelude::*, str::NullTerminatedFormatter};

/// A node's description, padded with zeros.
pub type Description = [u8; bindings::IB_DEVICE_NODE_DESC_MAX as usize];

/// A value of `enum rdma_driver_id`, by which libibverbs may pick a provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DriverId(pub(crate) u32);

impl DriverId {
    /// For a driver that has not been assigned an id.
    pub const UNKNOWN: Self = Self(bindings::RDMA_DRIVER_UNKNOWN);

    /// An id that has been assigned.
    ///
    /// # Safety
    ///
    /// No other driver has `id`. C drivers look devices up by theirs, and cast what they find.
    pub const unsafe fn new(id: u32) -> Self {
        Self(id)
    }
}

/// A verbs driver's device, and the types of the objects that every device has.
///
/// The methods may sleep. Ports are numbered from 1.
#[vtable]
pub trait Driver: Send + Sync + Sized {
    /// A process's handle on the device.
    type Context: context::Operations<Self>;
    /// A protection domain.
    type Pd: pd::Operations<Self>;
    /// A completion queue.
    type Cq: cq::Operations<Self>;
    /// A queue pair.
    type Qp: qp::Operations<Self>;

    /// The driver's id.
    const ID: DriverId;

    /// Which optional kinds of object the device has.
    const VERBS: Verbs<Self> = Verbs::BASIC;

    /// The kind of adapter, as in sysfs' `hca_type` and `ibstat`.
    const ADAPTER_TYPE: &'static CStr = c"unknown";
    /// The model of the board, as in sysfs' `board_id` and `ibv_devinfo`.
    const BOARD_ID: &'static CStr = c"unknown";

    /// The version of the driver's ABI towards its provider.
    const USER_ABI_VERSION: u32;

    /// The names of each port's counters, as in `hw_counters` and `rdma statistic`.
    const COUNTERS: &'static [&'static CStr] = &[];

    /// Describes the device.
    fn query_device(&self) -> DeviceAttributes;

    /// Describes a port as it is now.
    fn query_port(&self, port: u32) -> Result<PortAttributes>;

    /// Reads an entry of an InfiniBand port's GID table.
    fn query_gid(&self, port: u32, index: u32) -> Result<Gid>;

    /// Reads an entry of a port's P_Key table.
    fn query_pkey(&self, port: u32, index: u16) -> Result<u16>;

    /// Sets and clears bits of a port's capability mask.
    fn modify_port_capabilities(&self, _port: u32, _set: u32, _clear: u32) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Changes the text by which the node introduces itself to the subnet.
    fn set_description(&self, _text: &Description) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Fills in a port's counters, in the order of [`Self::COUNTERS`].
    fn read_counters(&self, _port: u32, _values: &mut [u64]) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }
}

c_flags! {
    /// Optional abilities of a device.
    pub struct Capabilities(u64) {
        BAD_PKEY_COUNTER = IB_DEVICE_BAD_PKEY_CNTR,
        BAD_QKEY_COUNTER = IB_DEVICE_BAD_QKEY_CNTR,
        AUTOMATIC_PATH_MIGRATION = IB_DEVICE_AUTO_PATH_MIG,
        CHANGE_PHYSICAL_PORT = IB_DEVICE_CHANGE_PHY_PORT,
        CURRENT_QP_STATE = IB_DEVICE_CURR_QP_STATE_MOD,
        PORT_ACTIVE_EVENT = IB_DEVICE_PORT_ACTIVE_EVENT,
        SYSTEM_IMAGE_GUID = IB_DEVICE_SYS_IMAGE_GUID,
        RNR_NAK = IB_DEVICE_RC_RNR_NAK_GEN,
        SRQ_RESIZE = IB_DEVICE_SRQ_RESIZE,
        MEMORY_WINDOWS = IB_DEVICE_MEM_WINDOW,
        XRC = IB_DEVICE_XRC,
        MEMORY_MANAGEMENT_EXTENSIONS = IB_DEVICE_MEM_MGT_EXTENSIONS,
        WINDOW_TYPE_2A = IB_DEVICE_MEM_WINDOW_TYPE_2A,
        WINDOW_TYPE_2B = IB_DEVICE_MEM_WINDOW_TYPE_2B,
        FLUSH_GLOBAL = IB_DEVICE_FLUSH_GLOBAL,
        FLUSH_PERSISTENT = IB_DEVICE_FLUSH_PERSISTENT,
        ATOMIC_WRITE = IB_DEVICE_ATOMIC_WRITE,
    }
}

c_enum! {
    /// Against what a device's atomic operations are atomic.
    pub enum Atomicity {
        None = IB_ATOMIC_NONE,
        Device = IB_ATOMIC_HCA,
        Global = IB_ATOMIC_GLOB,
    }
}

c_fields! {
    /// The identity and limits of a device.
    pub struct Properties: ib_device_attr {
        fw_ver: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        max_mr_size: u64,
        page_size_cap: u64,
        max_qp: u32,
        max_qp_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_sge_rd: u32,
        max_cq: u32,
        max_cqe: u32,
        max_mr: u32,
        max_mw: u32,
        max_pd: u32,
        max_ah: u32,
        max_qp_rd_atom: u32,
        max_qp_init_rd_atom: u32,
        max_res_rd_atom: u32,
        max_mcast_grp: u32,
        max_mcast_qp_attach: u32,
        max_total_mcast_qp_attach: u32,
        max_srq: u32,
        max_srq_wr: u32,
        max_srq_sge: u32,
        max_fast_reg_page_list_len: u32,
        local_ca_ack_delay: u8,
        timestamp_mask: u64,
        hca_core_clock: u64,
    }
}

/// What a device is and can do.
#[derive(Clone, Copy, Debug)]
pub struct DeviceAttributes {
    /// The numbers. The firmware version has its parts at bits 32, 16 and 0.
    pub properties: Properties,
    /// The optional abilities.
    pub capabilities: Capabilities,
    /// The reach of atomic operations.
    pub atomicity: Atomicity,
    /// Whether a QP can be kept from receiving its own multicast packets.
    pub blocks_multicast_loopback: bool,
    /// The GUID of the system that the device is part of.
    pub system_image_guid: u64,
}

pub(crate) const fn install<T: Driver>(ops: &mut bindings::ib_device_ops) {
    ops.query_device = Some(query_device::<T>);
    ops.modify_device = slot(T::HAS_SET_DESCRIPTION, Some(modify_device::<T>));
    ops.get_dev_fw_str = Some(firmware_string::<T>);
}

/// # Safety
///
/// Only the core calls this, as `query_device` of a device registered for `T`.
unsafe extern "C" fn query_device<T: Driver>(
    device: *mut bindings::ib_device,
    raw: *mut bindings::ib_device_attr,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes our device, zeroed attributes to fill in, and the call's udata.
    let (shared, raw, udata) = unsafe {
        (
            shared_of::<T>(device),
            &mut *raw,
            Udata::<T>::optional(device, udata),
        )
    };
    let attributes = shared.driver.query_device();
    attributes.properties.store(raw);
    raw.device_cap_flags = attributes.capabilities.0;
    raw.atomic_cap = attributes.atomicity as u32;
    raw.sys_image_guid = attributes.system_image_guid.to_be();
    raw.max_pkeys = shared.config.pkeys;
    if attributes.blocks_multicast_loopback {
        raw.kernel_cap_flags = bindings::IBK_BLOCK_MULTICAST_LOOPBACK.into();
    }
    if let Some(odp) = T::VERBS.odp {
        odp.store(raw);
    }
    raw.max_dm_size = (T::VERBS.device_memory_bytes).map_or(0, |bytes| bytes(&shared.driver));
    if T::VERBS.ops.modify_cq.is_some() {
        raw.cq_caps.max_cq_moderation_count = u16::MAX;
        raw.cq_caps.max_cq_moderation_period = u16::MAX;
    }
    errno(|| udata.map_or(Ok(()), |udata| udata.exchange_nothing()))
}

/// # Safety
///
/// Only the core calls this, as `modify_device` of a device registered for `T`.
unsafe extern "C" fn modify_device<T: Driver>(
    device: *mut bindings::ib_device,
    mask: c_int,
    change: *mut bindings::ib_device_modify,
) -> c_int {
    if mask as u32 != bindings::IB_DEVICE_MODIFY_NODE_DESC {
        return EOPNOTSUPP.to_errno();
    }
    // SAFETY: The core passes our device, and a change in which the description is set.
    let (shared, text) = unsafe { (shared_of::<T>(device), (*change).node_desc) };
    errno(|| {
        let _changing = shared.description_lock.lock();
        shared.driver.set_description(&text)?;
        // SAFETY: The field is the driver's to set, and the lock keeps other writers off. The core
        // reads it only as text of bounded length, and puts up with a change under way.
        unsafe { (&raw mut (*device).node_desc).write_volatile(text) };
        Ok(())
    })
}

/// # Safety
///
/// Only the core calls this, as `get_dev_fw_str` of a device registered for `T`.
unsafe extern "C" fn firmware_string<T: Driver>(
    device: *mut bindings::ib_device,
    buffer: *mut c_char,
) {
    // SAFETY: The core passes our device.
    let version = unsafe { driver_of::<T>(device) }
        .query_device()
        .properties
        .fw_ver;
    let mut text = [0; bindings::IB_FW_VERSION_NAME_MAX as usize];
    if let Some(mut out) = NullTerminatedFormatter::new(&mut text) {
        // The longest version is 22 characters, so this cannot run out of room.
        let _ = write!(
            out,
            "{}.{}.{}",
            version >> 32,
            (version >> 16) as u16,
            version as u16
        );
    }
    // SAFETY: The core's buffer has `IB_FW_VERSION_NAME_MAX` bytes.
    unsafe { buffer.copy_from_nonoverlapping(text.as_ptr(), text.len()) };
}
