// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands about MRs and MWs.

use super::{created, done, existing, Executor};
use crate::hca::{
    dma::{Buffer, Direction},
    Resources,
};
use ferro_abi::command::{CreateRegion, Created, Done, ModifyRegion, RegionChanges, Status};

impl Executor<'_> {
    pub(super) fn create_region(
        &mut self,
        request: &CreateRegion,
        pages: Buffer,
    ) -> Result<Created, Status> {
        existing(self.hca.pds.get(request.pd))?;
        self.probe(&pages)?;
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
        self.probe(&pages)?;
        self.hca.resources.keys.modify(request, pages).map(done)
    }

    fn probe(&self, pages: &Buffer) -> Result<(), Status> {
        let probe = |extent| self.hca.memory().probe(extent, Direction::Read);
        Ok(pages.extents().try_for_each(probe)?)
    }
}
