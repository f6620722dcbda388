// SPDX-License-Identifier: GPL-2.0

//! A driver's table of operations.

use crate::{
    ah::{self, HasAh},
    bindings, context,
    counter_set::{self, HasCounterSets},
    cq, device,
    dm::{self, HasDm},
    dmabuf,
    kernel_verbs::{self, KernelVerbs},
    mr::{self, HasMr},
    mw::{self, HasMw},
    odp, pd, port, qp,
    roce::{self, HasRoce},
    srq::{self, HasSrq},
    stats, sysfs,
    xrcd::{self, HasXrcd},
    Driver,
};
use core::marker::PhantomData;

/// The verbs of the driver `T`, for [`Driver::VERBS`]. The core reports any other as unsupported.
///
/// # Invariants
///
/// Each slot of `ops` is null or this crate's callback for `T`. The size, the constructors and the
/// destructor of a kind of object are set together. `netdev_event` is for `T` too, and `ops` has
/// the verbs of device memory exactly if there is `device_memory_bytes`.
pub struct Verbs<T> {
    pub(crate) ops: bindings::ib_device_ops,
    pub(crate) netdev_event: Option<roce::Callback>,
    pub(crate) odp: Option<odp::Capabilities>,
    pub(crate) device_memory_bytes: Option<fn(&T) -> u64>,
    /// The callbacks are for exactly this type.
    _driver: PhantomData<fn(T) -> T>,
}

impl<T: Driver> Verbs<T> {
    /// Queries, contexts, PDs, CQs and QPs, for user space.
    pub const BASIC: Self = {
        // SAFETY: The structure is integers, raw pointers and optional function pointers.
        let mut ops: bindings::ib_device_ops = unsafe { core::mem::zeroed() };
        context::install::<T>(&mut ops);
        cq::install::<T>(&mut ops);
        device::install::<T>(&mut ops);
        pd::install::<T>(&mut ops);
        port::install::<T>(&mut ops);
        qp::install::<T>(&mut ops);
        stats::install::<T>(&mut ops);
        sysfs::install::<T>(&mut ops);
        // INVARIANT: Each `install`, here and below, sets all that one kind of object needs.
        Self {
            ops,
            netdev_event: None,
            odp: None,
            device_memory_bytes: None,
            _driver: PhantomData,
        }
    };

    /// Adds memory regions.
    pub const fn with_mr(mut self) -> Self
    where
        T: HasMr,
    {
        mr::install::<T>(&mut self.ops);
        self
    }

    /// Adds regions with on-demand paging, if the kernel is configured for that.
    pub const fn with_odp(mut self) -> Self
    where
        T: HasMr<Mr: odp::Operations<T>>,
    {
        if cfg!(CONFIG_INFINIBAND_ON_DEMAND_PAGING) {
            self.odp = Some(odp::install::<T>(&mut self.ops));
        }
        self.with_mr()
    }

    /// Adds regions of dma-bufs.
    pub const fn with_dmabuf(mut self) -> Self
    where
        T: HasMr<Mr: dmabuf::Operations<T>>,
    {
        dmabuf::install::<T>(&mut self.ops);
        self.with_mr()
    }

    /// Adds device memory, and regions of it.
    pub const fn with_dm(mut self) -> Self
    where
        T: HasDm,
    {
        dm::install::<T>(&mut self.ops);
        self.device_memory_bytes = Some(T::device_memory_bytes);
        self.with_mr()
    }

    /// Adds counters for QPs.
    pub const fn with_counter_sets(mut self) -> Self
    where
        T: HasCounterSets,
    {
        counter_set::install::<T>(&mut self.ops);
        self
    }

    /// Adds memory windows.
    pub const fn with_mw(mut self) -> Self
    where
        T: HasMw,
    {
        mw::install::<T>(&mut self.ops);
        self
    }

    /// Adds address handles.
    pub const fn with_ah(mut self) -> Self
    where
        T: HasAh,
    {
        ah::install::<T>(&mut self.ops);
        self
    }

    /// Adds shared receive queues.
    pub const fn with_srq(mut self) -> Self
    where
        T: HasSrq,
    {
        srq::install::<T>(&mut self.ops);
        self
    }

    /// Adds XRC domains.
    pub const fn with_xrcd(mut self) -> Self
    where
        T: HasXrcd,
    {
        xrcd::install::<T>(&mut self.ops);
        self
    }

    /// Allows RoCEv2 ports.
    pub const fn with_roce(mut self) -> Self
    where
        T: HasRoce,
    {
        self.netdev_event = Some(roce::install::<T>(&mut self.ops));
        self
    }

    /// Opens the device to consumers in the kernel, and adds the regions and address handles that
    /// they all need.
    pub const fn with_kernel_verbs(mut self) -> Self
    where
        T: KernelVerbs,
    {
        kernel_verbs::install::<T>(&mut self.ops);
        self.with_mr().with_ah()
    }
}

/// Fills a slot only for a driver that has the method behind it.
pub(crate) const fn slot<F: Copy>(is_implemented: bool, callback: Option<F>) -> Option<F> {
    if is_implemented {
        callback
    } else {
        None
    }
}
