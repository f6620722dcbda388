// SPDX-License-Identifier: GPL-2.0 OR MIT

//! DMA: the HCA's access to its guest's memory, by bus address.

mod buffer;
mod copy;
mod mapping;
mod view;

pub use buffer::{Buffer, Quota, Reservation};
pub use copy::Order;
pub use mapping::Mapping;
pub use view::{Copier, View};

use super::limits::DEVICE_MEMORY_BYTES;
use ferro_abi::{cause::Cause, memory::Extent};
use mapping::Span;
use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::BTreeMap,
    io,
    rc::Rc,
    sync::atomic::{AtomicU64, Ordering},
};
use zerocopy::{FromBytes, IntoBytes};

/// Behind an IOMMU the guest decides how many ranges there are. This many map 16 GiB by pages.
const MAX_RANGES: usize = 4 << 20;
/// Where the HCA's own memory is. No machine has addresses this wide, physical or behind an IOMMU.
pub const DEVICE_MEMORY_ADDRESS: u64 = 0xfe00_0000_0000_0000;
const CACHE_SLOTS: usize = 256;
const PAGE_SHIFT: u32 = 12;

/// The bus refused an access: nothing is mapped there with that right, or bus mastering is off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BusError;

impl From<BusError> for Cause {
    fn from(_: BusError) -> Self {
        Self::BusError
    }
}

/// A range of bus addresses, and the part of a file behind it.
#[derive(Clone, Debug)]
pub struct DmaRange {
    pub address: u64,
    pub bytes: u64,
    pub file: Rc<Mapping>,
    pub offset: u64,
    pub readable: bool,
    pub writable: bool,
}

impl DmaRange {
    #[inline]
    fn contains(&self, address: u64) -> bool {
        address.wrapping_sub(self.address) < self.bytes
    }

    fn last(&self) -> u64 {
        self.address + (self.bytes - 1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// A bus address space.
#[derive(Debug)]
pub struct Memory {
    ranges: RefCell<BTreeMap<u64, DmaRange>>,
    /// The largest range, which without an IOMMU has most of the guest's memory.
    largest: RefCell<Option<DmaRange>>,
    /// By page, the range last found there. This and `largest` are the only cached translations.
    cache: [RefCell<Option<DmaRange>>; CACHE_SLOTS],
    bus_master: Cell<bool>,
    /// From its first use on.
    device_memory: OnceCell<DmaRange>,
}

impl Default for Memory {
    fn default() -> Self {
        Self {
            ranges: RefCell::default(),
            largest: RefCell::default(),
            cache: std::array::from_fn(|_| RefCell::default()),
            bus_master: Cell::new(false),
            device_memory: OnceCell::new(),
        }
    }
}

impl Memory {
    pub fn is_bus_master(&self) -> bool {
        self.bus_master.get()
    }

    pub fn set_bus_master(&self, on: bool) {
        self.bus_master.set(on);
    }

    /// Puts memory at [`DEVICE_MEMORY_ADDRESS`], unless it is there.
    pub(super) fn attach_device_memory(&self) -> io::Result<()> {
        if self.device_memory.get().is_none() {
            let bytes = DEVICE_MEMORY_BYTES.into();
            _ = self.device_memory.set(DmaRange {
                address: DEVICE_MEMORY_ADDRESS,
                bytes,
                file: Rc::new(Mapping::private(bytes)?),
                offset: 0,
                readable: true,
                writable: true,
            });
        }
        Ok(())
    }

    /// Adds a range, in place of whatever was there. It must lie within its file.
    pub fn map(&self, range: DmaRange) -> Result<(), BusError> {
        let reach = range.bytes.checked_sub(1).ok_or(BusError)?;
        range.address.checked_add(reach).ok_or(BusError)?;
        (range.file.span(range.offset, range.bytes)).ok_or(BusError)?;
        if self.ranges.borrow().len() >= MAX_RANGES {
            return Err(BusError);
        }
        self.unmap(range.address, range.bytes);
        self.insert(&mut self.ranges.borrow_mut(), range);
        Ok(())
    }

    /// Unmaps these bytes, splitting any range that they partly cover.
    pub fn unmap(&self, address: u64, bytes: u64) {
        let Some(last) = bytes.checked_sub(1).map(|n| address.saturating_add(n)) else {
            return;
        };
        let mut ranges = self.ranges.borrow_mut();
        while let Some(cut) = (ranges.range(..=last).next_back())
            .map(|(_, range)| range.clone())
            .filter(|range| range.last() >= address)
        {
            ranges.remove(&cut.address);
            self.forget(&cut);
            if cut.last() > last {
                let above = DmaRange {
                    address: last + 1,
                    bytes: cut.last() - last,
                    offset: cut.offset + (last + 1 - cut.address),
                    ..cut.clone()
                };
                self.insert(&mut ranges, above);
            }
            if cut.address < address {
                let bytes = address - cut.address;
                self.insert(&mut ranges, DmaRange { bytes, ..cut });
            }
        }
    }

    fn insert(&self, ranges: &mut BTreeMap<u64, DmaRange>, range: DmaRange) {
        let mut largest = self.largest.borrow_mut();
        if largest.as_ref().is_none_or(|w| w.bytes < range.bytes) {
            *largest = Some(range.clone());
        }
        ranges.insert(range.address, range);
    }

    fn forget(&self, range: &DmaRange) {
        (self.largest.borrow_mut()).take_if(|largest| largest.address == range.address);
        let pages = (range.address >> PAGE_SHIFT)..=(range.last() >> PAGE_SHIFT);
        for page in pages.take(CACHE_SLOTS) {
            self.cache[page as usize % CACHE_SLOTS].take();
        }
    }

    /// Calls `access` with as many of the `bytes` at `address` as lie in one range.
    #[inline(always)]
    fn with_span<T>(
        &self,
        address: u64,
        bytes: u64,
        direction: Direction,
        access: impl FnOnce(Span<'_>) -> Result<T, BusError>,
    ) -> Result<T, BusError> {
        let held;
        let largest = self.largest.borrow();
        let range = match &*largest {
            Some(range) if range.contains(address) => range,
            _ => {
                held = self.look_up(address)?;
                &held
            }
        };
        let span = self.span_of(range, direction).ok_or(BusError)?;
        access(
            span.after((address - range.address) as usize)
                .first(bytes as usize),
        )
    }

    /// All of a range, if the bus allows such an access.
    #[inline(always)]
    fn span_of<'a>(&self, range: &'a DmaRange, direction: Direction) -> Option<Span<'a>> {
        let allowed = match direction {
            Direction::Read => range.readable,
            Direction::Write => range.writable,
        };
        (range.file.span(range.offset, range.bytes)).filter(|_| allowed && self.is_bus_master())
    }

    #[inline(never)]
    fn look_up(&self, address: u64) -> Result<DmaRange, BusError> {
        let mut slot = self.cache[(address >> PAGE_SHIFT) as usize % CACHE_SLOTS].borrow_mut();
        if !slot.as_ref().is_some_and(|range| range.contains(address)) {
            *slot = View::of(self).range_at(address).cloned();
        }
        slot.clone().ok_or(BusError)
    }

    /// Calls `access` with each span of the extent, and the span's offset in the extent.
    #[inline(always)]
    fn for_spans(
        &self,
        address: u64,
        bytes: u64,
        direction: Direction,
        mut access: impl FnMut(Span<'_>, usize) -> Result<(), BusError>,
    ) -> Result<(), BusError> {
        let mut done = 0;
        while done < bytes {
            let address = address.checked_add(done).ok_or(BusError)?;
            done += self.with_span(address, bytes - done, direction, |span| {
                access(span, done as usize).map(|()| span.len() as u64)
            })?;
        }
        Ok(())
    }

    /// Checks that the whole extent can be reached.
    #[inline]
    pub fn probe(&self, extent: Extent, direction: Direction) -> Result<(), BusError> {
        View::of(self).cursor(direction).probe(extent)
    }

    #[inline]
    pub fn read_into(&self, address: u64, to: &mut [u8]) -> Result<(), BusError> {
        self.for_spans(address, to.len() as u64, Direction::Read, |span, done| {
            span.read(&mut to[done..]);
            Ok(())
        })
    }

    #[inline]
    pub fn read<T: FromBytes + IntoBytes>(&self, address: u64) -> Result<T, BusError> {
        let (mut value, bytes) = (T::new_zeroed(), size_of::<T>());
        let is_whole = self.with_span(address, bytes as u64, Direction::Read, |span| {
            // A copy of a known size needs no loop.
            Ok((span.len() == bytes).then(|| span.read(value.as_mut_bytes())))
        })?;
        if is_whole.is_none() {
            self.read_into(address, value.as_mut_bytes())?;
        }
        Ok(value)
    }

    #[inline]
    pub fn write(&self, address: u64, from: &[u8], order: Order) -> Result<(), BusError> {
        self.for_spans(
            address,
            from.len() as u64,
            Direction::Write,
            |span, done| {
                span.write(&from[done..], order);
                Ok(())
            },
        )
    }

    /// Reads a word with acquire ordering.
    #[inline]
    pub fn load(&self, address: u64) -> Result<u32, BusError> {
        self.with_span(address, 4, Direction::Read, |span| {
            Ok(span.word32().ok_or(BusError)?.load(Ordering::Acquire))
        })
    }

    /// Writes a word with release ordering.
    #[inline]
    pub fn store(&self, address: u64, value: u32) -> Result<(), BusError> {
        self.with_span(address, 4, Direction::Write, |span| {
            (span.word32().ok_or(BusError)?).store(value, Ordering::Release);
            Ok(())
        })
    }

    /// Runs an operation that is atomic for the guest's processors too.
    pub fn atomically(
        &self,
        address: u64,
        operation: impl FnOnce(&AtomicU64) -> u64,
    ) -> Result<u64, BusError> {
        self.with_span(address, 8, Direction::Write, |span| {
            span.word64().map(operation).ok_or(BusError)
        })
    }
}

/// The extent of `bytes` at `address`.
#[inline]
pub fn extent(address: u64, bytes: u64) -> Extent {
    Extent {
        address,
        bytes,
        reserved: [],
    }
}
