// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Packet sequence numbers.

use super::MAX_24_BITS;

/// A 24-bit sequence number that wraps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Psn(u32);

impl Psn {
    /// How many PSNs before the expected one count as duplicates: half of them all.
    pub const HISTORY: u32 = 1 << 23;

    /// Keeps the low 24 bits.
    pub fn new(count: u64) -> Self {
        Self(count as u32 & MAX_24_BITS)
    }

    pub fn get(self) -> u32 {
        self.0
    }

    pub fn plus(self, packets: u32) -> Self {
        Self(self.0.wrapping_add(packets) & MAX_24_BITS)
    }

    pub fn previous(self) -> Self {
        self.plus(MAX_24_BITS)
    }

    /// The distance from `earlier` to this PSN, modulo 2^24.
    pub fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0) & MAX_24_BITS
    }
}
