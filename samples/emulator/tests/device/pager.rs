// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A driver's side of on-demand paging, for a process whose pages move.

use crate::user::*;
use ferro_abi::{
    event::{EventKind, PageFaultEvent},
    memory::FaultError,
    registers::{CONTROL_BAR, EVENT_DOORBELL},
};

/// Where the region is in the process. It is no bus address.
pub const BASE: u64 = 0x7f00_0000_0000;
const POISON: [u8; PAGE as usize] = [0x6b; PAGE as usize];

pub struct Pager {
    node: Rc<Node>,
    pub key: u32,
    /// The frame that has each page, and the poisoned one that it moves to next.
    frames: Vec<[u64; 2]>,
}

impl Pager {
    /// Makes a region of `bytes` the end's buffer.
    pub fn new(end: &mut End, bytes: u32) -> Self {
        let node = end.node.clone();
        let request = with!(CreateOdpRegion {
            iova: BASE,
            address: BASE,
            bytes: bytes.into(),
            pd: end.pd,
            access: ALL_RIGHTS,
            cookie: BASE,
        });
        (end.key, end.buffer) = (node.run(request).unwrap().number, BASE);
        let homes = [(); 2].map(|()| node.pages(bytes.into()));
        let offsets = (0..u64::from(bytes)).step_by(PAGE as usize);
        let frames = Vec::from_iter(offsets.map(|offset| homes.map(|home| home + offset)));
        frames.iter().for_each(|pair| node.write(pair[1], &POISON));
        Self {
            node,
            key: end.key,
            frames,
        }
    }

    pub fn pages(&self) -> usize {
        self.frames.len()
    }

    /// Takes the page faults from the event queue.
    pub fn faults(&self) -> Vec<PageFaultEvent> {
        let mut events = self.node.event_queues[0].drain::<PageFaultEvent>();
        self.node.write_register(CONTROL_BAR, EVENT_DOORBELL, 0);
        events.retain(|entry| entry.event.kind == EventKind::PageFault as u8);
        assert!(events.iter().all(|entry| entry.event.cookie == BASE));
        events
    }

    /// Lets a moment pass, and takes the one fault that must have come.
    #[track_caller]
    pub fn only_fault(&self) -> PageFaultEvent {
        self.node.subnet.run_for(MILLISECOND);
        let [fault] = self.faults().try_into().unwrap();
        fault
    }

    pub fn map(&self, first: usize, count: usize, writable: bool) {
        let frames = self.frames[first..].iter().take(count);
        let extents = Vec::from_iter(frames.map(|pair| extent(pair[0], PAGE)));
        let request = with!(MapPages {
            address: BASE + first as u64 * PAGE,
            key: self.key,
            writable: writable.into(),
        });
        self.node.run_with(request, &extents).unwrap();
    }

    /// Maps what a fault asks for, up to `most` pages.
    pub fn resolve(&self, fault: &PageFaultEvent, most: usize) {
        self.map(
            page_of(fault),
            most.min(fault.pages.into()),
            fault.write == 1,
        );
    }

    pub fn fail(&self, fault: &PageFaultEvent, error: FaultError) {
        let PageFaultEvent { address, token, .. } = *fault;
        let request = with!(FailPageFault {
            address,
            token,
            key: self.key,
            error: error as u8
        });
        self.node.run(request).unwrap();
    }

    /// Takes a page from the device, and moves it to another frame.
    pub fn migrate(&mut self, page: usize) {
        let request = with!(UnmapPages {
            address: BASE + page as u64 * PAGE,
            bytes: PAGE,
            key: self.key
        });
        self.node.run(request).unwrap();
        let [old, new] = self.frames[page];
        assert!(
            self.node.read(new, POISON.len()) == POISON,
            "an unmapped frame was written"
        );
        self.node.write(new, &self.node.read(old, POISON.len()));
        self.node.write(old, &POISON);
        self.frames[page] = [new, old];
    }

    /// Writes the process's memory from its start.
    pub fn fill(&self, data: &[u8]) {
        let pages = data.chunks(PAGE as usize).zip(&self.frames);
        pages.for_each(|(page, pair)| self.node.write(pair[0], page));
    }

    pub fn contents(&self) -> Vec<u8> {
        let pages = self
            .frames
            .iter()
            .map(|pair| self.node.read(pair[0], PAGE as usize));
        Vec::from_iter(pages).concat()
    }
}

pub fn page_of(fault: &PageFaultEvent) -> usize {
    ((fault.address - BASE) / PAGE) as usize
}
