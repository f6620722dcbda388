// SPDX-License-Identifier: GPL-2.0

//! The device's registers and its command queue, and giving up on a device that does not answer.

use crate::dma::Buffer;
use core::mem::offset_of;
use ferro_abi::{
    command::{
        AddExtents, Command, CommandHeader, Opcode, Status, COMMAND_SLOTS, COMMAND_SLOT_BYTES,
        MAX_EXTENTS_PER_COMMAND,
    },
    limits::PAGE_BYTES,
    memory::Extent,
    registers::{self, DeviceState, CONTROL_BAR_BYTES, DEVICE_ABI_VERSION},
};
use kernel::{
    device::Bound,
    fmt,
    io::Io,
    new_mutex, pci,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Release},
        barrier::{dma_mb, Full, Read},
        Mutex,
    },
    time::{Delta, Instant, Monotonic, Msecs},
};
use rdma::support::{stop_bus_mastering, Signal};

/// A device that takes longer than this over a command is dead.
const COMMAND_DEADLINE: Delta = Delta::from_secs(10);
/// Most commands are done sooner than an interrupt could wake us.
const SPIN_TIME: Delta = Delta::from_micros(100);
/// How often to look without an interrupt: there is none during probe, or from a device that is
/// gone.
const RECHECK_INTERVAL: Msecs = 20;

/// The BARs of a device that has been reset.
pub(crate) struct Registers<'a> {
    control: pci::Bar<'a, CONTROL_BAR_BYTES>,
    doorbells: pci::Bar<'a, PAGE_BYTES>,
}

impl<'a> Registers<'a> {
    /// Maps the BARs, checks the version, and drops whatever an earlier kernel left in the device.
    pub(crate) fn reset(device: &'a pci::Device<Bound>) -> Result<Self> {
        let this = Self {
            control: device.iomap_region_sized(registers::CONTROL_BAR, c"ferro")?,
            doorbells: device.iomap_region_sized(registers::DOORBELL_BAR, c"ferro")?,
        };
        let version = this.control.read32(registers::VERSION);
        if version == u32::MAX {
            dev_err!(device, "the device does not answer\n");
            return Err(ENODEV);
        }
        if version != DEVICE_ABI_VERSION {
            dev_err!(
                device,
                "the device has ABI version {}, this driver {}\n",
                version,
                DEVICE_ABI_VERSION
            );
            return Err(ENODEV);
        }
        this.order(registers::Control::Reset, DeviceState::Reset)?;
        Ok(this)
    }

    fn state(&self) -> Option<DeviceState> {
        DeviceState::from_raw(self.control.read32(registers::STATE))
    }

    fn order(&self, order: registers::Control, outcome: DeviceState) -> Result {
        self.control.write32(order as u32, registers::CONTROL);
        (self.state() == Some(outcome)).then_some(()).ok_or(EIO)
    }
}

struct CommandQueue {
    slots: Buffer,
    extents: Buffer,
    submitted: u32,
}

/// The way to talk to a device. Dropping it stops the device.
#[pin_data(PinnedDrop)]
pub(crate) struct Control<'a> {
    pub(crate) device: &'a pci::Device<Bound>,
    registers: Registers<'a>,
    #[pin]
    queue: Mutex<CommandQueue>,
    #[pin]
    command_done: Signal,
    /// Set, under the queue's mutex, once the device can no longer reach memory.
    dead: Atomic<bool>,
}

impl<'a> Control<'a> {
    pub(crate) fn new(
        device: &'a pci::Device<Bound>,
        registers: Registers<'a>,
    ) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            device,
            registers,
            queue <- new_mutex!(CommandQueue {
                slots: Buffer::new(device, COMMAND_SLOTS as usize * COMMAND_SLOT_BYTES)?,
                extents: Buffer::new(device, MAX_EXTENTS_PER_COMMAND as usize * size_of::<Extent>())?,
                submitted: 0,
            }),
            command_done <- Signal::new(),
            dead: Atomic::new(false),
        })
    }

    /// Starts the command queue.
    pub(crate) fn enable(&self) -> Result {
        let address = self.queue.lock().slots.address();
        self.registers
            .control
            .write32(address as u32, registers::COMMAND_QUEUE_LOW);
        self.registers
            .control
            .write32((address >> 32) as u32, registers::COMMAND_QUEUE_HIGH);
        self.registers
            .order(registers::Control::Enable, DeviceState::Running)
    }

    /// Runs a command. After any outcome but success the device has no hold on its memory.
    ///
    /// # Errors
    ///
    /// `EIO` if the device is dead, `EAGAIN` for [`Status::WrongState`], or what else it says.
    pub(crate) fn run<C: Command>(&self, command: C) -> Result<C::Reply> {
        self.run_with(command, core::iter::empty())
    }

    /// Runs a command that takes a buffer.
    pub(crate) fn run_with<C: Command>(
        &self,
        command: C,
        mut buffer: impl Iterator<Item = Extent>,
    ) -> Result<C::Reply> {
        let mut reply = C::Reply::default();
        self.transact(
            C::OPCODE,
            command.as_bytes(),
            &mut buffer,
            reply.as_mut_bytes(),
        )?;
        Ok(reply)
    }

    fn transact(
        &self,
        opcode: Opcode,
        request: &[u8],
        buffer: &mut dyn Iterator<Item = Extent>,
        reply: &mut [u8],
    ) -> Result {
        let mut queue = self.queue.lock();
        let mut staged = 0;
        for extent in buffer {
            if staged == MAX_EXTENTS_PER_COMMAND {
                self.submit(
                    &mut queue,
                    Opcode::AddExtents,
                    AddExtents::default().as_bytes(),
                    staged,
                    &mut [],
                )?;
                staged = 0;
            }
            queue
                .extents
                .write(staged as usize * size_of::<Extent>(), extent.as_bytes())?;
            staged += 1;
        }
        self.submit(&mut queue, opcode, request, staged, reply)
    }

    fn submit(
        &self,
        queue: &mut CommandQueue,
        opcode: Opcode,
        request: &[u8],
        extents: u32,
        reply: &mut [u8],
    ) -> Result {
        if self.is_dead() {
            return Err(EIO);
        }
        let slot = (queue.submitted % COMMAND_SLOTS) as usize * COMMAND_SLOT_BYTES;
        let body = slot + size_of::<CommandHeader>();
        let header = CommandHeader {
            extents_address: queue.extents.address(),
            extents,
            // Anything but what the device will write, even when the count wraps.
            done: queue.submitted,
            opcode: opcode as u16,
            polling: 1,
            ..Default::default()
        };
        queue.slots.write(slot, header.as_bytes())?;
        queue.slots.write(body, request)?;
        queue.submitted = queue.submitted.wrapping_add(1);
        // A register write is ordered after earlier writes to memory.
        self.registers
            .control
            .write32(queue.submitted, registers::COMMAND_DOORBELL);

        if let Err(cause) = self.wait(queue, slot) {
            self.stop(queue, fmt!("{} during command {:?}", cause, opcode));
            return Err(EIO);
        }
        // The status and the reply are read after the word that says they are there.
        dma_mb(Read);
        match Status::from_raw(queue.slots.load(slot + offset_of!(CommandHeader, status))?) {
            Some(Status::Success) => queue.slots.read(body, reply),
            Some(Status::Unsupported) => Err(EOPNOTSUPP),
            Some(Status::Invalid | Status::NoSuchObject) => Err(EINVAL),
            Some(Status::Exhausted) => Err(ENOMEM),
            Some(Status::Busy) => Err(EBUSY),
            Some(Status::WrongState) => Err(EAGAIN),
            Some(Status::BadAddress) => Err(EFAULT),
            None => Err(EPROTO),
        }
    }

    /// Waits for the last command, which is in the slot at this offset.
    fn wait(&self, queue: &CommandQueue, slot: usize) -> Result<(), &'static str> {
        let done = slot + offset_of!(CommandHeader, done);
        let is_done = || queue.slots.load(done) == Ok(queue.submitted);
        let start = Instant::<Monotonic>::now();
        while start.elapsed() < SPIN_TIME {
            if is_done() {
                return Ok(());
            }
            kernel::processor::cpu_relax();
        }
        self.command_done.clear();
        // The slot is within the buffer, and without an interrupt we would still look again.
        let _ = (queue.slots).write(slot + offset_of!(CommandHeader, polling), &[0]);
        // Pairs with the device's fence between writing the count and reading that byte.
        dma_mb(Full);
        let mut slept = false;
        loop {
            // Read first, so that a long stall of our own is not held against the device.
            let elapsed = start.elapsed();
            if is_done() {
                return Ok(());
            } else if slept && elapsed > COMMAND_DEADLINE {
                return Err("it timed out");
            } else if slept && !self.is_running() {
                return Err("it stopped");
            }
            self.command_done.wait(RECHECK_INTERVAL);
            slept = true;
        }
    }

    /// Called for each interrupt of the command queue's vector.
    pub(crate) fn interrupt(&self) {
        self.command_done.raise();
    }

    /// Tells the device to look at the rings of a kernel QP.
    pub(crate) fn ring_qp(&self, qpn: u32) {
        self.registers
            .doorbells
            .write32(qpn, registers::QP_DOORBELL);
    }

    /// Tells the device that an event queue has room again.
    pub(crate) fn ring_event_queue(&self, number: u32) {
        self.registers
            .control
            .write32(number, registers::EVENT_DOORBELL);
    }

    /// Asks the device whether it is well.
    fn is_running(&self) -> bool {
        self.registers.state() == Some(DeviceState::Running)
    }

    /// Whether we have given up on the device. If so, it makes no more accesses to memory.
    pub(crate) fn is_dead(&self) -> bool {
        self.dead.load(Acquire)
    }

    /// Gives up on the device, until it is bound again.
    pub(crate) fn give_up(&self, reason: fmt::Arguments<'_>) {
        self.stop(&self.queue.lock(), reason);
    }

    fn stop(&self, _locked: &CommandQueue, reason: fmt::Arguments<'_>) {
        if !self.is_dead() {
            dev_err!(self.device, "giving up on the device: {}\n", reason);
            self.cut_off();
        }
    }

    fn cut_off(&self) {
        // A device that ignores the reset still cannot reach memory without bus mastering.
        let _ = self
            .registers
            .order(registers::Control::Reset, DeviceState::Reset);
        stop_bus_mastering(self.device);
        self.dead.store(true, Release);
    }
}

#[pinned_drop]
impl PinnedDrop for Control<'_> {
    fn drop(self: Pin<&mut Self>) {
        self.cut_off();
    }
}
