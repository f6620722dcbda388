// SPDX-License-Identifier: GPL-2.0

//! User contexts, each with a doorbell page of its own.

use crate::{device::Ferro, hca::Handle};
use ferro_abi::{
    command::ObjectKind,
    user::{ContextReply, ContextRequest, DOORBELL_MMAP_OFFSET, USER_ABI_VERSION},
    Layout,
};
use kernel::prelude::*;
use rdma::{mmap::Mappings, udata::Udata};

pub(crate) struct Context<'a>(pub(crate) Handle<'a>);

/// Copies a provider's request, and refuses one that uses bytes which mean nothing yet.
pub(crate) fn read_request<R: Layout>(udata: &Udata<'_, Ferro<'_>>) -> Result<R> {
    Some(udata.request::<R>()?)
        .filter(R::reserved_is_zero)
        .ok_or(EOPNOTSUPP)
}

#[vtable]
impl<'a> rdma::context::Operations<Ferro<'a>> for Context<'a> {
    fn create(
        driver: &Ferro<'a>,
        mappings: &Mappings,
        udata: &Udata<'_, Ferro<'a>>,
    ) -> Result<impl PinInit<Self, Error>> {
        udata.reply(&ContextReply {
            version: USER_ABI_VERSION,
            ..Default::default()
        })?;
        if read_request::<ContextRequest>(udata)?.version != USER_ABI_VERSION {
            return Err(EPROTONOSUPPORT);
        }
        let handle = Handle::allocate(&driver.0, ObjectKind::Context)?;
        let doorbell = driver.0.control.registers().doorbell_page(handle.number)?;
        mappings.offer_io(DOORBELL_MMAP_OFFSET, doorbell)?;
        Ok(Ok(Self(handle)))
    }
}
