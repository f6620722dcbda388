// SPDX-License-Identifier: GPL-2.0

//! Regions with on-demand paging.

use super::{first_iova, region_rights, Region};
use crate::{
    device::Ferro,
    domain::Pd,
    hca::Handle,
    listeners::{Listener, Subscription},
    user_ring::extent,
};
use ferro_abi::{
    command::{CreateOdpRegion, FailPageFault, MapPages, ModifyRegion, ObjectKind, UnmapPages},
    limits::{MAX_FAULT_PAGES, PAGE_BYTES},
    memory::FaultError,
};
use kernel::prelude::*;
use rdma::{
    mr::{Access, UserRange},
    odp::{Capabilities, Fault, Operations, PageFaults, PageTable, Support, CHUNK_BYTES},
    udata::Udata,
    umem::Segment,
};

static_assert!(CHUNK_BYTES <= MAX_FAULT_PAGES as usize * PAGE_BYTES);

const MESSAGES: Support = Support(Support::SEND.0 | Support::RECEIVE.0 | Support::SRQ_RECEIVE.0);
const EVERYTHING: Support = Support(
    MESSAGES.0
        | Support::WRITE.0
        | Support::READ.0
        | Support::ATOMIC.0
        | Support::FLUSH.0
        | Support::ATOMIC_WRITE.0,
);

impl<'a> Operations<Ferro<'a>> for Region<'a> {
    const CAPABILITIES: Capabilities = Capabilities {
        rc: EVERYTHING,
        uc: Support(0),
        ud: MESSAGES,
        // XRC receives only through SRQs.
        xrc: EVERYTHING.without(Support::RECEIVE),
    };

    fn register(
        pd: &Pd<'a>,
        range: UserRange,
        access: Access,
        faults: PageFaults,
        udata: &Udata<'_, Ferro<'a>>,
    ) -> Result<impl PinInit<Self, Error>> {
        udata.exchange_nothing()?;
        let hca = &pd.0.hca;
        let subscription = Subscription::new(hca, Listener::Region(faults))?;
        let command = CreateOdpRegion {
            iova: first_iova(range, access),
            bytes: range.bytes,
            pd: pd.0.number,
            access: region_rights(access),
            address: range.address,
            cookie: subscription.cookie,
            ..Default::default()
        };
        let handle = Handle::create(hca, ObjectKind::Region, command, core::iter::empty())?;
        Ok(Self::new(handle, None, None, Some(subscription)))
    }

    fn check_unbound(&self) -> Result {
        let no_change = ModifyRegion {
            key: self.handle.number,
            ..Default::default()
        };
        self.handle.hca.control.run(no_change).map(drop)
    }
}

impl PageTable for Region<'_> {
    fn map(
        &self,
        address: u64,
        is_writable: bool,
        segments: &mut dyn Iterator<Item = Segment>,
    ) -> Result {
        let command = MapPages {
            address,
            key: self.handle.number,
            writable: is_writable.into(),
            ..Default::default()
        };
        self.handle
            .hca
            .control
            .run_with(command, segments.map(extent))
            .map(drop)
    }

    fn unmap(&self, address: u64, bytes: u64) {
        self.handle.insist(UnmapPages {
            address,
            bytes,
            key: self.handle.number,
            ..Default::default()
        });
    }

    fn fail(&self, fault: &Fault, error: Error) {
        let error = match error {
            EPERM => FaultError::ReadOnly,
            ENOMEM => FaultError::NoMemory,
            _ => FaultError::BadAddress,
        };
        self.handle.insist(FailPageFault {
            address: fault.address,
            key: self.handle.number,
            token: fault.token as u32,
            error: error as u8,
            ..Default::default()
        });
    }
}
