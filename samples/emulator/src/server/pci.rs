// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The function's PCI configuration space.

use crate::hca::limits::{DOORBELL_BAR_BYTES, EVENT_QUEUES};
use ferro_abi::registers::*;

pub(super) const CONFIG_BYTES: usize = 4096;

const COMMAND: usize = 0x04;
const BUS_MASTER: u8 = 1 << 2;
const FIRST_BAR: usize = 0x10;
const EXPRESS: usize = 0x40;
const DEVICE_CONTROL: usize = EXPRESS + 0x08;
/// The top bit of the device control register.
const START_FLR: (usize, u8) = (DEVICE_CONTROL + 1, 0x80);
const MSIX: usize = 0x80;
const POWER: usize = 0x90;

/// The size of a BAR, or zero if there is none.
pub(super) fn bar_bytes(bar: u32) -> usize {
    match bar {
        CONTROL_BAR => CONTROL_BAR_BYTES,
        DOORBELL_BAR => DOORBELL_BAR_BYTES as usize,
        _ => 0,
    }
}

pub(super) struct Config {
    bytes: [u8; CONFIG_BYTES],
    writable: [u8; CONFIG_BYTES],
}

impl Config {
    pub fn new() -> Self {
        let id = (u32::from(DEVICE_ID) << 16) | u32::from(VENDOR_ID);
        let bar = |number: u32| FIRST_BAR + 4 * number as usize;
        let address_bits = |number| !(bar_bytes(number) as u32 - 1);
        let (memory_64, link_x16_8gt) = (0b100, (16 << 4) | 3);
        // Each register's offset, reset value and writable bits.
        let registers = [
            (0x00, id, 0),
            // Has capabilities; memory decoding, bus mastering and error reporting can be set.
            (COMMAND, 1 << 20, 0x0546),
            (0x08, (CLASS_CODE << 8) | 1, 0),
            (0x0c, 0, 0xff),
            (bar(CONTROL_BAR), memory_64, address_bits(CONTROL_BAR)),
            (bar(CONTROL_BAR + 1), 0, u32::MAX),
            (bar(DOORBELL_BAR), memory_64, address_bits(DOORBELL_BAR)),
            (bar(DOORBELL_BAR + 1), 0, u32::MAX),
            (0x2c, id, 0),
            (0x34, EXPRESS as u32, 0),
            (0x3c, 0, 0xff),
            // PCI Express, version 2, an endpoint, with FLR and role-based error reporting.
            (EXPRESS, (2 << 16) | ((MSIX as u32) << 8) | 0x10, 0),
            (EXPRESS + 0x04, (1 << 28) | (1 << 15), 0),
            (DEVICE_CONTROL, 0x2810, 0x78ff),
            (EXPRESS + 0x0c, link_x16_8gt, 0),
            (EXPRESS + 0x10, link_x16_8gt << 16, 0xcb),
            // The supported speeds are 2.5, 5 and 8 GT/s, and the target is the last.
            (EXPRESS + 0x2c, 0b111 << 1, 0),
            (EXPRESS + 0x30, 3, 0xf),
            (
                MSIX,
                ((EVENT_QUEUES - 1) << 16) | ((POWER as u32) << 8) | 0x11,
                0xc000_0000,
            ),
            (MSIX + 0x04, MSIX_TABLE as u32 | CONTROL_BAR, 0),
            (MSIX + 0x08, MSIX_PENDING as u32 | CONTROL_BAR, 0),
            // Power management, version 3. Leaving D3hot resets nothing.
            (POWER, (3 << 16) | 0x01, 0),
            (POWER + 0x04, 1 << 3, 0b11),
        ];
        let mut config = Self {
            bytes: [0; CONFIG_BYTES],
            writable: [0; CONFIG_BYTES],
        };
        for (offset, value, writable) in registers {
            config.bytes[offset..offset + 4].copy_from_slice(&u32::to_le_bytes(value));
            config.writable[offset..offset + 4].copy_from_slice(&u32::to_le_bytes(writable));
        }
        config
    }

    pub fn is_bus_master(&self) -> bool {
        self.bytes[COMMAND] & BUS_MASTER != 0
    }

    pub fn read(&self, offset: usize, data: &mut [u8]) {
        for (to, from) in data.iter_mut().zip(self.bytes.iter().skip(offset)) {
            *to = *from;
        }
    }

    /// Returns whether the write asks for a function-level reset.
    #[must_use]
    pub fn write(&mut self, offset: usize, data: &[u8]) -> bool {
        let mut reset = false;
        for (at, &value) in (offset..CONFIG_BYTES).zip(data) {
            self.bytes[at] = (self.bytes[at] & !self.writable[at]) | (value & self.writable[at]);
            reset |= at == START_FLR.0 && value & START_FLR.1 != 0;
        }
        reset
    }
}
