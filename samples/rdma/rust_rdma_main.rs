// SPDX-License-Identifier: GPL-2.0

//! A verbs driver with no hardware.
//!
//! Its device has one port, and lets programs create PDs, CQs and QPs and take the QPs through
//! their states. It moves no data.

#![deny(unsafe_code)]

use core::num::NonZero;
use kernel::{
    faux, new_mutex,
    num::Bounded,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Mutex,
    },
};
use rdma::{
    cq::CqInit,
    device::{Atomicity, Capabilities, DeviceAttributes, Properties},
    mmap::Mappings,
    port::{Gid, Mtu, PortAttributes, PortProperties, PortState},
    qp::{Capacity, Modification, QpAttributes, QpInit, QpMask, QpState, QpType},
    udata::Udata,
    DriverId,
};

module! {
    type: SampleModule,
    name: "rust_rdma",
    description: "Rust RDMA verbs driver sample",
    license: "GPL",
}

/// A locally administered EUI-64.
const GUID: u64 = 0x0200_0000_0000_0001;
const LINK_LOCAL_PREFIX: u128 = 0xfe80 << 112;
const MAX_ENTRIES: u32 = 1024;
const MAX_SGES: u32 = 4;
/// QP numbers have 24 bits, and the first two are for management.
const FIRST_QP: u32 = 2;
const QP_NUMBERS: u32 = (1 << 24) - FIRST_QP;

struct SampleModule {
    /// Dropping this unbinds the parent, which unregisters the RDMA device.
    _parent: faux::Registration,
}

impl kernel::Module for SampleModule {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let parent = faux::Registration::new(c"rust-rdma", None)?;
        let config = rdma::Config {
            name: c"rust_rdma",
            node_guid: GUID,
            description: [0; 64],
            ports: NonZero::<u8>::MIN,
            link_layer: rdma::port::LinkLayer::Infiniband,
            completion_vectors: NonZero::<u8>::MIN,
            pkeys: 1,
            gids: 1,
        };
        rdma::register(parent.as_ref().as_ref(), config, |_events| {
            Ok(Sample {
                qps_created: Atomic::new(0),
            })
        })?;
        Ok(Self { _parent: parent })
    }
}

struct Sample {
    qps_created: Atomic<u32>,
}

#[vtable]
impl rdma::Driver for Sample {
    type Context = Context;
    type Pd = Pd;
    type Cq = Cq;
    type Qp = Qp;

    const ID: DriverId = DriverId::UNKNOWN;
    const USER_ABI_VERSION: u32 = 1;

    fn query_device(&self) -> DeviceAttributes {
        DeviceAttributes {
            properties: Properties {
                max_pd: i32::MAX as u32,
                max_cq: i32::MAX as u32,
                max_qp: QP_NUMBERS,
                max_cqe: MAX_ENTRIES,
                max_qp_wr: MAX_ENTRIES,
                max_send_sge: MAX_SGES,
                max_recv_sge: MAX_SGES,
                ..Default::default()
            },
            capabilities: Capabilities::default(),
            atomicity: Atomicity::None,
            blocks_multicast_loopback: false,
            system_image_guid: GUID,
        }
    }

    fn query_port(&self, _port: u32) -> Result<PortAttributes> {
        Ok(PortAttributes {
            state: PortState::Active,
            max_mtu: Mtu::Bytes4096,
            active_mtu: Mtu::Bytes4096,
            lmc: Bounded::<u8, 3>::new::<0>(),
            // PortInfo's codes for one lane at 2.5 Gb/s, with its link up.
            properties: PortProperties {
                lid: 1,
                max_vl_num: 1,
                active_width: 1,
                active_speed: 1,
                phys_state: 5,
                ..Default::default()
            },
        })
    }

    fn query_gid(&self, _port: u32, _index: u32) -> Result<Gid> {
        Ok((LINK_LOCAL_PREFIX | u128::from(GUID)).to_be_bytes())
    }

    fn query_pkey(&self, _port: u32, _index: u16) -> Result<u16> {
        Ok(0xffff)
    }
}

struct Context;

#[vtable]
impl rdma::context::Operations<Sample> for Context {
    fn create(
        _driver: &Sample,
        _mappings: &Mappings,
        udata: &Udata<'_, Sample>,
    ) -> Result<impl PinInit<Self, Error>> {
        udata.exchange_nothing()?;
        Ok(Ok(Self))
    }
}

struct Pd;

#[vtable]
impl rdma::pd::Operations<Sample> for Pd {
    fn create(
        _driver: &Sample,
        udata: Option<&Udata<'_, Sample>>,
    ) -> Result<impl PinInit<Self, Error>> {
        udata.map(Udata::exchange_nothing).transpose()?;
        Ok(Ok(Self))
    }
}

struct Cq {
    entries: u32,
}

#[vtable]
impl rdma::cq::Operations<Sample> for Cq {
    fn create(
        _driver: &Sample,
        init: CqInit,
        udata: Option<&Udata<'_, Sample>>,
    ) -> Result<impl PinInit<Self, Error>> {
        udata.map(Udata::exchange_nothing).transpose()?;
        if init.flags.0 != 0 {
            return Err(EOPNOTSUPP);
        }
        if init.entries > MAX_ENTRIES {
            return Err(EINVAL);
        }
        Ok(Ok(Self {
            entries: init.entries,
        }))
    }

    fn capacity(&self) -> u32 {
        self.entries
    }
}

#[pin_data]
struct Qp {
    number: u32,
    qp_type: QpType,
    capacity: Capacity,
    /// Verbs run concurrently, even on one object.
    #[pin]
    state: Mutex<QpState>,
}

#[vtable]
impl rdma::qp::Operations<Sample> for Qp {
    fn create(
        driver: &Sample,
        init: QpInit<'_, Sample>,
        udata: Option<&Udata<'_, Sample>>,
    ) -> Result<impl PinInit<Self, Error>> {
        udata.map(Udata::exchange_nothing).transpose()?;
        if !matches!(init.qp_type, QpType::Rc | QpType::Uc | QpType::Ud) || init.flags.0 != 0 {
            return Err(EOPNOTSUPP);
        }
        let capacity = init.capacity;
        if capacity.max_send_wr.max(capacity.max_recv_wr) > MAX_ENTRIES
            || capacity.max_send_sge.max(capacity.max_recv_sge) > MAX_SGES
        {
            return Err(EINVAL);
        }
        // A real driver would also skip the numbers that are still in use when this wraps.
        let number = FIRST_QP + driver.qps_created.fetch_add(1, Relaxed) % QP_NUMBERS;
        Ok(try_pin_init!(Self {
            number,
            qp_type: init.qp_type,
            capacity,
            state <- new_mutex!(QpState::Reset),
        }))
    }

    fn number(&self) -> u32 {
        self.number
    }

    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn modify(&self, request: &Modification<'_, Sample>) -> Result {
        let mut state = self.state.lock();
        let next = match request.mask.contains(QpMask::STATE) {
            true => request.attributes.settings.qp_state.try_into()?,
            false => *state,
        };
        if !rdma::qp::core_accepts(self.qp_type, *state, next, request.core_mask) {
            return Err(EINVAL);
        }
        *state = next;
        Ok(())
    }

    fn query(&self) -> Result<QpAttributes> {
        let mut attributes = QpAttributes::default();
        attributes.settings.qp_state = *self.state.lock() as u32;
        attributes.settings.cur_qp_state = attributes.settings.qp_state;
        Ok(attributes)
    }
}
