// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The memory behind an access that a key allows.

use super::OnDemand;
use crate::hca::dma::{extent, Buffer, BusError, Direction, Memory, Order, View};
use ferro_abi::{cause::Cause, memory::Extent};

/// What gives an offset its bus address.
#[derive(Clone, Copy)]
pub(super) enum Pages<'a> {
    /// It is one.
    Bus,
    Pinned(&'a Buffer),
    OnDemand(&'a OnDemand),
}

pub(in crate::hca) struct Translation<'a> {
    pub(super) pages: Pages<'a>,
    pub(super) offset: u64,
    pub(super) bytes: u64,
    pub order: Order,
}

/// Why an access stopped.
#[derive(Clone, Copy, Debug)]
pub(in crate::hca) enum Obstacle {
    Denied(Cause),
    Missing(MissingPage),
}

/// Where an access met a page that its region's page table lacks.
#[derive(Clone, Copy, Debug)]
pub(in crate::hca) struct MissingPage {
    /// The region's key, even if the access came through a window.
    pub key: u32,
    /// What the region's events carry.
    pub cookie: u64,
    /// Of the first missing byte, in the page table.
    pub address: u64,
    pub direction: Direction,
    /// How many bytes of the access come before it.
    pub accessible: u32,
    /// How many bytes from there on are likely to be needed.
    pub wanted: u32,
}

impl Obstacle {
    /// The same, for an access that had `done` bytes before this piece, and expects to need `rest`
    /// from the start of the piece on.
    pub fn within(mut self, done: u32, rest: u32) -> Self {
        if let Self::Missing(page) = &mut self {
            page.wanted = page.wanted.max(rest.saturating_sub(page.accessible));
            page.accessible += done;
        }
        self
    }
}

impl From<Cause> for Obstacle {
    fn from(cause: Cause) -> Self {
        Self::Denied(cause)
    }
}

impl From<BusError> for Obstacle {
    fn from(error: BusError) -> Self {
        Self::Denied(error.into())
    }
}

impl Translation<'_> {
    /// Adds this memory to an outgoing payload. It is probed now, so that the sender gets any error.
    #[inline]
    pub fn lend(&self, payload: &mut Vec<Extent>, memory: &Memory) -> Result<(), Obstacle> {
        let view = View::of(memory);
        let mut cursor = view.cursor(Direction::Read);
        self.for_extents(Direction::Read, |extent| {
            cursor.probe(extent)?;
            payload.push(extent);
            Ok(())
        })
    }

    /// Checks that the first byte needs no page fault.
    #[inline]
    pub fn check_first_page(mut self) -> Result<(), Obstacle> {
        if !matches!(self.pages, Pages::OnDemand(_)) {
            return Ok(());
        }
        let rest = std::mem::replace(&mut self.bytes, 1) as u32;
        (self.for_extents(Direction::Read, |_| Ok(()))).map_err(|obstacle| obstacle.within(0, rest))
    }

    /// Calls `visit` with each extent, up to the first missing page.
    #[inline]
    pub fn for_extents(
        &self,
        direction: Direction,
        mut visit: impl FnMut(Extent) -> Result<(), Cause>,
    ) -> Result<(), Obstacle> {
        match self.pages {
            _ if self.bytes == 0 => Ok(()),
            Pages::Bus => Ok(visit(extent(self.offset, self.bytes))?),
            Pages::Pinned(pages) => Ok(pages.for_extents(self.offset, self.bytes, visit)?),
            Pages::OnDemand(region) => {
                let address = region.address + self.offset;
                match region
                    .table
                    .for_extents(address, self.bytes, direction, visit)?
                {
                    done if done == self.bytes => Ok(()),
                    done => Err(Obstacle::Missing(MissingPage {
                        key: region.key,
                        cookie: region.cookie,
                        address: address + done,
                        direction,
                        accessible: done as u32,
                        wanted: (self.bytes - done) as u32,
                    })),
                }
            }
        }
    }
}
