// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Captures, as tshark reads them, and the headers that it does not know against fixed bytes.

use crate::user::*;
use ferro_emulator::inspect::Capture;
use std::{collections::BTreeSet, fs, process::Command};
use tempfile::NamedTempFile;

fn tap(end: &End) -> NamedTempFile {
    tap_up_to(end, u64::MAX)
}

fn tap_up_to(end: &End, limit: u64) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    let capture = Capture::to_file(
        file.reopen().unwrap(),
        limit,
        ferro_control::network::LinkLayer::Ib,
        0,
    )
    .unwrap();
    end.node.subnet.inspector.borrow_mut().capture(capture);
    file
}

/// The packets of a file, which must consist of whole records.
fn packets(file: &NamedTempFile) -> Vec<Vec<u8>> {
    let bytes = fs::read(file).unwrap();
    assert_eq!(bytes[20..24], 197u32.to_le_bytes());
    let (mut rest, mut found) = (&bytes[24..], Vec::new());
    while !rest.is_empty() {
        let length = |at: usize| usize::from(u16::from_be_bytes([rest[at], rest[at + 1]]));
        assert_eq!(rest[24], 21);
        found.push(rest[32..32 + length(30)].to_vec());
        rest = &rest[16 + length(26)..];
    }
    found
}

/// Every request that the transport has, with one packet and with three.
fn exercise(a: &End, b: &End) {
    use Op::*;
    let window = with!(CreateRegion {
        pd: b.pd,
        kind: RegionKind::Window2 as u8
    });
    let free_key = b.node.run(window).unwrap().number;
    let opcodes = [
        Send,
        SendWithImmediate,
        SendWithInvalidate,
        Write,
        WriteWithImmediate,
        Read,
        CompareSwap,
        FetchAdd,
    ];
    for opcode in opcodes
        .into_iter()
        .filter(|opcode| opcode.is_valid_on(a.qp_type))
    {
        for bytes in if matches!(opcode, CompareSwap | FetchAdd) {
            [8, 8]
        } else {
            [61, 2500]
        } {
            b.receive(0, &[b.sge(0, 4096)]);
            let mut header = request(
                opcode,
                Remote {
                    operand: 0x1122,
                    compare: 0x3344,
                    ..b.at(64)
                },
            );
            header.immediate_or_key = if opcode == SendWithInvalidate {
                free_key
            } else {
                0x0d0c_0b0a
            };
            assert_eq!(
                a.perform(header, &[a.sge(0, bytes)]),
                WcStatus::Success,
                "{opcode:?}"
            );
        }
    }
}

#[test]
fn tshark_decodes_every_opcode_that_it_knows() {
    let (a, b) = user_pair(QpType::Rc);
    let file = tap(&a);
    exercise(&a, &b);
    let ends = |qp_type| {
        [&a, &b]
            .map(|end| End::new(&end.node, qp_type, Options::default()))
            .into()
    };
    let (c, d) = connect(ends(QpType::Uc), |_| {});
    exercise(&c, &d);
    let (e, f) = connect(ends(QpType::Ud), |_| {});
    let gid = b.node.run(with!(QueryGid { port: 1 })).unwrap().bytes;
    let path = Path {
        global: 1,
        destination_gid: gid,
        hop_limit: 9,
        service_level: 3,
        ..f.path_to(1)
    };
    for opcode in [Op::Send, Op::SendWithImmediate] {
        e.perform(
            request(
                opcode,
                with!(Datagram {
                    path,
                    qpn: f.qpn,
                    qkey: QKEY
                }),
            ),
            &[e.sge(0, 64)],
        );
    }
    a.fault("rnr count=1");
    a.perform(request(Op::Send, b.at(0)), &[a.sge(0, 61)]);
    a.perform(
        request(Op::Write, Remote { key: 1, ..b.at(0) }),
        &[a.sge(0, 8)],
    );

    let fields = "bth.opcode lrh.slid lrh.dlid lrh.sl lrh.pktlen grh.hoplmt bth.padcnt bth.p_key bth.destqp bth.psn \
                  reth.va reth.r_key reth.dmalen atomiceth.swapdt atomiceth.cmpdt immdt deth.q_key deth.srcqp aeth.syndrome";
    let output = Command::new("tshark")
        .args([
            "-r",
            "-",
            "-Y",
            "infiniband && !_ws.malformed",
            "-T",
            "fields",
            "-E",
            "occurrence=l",
        ])
        .args(
            fields
                .split_whitespace()
                .map(|field| format!("-einfiniband.{field}")),
        )
        .stdin(file.reopen().unwrap())
        .output()
        .expect("tshark must be installed");
    let text = String::from_utf8(output.stdout).unwrap();
    let rows = Vec::from_iter(text.lines().map(|line| Vec::from_iter(line.split('\t'))));
    let sent = packets(&file);
    assert_eq!(
        rows.len(),
        sent.len(),
        "{}{text}",
        String::from_utf8_lossy(&output.stderr)
    );
    let value = |row: &[&str], name| {
        let text = row[fields
            .split_whitespace()
            .position(|field| field == name)
            .unwrap()];
        let hex = text
            .strip_prefix("0x")
            .or((name == "immdt").then_some(text));
        hex.map_or(text.parse().ok(), |digits| {
            u64::from_str_radix(digits, 16).ok()
        })
    };
    let opcodes = BTreeSet::from_iter(rows.iter().filter_map(|row| value(row, "bth.opcode")));
    assert_eq!(
        opcodes,
        (0..=0x14)
            .chain([0x16, 0x17, 0x64, 0x65])
            .chain(0x20..=0x2b)
            .collect()
    );
    for (row, bytes) in rows.iter().zip(&sent) {
        assert_eq!(value(row, "lrh.pktlen"), Some((bytes.len() as u64 - 2) / 4));
    }

    let (address, key) = (b.at(64).address, u64::from(b.key));
    let expected: [(u64, &[(&str, u64)]); 9] = [
        (
            0x04,
            &[
                ("lrh.slid", 1),
                ("lrh.dlid", 2),
                ("bth.padcnt", 3),
                ("bth.p_key", 0xffff),
                ("bth.destqp", b.qpn.into()),
                ("bth.psn", FIRST_PSN.into()),
            ],
        ),
        (0x05, &[("immdt", 0x0a0b_0c0d)]),
        (
            0x06,
            &[
                ("reth.va", address),
                ("reth.r_key", key),
                ("reth.dmalen", 2500),
            ],
        ),
        (
            0x0c,
            &[
                ("reth.va", address),
                ("reth.r_key", key),
                ("reth.dmalen", 61),
            ],
        ),
        (
            0x13,
            &[("atomiceth.swapdt", 0x1122), ("atomiceth.cmpdt", 0x3344)],
        ),
        (
            0x11,
            &[
                ("lrh.slid", 2),
                ("aeth.syndrome", 0x1f),
                ("bth.psn", FIRST_PSN.into()),
            ],
        ),
        (0x11, &[("aeth.syndrome", 0x20 | 12)]),
        (0x11, &[("aeth.syndrome", 0x62)]),
        (
            0x64,
            &[
                ("lrh.sl", 3),
                ("grh.hoplmt", 9),
                ("deth.q_key", QKEY.into()),
                ("deth.srcqp", e.qpn.into()),
            ],
        ),
    ];
    for (opcode, values) in expected {
        let agrees = |row: &Vec<&str>| {
            value(row, "bth.opcode") == Some(opcode)
                && values.iter().all(|&(name, v)| value(row, name) == Some(v))
        };
        assert!(
            rows.iter().any(agrees),
            "no {opcode:#x} with {values:x?} in\n{text}"
        );
    }
}

/// A reflected CRC, bit by bit, that starts with all ones and ends inverted.
fn crc(bytes: &[u8], reflected_polynomial: u32, ones: u32) -> u32 {
    let step = |crc: u32, _| (crc >> 1) ^ (reflected_polynomial * (crc & 1));
    ones ^ (bytes.iter()).fold(ones, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), step))
}

fn has_good_crcs(packet: &[u8]) -> bool {
    let (covered, crcs) = packet.split_at(packet.len() - 6);
    let mut masked = covered.to_vec();
    (masked[0], masked[12]) = (0xf0, 0xff);
    crcs[..4] == crc(&masked, 0xedb8_8320, u32::MAX).to_le_bytes()
        && crcs[4..] == crc(&packet[..packet.len() - 2], 0xd008, 0xffff).to_le_bytes()[..2]
}

#[test]
fn xrc_flush_and_atomic_write_have_these_bytes() {
    let (a, b) = user_pair(QpType::XrcInitiator);
    let file = tap(&a);
    let key = b.node.run_with(
        with!(CreateRegion {
            iova: 0x1000,
            bytes: 64,
            pd: b.pd,
            access: ALL_RIGHTS
        }),
        &[extent(b.buffer, 64)],
    );
    assert_eq!((key.unwrap().number, b.srq), (0x200, 1));
    let remote = with!(Remote {
        address: 0x1008,
        key: 0x200,
        srq: 1,
        operand: 7,
        flush_bytes: 16,
        flush_type: 1
    });
    a.write(0, b"ferro");
    for (opcode, bytes) in [
        (Op::Write, 5),
        (Op::FetchAdd, 8),
        (Op::AtomicWrite, 0),
        (Op::Flush, 0),
    ] {
        assert_eq!(
            a.perform(request(opcode, remote), &[a.sge(0, bytes)]),
            WcStatus::Success
        );
    }
    let expected = [
        "00020002000d0001 aa70ffff0000020080fffffd 00000001 00000000000010080000020000000005 666572726f000000",
        "0002000100070002 b140ffff0000010000fffffd 1f000001",
        "00020002000e0001 b440ffff0000020080fffffe 00000001 000000000000100800000200 00000000000000070000000000000000",
        "0002000100090002 b240ffff0000010000fffffe 1f000002 0000006f72726566",
        "00020002000d0001 bd40ffff0000020080ffffff 00000001 00000000000010080000020000000008 0700000000000000",
        "0002000100070002 b040ffff0000010000ffffff 1f000003",
        "00020002000c0001 bc40ffff0000020080000000 00000001 00000001 00000000000010080000020000000010",
        "0002000100070002 b040ffff0000010000000000 1f000004",
    ];
    let hex = |packet: &Vec<u8>| {
        String::from_iter(
            packet[..packet.len() - 6]
                .iter()
                .map(|byte| format!("{byte:02x}")),
        )
    };
    assert_eq!(
        Vec::from_iter(packets(&file).iter().map(hex)),
        expected.map(|text| text.replace(' ', ""))
    );

    exercise(&a, &b);
    let sent = packets(&file);
    assert!(sent.iter().all(|packet| has_good_crcs(packet)));
    let opcodes = BTreeSet::from_iter(sent.iter().map(|packet| packet[8]));
    assert_eq!(
        opcodes,
        (0xa0..=0xb4).chain([0xb6, 0xb7, 0xbc, 0xbd]).collect()
    );
}

#[test]
fn a_capture_shows_what_faults_did() {
    let (a, b) = user_pair(QpType::Uc);
    let file = tap(&a);
    a.faults_with_seed(0, &["drop nth=1", "corrupt nth=2", "duplicate nth=3"]);
    a.write_to(&b, 300 << 10);
    a.completions();
    let sent = packets(&file);
    assert_eq!(sent.len(), 300);
    assert!(!has_good_crcs(&sent[0]) && has_good_crcs(&sent[1]) && sent[1] == sent[2]);
}

#[test]
fn a_capture_ends_whole_at_its_limit() {
    let (a, b) = user_pair(QpType::Rc);
    let file = tap_up_to(&a, 1 << 20);
    a.write_to(&b, 2 << 20);
    assert_eq!(a.statuses(), [WcStatus::Success]);
    let bytes = fs::metadata(&file).unwrap().len();
    assert!(((1 << 20) - 1200..=1 << 20).contains(&bytes), "{bytes}");
    assert!(packets(&file).len() > 900);
    let note = "warning: the capture ends early: it has reached its --capture-limit of 1 MiB";
    assert_eq!(a.log(), [note]);
}
