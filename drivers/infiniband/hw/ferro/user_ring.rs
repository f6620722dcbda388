// SPDX-License-Identifier: GPL-2.0

//! Rings that a provider allocates, and that the driver only pins.

use crate::{context::read_request, device::Ferro, hca::Hca};
use ferro_abi::{
    limits::PAGE_BYTES,
    memory::Extent,
    ring::{Ring, RingKind},
    user::RingRequest,
};
use kernel::prelude::*;
use rdma::{
    mr::Access,
    udata::Udata,
    umem::{Segment, Umem},
};

/// Pins memory for rings, which the device both reads and writes.
pub(crate) fn pin_rings<'a>(
    hca: &Hca<'a>,
    udata: &Udata<'_, Ferro<'a>>,
    address: u64,
    bytes: usize,
) -> Result<Umem<'a>> {
    if address % PAGE_BYTES as u64 != 0 {
        return Err(EINVAL);
    }
    udata.pin(
        hca.control.device.as_ref(),
        address,
        bytes as u64,
        Access::LOCAL_WRITE,
    )
}

/// Describes pinned memory to the device.
pub(crate) fn extents<'m>(memory: &'m Umem<'m>) -> impl Iterator<Item = Extent> + 'm {
    memory.segments().map(extent)
}

pub(crate) fn extent(segment: Segment) -> Extent {
    Extent {
        address: segment.address,
        bytes: segment.bytes,
        reserved: [],
    }
}

/// The ring of a user's CQ or SRQ.
pub(crate) struct UserRing<'a> {
    pub(crate) geometry: Ring,
    pub(crate) memory: Umem<'a>,
}

impl<'a> UserRing<'a> {
    /// Pins the ring that the provider's request describes, which must hold `entries`.
    pub(crate) fn from_request(
        hca: &Hca<'a>,
        udata: &Udata<'_, Ferro<'a>>,
        kind: RingKind,
        entries: u32,
    ) -> Result<Self> {
        let request = read_request::<RingRequest>(udata)?;
        let geometry = Ring::from_shape(kind, request.ring)
            .filter(|ring| ring.depth() >= entries)
            .ok_or(EINVAL)?;
        Ok(Self {
            geometry,
            memory: pin_rings(hca, udata, request.address, geometry.bytes())?,
        })
    }
}
