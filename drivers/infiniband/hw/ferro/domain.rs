// SPDX-License-Identifier: GPL-2.0

//! Protection domains and XRC domains. To the device each is only a number.

use crate::{device::Ferro, hca::Handle};
use ferro_abi::command::ObjectKind;
use kernel::prelude::*;
use rdma::udata::Udata;

pub(crate) struct Pd<'a>(pub(crate) Handle<'a>);

pub(crate) struct Xrcd<'a>(pub(crate) Handle<'a>);

fn allocate<'a>(
    driver: &Ferro<'a>,
    kind: ObjectKind,
    udata: Option<&Udata<'_, Ferro<'a>>>,
) -> Result<Handle<'a>> {
    udata.map(Udata::exchange_nothing).transpose()?;
    Handle::allocate(&driver.0, kind)
}

#[vtable]
impl<'a> rdma::pd::Operations<Ferro<'a>> for Pd<'a> {
    fn create(
        driver: &Ferro<'a>,
        udata: Option<&Udata<'_, Ferro<'a>>>,
    ) -> Result<impl PinInit<Self, Error>> {
        Ok(allocate(driver, ObjectKind::Pd, udata).map(Self))
    }
}

#[vtable]
impl<'a> rdma::xrcd::Operations<Ferro<'a>> for Xrcd<'a> {
    fn create(
        driver: &Ferro<'a>,
        udata: Option<&Udata<'_, Ferro<'a>>>,
    ) -> Result<impl PinInit<Self, Error>> {
        Ok(allocate(driver, ObjectKind::Xrcd, udata).map(Self))
    }
}
