// SPDX-License-Identifier: GPL-2.0

//! Queue pairs.

mod attributes;
mod callbacks;
mod mask;

pub use attributes::{Capacity, QpAttributes, QpMask, QpState, QpType, Settings};
pub(crate) use callbacks::{install, parts};
pub use mask::{core_accepts, mask_after_uverbs};

use crate::{
    event::QpEvents, port::Gid, restrack::Details, srq::SrqRef, udata::Udata, xrcd::XrcdRef, Driver,
};
use kernel::{error::VTABLE_DEFAULT_ERROR, prelude::*};

c_flags! {
    /// Options of a new QP.
    pub struct QpFlags(u32) {
        BLOCK_MULTICAST_LOOPBACK = IB_QP_CREATE_BLOCK_MULTICAST_LOOPBACK,
        NETDEV_USE = IB_QP_CREATE_NETDEV_USE,
    }
}

/// What a new QP is asked to be. Which objects it has depends on its type.
pub struct QpInit<'a, T: Driver> {
    /// Its transport service.
    pub qp_type: QpType,
    /// Its protection domain; an XRC target has none.
    pub pd: Option<&'a T::Pd>,
    /// The CQ of its sends.
    pub send_cq: Option<&'a T::Cq>,
    /// The CQ of its receives.
    pub receive_cq: Option<&'a T::Cq>,
    /// The SRQ that stands in for its receive queue.
    pub srq: Option<SrqRef<'a, T>>,
    /// The domain of an XRC target.
    pub xrcd: Option<XrcdRef<'a, T>>,
    /// The least that its queues must hold.
    pub capacity: Capacity,
    /// Whether every send completes, as if it were signalled.
    pub signal_all: bool,
    /// Options. The driver refuses those that it does not know.
    pub flags: QpFlags,
    /// The port of an SMI or GSI QP.
    pub port: u32,
    /// Where to report its events.
    pub events: QpEvents,
}

/// A request to modify a QP. The core validates neither the mask nor most values.
pub struct Modification<'a, T> {
    /// The mask exactly as the caller set it.
    ///
    /// For a caller in user space the core changes the mask before it calls the driver, as
    /// [`mask_after_uverbs`] describes. This one is from before.
    pub mask: QpMask,
    /// The mask as the core passed it.
    pub core_mask: QpMask,
    /// The new values. Those that neither mask names are zero.
    pub attributes: QpAttributes,
    /// The system call, or `None` for a caller in the kernel.
    pub udata: Option<Udata<'a, T>>,
}

/// A driver's queue pair.
#[vtable]
pub trait Operations<T: Driver>: Send + Sync + Sized {
    /// Creates a QP in the reset state.
    ///
    /// `udata` is `None` for a caller in the kernel, and also for any XRC target, which belongs
    /// to its domain rather than to a process.
    fn create(
        driver: &T,
        init: QpInit<'_, T>,
        udata: Option<&Udata<'_, T>>,
    ) -> Result<impl PinInit<Self, Error>>;

    /// The QP's number. An SMI or GSI QP is 0 or 1, and is not asked.
    fn number(&self) -> u32;

    /// What the QP's queues hold.
    fn capacity(&self) -> Capacity;

    /// Validates a modification and applies all of it, or none.
    fn modify(&self, request: &Modification<'_, T>) -> Result;

    /// Reads every attribute.
    fn query(&self) -> Result<QpAttributes>;

    /// Attaches a UD QP to a multicast group.
    fn attach_multicast(&self, _gid: Gid, _lid: u16) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Detaches it. A driver has both methods or neither.
    ///
    /// For a user's QP an error is ignored, since the core never tries again.
    fn detach_multicast(&self, _gid: Gid, _lid: u16) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Adds to what `rdma resource show qp -dd` prints.
    fn describe(&self, _details: &Details) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }
}
