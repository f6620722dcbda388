// SPDX-License-Identifier: GPL-2.0

//! Memory regions and memory windows.

mod odp;

use crate::{
    device::Ferro,
    dma::Buffer,
    domain::Pd,
    hca::Handle,
    listeners::Subscription,
    user_ring::{extent, extents},
};
use core::iter::empty;
use ferro_abi::{
    command::{CreateRegion, ModifyRegion, ObjectKind, RegionChanges, RevokeRegion},
    limits::MAX_FAST_REGISTER_PAGES,
    memory::{self, RegionKind},
};
use kernel::{new_mutex, prelude::*, sync::Mutex};
use rdma::{
    mr::{Access, Changes, Keys, UserRange},
    mw::WindowType,
    udata::Udata,
    umem::{Segment, Umem},
};

/// The rights that the device takes for a region.
pub(crate) fn region_rights(access: Access) -> memory::Access {
    memory::Access(access.without(Access::ZERO_BASED).0) & memory::Access::KNOWN
}

fn first_iova(range: UserRange, access: Access) -> u64 {
    match access.contains(Access::ZERO_BASED) {
        true => 0,
        false => range.iova,
    }
}

fn describe(pd: &Pd<'_>, kind: RegionKind, access: Access) -> CreateRegion {
    CreateRegion {
        pd: pd.0.number,
        kind: kind as u8,
        access: region_rights(access),
        ..Default::default()
    }
}

/// What a user's region stands for.
struct Pinned<'a> {
    range: UserRange,
    access: Access,
    memory: Umem<'a>,
}

/// The page list of a fast region, which the device reads when it executes a registration.
struct PageList {
    addresses: Buffer,
    max_pages: u32,
}

#[pin_data]
pub(crate) struct Region<'a> {
    handle: Handle<'a>,
    #[pin]
    pinned: Mutex<Option<Pinned<'a>>>,
    page_list: Option<PageList>,
    /// For the page faults of a region that is paged on demand.
    _subscription: Option<Subscription<'a>>,
}

impl<'a> Region<'a> {
    fn new(
        handle: Handle<'a>,
        pinned: Option<Pinned<'a>>,
        page_list: Option<PageList>,
        _subscription: Option<Subscription<'a>>,
    ) -> impl PinInit<Self, Error> {
        try_pin_init!(Self { handle, pinned <- new_mutex!(pinned), page_list, _subscription })
    }

    /// Registers memory that someone else keeps for the device.
    pub(crate) fn register_segments<I: Iterator<Item = Segment>>(
        pd: &Pd<'a>,
        iova: u64,
        bytes: u64,
        access: Access,
        segments: I,
    ) -> Result<impl PinInit<Self, Error> + use<'a, I>> {
        let command = CreateRegion {
            iova,
            bytes,
            ..describe(pd, RegionKind::Mapped, access)
        };
        let handle = Handle::create(&pd.0.hca, ObjectKind::Region, command, segments.map(extent))?;
        Ok(Self::new(handle, None, None, None))
    }

    pub(crate) fn register_dma(
        pd: &Pd<'a>,
        access: Access,
    ) -> Result<impl PinInit<Self, Error> + use<'a>> {
        let command = describe(pd, RegionKind::Physical, access);
        let handle = Handle::create(&pd.0.hca, ObjectKind::Region, command, empty())?;
        Ok(Self::new(handle, None, None, None))
    }

    pub(crate) fn allocate(
        pd: &Pd<'a>,
        max_pages: u32,
    ) -> Result<impl PinInit<Self, Error> + use<'a>> {
        if !(1..=MAX_FAST_REGISTER_PAGES).contains(&max_pages) {
            return Err(EINVAL);
        }
        let hca = &pd.0.hca;
        let addresses = Buffer::new(hca.control.device, max_pages as usize * size_of::<u64>())?;
        let command = CreateRegion {
            max_pages,
            ..describe(pd, RegionKind::Fast, Access::default())
        };
        let handle = Handle::create(hca, ObjectKind::Region, command, empty())?;
        Ok(Self::new(
            handle,
            None,
            Some(PageList {
                addresses,
                max_pages,
            }),
            None,
        ))
    }

    pub(crate) fn set_page(&self, index: u32, address: u64) -> Result {
        let list = self
            .page_list
            .as_ref()
            .filter(|list| index < list.max_pages)
            .ok_or(ENOMEM)?;
        list.addresses
            .write(index as usize * size_of::<u64>(), address.as_bytes())
    }

    pub(crate) fn page_list_address(&self) -> Option<u64> {
        self.page_list.as_ref().map(|list| list.addresses.address())
    }
}

#[vtable]
impl<'a> rdma::mr::Operations<Ferro<'a>> for Region<'a> {
    fn register_user(
        pd: &Pd<'a>,
        range: UserRange,
        access: Access,
        udata: &Udata<'_, Ferro<'a>>,
    ) -> Result<impl PinInit<Self, Error>> {
        udata.exchange_nothing()?;
        let hca = &pd.0.hca;
        if range.bytes > hca.info.max_region_bytes {
            return Err(EINVAL);
        }
        let memory = udata.pin(
            hca.control.device.as_ref(),
            range.address,
            range.bytes,
            access,
        )?;
        let command = CreateRegion {
            iova: first_iova(range, access),
            bytes: range.bytes,
            ..describe(pd, RegionKind::Mapped, access)
        };
        let handle = Handle::create(hca, ObjectKind::Region, command, extents(&memory))?;
        Ok(Self::new(
            handle,
            Some(Pinned {
                range,
                access,
                memory,
            }),
            None,
            None,
        ))
    }

    fn keys(&self) -> Keys {
        Keys {
            local: self.handle.number,
            remote: self.handle.number,
        }
    }

    fn reregister(&self, changes: Changes<'_, Ferro<'a>>, udata: &Udata<'_, Ferro<'a>>) -> Result {
        udata.exchange_nothing()?;
        let hca = &self.handle.hca;
        if changes
            .range
            .is_some_and(|range| range.bytes > hca.info.max_region_bytes)
        {
            return Err(EINVAL);
        }
        let access = {
            let pinned = self.pinned.lock();
            let old = pinned.as_ref().ok_or(EINVAL)?;
            old.memory.check_reregistration(&changes)?;
            changes.access.unwrap_or(old.access)
        };
        // Pinning can wait in a page fault, so it is done unlocked. The core changes a region
        // once at a time.
        let parent = hca.control.device.as_ref();
        let fresh = (changes.range)
            .map(|range| udata.pin(parent, range.address, range.bytes, access))
            .transpose()?;

        let mut pinned = self.pinned.lock();
        let old = pinned.as_ref().ok_or(EINVAL)?;
        let range = changes.range.unwrap_or(old.range);
        let command = ModifyRegion {
            key: self.handle.number,
            changes: RegionChanges::TRANSLATION
                | RegionChanges::ACCESS
                | RegionChanges::PD.when(changes.pd.is_some()),
            iova: first_iova(range, access),
            bytes: range.bytes,
            pd: changes.pd.map_or(0, |pd| pd.0.number),
            access: region_rights(access),
            reserved: [],
        };
        hca.control
            .run_with(command, extents(fresh.as_ref().unwrap_or(&old.memory)))?;
        *pinned = pinned.take().map(|old| Pinned {
            range,
            access,
            memory: fresh.unwrap_or(old.memory),
        });
        Ok(())
    }

    fn deregister(&self) -> Result {
        self.handle.destroy_unless_busy()
    }
}

impl<'a> rdma::dmabuf::Operations<Ferro<'a>> for Region<'a> {
    fn register(
        pd: &Pd<'a>,
        iova: u64,
        bytes: u64,
        access: Access,
        segments: impl Iterator<Item = Segment>,
    ) -> Result<impl PinInit<Self, Error>> {
        Self::register_segments(pd, iova, bytes, access, segments)
    }

    fn revoke(&self) {
        self.handle.insist(RevokeRegion {
            key: self.handle.number,
            ..Default::default()
        });
    }
}

pub(crate) struct Window<'a>(Handle<'a>);

#[vtable]
impl<'a> rdma::mw::Operations<Ferro<'a>> for Window<'a> {
    fn create(
        pd: &Pd<'a>,
        kind: WindowType,
        udata: &Udata<'_, Ferro<'a>>,
    ) -> Result<impl PinInit<Self, Error>> {
        udata.exchange_nothing()?;
        let kind = match kind {
            WindowType::One => RegionKind::Window1,
            WindowType::Two => RegionKind::Window2,
        };
        let command = describe(pd, kind, Access::default());
        Ok(Handle::create(&pd.0.hca, ObjectKind::Region, command, empty()).map(Self))
    }

    fn key(&self) -> u32 {
        self.0.number
    }
}

#[cfg(CONFIG_INFINIBAND_FERRO_KUNIT_TEST)]
#[kunit_tests(ferro_regions)]
mod tests {
    use super::*;

    #[test]
    fn a_zero_based_region_starts_at_zero_and_has_no_such_right() {
        let range = UserRange {
            address: 0x1000,
            bytes: 1,
            iova: 0x7123,
        };
        let zero_based = Access::REMOTE_READ | Access::ZERO_BASED;
        assert_eq!(first_iova(range, Access::REMOTE_READ), 0x7123);
        assert_eq!(first_iova(range, zero_based), 0);
        assert_eq!(region_rights(zero_based), memory::Access::REMOTE_READ);
    }

    #[test]
    fn hints_that_the_device_lacks_do_not_reach_it() {
        let hinted = Access::LOCAL_WRITE | Access::HUGETLB | Access(1 << 29);
        assert_eq!(region_rights(hinted), memory::Access::LOCAL_WRITE);
    }
}
