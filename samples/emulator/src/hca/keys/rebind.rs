// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The work requests that change a key: binds, fast registrations and invalidations.

use super::{
    allows_remote_write, is_valid_access, is_valid_translation, is_window, start_address, Accessor,
    Backing, Keys, Region, TAG_BITS,
};
use crate::hca::dma::{extent, Memory};
use ferro_abi::{
    cause::Cause,
    limits::{MAX_FAST_REGISTER_PAGES, PAGE_BYTES},
    memory::{Access, RegionKind},
    work::{Bind, FastRegister},
};
use zerocopy::IntoBytes;

impl Keys {
    pub(in crate::hca) fn bind(&mut self, accessor: Accessor, bind: &Bind) -> Result<(), Cause> {
        let window = self.find_for_new_tag(bind.window_key, accessor)?;
        if !is_window(window.kind) {
            return Err(Cause::WrongKeyKind);
        }
        let unfit = match window.kind {
            RegionKind::Window1 => bind.access.contains(Access::ZERO_BASED),
            _ => bind.bytes == 0,
        };
        if unfit {
            return Err(Cause::BadOperand);
        }
        let backing = match bind.bytes {
            0 => Backing::Free,
            _ => Backing::Window {
                region: bind.region_key >> TAG_BITS,
                offset: self.offset_for(accessor, bind)?,
                qpn: accessor.qpn,
            },
        };
        let (key, iova) = (bind.window_key, bind.address);
        self.install(key, backing, iova, bind.bytes, bind.access);
        Ok(())
    }

    /// Checks that a window may be bound there, and returns where it starts in the region.
    fn offset_for(&self, accessor: Accessor, bind: &Bind) -> Result<u64, Cause> {
        let region = self.find(bind.region_key, accessor.pd)?;
        if !matches!(region.kind, RegionKind::Mapped | RegionKind::OnDemand) {
            return Err(Cause::WrongKeyKind);
        }
        let needed = Access::MW_BIND | Access::LOCAL_WRITE.when(allows_remote_write(bind.access));
        if !region.access.contains(needed) {
            return Err(Cause::MissingRight);
        }
        region.offset_of(bind.address, bind.bytes)
    }

    pub(in crate::hca) fn fast_register(
        &mut self,
        accessor: Accessor,
        request: &FastRegister,
        memory: &Memory,
    ) -> Result<(), Cause> {
        let region = self.find_for_new_tag(request.key, accessor)?;
        let reserved = region.reserved.as_ref().ok_or(Cause::WrongKeyKind)?;
        let page_bytes = (1u64.checked_shl(request.page_shift.into()))
            .filter(|&bytes| bytes >= PAGE_BYTES as u64)
            .ok_or(Cause::BadOperand)?;
        if request.pages as usize > reserved.extents() || !is_valid_access(request.access) {
            return Err(Cause::BadOperand);
        }
        let list = &mut [0u64; MAX_FAST_REGISTER_PAGES as usize][..request.pages as usize];
        memory.read_into(request.page_list, list.as_mut_bytes())?;

        let mut pages = reserved.buffer();
        let mut skip = request.iova % page_bytes;
        for &page in list.iter() {
            let left = request.bytes - pages.bytes();
            if left == 0 {
                break;
            }
            let piece = extent(page | skip, left.min(page_bytes - skip));
            if page % page_bytes != 0 || !pages.can_take(piece) || !pages.push(piece) {
                return Err(Cause::BadOperand);
            }
            skip = 0;
        }
        if !is_valid_translation(request.iova, request.bytes, &pages) {
            return Err(Cause::BadOperand);
        }
        let (key, backing) = (request.key, Backing::Pages(pages));
        self.install(key, backing, request.iova, request.bytes, request.access);
        Ok(())
    }

    /// Invalidates a fast-registered MR or a type 2 MW. Invalidating a free one succeeds.
    pub(in crate::hca) fn invalidate(&mut self, accessor: Accessor, key: u32) -> Result<(), Cause> {
        // The kernel's ULPs change a free key's tag before they invalidate it.
        if self
            .find_for_new_tag(key, accessor)
            .is_ok_and(can_be_invalidated)
            && !accessor.is_remote
        {
            return Ok(());
        }
        let region = self.find(key, accessor.pd)?;
        if !can_be_invalidated(region) {
            return Err(Cause::WrongKeyKind);
        }
        if accessor.is_remote
            && matches!(region.backing, Backing::Window { qpn, .. } if qpn != accessor.qpn)
        {
            return Err(Cause::WrongQp);
        }
        self.set_backing(key, Backing::Free);
        Ok(())
    }

    /// The MR or MW that may be given this key. The key's tag, its low byte, may be new.
    fn find_for_new_tag(&self, key: u32, accessor: Accessor) -> Result<&Region, Cause> {
        let region = self.table.get(key >> TAG_BITS).ok_or(Cause::UnknownKey)?;
        if region.pd != accessor.pd {
            return Err(Cause::WrongPd);
        }
        if can_be_invalidated(region) && !matches!(region.backing, Backing::Free) {
            return Err(Cause::KeyInUse);
        }
        Ok(region)
    }

    fn install(&mut self, key: u32, backing: Backing, iova: u64, bytes: u64, access: Access) {
        if let Some(region) = self.set_backing(key, backing) {
            (region.key, region.access) = (key, access);
            (region.iova, region.bytes) = (start_address(iova, access), bytes);
        }
    }
}

fn can_be_invalidated(region: &Region) -> bool {
    matches!(region.kind, RegionKind::Fast | RegionKind::Window2)
}
