// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Rings and their entries.

use crate::{LONG, PATH, PATH_HEX};
use ferro_abi::{
    completion::*,
    event::{Event, PageFaultEvent},
    memory::Access,
    ring::{Ring, Word},
    work::*,
};

#[test]
fn control_words_follow_the_entries() {
    use Word::*;
    let words = [
        SoftwareIndex,
        ArmAny,
        ArmSolicited,
        DeviceIndex,
        DoorbellOff,
    ];
    for (ring, first, bytes) in [
        (Ring::for_receives(1, 1), 128, 4096),
        (Ring::for_completions(64), 4096, 8192),
        (Ring::for_events(100), 2048, 4096),
        (Ring::for_sends(16_384, 16, 256), 8 << 20, (8 << 20) + 4096),
    ] {
        let ring = ring.unwrap();
        assert_eq!(
            words.map(|word| ring.word_offset(word) - first),
            [0, 4, 8, 64, 68]
        );
        assert_eq!(ring.bytes(), bytes);
    }
}

#[test]
fn indices_wrap() {
    let ring = Ring::for_completions(4).unwrap();
    assert_eq!(ring.entry_offset(u32::MAX), 3 * 64);
    assert_eq!(
        [2, 3, u32::MAX - 2].map(|producer| ring.used(producer, u32::MAX - 1)),
        [Some(4), None, None]
    );
}

#[test]
fn work_requests() {
    encodes! {
        Sge[16] { address: LONG, bytes: 1, key: 0x0203 } => "8877665544332211 01000000 03020000";
        ReceiveHeader[16] { id: LONG, sges: 16 } => "8877665544332211 1000";
        SendHeader[64] {
            id: LONG, opcode: 3, flags: SendFlags::INLINE, count: 256, immediate_or_key: 4,
            operands: [5; 6],
        } => format!("8877665544332211 03 08 0001 04000000 {}", "0500000000000000".repeat(6));
        Remote[48] {
            address: LONG, key: 1, srq: 2, operand: 3, compare: 4, flush_bytes: 5, flush_type: 6,
            flush_level: 7,
        } => "8877665544332211 01000000 02000000 0300000000000000 0400000000000000 05000000 06 07";
        Datagram[48] { path: PATH, qpn: 1, qkey: 0x8001_0000, pkey_index: 2, destination_mac: crate::MAC }
            => format!("{PATH_HEX} 01000000 00000180 0200 020304050607");
        Bind[48] { address: LONG, bytes: 1, window_key: 2, region_key: 3, access: Access::ZERO_BASED }
            => "8877665544332211 0100000000000000 02000000 03000000 20000000";
        FastRegister[48] {
            iova: LONG, bytes: 1, page_list: 2, key: 3, access: Access::REMOTE_READ, pages: 5,
            page_shift: 12,
        } => "8877665544332211 0100000000000000 0200000000000000 03000000 04000000 05000000 0c";
    }
}

#[test]
fn completions_and_events() {
    encodes! {
        Completion[64] {
            id: LONG, timestamp: 1, bytes: 2, immediate_or_key: 3, qpn: 4, source_qpn: 5, srq: 6,
            vendor_error: 7, pkey_index: 9, source_lid: 10, status: 11, opcode: 12,
            flags: CompletionFlags::INVALIDATED, queue: 13, service_level: 14, path_bits: 15,
            port: 16, ip_version: 4, vlan: 0xffff,
        } => "8877665544332211 0100000000000000 02000000 03000000 04000000 05000000 06000000 \
              07000000 0900 0a00 0b 0c 08 0d 0e 0f 10 04 ffff";
        Event[16] { cookie: LONG, kind: 128, port: 2 } => "8877665544332211 80 02";
        PageFaultEvent[32] { address: LONG, token: 1, pages: 512, write: 1 }
            => "00".repeat(16) + "8877665544332211 01000000 0002 01";
    }
}
