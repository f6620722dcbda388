// SPDX-License-Identifier: GPL-2.0

//! The device's registers and doorbells.

use ferro_abi::{
    limits::PAGE_BYTES,
    registers::{self, Control, DeviceState, CONTROL_BAR_BYTES, DEVICE_ABI_VERSION},
};
use kernel::{device::Bound, io::Io, page::PAGE_SIZE, pci, prelude::*};
use rdma::{mmap::IoPages, support::stop_bus_mastering};

/// A process maps whole pages, and must reach no other context's doorbell.
const DOORBELL_STRIDE: u32 = PAGE_SIZE as u32;

/// The BARs of a device that has been reset.
pub(crate) struct Registers<'a> {
    device: &'a pci::Device<Bound>,
    control: pci::Bar<'a, CONTROL_BAR_BYTES>,
    doorbells: pci::Bar<'a, PAGE_BYTES>,
}

impl<'a> Registers<'a> {
    /// Maps the BARs, checks the version, and drops whatever an earlier kernel left in the device.
    pub(crate) fn reset(device: &'a pci::Device<Bound>) -> Result<Self> {
        let this = Self {
            device,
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
        this.order(Control::Reset, DeviceState::Reset)?;
        Ok(this)
    }

    fn state(&self) -> Option<DeviceState> {
        DeviceState::from_raw(self.control.read32(registers::STATE))
    }

    fn order(&self, order: Control, outcome: DeviceState) -> Result {
        self.control.write32(order as u32, registers::CONTROL);
        (self.state() == Some(outcome)).then_some(()).ok_or(EIO)
    }

    /// Starts the device, with its command queue at this address.
    pub(crate) fn enable(&self, queue: u64) -> Result {
        self.control
            .write32(DOORBELL_STRIDE, registers::DOORBELL_STRIDE);
        self.control
            .write32(queue as u32, registers::COMMAND_QUEUE_LOW);
        self.control
            .write32((queue >> 32) as u32, registers::COMMAND_QUEUE_HIGH);
        self.order(Control::Enable, DeviceState::Running)
    }

    /// Checks that the device took the stride that [`Self::enable`] asked for.
    pub(crate) fn check_doorbell_stride(&self) -> Result {
        if self.control.read32(registers::DOORBELL_STRIDE) != DOORBELL_STRIDE {
            dev_err!(
                self.device,
                "the device cannot put its doorbells {} bytes apart\n",
                DOORBELL_STRIDE
            );
            return Err(ENODEV);
        }
        Ok(())
    }

    pub(crate) fn doorbell_page(&self, context: u32) -> Result<IoPages<'a>> {
        let offset = context as usize * DOORBELL_STRIDE as usize;
        IoPages::of_bar(self.device, registers::DOORBELL_BAR, offset, PAGE_SIZE)
    }

    pub(crate) fn is_running(&self) -> bool {
        self.state() == Some(DeviceState::Running)
    }

    /// Ends the device's access to memory.
    pub(crate) fn cut_off(&self) {
        // A device that ignores the reset still cannot reach memory without bus mastering.
        let _ = self.order(Control::Reset, DeviceState::Reset);
        stop_bus_mastering(self.device);
    }

    /// Tells the device how many commands have been submitted. Like any register write, this is
    /// ordered after earlier writes to memory.
    pub(crate) fn ring_commands(&self, count: u32) {
        self.control.write32(count, registers::COMMAND_DOORBELL);
    }

    /// Tells the device to look at the rings of a kernel QP.
    pub(crate) fn ring_qp(&self, qpn: u32) {
        self.doorbells.write32(qpn, registers::QP_DOORBELL);
    }

    /// Tells the device that an event queue has room again.
    pub(crate) fn ring_event_queue(&self, number: u32) {
        self.control.write32(number, registers::EVENT_DOORBELL);
    }
}
