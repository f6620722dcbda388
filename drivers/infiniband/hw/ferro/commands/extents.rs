// SPDX-License-Identifier: GPL-2.0

//! Getting a buffer's extents to the device. A few go in the command's own slot, and more in a
//! table that belongs to its tag. What does not fit there goes ahead, a table at a time.

use super::{tag::Tag, Device, BODY, SLOTS_BYTES};
use ferro_abi::{
    command::{AddExtents, CreateQp, Opcode, COMMAND_SLOT_BYTES, MAX_EXTENTS_PER_COMMAND},
    memory::Extent,
};
use kernel::prelude::*;

/// Where extents start in a slot: after the longest request that takes a buffer.
const IN_SLOT: usize = BODY + size_of::<CreateQp>();
pub(super) const SLOT_EXTENTS: usize = (COMMAND_SLOT_BYTES - IN_SLOT) / size_of::<Extent>();
/// Chosen so that all of the queue's memory is less than 64 KiB.
pub(super) const TABLE_EXTENTS: usize = 18 * SLOT_EXTENTS;
pub(super) const TABLE_BYTES: usize = TABLE_EXTENTS * size_of::<Extent>();

static_assert!(TABLE_EXTENTS <= MAX_EXTENTS_PER_COMMAND as usize);

/// The extents that one command carries.
#[derive(Clone, Copy)]
pub(super) enum Extents<'a> {
    InSlot(&'a [Extent]),
    /// So many, which have been written to the tag's table.
    InTable(usize),
}

fn table_of(tag: usize) -> usize {
    SLOTS_BYTES + tag * TABLE_BYTES
}

impl Extents<'_> {
    /// Puts them where the command in the slot at `slot` finds them. Returns that offset, and their
    /// count.
    pub(super) fn place(
        self,
        device: &impl Device,
        slot: usize,
        tag: usize,
    ) -> Result<(usize, u32)> {
        Ok(match self {
            Self::InSlot(extents) => {
                device.write(slot + IN_SLOT, extents.as_bytes())?;
                (slot + IN_SLOT, extents.len() as u32)
            }
            Self::InTable(count) => (table_of(tag), count as u32),
        })
    }
}

/// Sends ahead as much of `buffer` as it must, and calls `execute` with the rest.
pub(super) fn stage<D: Device>(
    tag: &Tag<'_, D>,
    buffer: &mut dyn Iterator<Item = Extent>,
    execute: impl FnOnce(Extents<'_>) -> Result,
) -> Result {
    let mut buffer = buffer.fuse().peekable();
    // Most commands have one extent or none, and clearing the block would be much of their cost.
    let first = buffer.next();
    if buffer.peek().is_none() {
        return execute(Extents::InSlot(first.as_slice()));
    }
    let mut buffer = Iterator::chain(first.into_iter(), buffer).peekable();
    let mut block = [Extent::default(); SLOT_EXTENTS];
    let mut staged = 0;
    loop {
        let pairs = block.iter_mut().zip(&mut buffer);
        let count = pairs.map(|(place, extent)| *place = extent).count();
        let is_last = buffer.peek().is_none();
        if is_last && staged == 0 {
            return execute(Extents::InSlot(&block[..count]));
        }
        let offset = table_of(tag.number) + staged * size_of::<Extent>();
        tag.queue.device.write(offset, block[..count].as_bytes())?;
        staged += count;
        if is_last {
            return execute(Extents::InTable(staged));
        }
        if staged == TABLE_EXTENTS {
            let (request, table) = (AddExtents::default(), Extents::InTable(staged));
            tag.execute(Opcode::AddExtents, request.as_bytes(), table, &mut [])?;
            staged = 0;
        }
    }
}
