// SPDX-License-Identifier: GPL-2.0

//! The pages of one chunk of a region that are mapped for DMA.

use super::{PageTable, CHUNK_BYTES};
use crate::{bindings, umem::Segment};
use core::ops::Range;
use kernel::{alloc::flags::GFP_KERNEL_ACCOUNT, error::to_result, page::PAGE_SIZE, prelude::*};

const VALID: c_ulong = bindings::HMM_PFN_VALID as c_ulong;
const WRITE: c_ulong = bindings::HMM_PFN_WRITE as c_ulong;
const FRAME: c_ulong = !(bindings::HMM_PFN_FLAGS as c_ulong);

#[derive(Clone, Copy, Zeroable)]
struct Entry {
    /// The frame with [`VALID`] and maybe [`WRITE`], or zero.
    pfn: c_ulong,
    bus_address: bindings::dma_addr_t,
}

/// Where a region's pages go.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    /// `None` once the device has forgotten the region.
    pub(super) table: Option<&'a dyn PageTable>,
    pub(super) dma_device: *mut bindings::device,
}

/// # Invariants
///
/// Each entry that is not zero is a page that the process still has, and is mapped for DMA.
pub(super) struct Chunk {
    start: usize,
    entries: KVBox<[Entry; CHUNK_BYTES / PAGE_SIZE]>,
    mapped: usize,
}

impl Chunk {
    pub(super) fn new(start: usize) -> Result<Self> {
        Ok(Self {
            start,
            entries: KVBox::init(pin_init::init_zeroed(), GFP_KERNEL_ACCOUNT)?,
            mapped: 0,
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.mapped == 0
    }

    /// Maps the pages at `address` that are there, and adds the new ones to `count`. The device is
    /// told of them all, since it may have forgotten some.
    ///
    /// # Safety
    ///
    /// `target` has the region's DMA device. `pfns` came from HMM, and the process has those pages
    /// until [`Self::unmap`] is called for them.
    pub(super) unsafe fn map(
        &mut self,
        target: Target<'_>,
        address: usize,
        pfns: &[c_ulong],
        may_write: bool,
        count: &mut u64,
    ) -> Result {
        let first = (address - self.start) / PAGE_SIZE;
        let kept = VALID | FRAME | if may_write { WRITE } else { 0 };
        let wanted = (first..).zip(pfns.iter().map(|pfn| pfn & kept));
        let wanted = wanted.filter(|(_, pfn)| pfn & VALID != 0);
        // A page gains the right to write without an invalidation, and then needs a new mapping.
        let is_outdated = |&(index, pfn): &(usize, _)| ![0, pfn].contains(&self.entries[index].pfn);
        let mut outdated = wanted.clone().filter(is_outdated).map(|(index, _)| index);
        if let Some(start) = outdated.next() {
            let end = outdated.last().unwrap_or(start) + 1;
            // SAFETY: The caller vouches for the target.
            unsafe { self.unmap_entries(target, start..end) };
        }
        for (index, pfn) in wanted {
            let entry = &mut self.entries[index];
            if entry.pfn == 0 {
                // SAFETY: The caller vouches for the device and for the page.
                to_result(unsafe {
                    bindings::rdma_helper_map_hmm_pfn(
                        target.dma_device,
                        pfn,
                        &mut entry.bus_address,
                    )
                })?;
                // INVARIANT: The page is mapped, and by the contract it is the process's.
                entry.pfn = pfn;
                self.mapped += 1;
                *count += 1;
            }
        }
        let table = target.table.ok_or(ENOENT)?;
        let entries = &self.entries[first..first + pfns.len()];
        runs(address, entries).try_for_each(|(address, run)| {
            table.map(address as u64, run[0].pfn & WRITE != 0, &mut segments(run))
        })
    }

    /// Takes the pages that overlap `range` from the device, and returns how many it had.
    ///
    /// # Safety
    ///
    /// `target` has the region's DMA device.
    pub(super) unsafe fn unmap(&mut self, target: Target<'_>, range: &Range<usize>) -> usize {
        let offset = |address: usize| address.saturating_sub(self.start).min(CHUNK_BYTES);
        let indices = offset(range.start) / PAGE_SIZE..offset(range.end).div_ceil(PAGE_SIZE);
        // SAFETY: The contract is the same.
        unsafe { self.unmap_entries(target, indices) }
    }

    /// # Safety
    ///
    /// As for [`Self::unmap`].
    unsafe fn unmap_entries(&mut self, target: Target<'_>, indices: Range<usize>) -> usize {
        let address = self.start + indices.start * PAGE_SIZE;
        let entries = &mut self.entries[indices];
        let count = entries.iter().filter(|entry| entry.pfn != 0).count();
        if let Some(table) = target.table.filter(|_| count > 0) {
            table.unmap(address as u64, (entries.len() * PAGE_SIZE) as u64);
        }
        for entry in entries.iter_mut().filter(|entry| entry.pfn != 0) {
            let pfn = core::mem::take(&mut entry.pfn);
            // SAFETY: By the invariant the page is there and mapped. The caller names the device.
            unsafe {
                bindings::rdma_helper_unmap_hmm_pfn(target.dma_device, pfn, entry.bus_address)
            };
        }
        self.mapped -= count;
        count
    }
}

/// Each run of mapped pages that have the same rights, with its address.
fn runs(mut address: usize, entries: &[Entry]) -> impl Iterator<Item = (usize, &[Entry])> {
    let all = entries.chunk_by(|one, next| one.pfn & !FRAME == next.pfn & !FRAME);
    all.filter_map(move |run| {
        let start = address;
        address += run.len() * PAGE_SIZE;
        (run[0].pfn != 0).then_some((start, run))
    })
}

fn segments(run: &[Entry]) -> impl Iterator<Item = Segment> + '_ {
    let adjacent = run
        .chunk_by(|one, next| next.bus_address.wrapping_sub(one.bus_address) == PAGE_SIZE as u64);
    adjacent.map(|pages| Segment {
        address: pages[0].bus_address,
        bytes: (pages.len() * PAGE_SIZE) as u64,
    })
}

#[cfg(CONFIG_INFINIBAND_RUST_KUNIT_TEST)]
#[kunit_tests(rdma_odp_pages)]
mod tests {
    use super::*;

    #[test]
    fn runs_end_at_holes_and_where_rights_change_and_adjacent_pages_share_a_segment() {
        const PAGE: u64 = PAGE_SIZE as u64;
        let entry = |(flags, frame): (c_ulong, u64)| Entry {
            pfn: if flags == 0 {
                0
            } else {
                flags | frame as c_ulong
            },
            bus_address: frame * PAGE,
        };
        let (read, write) = (VALID, VALID | WRITE);
        let entries = [
            (0, 0),
            (read, 5),
            (read, 6),
            (read, 9),
            (write, 10),
            (0, 11),
            (write, 12),
        ];
        let entries = entries.map(entry);
        let found = runs(0, &entries).flat_map(|(address, run)| {
            segments(run).map(move |piece| {
                (
                    address / PAGE_SIZE,
                    piece.address / PAGE,
                    piece.bytes / PAGE,
                )
            })
        });
        assert!(found.eq([(1, 5, 2), (1, 9, 1), (4, 10, 1), (6, 12, 1)]));
    }
}
