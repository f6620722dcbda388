// SPDX-License-Identifier: GPL-2.0 OR MIT

//! MRs and MWs, and the check of every access through an lkey or an rkey.

mod on_demand;
mod page_table;
mod rebind;
mod translation;

pub(super) use translation::{MissingPage, Obstacle, Translation};

use super::{
    dma::{Buffer, Order, Quota, Reservation},
    limits::{REGIONS, REGION_BYTES},
    table::Table,
};
use ferro_ib::wire::MemoryRange;

use ferro_abi::{
    cause::Cause,
    command::{CreateRegion, ModifyRegion, RegionChanges, Status},
    limits::MAX_FAST_REGISTER_PAGES,
    memory::{Access, RegionKind, KEY_TAG_MASK},
};
use on_demand::OnDemand;
use std::cell::Cell;
use translation::Pages;

const TAG_BITS: u32 = KEY_TAG_MASK.count_ones();

/// What is behind a key.
#[derive(Debug)]
enum Backing {
    /// Nothing, until a fast registration or a bind, or since it was revoked.
    Free,
    Pages(Buffer),
    OnDemand(OnDemand),
    Bus,
    /// Part of an MR, which cannot be modified or destroyed while the MW is bound.
    Window {
        region: u32,
        offset: u64,
        qpn: u32,
    },
}

impl Backing {
    /// The size of its page table.
    fn leaves(&self) -> usize {
        match self {
            Self::OnDemand(region) => region.table.leaves(),
            _ => 0,
        }
    }
}

/// An MR or an MW.
#[derive(Debug)]
pub struct Region {
    pub kind: RegionKind,
    pub key: u32,
    pub pd: u32,
    pub access: Access,
    pub iova: u64,
    pub bytes: u64,
    backing: Backing,
    /// Extents reserved for a fast-registration MR, so that registering never exceeds the quota.
    reserved: Option<Reservation>,
    /// How many windows are bound to this region.
    windows: u32,
}

impl Region {
    pub fn is_window(&self) -> bool {
        is_window(self.kind)
    }

    /// Whether the key is registered or bound to memory that includes all of `range`.
    pub fn covers(&self, range: MemoryRange) -> bool {
        !matches!(self.backing, Backing::Free | Backing::Bus)
            && self.offset_of(range.address, range.bytes.into()).is_ok()
    }

    /// Where `bytes` at `address` start in the region, if they are all inside it.
    fn offset_of(&self, address: u64, bytes: u64) -> Result<u64, Cause> {
        (address.checked_sub(self.iova))
            .filter(|&offset| offset <= self.bytes && bytes <= self.bytes - offset)
            .ok_or(Cause::OutOfBounds)
    }
}

/// The QP that makes an access.
#[derive(Clone, Copy, Debug)]
pub struct Accessor {
    pub pd: u32,
    pub qpn: u32,
    pub is_remote: bool,
}

/// An access that a key did not allow.
#[derive(Clone, Copy, Debug)]
pub struct Denial {
    pub accessor: Accessor,
    pub target: MemoryRange,
    pub right: Access,
    pub cause: Cause,
}

/// Every region and window of an HCA.
#[derive(Debug)]
pub struct Keys {
    table: Table<Region>,
    /// How many regions there are, and how many windows.
    counts: [u32; 2],
    /// The size of all page tables together.
    pub(super) page_table_leaves: usize,
    /// The last denied access, as a real HCA keeps it in an error register.
    denial: Cell<Option<Denial>>,
}

impl Keys {
    pub(super) fn new() -> Self {
        Self {
            table: Table::new(2 * REGIONS, 1..u32::MAX >> TAG_BITS),
            counts: [0; 2],
            page_table_leaves: 0,
            denial: Cell::new(None),
        }
    }

    /// How many regions there are, and how many windows.
    pub(super) fn counts(&self) -> [u32; 2] {
        self.counts
    }

    /// In the order of their keys.
    pub fn iter(&self) -> impl Iterator<Item = &Region> {
        self.table.iter().map(|(_, region)| region)
    }

    pub fn get(&self, key: u32) -> Option<&Region> {
        self.table
            .get(key >> TAG_BITS)
            .filter(|region| region.key == key)
    }

    /// Reads and clears the last denied access.
    pub fn take_denial(&self) -> Option<Denial> {
        self.denial.take()
    }

    /// Checks and translates an access. A zero-length one needs no valid key.
    #[inline]
    pub(super) fn translate(
        &self,
        accessor: Accessor,
        target: MemoryRange,
        right: Access,
    ) -> Result<Translation<'_>, Cause> {
        self.look_up(accessor, target, right).inspect_err(|&cause| {
            self.denial.set(Some(Denial {
                accessor,
                target,
                right,
                cause,
            }));
        })
    }

    #[inline]
    fn look_up(
        &self,
        accessor: Accessor,
        target: MemoryRange,
        right: Access,
    ) -> Result<Translation<'_>, Cause> {
        let mut translation = Translation {
            pages: Pages::Bus,
            offset: 0,
            bytes: target.bytes.into(),
            order: Order::Ascending,
        };
        if target.bytes == 0 {
            return Ok(translation);
        }
        let region = self.find(target.key, accessor.pd)?;
        let (base, owner) = match region.backing {
            Backing::Free => return Err(Cause::FreeKey),
            Backing::Window { .. } if !accessor.is_remote => return Err(Cause::WrongKeyKind),
            Backing::Window { qpn, .. }
                if region.kind == RegionKind::Window2 && qpn != accessor.qpn =>
            {
                return Err(Cause::WrongQp);
            }
            Backing::Window { region, offset, .. } => {
                (offset, self.table.get(region).ok_or(Cause::UnknownKey)?)
            }
            Backing::Pages(_) | Backing::OnDemand(_) | Backing::Bus => (0, region),
        };
        if !region.access.contains(right) {
            return Err(Cause::MissingRight);
        }
        translation.offset = base + region.offset_of(target.address, translation.bytes)?;
        translation.pages = match &owner.backing {
            Backing::Pages(pages) => Pages::Pinned(pages),
            Backing::OnDemand(region) => Pages::OnDemand(region),
            _ => Pages::Bus,
        };
        if owner.access.contains(Access::RELAXED_ORDERING) {
            translation.order = Order::Any;
        }
        Ok(translation)
    }

    #[inline]
    fn find(&self, key: u32, pd: u32) -> Result<&Region, Cause> {
        match self.table.get(key >> TAG_BITS) {
            Some(region) if region.key == key && region.pd == pd => Ok(region),
            Some(region) if region.key == key => Err(Cause::WrongPd),
            _ => Err(Cause::UnknownKey),
        }
    }

    pub(super) fn create(
        &mut self,
        request: &CreateRegion,
        pages: Buffer,
        quota: &Quota,
    ) -> Result<u32, Status> {
        let kind = RegionKind::from_raw(request.kind).ok_or(Status::Invalid)?;
        let fits = match kind {
            RegionKind::Mapped => is_valid_translation(request.iova, request.bytes, &pages),
            RegionKind::Fast if request.max_pages > MAX_FAST_REGISTER_PAGES => false,
            RegionKind::OnDemand => false,
            _ => pages.bytes() == 0,
        };
        if !fits || !is_valid_access(request.access) {
            return Err(Status::Invalid);
        }
        let (iova, bytes, backing) = match kind {
            RegionKind::Mapped => (request.iova, request.bytes, Backing::Pages(pages)),
            RegionKind::Physical => (0, u64::MAX, Backing::Bus),
            _ => (0, 0, Backing::Free),
        };
        let reserved = (kind == RegionKind::Fast)
            .then(|| {
                quota
                    .reserve(request.max_pages as usize)
                    .ok_or(Status::Exhausted)
            })
            .transpose()?;
        self.insert(kind, |key| Region {
            kind,
            key,
            pd: request.pd,
            access: request.access,
            iova: start_address(iova, request.access),
            bytes,
            backing,
            reserved,
            windows: 0,
        })
    }

    /// Adds what `make` builds from its key, and returns that key.
    fn insert(
        &mut self,
        kind: RegionKind,
        make: impl FnOnce(u32) -> Region,
    ) -> Result<u32, Status> {
        let count = &mut self.counts[usize::from(is_window(kind))];
        if *count == REGIONS {
            return Err(Status::Exhausted);
        }
        let number = self.table.insert(|number| make(number << TAG_BITS));
        let number = number.ok_or(Status::Exhausted)?;
        *count += 1;
        Ok(number << TAG_BITS)
    }

    pub(super) fn modify(&mut self, request: &ModifyRegion, pages: Buffer) -> Result<(), Status> {
        let region = self.unbound(request.key)?;
        let changes = |change| request.changes.contains(change);
        let access = match changes(RegionChanges::ACCESS) {
            true => request.access,
            false => region.access,
        };
        let fits = match changes(RegionChanges::TRANSLATION) {
            true => is_valid_translation(request.iova, request.bytes, &pages),
            false => pages.bytes() == 0,
        };
        let known = RegionChanges::KNOWN.contains(request.changes);
        let may_change = match region.kind {
            RegionKind::OnDemand => request.changes == RegionChanges::default(),
            kind => kind == RegionKind::Mapped,
        };
        if !may_change || !known || !fits || !is_valid_access(access) {
            return Err(Status::Invalid);
        }
        if changes(RegionChanges::TRANSLATION) {
            (region.iova, region.bytes) = (request.iova, request.bytes);
            region.backing = Backing::Pages(pages);
        }
        if changes(RegionChanges::PD) {
            region.pd = request.pd;
        }
        (region.access, region.iova) = (access, start_address(region.iova, access));
        Ok(())
    }

    pub(super) fn revoke(&mut self, key: u32) -> Result<(), Status> {
        let region = self.unbound(key)?;
        if region.kind != RegionKind::Mapped {
            return Err(Status::Invalid);
        }
        (region.backing, region.bytes) = (Backing::Free, 0);
        Ok(())
    }

    pub(super) fn destroy(&mut self, key: u32) -> Result<(), Status> {
        let region = self.unbound(key)?;
        let (kind, leaves) = (region.kind, region.backing.leaves());
        self.page_table_leaves -= leaves;
        self.set_backing(key, Backing::Free);
        self.table.remove(key >> TAG_BITS);
        self.counts[usize::from(is_window(kind))] -= 1;
        Ok(())
    }

    /// The MR or MW with this key, ignoring the tag. Fails if an MW is bound to it.
    fn unbound(&mut self, key: u32) -> Result<&mut Region, Status> {
        match self.table.get_mut(key >> TAG_BITS) {
            Some(region) if region.windows == 0 => Ok(region),
            Some(_) => Err(Status::Busy),
            None => Err(Status::NoSuchObject),
        }
    }

    /// Changes what is behind a key, keeping count of the windows on each region.
    fn set_backing(&mut self, key: u32, backing: Backing) -> Option<&mut Region> {
        let parent = |backing: &Backing| match *backing {
            Backing::Window { region, .. } => Some(region),
            _ => None,
        };
        let gained = parent(&backing);
        let own = self.table.get_mut(key >> TAG_BITS)?;
        let lost = parent(&std::mem::replace(&mut own.backing, backing));
        for (number, change) in [(gained, 1), (lost, -1)] {
            if let Some(region) = number.and_then(|number| self.table.get_mut(number)) {
                region.windows = region.windows.saturating_add_signed(change);
            }
        }
        self.table.get_mut(key >> TAG_BITS)
    }
}

fn is_window(kind: RegionKind) -> bool {
    matches!(kind, RegionKind::Window1 | RegionKind::Window2)
}

/// The address of a region's first byte.
fn start_address(iova: u64, access: Access) -> u64 {
    match access.contains(Access::ZERO_BASED) {
        true => 0,
        false => iova,
    }
}

fn is_valid_translation(iova: u64, bytes: u64, pages: &Buffer) -> bool {
    bytes == pages.bytes()
        && bytes <= REGION_BYTES
        && iova.checked_add(bytes.saturating_sub(1)).is_some()
}

fn allows_remote_write(access: Access) -> bool {
    access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
}

fn is_valid_access(access: Access) -> bool {
    Access::KNOWN.contains(access)
        && (access.contains(Access::LOCAL_WRITE) || !allows_remote_write(access))
}
