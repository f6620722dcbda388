// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Bytes for the packet decoder: as they come, and with their lengths and CRCs made right.

use super::input::Input;
use ferro_ib::wire::{crc, Packet};

pub fn run(input: &mut Input<'_>) -> usize {
    let mut accepted = 0;
    while !input.is_empty() {
        let (has_grh, is_raw) = (input.flag(), input.rarely());
        let headers = if has_grh { 60 } else { 20 };
        let length = headers + input.pick(&[0, 4, 8, 12, 16, 20, 24, 28, 32]);
        let mut bytes = Vec::from_iter((0..length).map(|_| input.byte()));
        bytes.resize(length + input.pick(&[0, 0, 256, 4096]), 0);
        if is_raw {
            bytes.truncate(input.below(length));
        } else {
            repair(&mut bytes, has_grh);
        }
        let Ok((packet, payload)) = Packet::decode(&bytes) else {
            continue;
        };
        // Only what a receiver ignores may differ in the second encoding.
        let mut again = Vec::new();
        packet.encode(payload, &mut again);
        assert_eq!(again.len(), bytes.len());
        assert_eq!(Packet::decode(&again), Ok((packet, payload)));
        accepted += 1;
    }
    accepted
}

/// Sets the versions, the lengths and the CRCs, which random bytes would never get past.
fn repair(bytes: &mut Vec<u8>, has_grh: bool) {
    let with_icrc = bytes.len() as u16 + 4;
    bytes[0] &= 0xf0;
    bytes[1] = (bytes[1] & !1) | 2 | u8::from(has_grh);
    bytes[4..6].copy_from_slice(&(with_icrc / 4).to_be_bytes());
    if has_grh {
        (bytes[8], bytes[14]) = ((bytes[8] & 0x0f) | 0x60, 0x1b);
        bytes[12..14].copy_from_slice(&(with_icrc - 48).to_be_bytes());
    }
    bytes[if has_grh { 49 } else { 9 }] &= 0xf0;
    bytes.extend(crc::invariant(bytes).unwrap());
    bytes.extend(crc::variant(bytes));
}
