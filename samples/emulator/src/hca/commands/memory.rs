// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands about MRs and MWs.

use super::{created, done, existing, Executor};
use crate::hca::{
    dma::{Buffer, Direction},
    Resources,
};
use ferro_abi::{command::*, memory::KEY_TAG_MASK};

impl Executor<'_> {
    pub(super) fn create_region(
        &mut self,
        request: &CreateRegion,
        pages: Buffer,
    ) -> Result<Created, Status> {
        existing(self.hca.pds.get(request.pd))?;
        self.probe(&pages, Direction::Read)?;
        let Resources { keys, quota, .. } = &mut self.hca.resources;
        created(Some(keys.create(request, pages, quota)?))
    }

    pub(super) fn modify_region(
        &mut self,
        request: &ModifyRegion,
        pages: Buffer,
    ) -> Result<Done, Status> {
        if request.changes.contains(RegionChanges::PD) {
            existing(self.hca.pds.get(request.pd))?;
        }
        self.probe(&pages, Direction::Read)?;
        self.hca.resources.keys.modify(request, pages).map(done)
    }

    pub(super) fn revoke_region(&mut self, request: &RevokeRegion) -> Result<Done, Status> {
        self.hca.resources.keys.revoke(request.key).map(done)
    }

    /// QPs that wait for the region's pages then find that its key has gone.
    pub(super) fn destroy_region(&mut self, key: u32) -> Result<Done, Status> {
        self.hca.resources.keys.destroy(key)?;
        self.resume_waiters(key & !KEY_TAG_MASK, 0..=u64::MAX, true);
        Ok(Done::default())
    }

    pub(super) fn probe(&self, pages: &Buffer, direction: Direction) -> Result<(), Status> {
        let probe = |extent| self.hca.memory().probe(extent, direction);
        Ok(pages.extents().try_for_each(probe)?)
    }
}
