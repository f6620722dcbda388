// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A packet's payload, either copied or still in the sender's memory.

use super::dma::{extent, BusError, Memory, Order};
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
    /// Moves the next bytes into `to`, filling it.
    pub(super) fn drain_into(
        &mut self,
        target: &Memory,
        mut to: Extent,
        order: Order,
    ) -> Result<(), BusError> {
        match self {
            Self::Corrupt => Err(BusError),
            Self::Bytes(bytes) => {
                let (now, later) = bytes.split_at_checked(to.bytes as usize).ok_or(BusError)?;
                *bytes = later;
                target.write(to.address, now, order)
            }
            Self::Borrowed {
                memory,
                extents,
                skip,
            } => {
                while to.bytes > 0 {
                    let (first, later) = extents.split_first().ok_or(BusError)?;
                    let from = extent(first.address + *skip, to.bytes.min(first.bytes - *skip));
                    target.copy(to.address, memory, from, order)?;
                    to = extent(to.address + from.bytes, to.bytes - from.bytes);
                    *skip += from.bytes;
                    if *skip == first.bytes {
                        (*extents, *skip) = (later, 0);
                    }
                }
                Ok(())
            }
        }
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
