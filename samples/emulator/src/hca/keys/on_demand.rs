// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Regions with on-demand paging, and the commands that change their page tables.

use super::{
    is_valid_access,
    page_table::{PageTable, PAGE},
    start_address, Backing, Keys, Region, TAG_BITS,
};
use crate::hca::{dma::Buffer, limits::PAGE_TABLE_LEAVES};
use ferro_abi::{
    command::{CreateOdpRegion, MapPages, Status, UnmapPages},
    memory::RegionKind,
};

#[derive(Debug)]
pub(super) struct OnDemand {
    pub key: u32,
    pub cookie: u64,
    /// Of the region's first byte, in the table.
    pub address: u64,
    pub table: PageTable,
}

impl Keys {
    pub(in crate::hca) fn create_on_demand(
        &mut self,
        request: &CreateOdpRegion,
    ) -> Result<u32, Status> {
        let reach = request.bytes.checked_sub(1).ok_or(Status::Invalid)?;
        let fits = |start: u64| start.checked_add(reach).is_some();
        if !fits(request.iova) || !fits(request.address) || !is_valid_access(request.access) {
            return Err(Status::Invalid);
        }
        self.insert(RegionKind::OnDemand, |key| Region {
            kind: RegionKind::OnDemand,
            key,
            pd: request.pd,
            access: request.access,
            iova: start_address(request.iova, request.access),
            bytes: request.bytes,
            backing: Backing::OnDemand(OnDemand {
                key,
                cookie: request.cookie,
                address: request.address,
                table: PageTable::default(),
            }),
            reserved: None,
            windows: 0,
        })
    }

    pub(in crate::hca) fn map_pages(
        &mut self,
        request: &MapPages,
        pages: &Buffer,
    ) -> Result<(), Status> {
        let are_whole = (pages.extents()).all(|run| (run.address | run.bytes) % PAGE == 0);
        if !are_whole || request.writable > 1 {
            return Err(Status::Invalid);
        }
        self.change_table(request.key, request.address, pages.bytes(), |table| {
            table.map(request.address, pages.extents(), request.writable == 1)
        })?;
        if self.page_table_leaves > PAGE_TABLE_LEAVES {
            self.empty_largest_table();
        }
        Ok(())
    }

    pub(in crate::hca) fn unmap_pages(&mut self, request: &UnmapPages) -> Result<(), Status> {
        self.change_table(request.key, request.address, request.bytes, |table| {
            table.unmap(request.address, request.bytes)
        })
    }

    /// Runs `change`, if the `bytes` at `address` are whole pages. They may pass the region's bounds,
    /// as a host's larger pages do.
    fn change_table(
        &mut self,
        key: u32,
        address: u64,
        bytes: u64,
        change: impl FnOnce(&mut PageTable),
    ) -> Result<(), Status> {
        let region = (self.table.get_mut(key >> TAG_BITS))
            .filter(|region| region.key == key)
            .ok_or(Status::NoSuchObject)?;
        let Backing::OnDemand(own) = &mut region.backing else {
            return Err(Status::Invalid);
        };
        let last = bytes
            .checked_sub(1)
            .and_then(|reach| address.checked_add(reach));
        if last.is_none() || (address | bytes) % PAGE != 0 {
            return Err(Status::Invalid);
        }
        self.page_table_leaves -= own.table.leaves();
        change(&mut own.table);
        self.page_table_leaves += own.table.leaves();
        Ok(())
    }

    /// Makes room at the cost of whoever takes the most, which only has to fault again.
    fn empty_largest_table(&mut self) {
        let sizes = self
            .table
            .iter()
            .map(|(number, region)| (region.backing.leaves(), number));
        let largest = sizes
            .max()
            .and_then(|(_, number)| self.table.get_mut(number));
        if let Some(Backing::OnDemand(region)) = largest.map(|region| &mut region.backing) {
            self.page_table_leaves -= std::mem::take(&mut region.table).leaves();
        }
    }
}
