// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Going through many extents, with little work between one page and the next.

use super::{mapping::Span, BusError, Direction, DmaRange, Memory, Order};
use ferro_abi::memory::Extent;
use std::{cell::Ref, collections::BTreeMap};

/// A bus address space that cannot change while this lives, so that its spans can be kept.
pub struct View<'a> {
    memory: &'a Memory,
    ranges: Ref<'a, BTreeMap<u64, DmaRange>>,
    largest: Ref<'a, Option<DmaRange>>,
}

impl<'a> View<'a> {
    #[inline]
    pub fn of(memory: &'a Memory) -> Self {
        Self {
            memory,
            ranges: memory.ranges.borrow(),
            largest: memory.largest.borrow(),
        }
    }

    /// The HCA's own memory or the guest's range that has this address.
    pub(super) fn range_at(&self, address: u64) -> Option<&DmaRange> {
        let below = self.ranges.range(..=address).next_back();
        let own = self.memory.device_memory.get().into_iter();
        (own.chain(below.map(|entry| entry.1))).find(|range| range.contains(address))
    }

    #[inline]
    pub fn cursor(&self, direction: Direction) -> Cursor<'_> {
        let open = |range| Cursor::open(self, range, direction);
        Cursor {
            view: self,
            direction,
            current: self.largest.as_ref().and_then(open),
        }
    }
}

/// Translates addresses for one direction of access.
pub struct Cursor<'a> {
    view: &'a View<'a>,
    direction: Direction,
    /// The range that was used last, with its bus address.
    current: Option<(u64, Span<'a>)>,
}

impl<'a> Cursor<'a> {
    #[inline]
    fn open(view: &View<'_>, range: &'a DmaRange, direction: Direction) -> Option<(u64, Span<'a>)> {
        Some((range.address, view.memory.span_of(range, direction)?))
    }

    /// The bytes from `address` to the end of its range, of which there is at least one.
    #[inline(always)]
    fn at(&mut self, address: u64) -> Result<Span<'a>, BusError> {
        match self.current {
            Some((start, span)) if address.wrapping_sub(start) < span.len() as u64 => {
                Ok(span.after((address - start) as usize))
            }
            _ => self.seek(address),
        }
    }

    #[inline(never)]
    fn seek(&mut self, address: u64) -> Result<Span<'a>, BusError> {
        let range = self.view.range_at(address).ok_or(BusError)?;
        self.current = Self::open(self.view, range, self.direction);
        let (start, span) = self.current.ok_or(BusError)?;
        Ok(span.after((address - start) as usize))
    }

    /// Checks that the whole extent can be reached.
    #[inline]
    pub fn probe(&mut self, extent: Extent) -> Result<(), BusError> {
        let mut done = 0;
        while done < extent.bytes {
            done += self
                .at(extent.address.checked_add(done).ok_or(BusError)?)?
                .len() as u64;
        }
        Ok(())
    }
}

/// Copies extents in turn, straight from one address space to another or to itself.
///
/// Each copy waits until the next is known, so that it can prefetch that. Dropping makes the last.
pub struct Copier<'a> {
    source: Cursor<'a>,
    target: Cursor<'a>,
    order: Order,
    /// Its source and its target.
    waiting: Option<[Span<'a>; 2]>,
}

impl<'a> Copier<'a> {
    #[inline]
    pub fn new(source: &'a View<'a>, target: &'a View<'a>, order: Order) -> Self {
        Self {
            source: source.cursor(Direction::Read),
            target: target.cursor(Direction::Write),
            order,
            waiting: None,
        }
    }

    #[inline(always)]
    pub fn copy(&mut self, from: Extent, to: u64) -> Result<(), BusError> {
        let mut done = 0;
        while done < from.bytes {
            let after = |address: u64| address.checked_add(done).ok_or(BusError);
            let source = self.source.at(after(from.address)?)?;
            let target = self.target.at(after(to)?)?;
            let bytes = source
                .len()
                .min(target.len())
                .min((from.bytes - done) as usize);
            let next = [source.first(bytes), target];
            if let Some([source, target]) = self.waiting.replace(next) {
                target.copy_from(source, self.order, next);
            }
            done += bytes as u64;
        }
        Ok(())
    }
}

impl Drop for Copier<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(last @ [source, target]) = self.waiting {
            target.copy_from(source, self.order, last);
        }
    }
}
