// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One node's memory and keys, and which of that memory an input may change.

use super::input::SECRET;
use crate::pair::*;
use ferro_abi::limits::MAX_FAST_REGISTER_PAGES;
use ferro_emulator::hca::dma::DmaRange;
use std::{fs::File, ops::Range, os::unix::fs::FileExt};

pub const RAM: u64 = 100 * PAGE;
pub const ARENA: u64 = 8 * PAGE;
/// It ends within a page, so that one byte too many shows.
pub const BUFFER_BYTES: u32 = 2 * PAGE as u32 + 1000;
const FENCE: u64 = 64;

thread_local!(static RAMS: [(File, DmaRange); 2] = [(); 2].map(|()| {
    let file = sealed_file(RAM);
    let window = dma_range_of(&file);
    (file, window)
}));

/// Maps the memory that all of this thread's inputs use in turn.
pub fn prepare_ram() {
    RAMS.with(|_| {});
}

pub fn ram_of(node: usize) -> Vec<u8> {
    let mut bytes = vec![0; RAM as usize];
    RAMS.with(|rams| rams[node].0.read_exact_at(&mut bytes, 0).unwrap());
    bytes
}

pub fn blank_ram(node: usize) -> DmaRange {
    static ZEROS: [u8; RAM as usize] = [0; RAM as usize];
    RAMS.with(|rams| {
        rams[node].0.write_all_at(&ZEROS, 0).unwrap();
        rams[node].1.clone()
    })
}

/// A key, and the addresses that go with it.
#[derive(Clone, Copy)]
pub struct Area {
    pub address: u64,
    pub bytes: u32,
    pub key: u32,
}

/// One node's part.
pub struct Side {
    pub node: Rc<Node>,
    pub pd: u32,
    /// The first is a subject's buffer. The last six are a relaxed region, a read-only one, a dead
    /// one, a window of each type and a fast region.
    pub areas: Vec<Area>,
    /// Pages for whatever the input registers or creates. They are aligned to their size only.
    pub arena: u64,
    pub page_list: u64,
    /// Data that the device may write, and other memory that it or the driver may.
    pub buffers: Vec<Range<u64>>,
    pub queues: Vec<Range<u64>>,
    /// A region without the right to write.
    pub read_only: Range<u64>,
    before: Vec<u8>,
}

impl Side {
    pub fn new(node: Rc<Node>) -> Self {
        let start = node.pages(0);
        node.pages((start + ARENA).next_multiple_of(2 * ARENA) - ARENA - start);
        let (arena, page_list) = (node.pages(ARENA), node.pages(PAGE));
        let mut pages = [arena; MAX_FAST_REGISTER_PAGES as usize];
        pages[1..5].copy_from_slice(&[arena + 2 * PAGE, arena + 3 * PAGE, arena + PAGE, 1 << 40]);
        node.write(page_list, pages.as_bytes());
        Self {
            pd: node.allocate(ObjectKind::Pd),
            node,
            areas: Vec::new(),
            arena,
            page_list,
            buffers: Vec::from_iter(Some(arena..arena + ARENA)),
            queues: Vec::from_iter(Some(PAGE..8 * PAGE)),
            read_only: 0..0,
            before: Vec::new(),
        }
    }

    fn add_area(&mut self, request: CreateRegion, pieces: &[Range<u64>]) -> u32 {
        let extents = Vec::from_iter(pieces.iter().map(|p| extent(p.start, p.end - p.start)));
        let request = CreateRegion {
            pd: self.pd,
            bytes: extents.iter().map(|extent| extent.bytes).sum(),
            ..request
        };
        let key = self.node.run_with(request, &extents).unwrap().number;
        let (address, bytes) = (request.iova, request.bytes.max(1000) as u32);
        self.areas.push(Area {
            address,
            bytes,
            key,
        });
        key
    }

    pub fn add_regions(&mut self) {
        let page = self.node.pages(PAGE);
        self.node.write(page, &[SECRET; PAGE as usize]);
        let pieces = [0, 1, 2, 3].map(|n| page + 1024 * n + FENCE..page + 1024 * (n + 1) - FENCE);
        for piece in &pieces[..3] {
            self.node
                .write(piece.start, &[1; 1024 - 2 * FENCE as usize]);
        }
        let region = |iova, access| with!(CreateRegion { iova, access });
        let scattered = [pieces[1].clone(), pieces[0].clone()];
        let at_the_top = (2048 - 4 * FENCE).wrapping_neg();
        let relaxed = ALL_RIGHTS | Access::RELAXED_ORDERING;
        self.add_area(region(at_the_top, relaxed), &scattered);
        self.buffers.extend(scattered);
        let reading = Access::REMOTE_READ | Access::MW_BIND;
        self.add_area(region(PAGE, reading), &pieces[2..3]);
        self.read_only = pieces[2].clone();
        let gone = self.add_area(region(PAGE, ALL_RIGHTS), &pieces[3..]);
        self.node.destroy(ObjectKind::Region, gone).unwrap();
        for kind in [RegionKind::Window1, RegionKind::Window2, RegionKind::Fast] {
            let request = with!(CreateRegion {
                iova: self.areas[0].address,
                kind: kind as u8,
                max_pages: 8,
            });
            self.add_area(request, &[]);
        }
    }

    pub fn add_subject(&mut self, qp_type: QpType, options: Options) -> End {
        let end = small_end(&self.node, qp_type, options, Some(self.pd));
        end.write(0, &[SECRET; 3 * PAGE as usize]);
        end.write(0, &[2; BUFFER_BYTES as usize]);
        self.areas.push(area_of(&end));
        (self.buffers).push(end.buffer..end.buffer + u64::from(BUFFER_BYTES));
        self.add_queues(&end);
        end
    }

    pub fn add_queues(&mut self, end: &End) {
        for Queue { address, ring, .. } in [&end.sends, &end.receives, &end.cq.queue] {
            let used = ring.word_offset(Word::DoorbellOff) as u64 + 4;
            self.queues.push(*address..address + used);
        }
    }

    /// Takes the memory as it is now for the standard of comparison.
    pub fn remember(&mut self) {
        self.before = ram_of(self.node.index);
    }

    /// Nothing was written, and nothing was read, but what a key or a ring allows.
    pub fn check_memory(&self) {
        let (node, mut now) = (self.node.index, ram_of(self.node.index));
        let indices = |range: &Range<u64>| range.start as usize..range.end as usize;
        for range in &self.buffers {
            let bytes = &now[indices(range)];
            let has_secret = bytes.contains(&SECRET) && bytes.windows(8).any(|w| w == [SECRET; 8]);
            assert!(!has_secret, "a secret reached {range:#x?} on node {node}");
        }
        for range in self.buffers.iter().chain(&self.queues) {
            now[indices(range)].copy_from_slice(&self.before[indices(range)]);
        }
        if now != self.before {
            let place = now.iter().zip(&self.before).position(|(a, b)| a != b);
            panic!("node {node} was written at {place:#x?}");
        }
    }
}

pub fn small_end(node: &Rc<Node>, qp_type: QpType, options: Options, pd: Option<u32>) -> End {
    let options = Options {
        pd,
        depth: Some(8),
        buffer_bytes: Some(BUFFER_BYTES),
        cq_entries: options.cq_entries.or(Some(32)),
        ..options
    };
    End::new(node, qp_type, options)
}

pub fn area_of(end: &End) -> Area {
    Area {
        address: end.buffer,
        bytes: BUFFER_BYTES,
        key: end.key,
    }
}
