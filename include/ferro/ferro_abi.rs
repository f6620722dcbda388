// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Ferro's device ABI and driver-provider ABI, shared by the driver, the provider and the emulator.
//!
//! Every structure is made of fixed-width little-endian fields at asserted offsets, followed by
//! reserved bytes that the writer sets to zero. Where the verbs interface already numbers
//! something (states, opcodes, statuses, access rights, mask bits), the device uses that number.

#![forbid(unsafe_code)]

#[cfg(target_endian = "big")]
compile_error!("Ferro's structures are little-endian and are accessed in place");

#[macro_use]
mod macros;

pub mod cause;
pub mod command;
pub mod completion;
pub mod counters;
pub mod event;
pub mod limits;
pub mod memory;
pub mod port;
pub mod qp;
pub mod range;
pub mod registers;
pub mod ring;
pub mod transition;
pub mod user;
pub mod work;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A structure of the ABI.
pub trait Layout: FromBytes + IntoBytes + Immutable + Copy + Default {
    /// The structure as its source declares it.
    const DECLARATION: Declaration;

    /// Whether the reserved bytes are zero, those of nested structures included.
    fn reserved_is_zero(&self) -> bool;
}

/// What the C header of the driver-provider ABI is generated from.
pub struct Declaration {
    /// The structure's name.
    pub name: &'static str,
    /// Its documentation.
    pub doc: &'static str,
    /// The name, type and documentation of each field.
    pub fields: &'static [(&'static str, &'static str, &'static str)],
    /// How many bytes follow the last field.
    pub reserved_bytes: usize,
}

/// What a [`Layout`] may be made of.
trait Field {
    fn is_clean(&self) -> bool {
        true
    }
}

impl Field for u8 {}
impl Field for u16 {}
impl Field for u32 {}
impl Field for u64 {}
impl<T: Field, const N: usize> Field for [T; N] {}
