// SPDX-License-Identifier: GPL-2.0

//! Posting and polling for consumers in the kernel. Nothing on these paths sleeps.
//!
//! A consumer's request ids stay in the driver. The device gets a slot number in their place, and
//! what it sends back is checked against the slots that are in use.

mod cq;
mod encode;
mod outstanding;
mod qp;
mod queue;

pub(crate) use cq::KernelCq;
pub(crate) use qp::{Attachment, KernelQp};
pub(crate) use queue::SharedQueue;

use crate::{cq::Cq, device::Ferro, domain::Pd, mr::Region, qp::Qp};
use ferro_abi::{command::ProcessMad, port::is_for_agents};
use kernel::prelude::*;
use rdma::{
    kernel_verbs::{mad, Arm, Completions, KernelVerbs, ReceiveRequests, SendRequests},
    mr::Access,
    srq::SrqRef,
};

#[vtable]
// SAFETY:
// - An id leaves its queue only through `retire`, when a CQ that the QP is attached to is polled:
//   for a CQE, which the device writes once it is done with the buffers, or after the device has
//   been cut off from memory. A post holds the lock of `retire` until it is done with its list.
// - `Outstanding` retires a QP's own queue in order. Resetting or dropping a QP stops it in the
//   device, or else stops the device, and then purges its CQs and forgets its ids.
// - The device's specification gives the opcodes, lengths and events that are required, and no CQE
//   for an unsignalled success. Only accepted requests are published to the device.
// - CQEs name a QP by its number, which the device reuses only after all others.
// - A device that fails to stop or detach a QP is cut off instead, and its queues flushed here.
// - The limits are constants above zero, and `Ring` rounds capacities up.
// - These paths take only spinlocks, and events come from interrupts and the health monitor.
unsafe impl<'a> KernelVerbs for Ferro<'a> {
    fn post_send(qp: &Qp<'a>, requests: &mut SendRequests<'_, Self>) -> Result {
        qp.post(|queues| queues.post_send(requests))
    }

    fn post_receive(qp: &Qp<'a>, requests: &mut ReceiveRequests<'_>) -> Result {
        qp.post(|queues| queues.post_receive(requests))
    }

    fn post_shared_receive(srq: SrqRef<'_, Self>, requests: &mut ReceiveRequests<'_>) -> Result {
        srq.in_kernel()?.post(requests)
    }

    fn poll(cq: &Cq<'a>, out: &mut Completions<'_>) -> Result {
        cq.in_kernel()?.poll(out, cq.handle.hca.control.is_dead())
    }

    fn arm(cq: &Cq<'a>, arm: Arm) -> Result<bool> {
        cq.in_kernel()?.arm(arm, cq.handle.hca.control.is_dead())
    }

    fn register_dma(pd: &Pd<'a>, access: Access) -> Result<impl PinInit<Region<'a>, Error>> {
        Region::register_dma(pd, access)
    }

    fn allocate_region(pd: &Pd<'a>, max_pages: u32) -> Result<impl PinInit<Region<'a>, Error>> {
        Region::allocate(pd, max_pages)
    }

    fn set_page(region: &Region<'a>, index: u32, address: u64) -> Result {
        region.set_page(index, address)
    }

    fn process_mad(
        &self,
        request: &mad::Request<'_>,
        response: &mut mad::Mad,
    ) -> Result<mad::Outcome> {
        // The device answers from the wire by itself, so only local requests get past this.
        if !is_for_agents(request.mad) {
            return Ok(mad::Outcome::Ignored);
        }
        let reply = self.0.control.run(ProcessMad {
            mad: *request.mad,
            port: request.port.try_into()?,
            ignore_m_key: request.ignore_m_key.into(),
            ..Default::default()
        })?;
        *response = reply.mad;
        Ok(match reply.answered {
            0 => mad::Outcome::Consumed,
            _ => mad::Outcome::Answered,
        })
    }
}
