// SPDX-License-Identifier: GPL-2.0

//! Rings that a provider allocates, and that the driver only pins.

use crate::{context::read_request, device::Ferro};
use ferro_abi::{
    limits::PAGE_BYTES,
    memory::Extent,
    ring::{Ring, RingKind},
    user::RingRequest,
};
use kernel::prelude::*;
use rdma::{mr::Access, udata::Udata, umem::Umem};

/// Pins memory for rings, which the device both reads and writes.
pub(crate) fn pin_rings(udata: &Udata<'_, Ferro<'_>>, address: u64, bytes: usize) -> Result<Umem> {
    if address % PAGE_BYTES as u64 != 0 {
        return Err(EINVAL);
    }
    udata.pin(address, bytes as u64, Access::LOCAL_WRITE)
}

/// Describes pinned memory to the device.
pub(crate) fn extents(memory: &Umem) -> impl Iterator<Item = Extent> + '_ {
    memory.segments().map(|segment| Extent {
        address: segment.address,
        bytes: segment.bytes,
        reserved: [],
    })
}

/// The ring of a user's CQ or SRQ.
pub(crate) struct UserRing {
    pub(crate) geometry: Ring,
    pub(crate) memory: Umem,
}

impl UserRing {
    /// Pins the ring that the provider's request describes, which must hold `entries`.
    pub(crate) fn from_request(
        udata: &Udata<'_, Ferro<'_>>,
        kind: RingKind,
        entries: u32,
    ) -> Result<Self> {
        let request = read_request::<RingRequest>(udata)?;
        let geometry = Ring::from_shape(kind, request.ring)
            .filter(|ring| ring.depth() >= entries)
            .ok_or(EINVAL)?;
        Ok(Self {
            geometry,
            memory: pin_rings(udata, request.address, geometry.bytes())?,
        })
    }
}
