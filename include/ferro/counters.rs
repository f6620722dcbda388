// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Traffic counters of a port. New ones are added at the end.

use core::ffi::CStr;

macro_rules! counters {
    ($($(#[$meta:meta])* $variant:ident = $name:literal,)*) => {
        /// A counter, numbered by its place in [`Counters::values`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Counter {
            $($(#[$meta])* $variant,)*
        }

        /// The counters' names as users see them, in order.
        pub const NAMES: &[&CStr] = &[$($name),*];
    };
}

counters! {
    /// Packets sent, those looped back included.
    TxPackets = c"tx_packets",
    /// Payload bytes sent.
    TxBytes = c"tx_bytes",
    /// Packets received, whatever became of them.
    RxPackets = c"rx_packets",
    /// Payload bytes received.
    RxBytes = c"rx_bytes",
}

layout! {
    /// Every counter of a port. Those that the device does not have are zero.
    struct Counters[384] {
        0 => values: [u64; 48],
    }
}
