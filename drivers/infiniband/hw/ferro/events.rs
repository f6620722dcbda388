// SPDX-License-Identifier: GPL-2.0

//! Event queues and their interrupts.

use crate::{control::Control, dma::KernelRing, hca::Hca, listeners::Listener};
use ferro_abi::{
    command::CreateEventQueue,
    event::{Event, EventKind, PageFaultEvent, ASYNC_EVENT_QUEUE},
    limits::PAGE_BYTES,
    ring::Ring,
};
use kernel::{
    device::Bound,
    irq, pci,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};
use rdma::{
    event::{PortEvent, QpEvent, SrqEvent},
    odp::Fault,
};

/// The device holds events back while a queue is full, so this bounds only the work of one
/// interrupt.
const EVENTS: u32 = 512;

pub(crate) struct EventQueue {
    ring: KernelRing,
    /// Only the queue's interrupt handler uses this, and that never runs twice at once.
    consumer: Atomic<u32>,
}

impl EventQueue {
    pub(crate) fn new(device: &pci::Device<Bound>, number: u32) -> Result<Self> {
        let geometry = match number {
            ASYNC_EVENT_QUEUE => Ring::for_page_faults(EVENTS),
            _ => Ring::for_events(EVENTS),
        };
        let ring = KernelRing::new(device, geometry.ok_or(EINVAL)?)?;
        Ok(Self {
            ring,
            consumer: Atomic::new(0),
        })
    }

    pub(crate) fn start(&self, control: &Control<'_>, number: u32) -> Result {
        let command = CreateEventQueue {
            ring: self.ring.geometry.shape(),
            number,
            ..Default::default()
        };
        control.run_with(command, self.ring.extents()).map(drop)
    }

    /// Handles the events that are waiting, each with its index, and says whether the device waits
    /// for the room.
    fn drain(&self, mut handle: impl FnMut(Event, u32)) -> Result<bool> {
        let first = self.consumer.load(Relaxed);
        let waiting = self.ring.waiting(first)?;
        if waiting == 0 {
            return Ok(false);
        }
        for count in 0..waiting {
            let index = first.wrapping_add(count);
            handle(self.ring.read_entry(index)?, index);
        }
        self.consumer.store(first.wrapping_add(waiting), Relaxed);
        self.ring.release(first.wrapping_add(waiting))?;
        self.ring.needs_doorbell()
    }
}

/// The handler of one MSI-X vector.
pub(crate) struct Vector<'a> {
    hca: Arc<Hca<'a>>,
    number: u32,
}

impl<'a> Vector<'a> {
    pub(crate) fn new(hca: Arc<Hca<'a>>, number: u32) -> Self {
        Self { hca, number }
    }

    /// Passes an event on. `None` means that nobody is there for it, or that it makes no sense.
    fn dispatch(&self, event: Event, index: u32) -> Option<()> {
        let kind = EventKind::from_raw(event.kind)?;
        let number = u32::from(event.kind);
        if let Ok(port_event) = PortEvent::try_from(number) {
            self.hca
                .device_events
                .as_ref()?
                .port(event.port.into(), port_event);
            return Some(());
        }
        match (self.hca.listeners.find(event.cookie)?, kind) {
            (Listener::Cq { events, .. }, EventKind::Completion) => events.completion(),
            (Listener::Cq { events, .. }, EventKind::CqError) => events.error(),
            (Listener::Cq { .. }, _) => return None,
            (Listener::Qp { events, .. }, _) => events.report(QpEvent::try_from(number).ok()?),
            (Listener::Srq(events), _) => events.report(SrqEvent::try_from(number).ok()?),
            (Listener::Region(faults), EventKind::PageFault) => {
                if faults.report(self.page_fault_at(index)?).is_err() {
                    self.hca.replay_wanted.store(true, Relaxed);
                }
            }
            (Listener::Region(_), _) => return None,
        }
        Some(())
    }

    fn page_fault_at(&self, index: u32) -> Option<Fault> {
        let queue = (self.hca.event_queues.first()).filter(|_| self.number == ASYNC_EVENT_QUEUE)?;
        let entry: PageFaultEvent = queue.ring.read_entry(index).ok()?;
        Some(Fault {
            address: entry.address,
            bytes: u64::from(entry.pages) * PAGE_BYTES as u64,
            is_write: entry.write != 0,
            token: entry.token.into(),
        })
    }
}

impl irq::Handler for Vector<'_> {
    fn handle(&self) -> irq::IrqReturn {
        let queue = &self.hca.event_queues[self.number as usize];
        if queue.drain(|event, index| _ = self.dispatch(event, index)) == Ok(true) {
            self.hca.control.registers().ring_event_queue(self.number);
        }
        if self.number == ASYNC_EVENT_QUEUE {
            self.hca.control.interrupt();
        }
        irq::IrqReturn::Handled
    }
}
