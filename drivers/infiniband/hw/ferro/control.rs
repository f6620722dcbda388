// SPDX-License-Identifier: GPL-2.0

//! Sending commands to a PCI device, and stopping it.

use crate::{
    commands::{self, CommandQueue},
    dma::Buffer,
    registers::Registers,
};
use ferro_abi::{
    command::{Command, SetShadowDoorbell},
    memory::Extent,
    ring::{Word, CONTROL_WORDS_BYTES},
};
use kernel::{
    device::Bound,
    fmt, pci,
    prelude::*,
    sync::barrier::{dma_mb, Full, Write},
    time::Delta,
};

/// Where the shadow doorbell is, after the queue's own memory.
const SHADOW: usize = commands::MEMORY_BYTES.next_multiple_of(CONTROL_WORDS_BYTES);

/// The device, and the memory of its command queue.
struct Function<'a> {
    device: &'a pci::Device<Bound>,
    registers: Registers<'a>,
    memory: Buffer,
}

impl commands::Device for Function<'_> {
    const DEADLINE: Delta = Delta::from_secs(10);

    fn address(&self) -> u64 {
        self.memory.address()
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result {
        self.memory.read(offset, bytes)
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Result {
        self.memory.write(offset, bytes)
    }

    fn load(&self, offset: usize) -> Result<u32> {
        self.memory.load(offset)
    }

    fn ring(&self, count: u32) {
        // The commands are visible before the count that covers them.
        dma_mb(Write);
        let stored = self
            .memory
            .store(SHADOW + Word::SoftwareIndex as usize, count);
        // Pairs with the device's fence between clearing the word and reading the count again.
        dma_mb(Full);
        if stored
            .and(self.memory.load(SHADOW + Word::DoorbellOff as usize))
            .unwrap_or(0)
            == 0
        {
            self.registers.ring_commands(count);
        }
    }

    fn is_running(&self) -> bool {
        self.registers.is_running()
    }

    fn cut_off(&self, reason: fmt::Arguments<'_>) {
        dev_err!(self.device, "giving up on the device: {}\n", reason);
        self.registers.cut_off();
    }
}

impl Drop for Function<'_> {
    fn drop(&mut self) {
        self.registers.cut_off();
    }
}

/// The way to talk to a device. Dropping it stops the device.
#[pin_data]
pub(crate) struct Control<'a> {
    pub(crate) device: &'a pci::Device<Bound>,
    #[pin]
    queue: CommandQueue<Function<'a>>,
}

impl<'a> Control<'a> {
    pub(crate) fn new(
        device: &'a pci::Device<Bound>,
        registers: Registers<'a>,
    ) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            device,
            queue <- CommandQueue::new(Function {
                device,
                registers,
                memory: Buffer::new(device, SHADOW + CONTROL_WORDS_BYTES)?,
            }),
        })
    }

    pub(crate) fn registers(&self) -> &Registers<'a> {
        &self.queue.device.registers
    }

    /// Starts the command queue.
    pub(crate) fn enable(&self) -> Result {
        self.registers().enable(self.queue.device.memory.address())
    }

    /// Lets the device find commands by polling, which saves a register write for each.
    pub(crate) fn enable_shadow_doorbell(&self) -> Result {
        let address = self.queue.device.memory.address() + SHADOW as u64;
        self.run(SetShadowDoorbell {
            address,
            reserved: [],
        })
        .map(drop)
    }

    /// Runs a command, as [`CommandQueue::run`] does.
    pub(crate) fn run<C: Command>(&self, command: C) -> Result<C::Reply> {
        self.queue.run(command, core::iter::empty())
    }

    /// Runs a command that takes a buffer.
    pub(crate) fn run_with<C: Command>(
        &self,
        command: C,
        buffer: impl Iterator<Item = Extent>,
    ) -> Result<C::Reply> {
        self.queue.run(command, buffer)
    }

    /// Called for each interrupt of the command queue's vector.
    pub(crate) fn interrupt(&self) {
        self.queue.interrupt();
    }

    /// Whether we have given up on the device. If so, it makes no more accesses to memory.
    pub(crate) fn is_dead(&self) -> bool {
        self.queue.is_dead()
    }

    /// Gives up on the device, until it is bound again.
    pub(crate) fn give_up(&self, reason: fmt::Arguments<'_>) {
        self.queue.give_up(reason);
    }
}
