// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands about regions and windows.

use super::{created, done, existing};
use crate::hca::{
    dma::{Buffer, Direction},
    Hca,
};
use ferro_abi::command::{CreateRegion, Created, Done, ModifyRegion, RegionChanges, Status};

impl Hca {
    pub(super) fn create_region(
        &mut self,
        request: &CreateRegion,
        pages: Buffer,
    ) -> Result<Created, Status> {
        existing(self.pds.get(request.pd))?;
        self.probe(&pages)?;
        let shared = &mut self.shared;
        created(Some(shared.keys.create(request, pages, &shared.quota)?))
    }

    pub(super) fn modify_region(
        &mut self,
        request: &ModifyRegion,
        pages: Buffer,
    ) -> Result<Done, Status> {
        if request.changes.contains(RegionChanges::PD) {
            existing(self.pds.get(request.pd))?;
        }
        self.probe(&pages)?;
        self.shared.keys.modify(request, pages).map(done)
    }

    fn probe(&self, pages: &Buffer) -> Result<(), Status> {
        let probe = |extent| self.memory().probe(extent, Direction::Read);
        Ok(pages.extents().try_for_each(probe)?)
    }
}
