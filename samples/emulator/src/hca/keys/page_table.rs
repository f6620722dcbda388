// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The sparse page table of a region with on-demand paging.

use crate::hca::dma::{extent, Direction};
use ferro_abi::{limits::PAGE_BYTES, memory::Extent};
use std::collections::BTreeMap;

pub const PAGE: u64 = PAGE_BYTES as u64;
/// Few enough that a lone page costs an eighth of its size.
const LEAF_PAGES: u64 = 64;
const PRESENT: u64 = 1;
const WRITABLE: u64 = 2;

/// Each entry is a page's bus address with [`PRESENT`] and [`WRITABLE`], or zero.
type Leaf = [u64; LEAF_PAGES as usize];

const EMPTY: Leaf = [0; LEAF_PAGES as usize];

#[derive(Debug, Default)]
pub(super) struct PageTable {
    /// None is empty.
    leaves: BTreeMap<u64, Box<Leaf>>,
}

impl PageTable {
    pub fn leaves(&self) -> usize {
        self.leaves.len()
    }

    /// Enters whole pages from `address` on. They must not pass the last address.
    pub fn map(&mut self, address: u64, extents: impl Iterator<Item = Extent>, writable: bool) {
        let rights = if writable {
            PRESENT | WRITABLE
        } else {
            PRESENT
        };
        let frames =
            extents.flat_map(|run| (run.address..run.address + run.bytes).step_by(PAGE_BYTES));
        for (page, frame) in (address / PAGE..).zip(frames) {
            let leaf = (self.leaves.entry(page / LEAF_PAGES)).or_insert_with(|| Box::new(EMPTY));
            leaf[(page % LEAF_PAGES) as usize] = frame | rights;
        }
    }

    /// Removes the whole pages at `address`.
    pub fn unmap(&mut self, address: u64, bytes: u64) {
        let pages = address / PAGE..address / PAGE + bytes / PAGE;
        let mut emptied = Vec::new();
        let numbers = pages.start / LEAF_PAGES..pages.end.div_ceil(LEAF_PAGES);
        for (&number, leaf) in self.leaves.range_mut(numbers) {
            let entries = (number * LEAF_PAGES..).zip(leaf.iter_mut());
            entries
                .filter(|(page, _)| pages.contains(page))
                .for_each(|(_, entry)| *entry = 0);
            emptied.extend((**leaf == EMPTY).then_some(number));
        }
        emptied
            .iter()
            .for_each(|number| _ = self.leaves.remove(number));
    }

    /// Calls `visit` with each extent of the `bytes` at `address`, up to the first page that is
    /// missing for such an access. Returns how many bytes come before that.
    #[inline]
    pub fn for_extents<E>(
        &self,
        address: u64,
        bytes: u64,
        direction: Direction,
        mut visit: impl FnMut(Extent) -> Result<(), E>,
    ) -> Result<u64, E> {
        let right = match direction {
            Direction::Read => PRESENT,
            Direction::Write => WRITABLE,
        };
        let (mut done, mut run) = (0, extent(0, 0));
        'leaves: while done < bytes {
            let page = (address + done) / PAGE;
            let Some(leaf) = self.leaves.get(&(page / LEAF_PAGES)) else {
                break;
            };
            for entry in &leaf[(page % LEAF_PAGES) as usize..] {
                if done == bytes || entry & right == 0 {
                    break 'leaves;
                }
                let skip = (address + done) % PAGE;
                let piece = extent(
                    (entry & !(PAGE - 1)) + skip,
                    (PAGE - skip).min(bytes - done),
                );
                done += piece.bytes;
                match run.bytes {
                    0 => run = piece,
                    _ if run.address + run.bytes == piece.address => run.bytes += piece.bytes,
                    _ => visit(std::mem::replace(&mut run, piece))?,
                }
            }
        }
        if run.bytes > 0 {
            visit(run)?;
        }
        Ok(done)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_translates_as_a_list_of_pages_would_and_keeps_no_empty_leaf() {
        const PAGES: u64 = 300;
        let mut random = fastrand::Rng::with_seed(1);
        for start in [0, 37 * PAGE, (PAGES * PAGE).wrapping_neg()] {
            let (mut table, mut model) = (PageTable::default(), [None; PAGES as usize]);
            for _ in 0..2000 {
                let first = random.u64(..PAGES);
                let count = random.u64(1..=(PAGES - first).min(100));
                let (frame, writable) = (random.u64(..50), random.bool());
                let (address, maps) = (start + first * PAGE, random.bool());
                match maps {
                    true => table.map(
                        address,
                        [extent(frame * PAGE, count * PAGE)].into_iter(),
                        writable,
                    ),
                    false => table.unmap(address, count * PAGE),
                }
                for page in 0..count {
                    model[(first + page) as usize] = maps.then_some((frame + page, writable));
                }

                let offset = random.u64(..PAGES * PAGE) & !255;
                let bytes = random.u64(..=(PAGES * PAGE - offset).min(80 * PAGE)) & !255;
                let direction = [Direction::Read, Direction::Write][random.usize(..2)];
                let expected =
                    Vec::from_iter((offset..offset + bytes).step_by(256).map_while(|at| {
                        let (frame, writable) = model[(at / PAGE) as usize]?;
                        (writable || direction == Direction::Read)
                            .then_some(frame * PAGE + at % PAGE)
                    }));
                let mut found = Vec::new();
                let done = table.for_extents(start + offset, bytes, direction, |run| {
                    found.extend((run.address..run.address + run.bytes).step_by(256));
                    Ok::<_, ()>(())
                });
                assert_eq!((done, &found), (Ok(expected.len() as u64 * 256), &expected));
            }
            table.unmap(start, PAGES * PAGE);
            assert_eq!(table.leaves(), 0);
        }
    }
}
