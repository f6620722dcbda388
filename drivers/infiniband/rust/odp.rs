// SPDX-License-Identifier: GPL-2.0

//! On-demand paging (ODP): regions whose pages are not pinned.
//!
//! The abstraction keeps a device's page table in step with the process's. The driver reports the
//! device's page faults to [`PageFaults`], and changes the table when [`PageTable`] is called.
//! Faulting pages in, mapping them for DMA, MMU notifiers, `ibv_advise_mr` and the counters of
//! `rdma statistic mr` are all here.
//!
//! This uses HMM directly. An `ib_umem_odp` allocates a word for each page of a region when it is
//! registered, and leaves implicit regions to each driver. Here the cost of either kind follows the
//! pages that the device has touched.
//!
//! # Lock order
//!
//! The process's `mmap_lock` and memory reclaim come before a region's mutex, which is held for
//! each call of [`PageTable`].

mod callbacks;
mod mirror;
mod notifier;
mod pager;
mod pages;
mod workers;

pub(crate) use callbacks::{install, Region};
pub use pager::PageFaults;
pub(crate) use pager::Pager;

use crate::{
    bindings,
    mr::{Access, UserRange},
    udata::Udata,
    umem::Segment,
    Driver,
};
use kernel::prelude::*;

/// The most that one call of [`PageTable`] covers. None crosses a multiple of this.
pub const CHUNK_BYTES: usize = 2 << 20;

c_flags! {
    /// The operations of a transport that can wait for a page.
    pub struct Support(u32) {
        SEND = IB_ODP_SUPPORT_SEND,
        RECEIVE = IB_ODP_SUPPORT_RECV,
        WRITE = IB_ODP_SUPPORT_WRITE,
        READ = IB_ODP_SUPPORT_READ,
        ATOMIC = IB_ODP_SUPPORT_ATOMIC,
        SRQ_RECEIVE = IB_ODP_SUPPORT_SRQ_RECV,
        FLUSH = IB_ODP_SUPPORT_FLUSH,
        ATOMIC_WRITE = IB_ODP_SUPPORT_ATOMIC_WRITE,
    }
}

/// What a device can do with a region that is paged on demand.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// On RC.
    pub rc: Support,
    /// On UC.
    pub uc: Support,
    /// On UD.
    pub ud: Support,
    /// On XRC.
    pub xrc: Support,
}

impl Capabilities {
    pub(crate) fn store(self, raw: &mut bindings::ib_device_attr) {
        raw.kernel_cap_flags |= u64::from(bindings::IBK_ON_DEMAND_PAGING);
        raw.odp_caps.general_caps =
            (bindings::IB_ODP_SUPPORT | bindings::IB_ODP_SUPPORT_IMPLICIT).into();
        let each = &mut raw.odp_caps.per_transport_caps;
        (each.rc_odp_caps, each.uc_odp_caps) = (self.rc.0, self.uc.0);
        (each.ud_odp_caps, each.xrc_odp_caps) = (self.ud.0, self.xrc.0);
    }
}

/// A device's request for a page.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    /// In the process.
    pub address: u64,
    /// How much from there on is worth bringing in as well, if that is possible.
    pub bytes: u64,
    /// Whether the device needs to write.
    pub is_write: bool,
    /// The driver's own, for [`PageTable::fail`].
    pub token: u64,
}

/// A region's page table in the device, by the process's addresses.
///
/// Memory reclaim waits for these methods. So they must not allocate with reclaim or access user
/// memory, nor wait for anything that does. The same goes for the region's `deregister` and `Drop`.
pub trait PageTable: Sync {
    /// Enters whole pages from `address` on, and resumes whatever waits for them. The device may
    /// have some of them already.
    fn map(
        &self,
        address: u64,
        is_writable: bool,
        segments: &mut dyn Iterator<Item = Segment>,
    ) -> Result;

    /// Removes whole pages. When this returns, the device must have ended its access to them.
    fn unmap(&self, address: u64, bytes: u64);

    /// Learns that a fault's first page cannot be had: `EPERM` if the process may not write it,
    /// `ENOMEM`, or another error for a bad address.
    fn fail(&self, fault: &Fault, error: Error);
}

/// A driver's region that can be paged on demand. [`Verbs::with_odp`](crate::Verbs::with_odp)
/// enables that.
///
/// Re-registering replaces such a region by a new one.
pub trait Operations<T: Driver>: PageTable + Sized {
    /// What the device supports.
    const CAPABILITIES: Capabilities;

    /// Registers a range with an empty page table. It is not empty, and does not wrap. That of an
    /// implicit region starts at zero and has `u64::MAX` bytes.
    fn register(
        pd: &T::Pd,
        range: UserRange,
        access: Access,
        faults: PageFaults,
        udata: &Udata<'_, T>,
    ) -> Result<impl PinInit<Self, Error>>;

    /// Fails if a window is bound to this region, which may be of any kind. It is asked before the
    /// region is replaced, since the core then ignores a refusal to deregister it.
    fn check_unbound(&self) -> Result {
        Ok(())
    }
}
