// SPDX-License-Identifier: GPL-2.0

//! Port counters, as in `hw_counters` and `rdma statistic`.

use crate::{
    bindings,
    registration::{driver_of, shared_of},
    Driver,
};
use kernel::{error::from_result, prelude::*};

/// The names of a driver's counters, in the core's form.
pub(crate) struct Descriptions(KVec<bindings::rdma_stat_desc>);

impl Descriptions {
    pub(crate) fn new<T: Driver>() -> Result<Self> {
        let mut all = KVec::with_capacity(T::COUNTERS.len(), GFP_KERNEL)?;
        for name in T::COUNTERS {
            let name = name.as_char_ptr();
            all.push(
                bindings::rdma_stat_desc {
                    name,
                    ..Default::default()
                },
                GFP_KERNEL,
            )?;
        }
        Ok(Self(all))
    }
}

pub(crate) const fn install<T: Driver>(ops: &mut bindings::ib_device_ops) {
    if T::HAS_READ_COUNTERS && !T::COUNTERS.is_empty() {
        ops.alloc_hw_port_stats = Some(allocate::<T>);
        ops.get_hw_stats = Some(read::<T>);
    }
}

/// # Safety
///
/// This is called during a callback of `device`, which is registered for `T`.
pub(crate) unsafe extern "C" fn allocate<T: Driver>(
    device: *mut bindings::ib_device,
    _port: u32,
) -> *mut bindings::rdma_hw_stats {
    // SAFETY: The core passes our device.
    let all = &unsafe { shared_of::<T>(device) }.counters.0;
    let lifespan = bindings::RDMA_HW_STATS_DEFAULT_LIFESPAN as c_ulong;
    // SAFETY: The descriptions last until the device is unregistered, and the core does not look
    // at them after that.
    unsafe { bindings::rdma_alloc_hw_stats_struct(all.as_ptr(), all.len() as c_int, lifespan) }
}

/// # Safety
///
/// Only the core calls this, as `get_hw_stats` of a device registered for `T`.
unsafe extern "C" fn read<T: Driver>(
    device: *mut bindings::ib_device,
    stats: *mut bindings::rdma_hw_stats,
    port: u32,
    _index: c_int,
) -> c_int {
    let count = T::COUNTERS.len();
    // SAFETY: `stats` came from `allocate`, so it ends in `count` values. The core holds its lock
    // or has not yet published it.
    let values =
        unsafe { core::slice::from_raw_parts_mut((&raw mut (*stats).value).cast(), count) };
    // SAFETY: The core passes our device.
    let driver = unsafe { driver_of::<T>(device) };
    from_result(|| driver.read_counters(port, values).map(|()| count as c_int))
}
