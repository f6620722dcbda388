// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Scatter lists of bus addresses, and the quota on their length.

use super::{extent, BusError};
use ferro_abi::memory::Extent;
use std::{cell::Cell, rc::Rc};

/// How many more extents an HCA may hold. This bounds the host memory that a guest can claim.
#[derive(Clone, Debug)]
pub struct Quota(Rc<Cell<usize>>);

impl Quota {
    pub fn new(extents: usize) -> Self {
        Self(Rc::new(Cell::new(extents)))
    }

    pub fn left(&self) -> usize {
        self.0.get()
    }

    /// Sets this many extents aside, or returns `None` if there are not so many left.
    pub fn reserve(&self, extents: usize) -> Option<Reservation> {
        self.0.set(self.left().checked_sub(extents)?);
        Some(Reservation {
            own: Self::new(extents),
            taken_from: self.clone(),
            extents,
        })
    }
}

/// A part of a quota that no other buffer can use, until it is dropped.
#[derive(Debug)]
pub struct Reservation {
    own: Quota,
    taken_from: Quota,
    extents: usize,
}

impl Reservation {
    pub fn extents(&self) -> usize {
        self.extents
    }

    /// An empty buffer that draws on the reservation.
    pub fn buffer(&self) -> Buffer {
        Buffer::new(&self.own)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let quota = &self.taken_from;
        quota.0.set(quota.left() + self.extents);
    }
}

/// An extent's bus address, and the offset in the buffer at which it ends.
#[derive(Clone, Copy, Debug)]
struct Run {
    address: u64,
    end: u64,
}

/// A list of extents, seen as consecutive bytes.
#[derive(Debug)]
pub struct Buffer {
    runs: Vec<Run>,
    /// Where the last access ended, which is usually where the next one starts.
    hint: Cell<usize>,
    quota: Quota,
}

impl Buffer {
    pub fn new(quota: &Quota) -> Self {
        Self {
            runs: Vec::new(),
            hint: Cell::new(0),
            quota: quota.clone(),
        }
    }

    pub fn bytes(&self) -> u64 {
        self.start_of(self.runs.len())
    }

    /// Whether an extent is not empty, and overflows neither a bus address nor this buffer's
    /// length.
    pub fn can_take(&self, extent: Extent) -> bool {
        extent.bytes > 0
            && extent.address.checked_add(extent.bytes).is_some()
            && self.bytes().checked_add(extent.bytes).is_some()
    }

    /// Appends an extent that it [can take](Self::can_take). False if the quota is used up.
    #[must_use]
    pub fn push(&mut self, extent: Extent) -> bool {
        let end = self.bytes() + extent.bytes;
        if let Some(last) = self.runs.len().checked_sub(1) {
            let previous = self.extent(last);
            if previous.address + previous.bytes == extent.address {
                self.runs[last].end = end;
                return true;
            }
        }
        let Some(left) = self.quota.0.get().checked_sub(1) else {
            return false;
        };
        self.quota.0.set(left);
        let address = extent.address;
        self.runs.push(Run { address, end });
        true
    }

    /// Returns the contents, and leaves this buffer empty.
    pub fn take(&mut self) -> Self {
        self.runs.shrink_to_fit();
        std::mem::replace(self, Self::new(&self.quota))
    }

    pub fn extents(&self) -> impl Iterator<Item = Extent> + '_ {
        (0..self.runs.len()).map(|index| self.extent(index))
    }

    /// The bytes from `offset` on that are contiguous on the bus.
    #[inline]
    pub fn at(&self, offset: u64) -> Result<Extent, BusError> {
        let index = self.index_of(offset);
        let run = self.runs.get(index).ok_or(BusError)?;
        self.hint.set(index);
        let skip = offset - self.start_of(index);
        Ok(extent(run.address + skip, run.end - offset))
    }

    /// Calls `visit` with each extent of the `bytes` at `offset`. `bytes` must not be zero.
    #[inline]
    pub fn for_extents<E: From<BusError>>(
        &self,
        mut offset: u64,
        bytes: u64,
        mut visit: impl FnMut(Extent) -> Result<(), E>,
    ) -> Result<(), E> {
        let (first, end) = (self.index_of(offset), offset + bytes);
        let mut skip = offset - self.start_of(first);
        for (index, run) in (first..).zip(&self.runs[first..]) {
            visit(extent(run.address + skip, run.end.min(end) - offset))?;
            if run.end >= end {
                self.hint.set(index);
                return Ok(());
            }
            (offset, skip) = (run.end, 0);
        }
        Err(BusError.into())
    }

    /// The run that has this offset, or the count of runs if none has.
    #[inline]
    fn index_of(&self, offset: u64) -> usize {
        let holds = |index: usize| {
            (self.runs.get(index))
                .is_some_and(|run| (self.start_of(index)..run.end).contains(&offset))
        };
        match self.hint.get() {
            hint if holds(hint) => hint,
            hint if holds(hint + 1) => hint + 1,
            _ => self.runs.partition_point(|run| run.end <= offset),
        }
    }

    #[inline]
    fn start_of(&self, index: usize) -> u64 {
        index.checked_sub(1).map_or(0, |last| self.runs[last].end)
    }

    fn extent(&self, index: usize) -> Extent {
        let run = self.runs[index];
        extent(run.address, run.end - self.start_of(index))
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.quota.0.set(self.quota.0.get() + self.runs.len());
    }
}
