// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands about on-demand paging.

use super::{created, done, existing, require, Executor};
use crate::hca::{
    dma::{Buffer, Direction},
    Resources,
};
use ferro_abi::{
    command::*,
    limits::{MAX_FAULT_PAGES, PAGE_BYTES},
    memory::FaultError,
};
use std::ops::RangeInclusive;

/// The most that one command maps, so that none takes long.
const MAX_MAPPED_BYTES: u64 = MAX_FAULT_PAGES as u64 * PAGE_BYTES as u64;

impl Executor<'_> {
    pub(super) fn create_odp_region(
        &mut self,
        request: &CreateOdpRegion,
    ) -> Result<Created, Status> {
        existing(self.hca.pds.get(request.pd))?;
        require(self.hca.resources.events.takes_page_faults())?;
        created(Some(self.hca.resources.keys.create_on_demand(request)?))
    }

    pub(super) fn map_pages(&mut self, request: &MapPages, pages: Buffer) -> Result<Done, Status> {
        let writable = request.writable == 1;
        require(pages.bytes() <= MAX_MAPPED_BYTES)?;
        self.probe(
            &pages,
            if writable {
                Direction::Write
            } else {
                Direction::Read
            },
        )?;
        self.hca.resources.keys.map_pages(request, &pages)?;
        let addresses = request.address..=request.address + (pages.bytes() - 1);
        self.resume_waiters(request.key, addresses, writable);
        Ok(Done::default())
    }

    pub(super) fn unmap_pages(&mut self, request: &UnmapPages) -> Result<Done, Status> {
        self.hca.resources.keys.unmap_pages(request).map(done)
    }

    pub(super) fn fail_page_fault(&mut self, request: &FailPageFault) -> Result<Done, Status> {
        let error = FaultError::from_raw(request.error).ok_or(Status::Invalid)?;
        let Resources {
            page_faults,
            events,
            ..
        } = &mut self.hca.resources;
        let place = (request.key, request.address, request.token);
        if let Some(qpn) = page_faults.fail(place, error, events) {
            self.hca.qps.wake(qpn);
        }
        Ok(Done::default())
    }

    pub(super) fn replay_page_faults(&mut self, _: &ReplayPageFaults) -> Result<Done, Status> {
        let resources = &mut self.hca.resources;
        resources.page_faults.replay(&mut resources.events);
        Ok(Done::default())
    }

    /// Lets the QPs that wait for these addresses of a region try again.
    pub(super) fn resume_waiters(
        &mut self,
        key: u32,
        addresses: RangeInclusive<u64>,
        writable: bool,
    ) {
        let Resources {
            page_faults,
            events,
            ..
        } = &mut self.hca.resources;
        for qpn in page_faults.resolve(key, addresses, writable, events) {
            self.hca.qps.wake(qpn);
        }
    }
}
