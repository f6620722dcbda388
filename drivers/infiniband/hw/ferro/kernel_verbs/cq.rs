// SPDX-License-Identifier: GPL-2.0

//! Polling a kernel CQ, and flushing its QPs when the device is dead.

use super::{encode::read_completion, KernelQp};
use crate::dma::KernelRing;
use ferro_abi::{
    completion::{Completion, CompletionOpcode, CompletionStatus, Queue},
    ring::{Ring, Word},
};
use kernel::{
    device::Bound,
    new_spinlock_irq, pci,
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{Arc, SpinLockIrq},
};
use rdma::kernel_verbs::{Arm, Completions};

/// A QP's number, and whether its send side is meant.
type Key = (u32, bool);

struct State {
    consumer: u32,
    qps: RBTree<Key, Arc<KernelQp>>,
}

impl State {
    /// Hands an entry to the consumer, unless it matches no request that is outstanding.
    fn deliver(&self, entry: &Completion, out: &mut Completions<'_>) -> Result {
        let found = Queue::from_raw(entry.queue).and_then(|queue| {
            let qp = self.qps.get(&(entry.qpn, queue == Queue::Send))?;
            Some((qp, qp.retire(queue, entry.id)?))
        });
        found.map_or(Ok(()), |(qp, id)| {
            out.push(id, &qp.events, &read_completion(entry))
        })
    }

    /// The completions that a live device would write next, if every QP failed now.
    fn flushes(&self) -> impl Iterator<Item = Completion> + '_ {
        self.qps.iter().flat_map(|(&(qpn, sends), qp)| {
            let (queue, opcode) = match sends {
                true => (Queue::Send, CompletionOpcode::Send),
                false => (Queue::Receive, CompletionOpcode::Receive),
            };
            core::iter::from_fn(move || {
                Some(Completion {
                    id: qp.oldest(queue)?.into(),
                    qpn,
                    queue: queue as u8,
                    opcode: opcode as u8,
                    status: CompletionStatus::Flushed as u8,
                    ..Default::default()
                })
            })
        })
    }
}

#[pin_data]
pub(crate) struct KernelCq {
    pub(crate) ring: KernelRing,
    #[pin]
    state: SpinLockIrq<State>,
}

impl KernelCq {
    pub(crate) fn new(device: &pci::Device<Bound>, geometry: Ring) -> Result<Arc<Self>> {
        let ring = KernelRing::new(device, geometry)?;
        let state = State {
            consumer: 0,
            qps: RBTree::new(),
        };
        Arc::pin_init(
            pin_init!(Self { ring, state <- new_spinlock_irq!(state) }),
            GFP_KERNEL,
        )
    }

    pub(super) fn attach(&self, qpn: u32, queue: Queue, qp: Arc<KernelQp>) -> Result {
        let node = RBTreeNode::new((qpn, queue == Queue::Send), qp, GFP_KERNEL)?;
        let displaced = self.state.lock().qps.insert(node);
        // Dropped here, where freeing the last reference to a QP's rings may sleep.
        drop(displaced);
        Ok(())
    }

    /// Forgets `qp`. Its number may already belong to a newer QP, which stays.
    pub(super) fn detach(&self, qpn: u32, queue: Queue, qp: &Arc<KernelQp>) {
        let key = (qpn, queue == Queue::Send);
        let mut state = self.state.lock();
        if state
            .qps
            .get(&key)
            .is_some_and(|known| Arc::ptr_eq(known, qp))
        {
            state.qps.remove(&key);
        }
    }

    /// `device_is_dead` must have been read before this call, so that the ring is final by then.
    pub(crate) fn poll(&self, out: &mut Completions<'_>, device_is_dead: bool) -> Result {
        let mut state = self.state.lock();
        let first = state.consumer;
        let waiting = match self.ring.waiting(first) {
            Err(_) if device_is_dead => 0,
            waiting => waiting?,
        };
        let mut result = Ok(());
        while result.is_ok() && !out.is_full() && state.consumer.wrapping_sub(first) < waiting {
            result = self
                .ring
                .read_entry(state.consumer)
                .and_then(|entry| state.deliver(&entry, out));
            state.consumer = state.consumer.wrapping_add(1);
        }
        if state.consumer != first {
            self.ring.release(state.consumer)?;
        }
        result?;

        let mut flushes = state.flushes();
        while device_is_dead && !out.is_full() {
            let Some(entry) = flushes.next() else { break };
            state.deliver(&entry, out)?;
        }
        Ok(())
    }

    /// Arms the CQ, and says whether a poll would find something.
    pub(crate) fn arm(&self, arm: Arm, device_is_dead: bool) -> Result<bool> {
        let state = self.state.lock();
        self.ring.arm(match arm {
            Arm::Any => Word::ArmAny,
            Arm::Solicited => Word::ArmSolicited,
        })?;
        let has_entries = self
            .ring
            .waiting(state.consumer)
            .is_ok_and(|waiting| waiting != 0);
        Ok(has_entries || (device_is_dead && state.flushes().next().is_some()))
    }

    /// Takes out the entries of a QP that the device has stopped, closing the gaps.
    pub(super) fn purge(&self, qpn: u32, qp: &KernelQp) -> Result {
        let mut state = self.state.lock();
        let mut removed = 0;
        for place in (0..self.ring.waiting(state.consumer)?).rev() {
            let index = state.consumer.wrapping_add(place);
            let entry = self.ring.read_entry::<Completion>(index)?;
            if entry.qpn == qpn {
                removed += 1;
                if entry.queue == Queue::SharedReceive as u8 {
                    qp.retire(Queue::SharedReceive, entry.id);
                }
            } else if removed != 0 {
                self.ring
                    .write_entry(index.wrapping_add(removed), 0, entry.as_bytes())?;
            }
        }
        state.consumer = state.consumer.wrapping_add(removed);
        self.ring.release(state.consumer)
    }
}
