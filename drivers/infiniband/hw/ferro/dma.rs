// SPDX-License-Identifier: GPL-2.0

//! Memory that the driver shares with the device.
//!
//! The device may change it at any time, so it is only ever copied in and out.

use ferro_abi::{
    memory::Extent,
    ring::{Ring, Word},
    Layout,
};
use kernel::{
    device::Bound,
    dma::Coherent,
    io::{io_project, Io},
    page::PAGE_SIZE,
    pci,
    prelude::*,
    sync::barrier::{dma_mb, Full, Read, Write},
};

/// Zeroed memory that is contiguous on the bus.
pub(crate) struct Buffer(Coherent<[u8]>);

impl Buffer {
    pub(crate) fn new(device: &pci::Device<Bound>, bytes: usize) -> Result<Self> {
        Coherent::zeroed_slice(device.as_ref(), bytes, GFP_KERNEL).map(Self)
    }

    pub(crate) fn address(&self) -> u64 {
        self.0.dma_address()
    }

    pub(crate) fn read(&self, offset: usize, bytes: &mut [u8]) -> Result {
        io_project!(self.0, [try: offset..offset + bytes.len()]).copy_to_slice(bytes);
        Ok(())
    }

    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) -> Result {
        io_project!(self.0, [try: offset..offset + bytes.len()]).copy_from_slice(bytes);
        Ok(())
    }

    /// Reads a word in one access.
    pub(crate) fn load(&self, offset: usize) -> Result<u32> {
        Ok(io_project!(self.0, [try: offset..offset + 4])
            .try_cast::<u32>()?
            .read_val())
    }

    /// Writes a word in one access.
    pub(crate) fn store(&self, offset: usize, value: u32) -> Result {
        io_project!(self.0, [try: offset..offset + 4])
            .try_cast::<u32>()?
            .write_val(value);
        Ok(())
    }
}

/// A ring of the driver's own. It is made of single pages, so that a large one is easy to find.
pub(crate) struct KernelRing {
    pub(crate) geometry: Ring,
    pages: KVVec<Buffer>,
}

impl KernelRing {
    pub(crate) fn new(device: &pci::Device<Bound>, geometry: Ring) -> Result<Self> {
        let count = geometry.bytes().div_ceil(PAGE_SIZE);
        let mut pages = KVVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            pages.push(Buffer::new(device, PAGE_SIZE)?, GFP_KERNEL)?;
        }
        Ok(Self { geometry, pages })
    }

    pub(crate) fn extents(&self) -> impl Iterator<Item = Extent> + '_ {
        let starts = (0..self.geometry.bytes()).step_by(PAGE_SIZE);
        self.pages.iter().zip(starts).map(|(page, start)| Extent {
            address: page.address(),
            bytes: PAGE_SIZE.min(self.geometry.bytes() - start) as u64,
            reserved: [],
        })
    }

    fn locate(&self, offset: usize) -> Result<(&Buffer, usize)> {
        Ok((
            self.pages.get(offset / PAGE_SIZE).ok_or(EINVAL)?,
            offset % PAGE_SIZE,
        ))
    }

    pub(crate) fn read_entry<T: Layout>(&self, index: u32) -> Result<T> {
        let (page, offset) = self.locate(self.geometry.entry_offset(index))?;
        let mut entry = T::default();
        page.read(offset, entry.as_mut_bytes())?;
        Ok(entry)
    }

    /// Writes part of an entry, starting `at` bytes into it.
    pub(crate) fn write_entry(&self, index: u32, at: usize, bytes: &[u8]) -> Result {
        let (page, offset) = self.locate(self.geometry.entry_offset(index) + at)?;
        page.write(offset, bytes)
    }

    fn load(&self, word: Word) -> Result<u32> {
        let (page, offset) = self.locate(self.geometry.word_offset(word))?;
        page.load(offset)
    }

    fn store(&self, word: Word, value: u32) -> Result {
        let (page, offset) = self.locate(self.geometry.word_offset(word))?;
        page.store(offset, value)
    }

    /// How many entries the device has written beyond `consumer`.
    pub(crate) fn waiting(&self, consumer: u32) -> Result<u32> {
        let producer = self.load(Word::DeviceIndex)?;
        // The entries are read after the index that covers them.
        dma_mb(Read);
        self.geometry.used(producer, consumer).ok_or(EIO)
    }

    /// Hands the entries before `producer` to the device.
    pub(crate) fn publish(&self, producer: u32) -> Result {
        // The entries are visible before the index that covers them.
        dma_mb(Write);
        self.store(Word::SoftwareIndex, producer)
    }

    /// Lets the device reuse the entries before `consumer`.
    pub(crate) fn release(&self, consumer: u32) -> Result {
        // We are done reading and moving entries before the device may overwrite them.
        dma_mb(Full);
        self.store(Word::SoftwareIndex, consumer)
    }

    /// Whether the device must be told about the index that was just stored.
    pub(crate) fn needs_doorbell(&self) -> Result<bool> {
        // Pairs with the device's fence between clearing the word and reading the index again:
        // at least one side sees the other's store.
        dma_mb(Full);
        Ok(self.load(Word::DoorbellOff)? == 0)
    }

    /// Increments one of a CQ's arming words.
    pub(crate) fn arm(&self, word: Word) -> Result {
        self.store(word, self.load(word)?.wrapping_add(1))?;
        // Pairs with the device's fence between publishing a completion and reading the word:
        // either it raises an event, or the next poll sees the completion.
        dma_mb(Full);
        Ok(())
    }
}
