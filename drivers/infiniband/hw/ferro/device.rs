// SPDX-License-Identifier: GPL-2.0

//! The adapter as the RDMA core sees it: its attributes and its ports.

use crate::{ah, context, counter_set, cq, dm, domain, hca::Hca, mr, qp, srq};
use ferro_abi::{
    command::{ModifyPort, QueryCounters, QueryGid, QueryPkey, QueryPort, SetDescription},
    counters,
    limits::*,
    port::{PortInfo, PortState},
    registers::{DEVICE_ABI_VERSION, DEVICE_ID, VENDOR_ID},
};
use kernel::{num::Bounded, prelude::*, sync::Arc};
use rdma::{
    device::{Atomicity, Capabilities, Description, DeviceAttributes, Properties},
    port::{Gid, Mtu, PortAttributes, PortProperties},
    DriverId, Verbs,
};

/// Timestamps count nanoseconds; the verbs give the clock in kHz.
const CLOCK_KHZ: u64 = 1_000_000;
/// The longest that the device takes to acknowledge: 4.096 us times two to this power.
const ACK_DELAY: u8 = 15;
/// PortInfo's code for a physical link that is turned off.
const LINK_DISABLED: u8 = 3;

/// A port of a dead device. Tools stop at an MTU or a rate that is no valid code, so it has the
/// lowest of each.
fn dead_port() -> PortInfo {
    PortInfo {
        state: PortState::Down as u8,
        physical_state: LINK_DISABLED,
        max_mtu: Mtu::Bytes256 as u8,
        active_mtu: Mtu::Bytes256 as u8,
        active_width: 1,
        active_speed: 1,
        ..Default::default()
    }
}

pub(crate) struct Ferro<'a>(pub(crate) Arc<Hca<'a>>);

impl<'a> rdma::mr::HasMr for Ferro<'a> {
    type Mr = mr::Region<'a>;
}

impl<'a> rdma::mw::HasMw for Ferro<'a> {
    type Mw = mr::Window<'a>;
}

impl<'a> rdma::ah::HasAh for Ferro<'a> {
    type Ah = ah::AddressHandle<'a>;
}

impl<'a> rdma::srq::HasSrq for Ferro<'a> {
    type Srq = srq::Srq<'a>;
}

impl<'a> rdma::xrcd::HasXrcd for Ferro<'a> {
    type Xrcd = domain::Xrcd<'a>;
}

impl<'a> rdma::dm::HasDm for Ferro<'a> {
    type Dm = dm::Block<'a>;

    fn device_memory_bytes(&self) -> u64 {
        self.0.info.memory_bytes.into()
    }
}

impl<'a> rdma::counter_set::HasCounterSets for Ferro<'a> {
    type CounterSet = counter_set::CounterSet<'a>;
}

#[vtable]
impl<'a> rdma::Driver for Ferro<'a> {
    type Context = context::Context<'a>;
    type Pd = domain::Pd<'a>;
    type Cq = cq::Cq<'a>;
    type Qp = qp::Qp<'a>;

    // None has been assigned, so the provider goes by the PCI id.
    const ID: DriverId = DriverId::UNKNOWN;
    const VERBS: Verbs<Self> = Verbs::BASIC
        .with_odp()
        .with_dmabuf()
        .with_dm()
        .with_counter_sets()
        .with_mw()
        .with_srq()
        .with_xrcd()
        .with_roce()
        .with_kernel_verbs();

    const ADAPTER_TYPE: &'static CStr = c"Ferro";
    const BOARD_ID: &'static CStr = c"FERRO_0000000001";

    const USER_ABI_VERSION: u32 = ferro_abi::user::USER_ABI_VERSION;
    const COUNTERS: &'static [&'static CStr] = counters::NAMES;

    fn query_device(&self) -> DeviceAttributes {
        let info = &self.0.info;
        let reads = u32::from(MAX_OUTSTANDING_READS);
        // The core has no alternate paths on RoCE.
        let migration = match self.0.is_roce() {
            true => Capabilities::default(),
            false => Capabilities::AUTOMATIC_PATH_MIGRATION,
        };
        DeviceAttributes {
            properties: Properties {
                fw_ver: info.firmware_version,
                vendor_id: VENDOR_ID.into(),
                vendor_part_id: DEVICE_ID.into(),
                hw_ver: DEVICE_ABI_VERSION,
                max_mr_size: info.max_region_bytes,
                page_size_cap: !(PAGE_BYTES as u64 - 1) & u64::from(u32::MAX),
                max_qp: info.max_qps,
                max_qp_wr: MAX_WORK_REQUESTS,
                max_send_sge: MAX_SGES,
                max_recv_sge: MAX_SGES,
                max_sge_rd: MAX_SGES,
                max_cq: info.max_cqs,
                max_cqe: MAX_COMPLETIONS,
                max_mr: info.max_regions,
                max_mw: info.max_windows,
                max_pd: info.max_pds,
                max_ah: ah::MAX_ADDRESS_HANDLES,
                max_qp_rd_atom: reads,
                max_qp_init_rd_atom: reads,
                max_res_rd_atom: info.max_qps.saturating_mul(reads),
                max_mcast_grp: info.max_multicast_groups,
                max_mcast_qp_attach: info.max_qps_per_group,
                max_total_mcast_qp_attach: info
                    .max_multicast_groups
                    .saturating_mul(info.max_qps_per_group),
                max_srq: info.max_srqs,
                max_srq_wr: MAX_WORK_REQUESTS,
                max_srq_sge: MAX_SGES,
                max_fast_reg_page_list_len: MAX_FAST_REGISTER_PAGES,
                local_ca_ack_delay: ACK_DELAY,
                timestamp_mask: u64::MAX,
                hca_core_clock: CLOCK_KHZ,
            },
            capabilities: Capabilities::BAD_PKEY_COUNTER
                | Capabilities::BAD_QKEY_COUNTER
                | migration
                | Capabilities::CHANGE_PHYSICAL_PORT
                | Capabilities::CURRENT_QP_STATE
                | Capabilities::PORT_ACTIVE_EVENT
                | Capabilities::SYSTEM_IMAGE_GUID
                | Capabilities::RNR_NAK
                | Capabilities::SRQ_RESIZE
                | Capabilities::MEMORY_WINDOWS
                | Capabilities::WINDOW_TYPE_2B
                | Capabilities::XRC
                | Capabilities::MEMORY_MANAGEMENT_EXTENSIONS
                | Capabilities::FLUSH_GLOBAL
                | Capabilities::ATOMIC_WRITE,
            atomicity: Atomicity::Device,
            blocks_multicast_loopback: true,
            system_image_guid: info.node_guid,
        }
    }

    fn query_port(&self, port: u32) -> Result<PortAttributes> {
        let command = QueryPort {
            port: port.try_into()?,
            ..Default::default()
        };
        let info = match self.0.control.run(command) {
            Err(_) if self.0.control.is_dead() => dead_port(),
            result => result?,
        };
        Ok(PortAttributes {
            state: u32::from(info.state).try_into()?,
            max_mtu: u32::from(info.max_mtu).try_into()?,
            active_mtu: u32::from(info.active_mtu).try_into()?,
            lmc: Bounded::try_new(info.lmc).ok_or(EPROTO)?,
            properties: PortProperties {
                port_cap_flags: info.capabilities,
                max_msg_sz: MAX_MESSAGE_BYTES,
                bad_pkey_cntr: info.bad_pkeys,
                qkey_viol_cntr: info.qkey_violations,
                lid: info.lid.into(),
                sm_lid: info.sm_lid.into(),
                sm_sl: info.sm_service_level,
                max_vl_num: info.virtual_lanes,
                subnet_timeout: info.subnet_timeout,
                active_width: info.active_width,
                active_speed: info.extended_speed.max(info.active_speed.into()),
                phys_state: info.physical_state,
            },
        })
    }

    fn query_gid(&self, port: u32, index: u32) -> Result<Gid> {
        let command = QueryGid {
            port: port.try_into()?,
            index: index.try_into()?,
            ..Default::default()
        };
        let gid = self.0.control.run(command)?.bytes;
        // The core knows an empty entry by its zeros, but takes the subnet prefix from the last.
        let is_hidden = gid.ends_with(&[0; 8]) && index + 1 < self.0.info.gids.into();
        Ok(if is_hidden { Gid::default() } else { gid })
    }

    fn query_pkey(&self, port: u32, index: u16) -> Result<u16> {
        let command = QueryPkey {
            port: port.try_into()?,
            index,
            ..Default::default()
        };
        match self.0.control.run(command) {
            // libibumad lists no adapter whose P_Keys cannot be read.
            Err(_) if self.0.control.is_dead() => Ok(0),
            result => Ok(result?.value),
        }
    }

    fn modify_port_capabilities(&self, port: u32, set: u32, clear: u32) -> Result {
        let command = ModifyPort {
            port: port.try_into()?,
            set_capabilities: set,
            clear_capabilities: clear,
            ..Default::default()
        };
        self.0.control.run(command).map(drop)
    }

    fn set_description(&self, text: &Description) -> Result {
        self.0
            .control
            .run(SetDescription {
                text: *text,
                reserved: [],
            })
            .map(drop)
    }

    fn read_counters(&self, port: u32, values: &mut [u64]) -> Result {
        let counters = self.0.control.run(QueryCounters {
            port: port.try_into()?,
            ..Default::default()
        })?;
        counter_set::copy(&counters, values);
        Ok(())
    }
}
