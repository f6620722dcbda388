// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The ABI against bytes and numbers written out from `Documentation/device*.rst`.

/// Checks that each structure with these fields is these bytes, then zeros up to its size.
macro_rules! encodes {
    ($($name:ident[$size:literal] { $($field:ident: $value:expr),* $(,)? } => $hex:expr;)*) => {$(
        #[allow(clippy::needless_update)]
        let value = $name { $($field: $value,)* ..Default::default() };
        $crate::check(value, $size, &$hex);
    )*};
}

mod commands;
mod numbers;
mod queues;

use ferro_abi::{
    qp::{Path, QpShapes},
    ring::RingShape,
    user::*,
    Layout,
};
use std::fmt::Debug;

const LONG: u64 = 0x1122_3344_5566_7788;
const SHAPE: RingShape = RingShape {
    depth: 0x4000,
    entry_bytes: 0x40,
    reserved: [],
};
const SHAPES: QpShapes = QpShapes {
    send: RingShape {
        depth: 8,
        entry_bytes: 0x200,
        reserved: [],
    },
    receive: SHAPE,
    reserved: [],
};
const GID: [u8; 16] = 0xfe80_0000_0000_0000_0102_0304_0506_0708_u128.to_be_bytes();
const MAC: [u8; 6] = [2, 3, 4, 5, 6, 7];
const PATH: Path = Path {
    destination_gid: GID,
    flow_label: 0xabcde,
    destination_lid: 0xc001,
    port: 2,
    service_level: 3,
    source_path_bits: 4,
    static_rate: 5,
    global: 1,
    source_gid_index: 6,
    hop_limit: 7,
    traffic_class: 8,
    reserved: [0; 2],
};
const PATH_HEX: &str =
    "fe800000000000000102030405060708 debc0a00 01c0 02 03 04 05 01 06 07 08 0000";

#[track_caller]
fn check<T: Layout + Debug>(value: T, size: usize, hex: &str) {
    let digits = hex.replace(' ', "");
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    let mut bytes: Vec<u8> = (0..digits.len()).step_by(2).map(byte).collect();
    let used = bytes.len();
    bytes.resize(size, 0);
    assert_eq!(value.as_bytes(), bytes, "{value:?}");
    assert!(value.reserved_is_zero());
    for reserved in used..size {
        let mut spoilt = value;
        spoilt.as_mut_bytes()[reserved] = 1;
        assert!(!spoilt.reserved_is_zero(), "byte {reserved} of {value:?}");
    }
}

#[test]
fn driver_and_provider() {
    assert_eq!((USER_ABI_VERSION, DOORBELL_MMAP_OFFSET), (1, 0));
    assert_eq!((MEMORY_COPY_METHOD, MEMORY_COPY_HANDLE), (0x1000, 0x1002));
    encodes! {
        ContextRequest[16] { features: LONG, version: 1 } => "8877665544332211 01000000";
        ContextReply[16] { features: LONG, version: 1 } => "8877665544332211 01000000";
        RingRequest[16] { address: LONG, ring: SHAPE } => "8877665544332211 00400000 40000000";
        SrqReply[8] { number: 0x010203 } => "03020100";
        QpRequest[24] { address: LONG, rings: SHAPES }
            => "8877665544332211 08000000 00020000 00400000 40000000";
        AhReply[8] { destination_mac: MAC, hop_limit: 64 } => "020304050607 40";
        MemoryCopy[32] { offset: 1, address: LONG, bytes: 2, write: 1 }
            => "0100000000000000 8877665544332211 0200000000000000 01000000";
        Refusal[512] { text: [b'x'; 512] } => "78".repeat(512);
    }
}
