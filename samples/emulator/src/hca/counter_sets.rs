// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Counters for QPs.
//!
//! A port's own counters count everything. Linux adds a port's sets to what the driver reads for
//! it, so the driver gets the port's counters less whatever its sets have ever counted.

use super::Resources;
use ferro_abi::{
    command::NO_OBJECT,
    counters::{Counter, Counters},
};
use ferro_ib::wire::Header;

#[derive(Debug)]
pub(super) struct CounterSet {
    pub port: u8,
    pub counters: Counters,
}

impl Resources {
    /// Counts in a QP's set what its port has counted too.
    #[inline]
    pub(super) fn add_to_set(&mut self, set: u32, counter: Counter, amount: u32) {
        if set == NO_OBJECT {
            return;
        }
        let Some(set) = self.counter_sets.get_mut(set) else {
            return;
        };
        let port = &mut self.ports[usize::from(set.port - 1)];
        for counters in [&mut set.counters, &mut port.counted_in_sets] {
            let value = &mut counters.values[counter as usize];
            *value = value.wrapping_add(amount.into());
        }
    }

    /// The same for a packet, given the counters of packets and of bytes.
    #[inline]
    pub(super) fn add_packet_to_set(&mut self, set: u32, counters: [Counter; 2], header: &Header) {
        self.add_to_set(set, counters[0], header.packets);
        self.add_to_set(set, counters[1], header.bytes);
    }
}
