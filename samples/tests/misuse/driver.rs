// SPDX-License-Identifier: GPL-2.0

//! A driver with every required method, for the misuses that are in how its traits are implemented.

use kernel::prelude::*;
use rdma::{
    ah::{self, AddressVector, HasAh},
    context,
    cq::{self, CqInit},
    device::DeviceAttributes,
    kernel_verbs::*,
    mmap::Mappings,
    mr::{self, Access, HasMr, Keys, UserRange},
    pd,
    port::{Gid, PortAttributes},
    qp::{self, Capacity, Modification, QpAttributes, QpInit},
    srq::{self, HasSrq, SrqInit},
    udata::Udata,
    Driver, DriverId, Verbs,
};

pub struct Device;
/// Every kind of object.
pub struct Object;

type Call<'a> = Udata<'a, Device>;

fn refused<T>() -> Result<Result<T>> {
    Err(EINVAL)
}

pub fn register(
    parent: &kernel::device::Device<kernel::device::Bound>,
    config: rdma::Config,
) -> Result {
    rdma::register(parent, config, |_| Ok(Device))
}

#[vtable]
impl Driver for Device {
    type Context = Object;
    type Pd = Object;
    type Cq = Object;
    type Qp = Object;

    const ID: DriverId = DriverId::UNKNOWN;
    const USER_ABI_VERSION: u32 = 1;
    const VERBS: Verbs<Self> = {
        let verbs = Verbs::BASIC.with_kernel_verbs();
        #[cfg(misuse = "offer-srqs-that-the-kernel-cannot-post-to")] // E0080
        let verbs = verbs.with_srq();
        verbs
    };

    fn query_device(&self) -> DeviceAttributes {
        todo!()
    }
    fn query_port(&self, _: u32) -> Result<PortAttributes> {
        todo!()
    }
    fn query_gid(&self, _: u32, _: u32) -> Result<Gid> {
        todo!()
    }
    fn query_pkey(&self, _: u32, _: u16) -> Result<u16> {
        todo!()
    }
}

impl HasMr for Device {
    type Mr = Object;
}
impl HasAh for Device {
    type Ah = Object;
}
impl HasSrq for Device {
    type Srq = Object;
}

macro_rules! kernel_verbs {
    ($($keyword:ident)?) => {
        #[vtable]
        $($keyword)? impl KernelVerbs for Device {
            fn post_send(_: &Object, _: &mut SendRequests<'_, Self>) -> Result { todo!() }
            fn post_receive(_: &Object, _: &mut ReceiveRequests<'_>) -> Result { todo!() }
            fn poll(_: &Object, _: &mut Completions<'_>) -> Result { todo!() }
            fn arm(_: &Object, _: Arm) -> Result<bool> { todo!() }
            fn register_dma(_: &Object, _: Access) -> Result<impl PinInit<Object, Error>> {
                refused()
            }
            #[cfg(misuse = "map-pages-with-no-region-for-them")] // E0080
            fn set_page(_: &Object, _: u32, _: u64) -> Result { todo!() }
        }
    };
}

#[cfg(misuse = "post-and-poll-in-safe-code")] // E0200
kernel_verbs!();
#[cfg(not(misuse = "post-and-poll-in-safe-code"))]
kernel_verbs!(unsafe);

#[vtable]
impl context::Operations<Device> for Object {
    fn create(_: &Device, _: &Mappings, _: &Call<'_>) -> Result<impl PinInit<Self, Error>> {
        refused()
    }
}

#[vtable]
impl pd::Operations<Device> for Object {
    fn create(_: &Device, _: Option<&Call<'_>>) -> Result<impl PinInit<Self, Error>> {
        refused()
    }
}

#[vtable]
impl cq::Operations<Device> for Object {
    fn create(_: &Device, _: CqInit, _: Option<&Call<'_>>) -> Result<impl PinInit<Self, Error>> {
        refused()
    }
    fn capacity(&self) -> u32 {
        todo!()
    }
}

#[vtable]
impl qp::Operations<Device> for Object {
    fn create(
        _: &Device,
        _: QpInit<'_, Device>,
        _: Option<&Call<'_>>,
    ) -> Result<impl PinInit<Self, Error>> {
        refused()
    }
    fn number(&self) -> u32 {
        todo!()
    }
    fn capacity(&self) -> Capacity {
        todo!()
    }
    fn modify(&self, _: &Modification<'_, Device>) -> Result {
        todo!()
    }
    fn query(&self) -> Result<QpAttributes> {
        todo!()
    }
    #[cfg(misuse = "attach-to-groups-that-cannot-be-left")] // E0080
    fn attach_multicast(&self, _: Gid, _: u16) -> Result {
        todo!()
    }
}

#[vtable]
impl mr::Operations<Device> for Object {
    fn register_user(
        _: &Object,
        _: UserRange,
        _: Access,
        _: &Call<'_>,
    ) -> Result<impl PinInit<Self, Error>> {
        refused()
    }
    fn keys(&self) -> Keys {
        todo!()
    }
}

#[vtable]
impl ah::Operations<Device> for Object {
    fn create(
        _: &Object,
        _: &AddressVector,
        _: Option<&Call<'_>>,
    ) -> Result<impl PinInit<Self, Error>> {
        refused()
    }
}

#[vtable]
impl srq::Operations<Device> for Object {
    fn create(_: SrqInit<'_, Device>, _: Option<&Call<'_>>) -> Result<impl PinInit<Self, Error>> {
        refused()
    }
    fn number(&self) -> u32 {
        todo!()
    }
    fn capacity(&self) -> (u32, u32) {
        todo!()
    }
}
