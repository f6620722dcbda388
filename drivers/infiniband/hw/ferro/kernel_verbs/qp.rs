// SPDX-License-Identifier: GPL-2.0

//! The queues of a kernel QP.

use super::{
    encode::{write_receive, write_send},
    queue::{OwnQueue, SharedQueue},
    KernelCq,
};
use crate::device::Ferro;
use ferro_abi::{
    completion::Queue,
    memory::Extent,
    qp::{QpRings, QpState},
};
use kernel::{device::Bound, pci, prelude::*, sync::Arc};
use rdma::{
    event::QpEvents,
    kernel_verbs::{ReceiveRequests, SendRequests, WorkId},
};

pub(crate) struct KernelQp {
    send: Pin<KBox<OwnQueue>>,
    receive: Option<Pin<KBox<OwnQueue>>>,
    srq: Option<Arc<SharedQueue>>,
    pub(super) events: QpEvents,
}

impl KernelQp {
    pub(crate) fn new(
        device: &pci::Device<Bound>,
        rings: QpRings,
        srq: Option<Arc<SharedQueue>>,
        events: QpEvents,
    ) -> Result<Arc<Self>> {
        let send = OwnQueue::new(device, rings.send.ok_or(EINVAL)?)?;
        let receive = rings
            .receive
            .map(|ring| OwnQueue::new(device, ring))
            .transpose()?;
        Ok(Arc::new(
            Self {
                send,
                receive,
                srq,
                events,
            },
            GFP_KERNEL,
        )?)
    }

    fn own_queues(&self) -> impl Iterator<Item = &OwnQueue> {
        [Some(&*self.send), self.receive.as_deref()]
            .into_iter()
            .flatten()
    }

    pub(crate) fn extents(&self) -> impl Iterator<Item = Extent> + '_ {
        self.own_queues().flat_map(|queue| queue.ring.extents())
    }

    /// Returns whether the device needs a doorbell, and how the posting went.
    pub(crate) fn post_send(&self, requests: &mut SendRequests<'_, Ferro<'_>>) -> (bool, Result) {
        self.send.post(|index| {
            if let Some(request) = requests.peek() {
                write_send(&self.send.ring, index?, &request?)?;
            }
            Ok(requests.accept())
        })
    }

    /// Returns whether the device needs a doorbell, and how the posting went.
    pub(crate) fn post_receive(&self, requests: &mut ReceiveRequests<'_>) -> (bool, Result) {
        let Some(queue) = &self.receive else {
            return (false, Err(EINVAL));
        };
        queue.post(|index| {
            if let Some(sges) = requests.peek() {
                write_receive(&queue.ring, index?, index?, sges?)?;
            }
            Ok(requests.accept())
        })
    }

    /// Retires the request that the device knows by `id`, if that is outstanding.
    pub(super) fn retire(&self, queue: Queue, id: u64) -> Option<WorkId> {
        let id = id.try_into().ok()?;
        match queue {
            Queue::Send => self.send.retire(id),
            Queue::Receive => self.receive.as_ref()?.retire(id),
            Queue::SharedReceive => self.srq.as_ref()?.retire(id),
        }
    }

    /// The oldest outstanding request that the error state would flush.
    pub(super) fn oldest(&self, queue: Queue) -> Option<u32> {
        match queue {
            Queue::Send => self.send.oldest(),
            Queue::Receive => self.receive.as_ref()?.oldest(),
            Queue::SharedReceive => None,
        }
    }
}

/// Makes a QP known to its CQs. Dropping it takes the QP's completions out of them.
pub(crate) struct Attachment {
    pub(crate) qp: Arc<KernelQp>,
    number: u32,
    /// The CQs of the send and the receive queue, which may be the same.
    cqs: [Arc<KernelCq>; 2],
}

impl Attachment {
    pub(crate) fn new(qp: Arc<KernelQp>, number: u32, cqs: [&Arc<KernelCq>; 2]) -> Result<Self> {
        let this = Self {
            qp,
            number,
            cqs: cqs.map(Arc::clone),
        };
        this.cqs[0].attach(number, Queue::Send, this.qp.clone())?;
        this.cqs[1].attach(number, Queue::Receive, this.qp.clone())?;
        Ok(this)
    }

    /// Follows a change of state that the device has made.
    pub(crate) fn enter(&self, state: QpState) -> Result {
        self.qp.send.set_open(!matches!(
            state,
            QpState::Reset | QpState::Init | QpState::Rtr
        ));
        if let Some(queue) = &self.qp.receive {
            queue.set_open(state != QpState::Reset);
        }
        if state == QpState::Reset {
            self.purge();
            self.qp.own_queues().try_for_each(OwnQueue::reset)?;
        }
        Ok(())
    }

    fn purge(&self) {
        for cq in &self.cqs {
            // This fails only for a ring that makes no sense, which cannot be polled either.
            let _ = cq.purge(self.number, &self.qp);
        }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.purge();
        for (cq, queue) in self.cqs.iter().zip([Queue::Send, Queue::Receive]) {
            cq.detach(self.number, queue, &self.qp);
        }
    }
}
