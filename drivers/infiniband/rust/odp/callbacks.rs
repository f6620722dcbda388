// SPDX-License-Identifier: GPL-2.0

//! The core's entry points for on-demand paging.

use super::{
    mirror::Mirror,
    notifier::{Demand, Notifier},
    pager::{Listing, Listings, Pager},
    Capabilities, Operations,
};
use crate::{
    bindings,
    mr::{self, Access, Backing, HasMr, MrObject, Operations as _, UserRange},
    object::errno,
    pd::PdObject,
    registration::shared_of,
    restrack::Details,
    udata::Udata,
};
use core::ops::Range;
use kernel::{
    mm::MmWithUser,
    page::{PAGE_MASK, PAGE_SIZE},
    prelude::*,
    rbtree::RBTreeNodeReservation,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

/// The abstraction's part of a region that is paged on demand.
pub(crate) struct Region {
    mirror: Arc<Mirror>,
    _notifier: Pin<KBox<Notifier>>,
    range: UserRange,
    access: Access,
    listings: Listings,
    /// Set before the core has the region.
    lkey: Atomic<u32>,
}

impl Region {
    /// Runs `destroy` while no other call reaches the driver's region. After its success none does
    /// again.
    pub(crate) fn close(self: Arc<Self>, destroy: impl FnOnce() -> Result) -> Result {
        self.mirror.close(destroy)?;
        let (mut listings, lkey) = (self.listings.lock(), self.lkey.load(Relaxed));
        // The key may be another region's already.
        if listings
            .get(&lkey)
            .is_some_and(|listing| Arc::ptr_eq(&listing.mirror, &self.mirror))
        {
            listings.remove(&lkey);
        }
        Ok(())
    }
}

pub(crate) const fn install<T: HasMr<Mr: Operations<T>>>(
    ops: &mut bindings::ib_device_ops,
) -> Capabilities {
    ops.reg_user_mr = Some(register::<T>);
    ops.rereg_user_mr = Some(reregister::<T>);
    ops.advise_mr = Some(advise::<T>);
    ops.fill_stat_mr_entry = Some(describe::<T>);
    T::Mr::CAPABILITIES
}

/// The whole pages of a range. An implicit region lacks only the last, which no process has.
fn pages_of(range: UserRange) -> Result<Range<usize>> {
    if (range.address, range.bytes, range.iova) == (0, u64::MAX, 0) {
        return Ok(0..PAGE_MASK);
    }
    let reach = range.bytes.checked_sub(1).ok_or(EINVAL)?;
    range.iova.checked_add(reach).ok_or(EINVAL)?;
    let last = usize::try_from(range.address.checked_add(reach).ok_or(EINVAL)?)?;
    let end = (last & PAGE_MASK).checked_add(PAGE_SIZE).ok_or(EINVAL)?;
    Ok(range.address as usize & PAGE_MASK..end)
}

/// # Safety
///
/// `mr` is a live region of a device registered for `T`, for `'a`.
unsafe fn region_of<'a, T: HasMr>(mr: *mut bindings::ib_mr) -> Option<&'a Region> {
    // SAFETY: The caller vouches for the region.
    match &unsafe { MrObject::<T>::state(mr) }.backing {
        Backing::OnDemand(region) => Some(region),
        _ => None,
    }
}

/// # Safety
///
/// Only the core calls this, as `reg_user_mr` of a device registered for `T`.
unsafe extern "C" fn register<T: HasMr<Mr: Operations<T>>>(
    pd: *mut bindings::ib_pd,
    address: u64,
    bytes: u64,
    iova: u64,
    access: c_int,
    dma_handle: *mut bindings::ib_dmah,
    udata: *mut bindings::ib_udata,
) -> *mut bindings::ib_mr {
    if !Access(access as u32).contains(Access::ON_DEMAND) {
        // SAFETY: The contract is the same.
        return unsafe {
            mr::register_user::<T>(pd, address, bytes, iova, access, dma_handle, udata)
        };
    }
    // SAFETY: The core passes a live domain of our device, and the call's udata.
    let (data, shared, dma_device, udata) = unsafe {
        let device = (*pd).device;
        (
            PdObject::<T>::data(pd),
            shared_of::<T>(device),
            (*device).dma_device,
            Udata::optional(device, udata),
        )
    };
    let (range, access) = (
        UserRange {
            address,
            bytes,
            iova,
        },
        Access(access as u32),
    );
    let make = || {
        let (Some(udata), Some(pager), true) = (
            udata,
            &shared.pager,
            dma_handle.is_null() && !dma_device.is_null(),
        ) else {
            return Err(EOPNOTSUPP);
        };
        let task = current!();
        let mm = task.mm().ok_or(EINVAL)?;
        let region = prepare(pager, mm, range, access)?;
        let room = RBTreeNodeReservation::new(GFP_KERNEL)?;
        let faults = pager.faults_of(&region.mirror);
        let create = || <T::Mr as Operations<T>>::register(data, range, access, faults, &udata);
        let mr = mr::make::<T, _>((iova, bytes), create, || Backing::OnDemand(region.clone()))?;
        // SAFETY: The region has just been made. It has the notifier, and is deregistered through
        // `close`, before the device is unregistered and so while its parent is bound.
        let lkey = unsafe {
            region.mirror.open(mm, MrObject::<T>::data(mr), dma_device);
            (*mr).lkey
        };
        region.lkey.store(lkey, Relaxed);
        let listing = Listing {
            mirror: region.mirror.clone(),
            range: UserRange {
                iova: if access.contains(Access::ZERO_BASED) {
                    0
                } else {
                    iova
                },
                ..range
            },
            pd: pd.addr(),
        };
        pager.listings.lock().insert(room.into_node(lkey, listing));
        Ok(mr)
    };
    make().unwrap_or_else(Error::to_ptr)
}

/// Starts to watch a range of a process's memory.
fn prepare(
    pager: &Pager,
    mm: &MmWithUser,
    range: UserRange,
    access: Access,
) -> Result<Arc<Region>> {
    let pages = pages_of(range)?;
    // The core has checked that every other right to write comes with this one.
    let mirror = Mirror::new(pages.clone(), access.contains(Access::LOCAL_WRITE))?;
    let region = Region {
        _notifier: Notifier::new(&mirror, mm, pages)?,
        mirror,
        range,
        access,
        listings: pager.listings.clone(),
        lkey: Atomic::new(0),
    };
    Ok(Arc::new(region, GFP_KERNEL)?)
}

/// # Safety
///
/// Only the core calls this, as `rereg_user_mr` of a device registered for `T`.
unsafe extern "C" fn reregister<T: HasMr<Mr: Operations<T>>>(
    mr: *mut bindings::ib_mr,
    flags: c_int,
    address: u64,
    bytes: u64,
    iova: u64,
    access: c_int,
    pd: *mut bindings::ib_pd,
    udata: *mut bindings::ib_udata,
) -> *mut bindings::ib_mr {
    // SAFETY: The core passes a live region of our device.
    let old = unsafe { region_of::<T>(mr) };
    let has = |flag| flags as u32 & flag != 0;
    let new_access = (has(bindings::IB_MR_REREG_ACCESS).then_some(Access(access as u32)))
        .or(old.map(|old| old.access))
        .filter(|access| old.is_some() || access.contains(Access::ON_DEMAND));
    let Some(new_access) = new_access else {
        return match T::Mr::HAS_REREGISTER {
            // SAFETY: The contract is the same.
            true => unsafe {
                mr::reregister::<T>(mr, flags, address, bytes, iova, access, pd, udata)
            },
            false => EOPNOTSUPP.to_ptr(),
        };
    };
    let is_callers = |old: &&Region| current!().mm().is_some_and(|mm| old.mirror.is_of(mm));
    let range = (has(bindings::IB_MR_REREG_TRANS).then_some(UserRange {
        address,
        bytes,
        iova,
    }))
    .or(old.filter(is_callers).map(|old| old.range));
    let Some(UserRange {
        address,
        bytes,
        iova,
    }) = range
    else {
        return EINVAL.to_ptr();
    };
    // SAFETY: The core passes a live region of our device.
    if let Err(error) = unsafe { MrObject::<T>::data(mr) }.check_unbound() {
        return error.to_ptr();
    }
    let (access, no_handle) = (new_access.0 as c_int, core::ptr::null_mut());
    // SAFETY: The core passes the domain that the region is to have, and the call's udata. It puts
    // a region that we return in the old one's place.
    unsafe { register::<T>(pd, address, bytes, iova, access, no_handle, udata) }
}

/// The process's addresses of an SGE, if its region allows this advice.
fn locate(
    listing: &Listing,
    pd: usize,
    sge: &bindings::ib_sge,
    demand: Demand,
) -> Result<Range<usize>> {
    if listing.pd != pd || (demand == Demand::Write && !listing.mirror.may_write) {
        return Err(EPERM);
    }
    let (range, bytes) = (listing.range, u64::from(sge.length));
    let offset = (sge.addr.checked_sub(range.iova))
        .filter(|&offset| offset <= range.bytes && bytes <= range.bytes - offset)
        .ok_or(EFAULT)?;
    let start = usize::try_from(range.address + offset)?;
    Ok(start..start.checked_add(bytes as usize).ok_or(EFAULT)?)
}

/// # Safety
///
/// Only the core calls this, as `advise_mr` of a device registered for `T`.
unsafe extern "C" fn advise<T: HasMr>(
    pd: *mut bindings::ib_pd,
    advice: bindings::ib_uverbs_advise_mr_advice,
    flags: u32,
    sges: *mut bindings::ib_sge,
    count: u32,
    _: *mut bindings::uverbs_attr_bundle,
) -> c_int {
    // SAFETY: The core passes a live domain of our device, and its own copy of `count` SGEs.
    let (shared, sges) = unsafe {
        (
            shared_of::<T>((*pd).device),
            core::slice::from_raw_parts(sges, count as usize),
        )
    };
    errno(|| {
        let pager = shared.pager.as_ref().ok_or(EOPNOTSUPP)?;
        let demand = match advice {
            bindings::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH => Demand::Read,
            bindings::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE => Demand::Write,
            bindings::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT => Demand::None,
            _ => return Err(EOPNOTSUPP),
        };
        let mut ranges = KVVec::with_capacity(sges.len(), GFP_KERNEL)?;
        for sge in sges {
            let listing = pager
                .listings
                .lock()
                .get(&sge.lkey)
                .cloned()
                .ok_or(ENOENT)?;
            let range = locate(&listing, pd.addr(), sge, demand)?;
            ranges.push((listing.mirror, range), GFP_KERNEL)?;
        }
        let ranges = Arc::new(ranges, GFP_KERNEL)?;
        let prefetch = move || {
            ranges
                .iter()
                .try_for_each(|(mirror, range)| mirror.prefetch(range.clone(), demand))
        };
        if flags & bindings::IB_UVERBS_ADVISE_MR_FLAG_FLUSH != 0 {
            return prefetch();
        }
        // Without that flag the advice is only a hint, so its outcome is not reported.
        let copy = prefetch.clone();
        if pager.workers.prefetch(move || _ = copy()).is_err() {
            let _ = prefetch();
        }
        Ok(())
    })
}

/// # Safety
///
/// Only the core calls this, as `fill_stat_mr_entry` of a device registered for `T`.
unsafe extern "C" fn describe<T: HasMr>(
    message: *mut bindings::sk_buff,
    mr: *mut bindings::ib_mr,
) -> c_int {
    // SAFETY: The core passes a region of our device, and keeps it during the call.
    let Some(region) = (unsafe { region_of::<T>(mr) }) else {
        return 0;
    };
    let counts = region.mirror.statistics();
    // These are mlx5's names, which tools look for.
    let counters = [
        (c"page_faults", counts.faults),
        (c"page_faults_handled", counts.faults_handled),
        (c"page_invalidations", counts.invalidations),
        (c"page_invalidations_handled", counts.invalidations_handled),
        (c"page_prefetch", counts.prefetches),
    ];
    // SAFETY: The message is this callback's.
    errno(|| unsafe { Details::append_counters(message, &counters) })
}

#[cfg(CONFIG_INFINIBAND_RUST_KUNIT_TEST)]
#[kunit_tests(rdma_odp)]
mod tests {
    use super::*;

    #[test]
    fn a_range_covers_whole_pages_and_may_not_wrap() {
        let pages = |address, bytes, iova| {
            pages_of(UserRange {
                address,
                bytes,
                iova,
            })
        };
        let page = PAGE_SIZE as u64;
        assert_eq!(pages(page - 1, 2, 0), Ok(0..2 * PAGE_SIZE));
        assert_eq!(pages(page, page, 0), Ok(PAGE_SIZE..2 * PAGE_SIZE));
        assert_eq!(pages(0, u64::MAX, 0), Ok(0..PAGE_MASK));
        for (address, bytes, iova) in [
            (0, 0, 0),
            (0, u64::MAX, page),
            (u64::MAX, 1, 0),
            (0, 2, u64::MAX),
        ] {
            assert_eq!(pages(address, bytes, iova), Err(EINVAL));
        }
    }
}
