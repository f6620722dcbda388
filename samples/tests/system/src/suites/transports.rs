// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The stock pingpong and perftest programs on the transports, and with the options, that the
//! `clients` suite leaves out. Together the two run each program on every transport that it has.

use crate::harness::Harness;
use crate::support::static_subnet;
use crate::support::traffic::{Flow, Pair};
use anyhow::Result;

/// Every program posts more receives than this at the start, so UC and UD lose nothing.
const MESSAGES: u64 = 200;

/// Each with a message size. `-g` adds a GRH, `-N` posts with `ibv_wr_*`, `-t` reads timestamps.
const PINGPONGS: [(&str, u64); 9] = [
    ("ibv_uc_pingpong", 8193),
    ("ibv_uc_pingpong -e -g 0", 8193),
    ("ibv_ud_pingpong", 2048),
    ("ibv_ud_pingpong -e -g 0", 1),
    ("ibv_rc_pingpong -N", 8193),
    ("ibv_rc_pingpong -t", 8193),
    ("ibv_rc_pingpong -g 0 -m 4096", 8193),
    ("ibv_srq_pingpong -e", 8193),
    ("ibv_xsrq_pingpong -e", 8193),
];

/// Program, transport, message size and further options.
const PERFTESTS: [(&str, &str, u64, &str); 22] = [
    ("ib_send_bw", "UC", 65_537, ""),
    ("ib_send_lat", "UC", 4097, ""),
    ("ib_write_bw", "UC", 65_537, ""),
    ("ib_write_lat", "UC", 4097, ""),
    ("ib_send_bw", "UD", 4096, ""),
    ("ib_send_lat", "UD", 2, ""),
    ("ib_send_bw", "UD", 1024, "--use-srq"),
    ("ib_send_lat", "UD", 1024, "-x 0"),
    ("ib_send_bw", "RC", 4097, "--use-srq -q 2"),
    ("ib_send_bw", "RC", 64, "-b"),
    ("ib_send_lat", "RC", 64, "-e"),
    ("ib_write_bw", "RC", 64, "-l 8 -Q 8"),
    ("ib_write_bw", "RC", 4097, "--write_with_imm"),
    ("ib_write_bw", "UC", 4097, "--write_with_imm"),
    ("ib_write_bw", "XRC", 4097, "--write_with_imm"),
    ("ib_write_lat", "RC", 64, "--write_with_imm"),
    ("ib_write_bw", "RC", 1 << 20, "--disable_pcie_relaxed"),
    ("ib_write_bw", "RC", 1 << 20, "--use_hugepages"),
    ("ib_write_bw", "XRC", 4097, "-b -q 2"),
    ("ib_read_bw", "RC", 4097, "-b -q 4"),
    ("ib_read_bw", "RC", 4097, "-o 1"),
    ("ib_read_lat", "RC", 64, "-e"),
];

fn pairs() -> Vec<(String, Pair)> {
    let name = |words: &str| {
        let words = words.split([' ', '-']).filter(|word| !word.is_empty());
        words.collect::<Vec<_>>().join("-")
    };
    let mut pairs = Vec::new();
    for (program, size) in PINGPONGS {
        pairs.push((name(program), Pair::pingpong(program, MESSAGES, size)));
    }
    for (program, transport, size, options) in PERFTESTS {
        let mut pair = Pair::perftest(program, transport, MESSAGES, size);
        pair.command = format!("{} {options}", pair.command).trim_end().into();
        pairs.push((name(&format!("{program} {transport} {options}")), pair));
    }
    for program in ["ib_atomic_bw", "ib_atomic_lat"] {
        for transport in ["RC", "XRC"] {
            for operation in ["FETCH_AND_ADD", "CMP_AND_SWAP"] {
                // An atomic's operands travel in headers, so it counts as packets alone.
                let pair = Pair {
                    command: format!(
                        "{program} -F -d ferro0 -c {transport} -n {MESSAGES} -A {operation}"
                    ),
                    to_server: Flow::new(MESSAGES, 0),
                    to_client: Flow::new(MESSAGES, 0),
                };
                pairs.push((format!("{program}-{transport}-{operation}"), pair));
            }
        }
    }
    pairs
}

pub fn cases(harness: &mut Harness) -> Result<()> {
    let config = static_subnet(2);
    for (name, pair) in pairs() {
        harness.guest_case(&name, &config, |cluster| pair.run(cluster).map(drop));
    }
    Ok(())
}
