// SPDX-License-Identifier: GPL-2.0

//! Serving consumers in the kernel, such as the MAD layer, IPoIB and NVMe over Fabrics.

mod callbacks;
mod completion;
mod list;
pub mod mad;
mod receive;
mod send;
#[cfg(CONFIG_INFINIBAND_RUST_KUNIT_TEST)]
mod tests;
mod work;

pub(crate) use callbacks::install;
pub use completion::{
    Arm, Completion, CompletionFlags, Completions, Details, IpVersion, Opcode, RoceSource, Status,
};
pub use receive::ReceiveRequests;
pub use send::{
    Destination, Extra, FastRegistration, Operation, Remote, SendFlags, SendRequest, SendRequests,
};
pub use work::{Sge, WorkId};

use crate::{
    ah::HasAh,
    mr::{Access, HasMr},
    srq::SrqRef,
};
use kernel::{error::VTABLE_DEFAULT_ERROR, prelude::*};

/// The verbs that only consumers in the kernel call.
///
/// [`Verbs::with_kernel_verbs`](crate::Verbs::with_kernel_verbs) enables them. Without it the core
/// offers the device to user space alone.
///
/// # Safety
///
/// Consumers keep pointers in the ids of their requests, free requests and buffers as completions
/// arrive, and size their arrays by what the driver says. So the driver, with its device, must
/// ensure all of this.
///
/// Completions:
///
/// - A [`WorkId`] is pushed with the QP that took the request, when the CQ of that queue is polled.
/// - It is not pushed while the device may still access the request's buffers, nor while the post
///   that accepted it may still look at its list.
/// - It is not pushed after a later request of the same queue, unless that is an SRQ; nor once its
///   QP has been reset or dropped; nor as the success of an unsignalled send.
/// - A successful completion has its request's opcode. Its length is within the request's buffers,
///   but for a write with immediate data, which only a connected QP reports.
/// - The device leaves alone the buffers of a request that was not accepted, or whose QP has been
///   reset or dropped, and the pages of a region that has been invalidated or dropped.
/// - [`LastWqeReached`](crate::event::QpEvent::LastWqeReached) is reported only when the QP will
///   take no more requests from its SRQ.
///
/// Teardown, whose failure consumers do not notice:
///
/// - Moving a QP to the reset state, or from any other to the error state, does not fail. Nor does
///   detaching it from a group that it is attached to.
/// - In the error state a queue with room accepts requests, and flushes them.
///
/// Sizes:
///
/// - `max_send_sge` and `max_sge_rd` are not zero. Nor is `max_fast_reg_page_list_len`, if the
///   device has `MEMORY_MANAGEMENT_EXTENSIONS`.
/// - A new queue holds at least what was asked for, and a send queue at least one SGE.
///
/// Contexts:
///
/// - Posting, polling, arming, [`Self::set_page`], and creating and dropping an address handle of
///   the kernel's do not sleep, and report no event.
#[vtable]
pub unsafe trait KernelVerbs: HasMr + HasAh {
    /// Posts to a send queue.
    fn post_send(qp: &Self::Qp, requests: &mut SendRequests<'_, Self>) -> Result;

    /// Posts to a receive queue.
    fn post_receive(qp: &Self::Qp, requests: &mut ReceiveRequests<'_>) -> Result;

    /// Posts to a shared receive queue. A driver with those does not build without this.
    fn post_shared_receive(_srq: SrqRef<'_, Self>, _requests: &mut ReceiveRequests<'_>) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Moves completions to `out`, while that has room.
    fn poll(cq: &Self::Cq, out: &mut Completions<'_>) -> Result;

    /// Arms a CQ, and says whether completions may be waiting.
    fn arm(cq: &Self::Cq, arm: Arm) -> Result<bool>;

    /// Registers all of memory, by bus address.
    fn register_dma(pd: &Self::Pd, access: Access) -> Result<impl PinInit<Self::Mr, Error>>;

    /// Creates an empty region for fast registrations of up to `max_pages` pages.
    fn allocate_region(_pd: &Self::Pd, _max_pages: u32) -> Result<impl PinInit<Self::Mr, Error>> {
        // Never called, but a body has to name a type for the initializer.
        Err::<Result<Self::Mr>, _>(EOPNOTSUPP)
    }

    /// Notes a page for a region's next fast registration, and fails past the region's limit. A
    /// driver has both this and [`Self::allocate_region`], or neither.
    fn set_page(_region: &Self::Mr, _index: u32, _address: u64) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Offers a management datagram to the device's agents: one that came to QP 0 or QP 1, one that
    /// is sent to the port itself, or the core's own query of the counters.
    ///
    /// Implementing this says that each port has those QPs. The core creates them during
    /// registration, and offers connection management and IPoIB only on such a device.
    fn process_mad(
        &self,
        _request: &mad::Request<'_>,
        _response: &mut mad::Mad,
    ) -> Result<mad::Outcome> {
        build_error!(VTABLE_DEFAULT_ERROR)
    }
}
