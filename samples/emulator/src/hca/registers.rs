// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The control registers and the doorbell pages.

use super::{commands::Executor, limits::DOORBELL_BAR_BYTES, table::Table, Hca};
use crate::hooks::Hooks;
use ferro_abi::{
    limits::PAGE_BYTES,
    registers::{self, Control, DeviceState, CLOCK, CONTROL_BAR, DOORBELL_BAR, QP_DOORBELL},
};

impl Hca {
    /// Reads from a BAR. Whatever is not a register reads as zero.
    pub fn read_bar(&self, bar: u32, offset: usize, data: &mut [u8]) {
        let stride = self.doorbell_stride as usize;
        let (start, value) = match (bar, offset & !3) {
            (CONTROL_BAR, at @ registers::VERSION) => (at, registers::DEVICE_ABI_VERSION.into()),
            (CONTROL_BAR, at @ registers::STATE) => (at, self.state as u64),
            (CONTROL_BAR, at @ registers::COMMAND_QUEUE_LOW) => (at, self.commands.address),
            (CONTROL_BAR, at @ registers::COMMAND_QUEUE_HIGH) => (at, self.commands.address >> 32),
            (CONTROL_BAR, at @ registers::DOORBELL_STRIDE) => (at, self.doorbell_stride.into()),
            (DOORBELL_BAR, at) if (at & !7) % stride == CLOCK => (at & !7, self.resources.now),
            (_, at) => (at, 0),
        };
        let bytes = u64::to_le_bytes(value).into_iter().skip(offset - start);
        for (byte, value) in data.iter_mut().zip(bytes.chain(std::iter::repeat(0))) {
            *byte = value;
        }
    }

    /// Writes to a BAR. Anything but a whole register is ignored.
    pub fn write_bar(&mut self, bar: u32, offset: usize, data: &[u8]) {
        let Ok(value) = data.try_into().map(u32::from_le_bytes) else {
            return;
        };
        let stride = self.doorbell_stride as usize;
        if bar == DOORBELL_BAR && offset % stride == QP_DOORBELL {
            let owner = self.qps.get(value).map(|qp| qp.context.created.context);
            if owner.is_some_and(|context| context as usize == offset / stride) {
                self.qps.wake(value);
            }
        } else if bar == CONTROL_BAR {
            self.write_control(offset, value);
        }
    }

    pub(super) fn doorbell_pages(&self) -> u32 {
        DOORBELL_BAR_BYTES / self.doorbell_stride
    }

    pub fn has_command(&self) -> bool {
        self.commands.is_ready(self.resources.now)
    }

    /// Executes the next command. A command queue that cannot be reached is fatal.
    pub fn execute_command(&mut self, hooks: &mut dyn Hooks) {
        if self.has_command() && (Executor { hca: self, hooks }).execute_slot().is_err() {
            self.fail();
        }
    }

    fn write_control(&mut self, offset: usize, value: u32) {
        let address = &mut self.commands.address;
        match (offset, self.state) {
            (registers::CONTROL, state) => match Control::from_raw(value) {
                Some(Control::Reset) => self.reset(),
                Some(Control::Enable) if state == DeviceState::Reset => self.enable(),
                _ => {}
            },
            (registers::COMMAND_QUEUE_LOW, DeviceState::Reset) => {
                *address = (*address & !u64::from(u32::MAX)) | u64::from(value);
            }
            (registers::COMMAND_QUEUE_HIGH, DeviceState::Reset) => {
                *address = (*address & u64::from(u32::MAX)) | (u64::from(value) << 32);
            }
            (registers::DOORBELL_STRIDE, DeviceState::Reset) => {
                let strides = PAGE_BYTES as u32..=registers::MAX_DOORBELL_STRIDE;
                if value.is_power_of_two() && strides.contains(&value) {
                    self.doorbell_stride = value;
                }
            }
            (registers::COMMAND_DOORBELL, DeviceState::Running) => {
                if !self.commands.submit(value) {
                    self.fail();
                }
            }
            (registers::EVENT_DOORBELL, DeviceState::Running) => {
                self.resources.events.doorbell(value)
            }
            _ => {}
        }
    }

    fn enable(&mut self) {
        if self.commands.address % PAGE_BYTES as u64 != 0 {
            return self.fail();
        }
        self.contexts = Table::new(self.doorbell_pages(), 0..self.doorbell_pages());
        // The first context gets number 0, which is the kernel's.
        self.contexts.insert(|_| ());
        self.state = DeviceState::Running;
    }
}
