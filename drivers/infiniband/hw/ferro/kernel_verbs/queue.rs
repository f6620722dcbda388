// SPDX-License-Identifier: GPL-2.0

//! Work queues, with the consumer's id of each request that is outstanding.

use super::{
    encode::write_receive,
    outstanding::{slots, Outstanding},
};
use crate::dma::KernelRing;
use ferro_abi::ring::Ring;
use kernel::{
    device::Bound,
    new_spinlock_irq, pci,
    prelude::*,
    sync::{Arc, SpinLockIrq},
};
use rdma::kernel_verbs::{ReceiveRequests, WorkId};

struct InOrder {
    /// Whether the QP's state allows posting.
    open: bool,
    requests: Outstanding<WorkId>,
}

/// A QP's own queue, whose requests complete in order. The device knows each by its index.
#[pin_data]
pub(super) struct OwnQueue {
    pub(super) ring: KernelRing,
    #[pin]
    state: SpinLockIrq<InOrder>,
}

impl OwnQueue {
    pub(super) fn new(device: &pci::Device<Bound>, geometry: Ring) -> Result<Pin<KBox<Self>>> {
        let state = InOrder {
            open: false,
            requests: Outstanding::new(geometry)?,
        };
        let ring = KernelRing::new(device, geometry)?;
        KBox::pin_init(
            pin_init!(Self { ring, state <- new_spinlock_irq!(state) }),
            GFP_KERNEL,
        )
    }

    /// Posts until `write` has nothing more, or fails. It gets an index to write an entry at, or
    /// why there is none. Returns whether the device needs a doorbell, and how the posting went.
    pub(super) fn post(
        &self,
        mut write: impl FnMut(Result<u32>) -> Result<Option<WorkId>>,
    ) -> (bool, Result) {
        let mut state = self.state.lock();
        let first = state.requests.posted();
        let result = loop {
            let index = match state.open {
                true => state.requests.next_index().ok_or(ENOMEM),
                false => Err(EINVAL),
            };
            match write(index) {
                Ok(Some(id)) => state.requests.push(id),
                other => break other.map(drop),
            }
        };
        let posted = state.requests.posted();
        let announce = || {
            self.ring
                .publish(posted)
                .and_then(|()| self.ring.needs_doorbell())
        };
        (posted != first && announce() != Ok(false), result)
    }

    pub(super) fn retire(&self, index: u32) -> Option<WorkId> {
        self.state.lock().requests.retire(index)
    }

    pub(super) fn oldest(&self) -> Option<u32> {
        self.state.lock().requests.oldest()
    }

    pub(super) fn set_open(&self, open: bool) {
        self.state.lock().open = open;
    }

    /// Forgets every request, after the device has.
    pub(super) fn reset(&self) -> Result {
        let mut state = self.state.lock();
        state.requests.clear();
        self.ring.publish(0)
    }
}

struct AnyOrder {
    posted: u32,
    ids: KVVec<Option<WorkId>>,
    free_slots: KVVec<u32>,
}

/// An SRQ, whose requests complete in any order. The device knows each by its slot in `ids`.
#[pin_data]
pub(crate) struct SharedQueue {
    pub(crate) ring: KernelRing,
    #[pin]
    state: SpinLockIrq<AnyOrder>,
}

impl SharedQueue {
    pub(crate) fn new(device: &pci::Device<Bound>, geometry: Ring) -> Result<Arc<Self>> {
        let state = AnyOrder {
            posted: 0,
            ids: slots(geometry, |_| None)?,
            free_slots: slots(geometry, |slot| slot)?,
        };
        let ring = KernelRing::new(device, geometry)?;
        Arc::pin_init(
            pin_init!(Self { ring, state <- new_spinlock_irq!(state) }),
            GFP_KERNEL,
        )
    }

    pub(crate) fn post(&self, requests: &mut ReceiveRequests<'_>) -> Result {
        let mut state = self.state.lock();
        while let Some(sges) = requests.peek() {
            // A request leaves the ring before it frees its slot, so the ring has room too.
            let slot = *state.free_slots.last().ok_or(ENOMEM)?;
            write_receive(&self.ring, state.posted, slot, sges?)?;
            state.free_slots.pop();
            state.ids[slot as usize] = requests.accept();
            state.posted = state.posted.wrapping_add(1);
            self.ring.publish(state.posted)?;
        }
        Ok(())
    }

    pub(super) fn retire(&self, slot: u32) -> Option<WorkId> {
        let mut state = self.state.lock();
        let id = state.ids.get_mut(slot as usize)?.take()?;
        state.free_slots.push_within_capacity(slot).ok()?;
        Some(id)
    }
}
