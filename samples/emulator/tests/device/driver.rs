// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A small driver, and the subnet that it runs on.

use crate::medium::{Medium, WithMedium};
use ferro_abi::{
    command::*,
    completion::Completion,
    counters::Counter,
    event::{Event, EventKind},
    limits::PAGE_BYTES,
    memory::{Access, Extent},
    registers::*,
    ring::{Ring, Word},
    Layout,
};
use ferro_control::Request;
use ferro_emulator::{
    fabric::{Fabric, Lids},
    hca::dma::{extent, DmaRange, Mapping, Memory, Order},
    inspect::Inspector,
};
use ferro_ib::Nanos;
use rustix::fs::{fcntl_add_seals, memfd_create, MemfdFlags, SealFlags};
use std::{
    cell::{Cell, RefCell},
    fs::File,
    rc::Rc,
};
use zerocopy::IntoBytes;

pub const PAGE: u64 = PAGE_BYTES as u64;
pub const RAM_BYTES: u64 = 64 << 20;
pub const SECOND: Nanos = 1_000_000_000;
pub const ALL_RIGHTS: Access = Access(0x11f);
pub const COMMAND_QUEUE: u64 = PAGE;
const EXTENT_LIST: u64 = 2 * PAGE;
const HEAP: u64 = 8 * PAGE;

/// A structure with the given fields, and zeros in the others.
#[macro_export]
macro_rules! with {
    ($name:ident { $($field:ident $(: $value:expr)?),* $(,)? }) => {
        $name { $($field $(: $value)?,)* ..Default::default() }
    };
}

pub fn sealed_file(bytes: u64) -> File {
    let file =
        File::from(memfd_create("ram", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap());
    file.set_len(bytes).unwrap();
    fcntl_add_seals(&file, SealFlags::SHRINK).unwrap();
    file
}

pub fn ram_file() -> File {
    sealed_file(RAM_BYTES)
}

/// The whole file, from bus address zero.
pub fn dma_range_of(file: &File) -> DmaRange {
    DmaRange {
        address: 0,
        bytes: file.metadata().unwrap().len(),
        file: Rc::new(Mapping::new(file).unwrap()),
        offset: 0,
        readable: true,
        writable: true,
    }
}

pub struct Subnet {
    pub fabric: RefCell<Fabric>,
    pub inspector: RefCell<Inspector>,
    pub medium: RefCell<Option<Medium>>,
    pub now: Cell<Nanos>,
}

impl Subnet {
    /// Two nodes with two ports each.
    pub fn boot() -> [Rc<Node>; 2] {
        Self::boot_on(Fabric::new(2, 2, Lids::Static))
    }

    pub fn boot_on(fabric: Fabric) -> [Rc<Node>; 2] {
        Self::boot_in(fabric, [(); 2].map(|()| dma_range_of(&ram_file())))
    }

    /// The memory must be zeros.
    pub fn boot_in(fabric: Fabric, rams: [DmaRange; 2]) -> [Rc<Node>; 2] {
        let subnet = Rc::new(Self {
            fabric: fabric.into(),
            inspector: RefCell::default(),
            medium: RefCell::default(),
            now: Cell::new(1),
        });
        [0, 1].map(|index| Node::boot(&subnet, index, rams[index].clone()))
    }

    /// Runs one quantum, which may leave doorbells off.
    pub fn work(&self) -> Option<Nanos> {
        let (mut fabric, mut inspector) = (self.fabric.borrow_mut(), self.inspector.borrow_mut());
        fabric.set_time(self.now.get());
        match &mut *self.medium.borrow_mut() {
            Some(medium) => fabric.work(&mut WithMedium(&mut inspector, medium)),
            None => fabric.work(&mut *inspector),
        }
    }

    /// Runs one quantum, and turns the doorbells on as the server does before it sleeps.
    pub fn step(&self) -> Option<Nanos> {
        let next = self.work();
        self.inspector.borrow_mut().flush();
        self.fabric.borrow_mut().stop_polling().or(next)
    }

    /// Sends a control request.
    pub fn ask(&self, request: &Request) -> anyhow::Result<String> {
        let mut fabric = self.fabric.borrow_mut();
        fabric.set_time(self.now.get());
        self.inspector
            .borrow_mut()
            .answer(&mut fabric.subnet, request)
    }

    /// Lets time pass, stopping wherever the fabric has work.
    pub fn run_for(&self, time: Nanos) {
        let end = self.now.get() + time;
        while let Some(next) = self.step().filter(|&next| next <= end) {
            self.now.set(next.max(self.now.get()));
        }
        self.now.set(end);
    }
}

/// Software's side of a ring.
#[derive(Clone)]
pub struct Queue {
    pub ram: Rc<Memory>,
    pub address: u64,
    pub ring: Ring,
}

impl Queue {
    pub fn extent(&self) -> Extent {
        extent(self.address, self.ring.bytes() as u64)
    }

    pub fn word(&self, word: Word) -> u32 {
        self.ram.load(self.word_address(word)).unwrap()
    }

    pub fn set(&self, word: Word, value: u32) {
        self.ram.store(self.word_address(word), value).unwrap();
    }

    pub fn increment(&self, word: Word) {
        self.set(word, self.word(word).wrapping_add(1));
    }

    pub fn push(&self, header: &impl Layout, rest: &[u8]) {
        let entry = [header.as_bytes(), rest].concat();
        self.ram.write(self.entry(), &entry, Order::Any).unwrap();
        self.increment(Word::SoftwareIndex);
    }

    pub fn drain<T: Layout>(&self) -> Vec<T> {
        let mut entries = Vec::new();
        while self.word(Word::SoftwareIndex) != self.word(Word::DeviceIndex) {
            entries.push(self.ram.read(self.entry()).unwrap());
            self.increment(Word::SoftwareIndex);
        }
        entries
    }

    fn entry(&self) -> u64 {
        self.address + self.ring.entry_offset(self.word(Word::SoftwareIndex)) as u64
    }

    fn word_address(&self, word: Word) -> u64 {
        self.address + self.ring.word_offset(word) as u64
    }
}

#[derive(Clone)]
pub struct Cq {
    pub number: u32,
    pub queue: Queue,
}

impl Cq {
    pub fn poll(&self) -> Vec<Completion> {
        self.queue.drain()
    }
}

pub struct Node {
    pub subnet: Rc<Subnet>,
    pub index: usize,
    /// The processor's view, which the bus's maps do not affect.
    pub ram: Rc<Memory>,
    pub whole_ram: DmaRange,
    /// The asynchronous events, then the completion events.
    pub event_queues: [Queue; 2],
    free: Cell<u64>,
    submitted: Cell<u32>,
}

impl Node {
    pub fn boot(subnet: &Rc<Subnet>, index: usize, whole_ram: DmaRange) -> Rc<Self> {
        Self::boot_with_stride(subnet, index, whole_ram, PAGE as u32)
    }

    pub fn boot_with_stride(
        subnet: &Rc<Subnet>,
        index: usize,
        whole_ram: DmaRange,
        stride: u32,
    ) -> Rc<Self> {
        let async_ring = Ring::for_page_faults(16).unwrap();
        Self::boot_with(subnet, index, whole_ram, stride, async_ring)
    }

    pub fn boot_with(
        subnet: &Rc<Subnet>,
        index: usize,
        whole_ram: DmaRange,
        stride: u32,
        async_ring: Ring,
    ) -> Rc<Self> {
        let ram = Rc::new(Memory::default());
        let rings = [(6, async_ring), (7, Ring::for_events(16).unwrap())];
        let node = Rc::new(Self {
            subnet: subnet.clone(),
            index,
            event_queues: rings.map(|(page, ring)| Queue {
                ram: ram.clone(),
                address: page * PAGE,
                ring,
            }),
            ram,
            whole_ram,
            free: Cell::new(HEAP),
            submitted: Cell::new(0),
        });
        subnet.fabric.borrow_mut().hca(index).power_cycle();
        for memory in [&node.ram, &node.bus()] {
            memory.map(node.whole_ram.clone()).unwrap();
            memory.set_bus_master(true);
        }
        node.write_register(CONTROL_BAR, DOORBELL_STRIDE, stride);
        node.write_register(CONTROL_BAR, COMMAND_QUEUE_LOW, COMMAND_QUEUE as u32);
        node.write_register(CONTROL_BAR, CONTROL, Control::Enable as u32);
        for (number, queue) in (0..).zip(&node.event_queues) {
            let request = with!(CreateEventQueue {
                ring: queue.ring.shape(),
                number
            });
            node.run_with(request, &[queue.extent()]).unwrap();
        }
        node
    }

    pub fn bus(&self) -> Rc<Memory> {
        (self.subnet.fabric.borrow_mut().hca(self.index).memory()).clone()
    }

    pub fn lid(&self, port: u8) -> u16 {
        self.run(with!(QueryPort { port })).unwrap().lid
    }

    pub fn write_register(&self, bar: u32, offset: usize, value: u32) {
        let mut fabric = self.subnet.fabric.borrow_mut();
        fabric
            .hca(self.index)
            .write_bar(bar, offset, value.as_bytes());
    }

    pub fn state(&self) -> DeviceState {
        let (mut fabric, mut state) = (self.subnet.fabric.borrow_mut(), 0u32);
        (fabric.hca(self.index)).read_bar(CONTROL_BAR, STATE, state.as_mut_bytes());
        DeviceState::from_raw(state).unwrap()
    }

    pub fn interrupts(&self) -> u32 {
        (self.subnet.fabric.borrow_mut().hca(self.index)).take_interrupts()
    }

    pub fn run<C: Command>(&self, request: C) -> Result<C::Reply, Status> {
        self.run_with(request, &[])
    }

    pub fn run_with<C: Command>(&self, request: C, extents: &[Extent]) -> Result<C::Reply, Status> {
        let reply = self.run_raw(C::OPCODE as u16, request.as_bytes(), extents)?;
        Ok(self.ram.read(reply).unwrap())
    }

    /// Submits a command without letting the device run, and returns the address of its slot.
    pub fn submit(&self, header: CommandHeader, request: &[u8]) -> u64 {
        let count = self.submitted.replace(self.submitted.get() + 1);
        let slot = COMMAND_QUEUE + u64::from(count % COMMAND_SLOTS) * COMMAND_SLOT_BYTES as u64;
        self.write(slot, &[header.as_bytes(), request].concat());
        self.write_register(CONTROL_BAR, COMMAND_DOORBELL, count + 1);
        slot
    }

    pub fn submitted(&self) -> u32 {
        self.submitted.get()
    }

    /// Whether the last command, which is in this slot, has been executed.
    pub fn is_done(&self, slot: u64) -> bool {
        self.ram.read::<CommandHeader>(slot).unwrap().done == self.submitted.get()
    }

    /// Returns the address of the reply.
    pub fn run_raw(&self, opcode: u16, request: &[u8], extents: &[Extent]) -> Result<u64, Status> {
        let header = with!(CommandHeader {
            opcode,
            extents_address: EXTENT_LIST,
            extents: extents.len() as u32,
        });
        self.write(EXTENT_LIST, extents.as_bytes());
        let slot = self.submit(header, request);
        while (self.subnet.fabric.borrow_mut().hca(self.index)).has_command() {
            self.subnet.step();
        }
        assert!(self.is_done(slot));
        let header: CommandHeader = self.ram.read(slot).unwrap();
        match Status::from_raw(header.status).unwrap() {
            Status::Success => Ok(slot + size_of_val(&header) as u64),
            refusal => Err(refusal),
        }
    }

    /// Zeroed pages.
    pub fn pages(&self, bytes: u64) -> u64 {
        (self.free).replace(self.free.get() + bytes.next_multiple_of(PAGE))
    }

    pub fn write(&self, address: u64, bytes: &[u8]) {
        self.ram.write(address, bytes, Order::Any).unwrap();
    }

    pub fn read(&self, address: u64, bytes: usize) -> Vec<u8> {
        let mut copy = vec![0; bytes];
        self.ram.read_into(address, &mut copy).unwrap();
        copy
    }

    pub fn queue(&self, ring: Ring) -> Queue {
        Queue {
            ram: self.ram.clone(),
            address: self.pages(ring.bytes() as u64),
            ring,
        }
    }

    pub fn allocate(&self, kind: ObjectKind) -> u32 {
        self.run(with!(Allocate { kind: kind as u8 }))
            .unwrap()
            .number
    }

    pub fn destroy(&self, kind: ObjectKind, number: u32) -> Result<Done, Status> {
        self.run(with!(Destroy {
            number,
            kind: kind as u8
        }))
    }

    /// Registers memory at an IOVA equal to its address.
    pub fn register(&self, pd: u32, iova: u64, bytes: u64, access: Access) -> u32 {
        let request = with!(CreateRegion {
            iova,
            bytes,
            pd,
            access
        });
        let created = self.run_with(request, &[extent(iova, bytes)]);
        created.unwrap().number
    }

    /// Every object's cookie is the address of its ring.
    pub fn create_cq(&self, entries: u32) -> Cq {
        let queue = self.queue(Ring::for_completions(entries).unwrap());
        let request = with!(CreateCq {
            cookie: queue.address,
            ring: queue.ring.shape(),
            event_queue: 1,
            flags: CqFlags::TIMESTAMPS,
        });
        let number = self.run_with(request, &[queue.extent()]).unwrap().number;
        Cq { number, queue }
    }

    pub fn create_srq(&self, pd: u32, xrcd: u32, cq: u32) -> (u32, Queue) {
        self.create_srq_of(256, pd, xrcd, cq)
    }

    pub fn create_srq_of(&self, depth: u32, pd: u32, xrcd: u32, cq: u32) -> (u32, Queue) {
        let queue = self.queue(Ring::for_receives(depth, 4).unwrap());
        let (cookie, ring) = (queue.address, queue.ring.shape());
        let request = with!(CreateSrq {
            cookie,
            ring,
            pd,
            xrcd,
            cq
        });
        let created = self.run_with(request, &[queue.extent()]);
        (created.unwrap().number, queue)
    }

    pub fn set_link(&self, port: u8, up: bool) {
        self.run(with!(SetLink {
            port,
            up: up.into()
        }))
        .unwrap();
    }

    /// Takes the asynchronous events.
    pub fn events(&self) -> Vec<EventKind> {
        let events = self.event_queues[0].drain::<Event>().into_iter();
        events
            .map(|e| EventKind::from_raw(e.kind).unwrap())
            .collect()
    }

    pub fn counter(&self, counter: Counter) -> u64 {
        self.run(with!(QueryCounters { port: 1 })).unwrap().values[counter as usize]
    }
}
