// SPDX-License-Identifier: GPL-2.0

//! Work queues, with the consumer's id of each request that is outstanding.

use super::encode::write_receive;
use crate::dma::KernelRing;
use ferro_abi::ring::Ring;
use kernel::{
    device::Bound,
    new_spinlock_irq, pci,
    prelude::*,
    sync::{Arc, SpinLockIrq},
};
use rdma::work::{ReceiveRequests, WorkId};

fn slots<T>(geometry: Ring, value: impl Fn(u32) -> T) -> Result<KVVec<T>> {
    let mut slots = KVVec::with_capacity(geometry.depth() as usize, GFP_KERNEL)?;
    for slot in 0..geometry.depth() {
        slots.push(value(slot), GFP_KERNEL)?;
    }
    Ok(slots)
}

struct InOrder {
    /// Whether the QP's state allows posting.
    open: bool,
    posted: u32,
    retired: u32,
    ids: KVVec<Option<WorkId>>,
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
            posted: 0,
            retired: 0,
            ids: slots(geometry, |_| None)?,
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
        let geometry = self.ring.geometry;
        let mut state = self.state.lock();
        let first = state.posted;
        let result = loop {
            let index = match state.open {
                true => geometry
                    .has_room(state.posted, state.retired)
                    .then_some(state.posted)
                    .ok_or(ENOMEM),
                false => Err(EINVAL),
            };
            match write(index) {
                Ok(Some(id)) => {
                    let index = state.posted;
                    state.ids[geometry.slot(index)] = Some(id);
                    state.posted = index.wrapping_add(1);
                }
                other => break other.map(drop),
            }
        };
        let announce = || {
            self.ring
                .publish(state.posted)
                .and_then(|()| self.ring.needs_doorbell())
        };
        (state.posted != first && announce() != Ok(false), result)
    }

    /// Retires the request with this index, and the unsignalled ones before it.
    pub(super) fn retire(&self, index: u32) -> Option<WorkId> {
        let mut state = self.state.lock();
        if index.wrapping_sub(state.retired) >= state.posted.wrapping_sub(state.retired) {
            return None;
        }
        state.retired = index.wrapping_add(1);
        state.ids[self.ring.geometry.slot(index)].take()
    }

    /// The index of the oldest request that is outstanding.
    pub(super) fn oldest(&self) -> Option<u32> {
        let state = self.state.lock();
        (state.retired != state.posted).then_some(state.retired)
    }

    pub(super) fn set_open(&self, open: bool) {
        self.state.lock().open = open;
    }

    /// Forgets every request, after the device has.
    pub(super) fn reset(&self) -> Result {
        let mut state = self.state.lock();
        (state.posted, state.retired) = (0, 0);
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
