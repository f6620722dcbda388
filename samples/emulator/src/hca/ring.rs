// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The device's side of rings in guest memory.

use super::dma::{Buffer, BusError, Copier, Direction, Memory, Order, View};
use ferro_abi::{
    cause::Cause,
    command::Status,
    limits::PAGE_BYTES,
    ring::{Ring, Word},
    Layout,
};
use std::{
    rc::Rc,
    sync::atomic::{fence, Ordering},
};

/// A ring has an impossible index, or cannot be reached.
#[derive(Clone, Copy, Debug)]
pub(super) struct BadRing;

impl From<BusError> for BadRing {
    fn from(_: BusError) -> Self {
        Self
    }
}

impl From<BadRing> for Cause {
    fn from(_: BadRing) -> Self {
        Self::BadRing
    }
}

/// The pages of one ring, or of a QP's two.
#[derive(Clone, Debug)]
pub(super) struct RingPages {
    memory: Rc<Memory>,
    buffer: Rc<Buffer>,
}

impl RingPages {
    /// Checks that the buffer is `bytes` of whole pages that the device can write.
    pub fn new(memory: &Rc<Memory>, buffer: Buffer, bytes: usize) -> Result<Self, Status> {
        let whole = (buffer.extents()).all(|e| (e.address | e.bytes) % PAGE_BYTES as u64 == 0);
        if !whole || buffer.bytes() != bytes as u64 {
            return Err(Status::Invalid);
        }
        for extent in buffer.extents() {
            memory.probe(extent, Direction::Write)?;
        }
        Ok(Self {
            memory: memory.clone(),
            buffer: Rc::new(buffer),
        })
    }

    /// The ring that starts at `offset`.
    pub fn ring(&self, geometry: Ring, offset: usize) -> Result<DeviceRing, BusError> {
        let words = offset + geometry.word_offset(Word::SoftwareIndex);
        Ok(DeviceRing {
            words: self.buffer.at(words as u64)?.address,
            pages: self.clone(),
            offset,
            geometry,
            index: 0,
            doorbell_off: false,
        })
    }
}

/// A ring, with the device's private copy of its own index.
#[derive(Debug)]
pub(super) struct DeviceRing {
    pages: RingPages,
    offset: usize,
    /// The bus address of the control words, which share a page.
    words: u64,
    geometry: Ring,
    /// Entries taken from a work queue, or written to a completion or event queue.
    index: u32,
    doorbell_off: bool,
}

impl DeviceRing {
    pub fn geometry(&self) -> Ring {
        self.geometry
    }

    pub fn index(&self) -> u32 {
        self.index
    }

    pub fn memory(&self) -> &Memory {
        &self.pages.memory
    }

    #[inline]
    pub fn load(&self, word: Word) -> Result<u32, BusError> {
        self.memory().load(self.words + word as u64)
    }

    #[inline]
    fn store(&self, word: Word, value: u32) -> Result<(), BusError> {
        self.memory().store(self.words + word as u64, value)
    }

    #[inline]
    pub fn entry_address(&self, index: u32) -> Result<u64, BusError> {
        let offset = self.offset + self.geometry.entry_offset(index);
        Ok(self.pages.buffer.at(offset as u64)?.address)
    }

    /// Sets the device's words and index as they are in a new ring.
    pub fn reset(&mut self, doorbell_off: bool) -> Result<(), BusError> {
        (self.index, self.doorbell_off) = (0, doorbell_off);
        self.store(Word::DeviceIndex, 0)?;
        self.store(Word::DoorbellOff, doorbell_off.into())
    }

    /// Tells software that the device polls the ring, and needs no doorbell.
    #[inline]
    pub fn turn_doorbell_off(&mut self) -> Result<(), BusError> {
        if !std::mem::replace(&mut self.doorbell_off, true) {
            self.store(Word::DoorbellOff, 1)?;
        }
        Ok(())
    }

    /// Asks for doorbells. True if they were off, in which case the caller must poll once more.
    #[inline]
    pub fn turn_doorbell_on(&mut self) -> Result<bool, BusError> {
        let was_off = std::mem::replace(&mut self.doorbell_off, false);
        if was_off {
            self.store(Word::DoorbellOff, 0)?;
            // Pairs with software's barrier: either it sees the cleared word, or the device's next
            // poll sees its new index.
            fence(Ordering::SeqCst);
        }
        Ok(was_off)
    }

    /// How many entries of a work queue are posted and not yet taken.
    #[inline]
    pub fn posted(&self) -> Result<u32, BadRing> {
        let producer = self.load(Word::SoftwareIndex)?;
        self.geometry.used(producer, self.index).ok_or(BadRing)
    }

    /// Takes the next entry of a work queue, and returns its index.
    #[inline]
    pub fn take(&mut self) -> Result<Option<u32>, BadRing> {
        let index = (self.posted()? > 0).then_some(self.index);
        self.index = self.index.wrapping_add(index.is_some().into());
        Ok(index)
    }

    /// As [`Self::take`], with the doorbell off until the queue is found empty.
    #[inline]
    pub fn take_or_arm(&mut self) -> Result<Option<u32>, BadRing> {
        let mut index = self.take()?;
        if index.is_none() && self.turn_doorbell_on()? {
            index = self.take()?;
        }
        if index.is_some() {
            self.turn_doorbell_off()?;
        }
        Ok(index)
    }

    /// Frees the entries up to and including this one, for software to reuse.
    #[inline]
    pub fn release(&self, index: u32) -> Result<(), BusError> {
        self.store(Word::DeviceIndex, index.wrapping_add(1))
    }

    /// How many entries of a completion or event queue software has yet to take.
    #[inline]
    pub fn unconsumed(&self) -> Result<u32, BadRing> {
        let consumer = self.load(Word::SoftwareIndex)?;
        self.geometry.used(self.index, consumer).ok_or(BadRing)
    }

    /// Publishes an entry of a completion or event queue. False if the queue is full.
    #[inline]
    pub fn produce(&mut self, entry: &impl Layout) -> Result<bool, BadRing> {
        if self.unconsumed()? == self.geometry.depth() {
            return Ok(false);
        }
        let address = self.entry_address(self.index)?;
        self.memory().write(address, entry.as_bytes(), Order::Any)?;
        self.index = self.index.wrapping_add(1);
        self.store(Word::DeviceIndex, self.index)?;
        Ok(true)
    }

    /// Resizes a CQ: moves its unpolled entries to `new`.
    pub fn move_produced(&mut self, new: Self) -> Result<(), Status> {
        let count = self.unconsumed().map_err(|_| Status::WrongState)?;
        self.move_entries(new, self.index.wrapping_sub(count), count)
    }

    /// Resizes an SRQ: moves its posted entries to `new`.
    pub fn move_posted(&mut self, new: Self) -> Result<(), Status> {
        let count = self.posted().map_err(|_| Status::WrongState)?;
        self.move_entries(new, self.index, count)
    }

    fn move_entries(&mut self, mut new: Self, first: u32, count: u32) -> Result<(), Status> {
        use Word::*;
        let bytes = self.geometry.entry_bytes();
        if count > new.geometry.depth() || bytes != new.geometry.entry_bytes() {
            return Err(Status::Invalid);
        }
        for index in (0..count).map(|n| first.wrapping_add(n)) {
            let from = super::dma::extent(self.entry_address(index)?, bytes as u64);
            let (source, target) = (View::of(self.memory()), View::of(new.memory()));
            Copier::new(&source, &target, Order::Any).copy(from, new.entry_address(index)?)?;
        }
        for word in [SoftwareIndex, ArmAny, ArmSolicited, DeviceIndex] {
            new.store(word, self.load(word)?)?;
        }
        new.index = self.index;
        *self = new;
        Ok(())
    }
}

impl From<BusError> for Status {
    fn from(_: BusError) -> Self {
        Self::BadAddress
    }
}
