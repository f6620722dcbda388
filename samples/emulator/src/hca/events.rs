// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Event queues, and the interrupts that they raise.

use super::{
    limits::EVENT_QUEUES,
    ring::{BadRing, DeviceRing},
};
use ferro_abi::{
    command::Status,
    event::{Event, EventKind, PageFaultEvent, ASYNC_EVENT_QUEUE},
};
use std::collections::BTreeMap;
use zerocopy::transmute;

/// The words of a [`PageFaultEvent`], or of an [`Event`] and then zeros. The first is the cookie.
type EventKey = [u64; 4];

fn key_of(cookie: u64, kind: EventKind, port: u8) -> EventKey {
    let event = Event {
        cookie,
        kind: kind as u8,
        port,
        ..Event::default()
    };
    transmute!(PageFaultEvent {
        event,
        ..PageFaultEvent::default()
    })
}

/// The events that wait for room in a full queue. Equal events are merged and those of destroyed
/// objects dropped, so it is bounded by the number of objects.
#[derive(Debug, Default)]
struct Backlog {
    in_order: BTreeMap<u64, EventKey>,
    positions: BTreeMap<EventKey, u64>,
    next_position: u64,
}

impl Backlog {
    /// An equal event moves to the end, so that a port's last event matches its state.
    fn push(&mut self, event: EventKey) {
        self.remove(event);
        self.positions.insert(event, self.next_position);
        self.in_order.insert(self.next_position, event);
        self.next_position += 1;
    }

    fn remove(&mut self, event: EventKey) {
        if let Some(position) = self.positions.remove(&event) {
            self.in_order.remove(&position);
        }
    }

    fn forget(&mut self, cookie: u64) {
        let of_object = [cookie, 0, 0, 0]..=[cookie, u64::MAX, u64::MAX, u64::MAX];
        while let Some((&event, _)) = self.positions.range(of_object.clone()).next() {
            self.remove(event);
        }
    }
}

#[derive(Debug)]
struct EventQueue {
    ring: DeviceRing,
    backlog: Backlog,
}

impl EventQueue {
    /// False if the queue is full, in which case it has asked for a doorbell.
    fn write(&mut self, event: EventKey) -> Result<bool, BadRing> {
        Ok(self.produce(event)? || (self.ring.turn_doorbell_on()? && self.produce(event)?))
    }

    fn produce(&mut self, event: EventKey) -> Result<bool, BadRing> {
        let entry: PageFaultEvent = transmute!(event);
        match self.takes_page_faults() {
            true => self.ring.produce(&entry),
            false => self.ring.produce(&entry.event),
        }
    }

    fn takes_page_faults(&self) -> bool {
        self.ring.geometry().entry_bytes() == size_of::<PageFaultEvent>()
    }

    /// Writes the backlog, as far as there is room. True if it wrote any.
    fn resume(&mut self) -> Result<bool, BadRing> {
        let mut wrote = false;
        while let Some((_, &event)) = self.backlog.in_order.first_key_value() {
            if !self.write(event)? {
                return Ok(wrote);
            }
            self.backlog.remove(event);
            wrote = true;
        }
        self.ring.turn_doorbell_off()?;
        Ok(wrote)
    }

    fn push(&mut self, event: EventKey) -> Result<bool, BadRing> {
        if self.backlog.positions.is_empty() && self.write(event)? {
            self.ring.turn_doorbell_off()?;
            return Ok(true);
        }
        self.backlog.push(event);
        self.resume()
    }
}

/// Every event queue of an HCA.
#[derive(Debug, Default)]
pub(super) struct Events {
    queues: [Option<EventQueue>; EVENT_QUEUES as usize],
    /// The vectors to raise, a bit each.
    pub interrupts: u32,
    /// An event queue is corrupt or unreachable, which is fatal for the HCA.
    pub broken: bool,
}

impl Events {
    pub fn create(&mut self, number: u32, mut ring: DeviceRing) -> Result<(), Status> {
        let queue = (self.queues.get_mut(number as usize)).ok_or(Status::Invalid)?;
        if queue.is_some() {
            return Err(Status::Busy);
        }
        ring.reset(true)?;
        let backlog = Backlog::default();
        *queue = Some(EventQueue { ring, backlog });
        Ok(())
    }

    pub fn takes_completions(&self, number: u32) -> bool {
        number != ASYNC_EVENT_QUEUE && matches!(self.queues.get(number as usize), Some(Some(_)))
    }

    pub fn raise(&mut self, cookie: u64, kind: EventKind) {
        self.update(ASYNC_EVENT_QUEUE, |q| q.push(key_of(cookie, kind, 0)));
    }

    pub fn raise_for_port(&mut self, port: u8, kind: EventKind) {
        self.update(ASYNC_EVENT_QUEUE, |q| q.push(key_of(0, kind, port)));
    }

    pub fn raise_completion(&mut self, queue: u32, cookie: u64) {
        self.update(queue, |q| q.push(key_of(cookie, EventKind::Completion, 0)));
    }

    pub fn takes_page_faults(&self) -> bool {
        (self.queues[ASYNC_EVENT_QUEUE as usize].as_ref())
            .is_some_and(EventQueue::takes_page_faults)
    }

    pub fn raise_page_fault(&mut self, event: &PageFaultEvent) {
        self.update(ASYNC_EVENT_QUEUE, |q| q.push(transmute!(*event)));
    }

    /// Drops the event of a fault that has ended, if it still waits for room.
    pub fn withdraw_page_fault(&mut self, event: &PageFaultEvent) {
        if let Some(queue) = &mut self.queues[ASYNC_EVENT_QUEUE as usize] {
            queue.backlog.remove(transmute!(*event));
        }
    }

    pub fn doorbell(&mut self, queue: u32) {
        self.update(queue, EventQueue::resume);
    }

    /// Drops the backlog of an object that is being destroyed.
    pub fn forget(&mut self, cookie: u64) {
        for queue in self.queues.iter_mut().flatten() {
            queue.backlog.forget(cookie);
        }
    }

    fn update(
        &mut self,
        number: u32,
        write: impl FnOnce(&mut EventQueue) -> Result<bool, BadRing>,
    ) {
        if let Some(Some(queue)) = self.queues.get_mut(number as usize) {
            match write(queue) {
                Ok(wrote) => self.interrupts |= u32::from(wrote) << number,
                Err(BadRing) => self.broken = true,
            }
        }
    }
}
