// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A packet's payload, either copied or still in the sender's memory.

use super::{
    dma::{extent, BusError, Copier, Direction, Memory, View},
    keys::{Obstacle, Translation},
};
use ferro_abi::memory::Extent;
use ferro_ib::wire::{
    mad::{Mad, MAD_BYTES},
    Packet, Service,
};

/// A packet's payload, read from front to back.
#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    Bytes(&'a [u8]),
    /// Still in the sender's memory, so that delivery is the only copy.
    Borrowed {
        memory: &'a Memory,
        extents: &'a [Extent],
        /// Bytes of the first extent that have been used.
        skip: u64,
    },
    /// The packet's CRCs are wrong, so nothing may read it.
    Corrupt,
}

impl Payload<'_> {
    /// Moves the next bytes into `to`, which is in `target`, filling it.
    #[inline]
    pub(super) fn drain_into(
        &mut self,
        target: &Memory,
        to: &Translation<'_>,
    ) -> Result<(), Obstacle> {
        let order = to.order;
        match self {
            Self::Corrupt => to.for_extents(Direction::Write, |_| Err(BusError.into())),
            Self::Bytes(bytes) => to.for_extents(Direction::Write, |to| {
                let (now, later) = bytes.split_at_checked(to.bytes as usize).ok_or(BusError)?;
                *bytes = later;
                Ok(target.write(to.address, now, order)?)
            }),
            Self::Borrowed {
                memory,
                extents,
                skip,
            } => {
                let (source, target) = (View::of(memory), View::of(target));
                let mut copier = Copier::new(&source, &target, order);
                to.for_extents(
                    Direction::Write,
                    #[inline(always)]
                    |mut to| {
                        while to.bytes > 0 {
                            let from = take_piece(extents, skip, to.bytes)?;
                            copier.copy(from, to.address)?;
                            to = extent(to.address + from.bytes, to.bytes - from.bytes);
                        }
                        Ok(())
                    },
                )
            }
        }
    }

    /// Moves the next bytes into `to`, filling it.
    pub fn drain_into_slice(&mut self, mut to: &mut [u8]) -> Result<(), BusError> {
        match self {
            Self::Corrupt => return Err(BusError),
            Self::Bytes(bytes) => {
                let (now, later) = bytes.split_at_checked(to.len()).ok_or(BusError)?;
                to.copy_from_slice(now);
                *bytes = later;
            }
            Self::Borrowed {
                memory,
                extents,
                skip,
            } => {
                while !to.is_empty() {
                    let from = take_piece(extents, skip, to.len() as u64)?;
                    let (now, later) = to.split_at_mut(from.bytes as usize);
                    memory.read_into(from.address, now)?;
                    to = later;
                }
            }
        }
        Ok(())
    }

    /// A copy, if this is the payload of a datagram that has the size of a MAD.
    pub fn to_mad(&self, packet: &Packet) -> Option<Mad> {
        let fits =
            packet.header.service == Service::Ud && packet.header.bytes as usize == MAD_BYTES;
        fits.then(|| self.to_vec().ok()?.try_into().ok().map(Mad))?
    }

    /// A copy of the unread bytes.
    pub fn to_vec(&self) -> Result<Vec<u8>, BusError> {
        match *self {
            Self::Corrupt => Err(BusError),
            Self::Bytes(bytes) => Ok(bytes.to_vec()),
            Self::Borrowed {
                memory,
                extents,
                skip,
            } => {
                let mut copy = Vec::new();
                for extent in extents {
                    let start = copy.len();
                    copy.resize(start + extent.bytes as usize, 0);
                    memory.read_into(extent.address, &mut copy[start..])?;
                }
                copy.drain(..skip as usize);
                Ok(copy)
            }
        }
    }
}

/// Takes up to `bytes` from the first of the extents, of which `skip` have been used.
#[inline]
fn take_piece(extents: &mut &[Extent], skip: &mut u64, bytes: u64) -> Result<Extent, BusError> {
    let (first, later) = extents.split_first().ok_or(BusError)?;
    let piece = extent(first.address + *skip, bytes.min(first.bytes - *skip));
    *skip += piece.bytes;
    if *skip == first.bytes {
        (*extents, *skip) = (later, 0);
    }
    Ok(piece)
}
