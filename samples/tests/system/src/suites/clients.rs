// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Stock clients, and a transfer that compares every byte, between two guests and within one.

use crate::harness::Harness;
use crate::support::static_subnet;
use crate::support::traffic::Pair;
use anyhow::Result;

const PINGPONGS: [&str; 4] = [
    "ibv_rc_pingpong",
    "ibv_rc_pingpong -e",
    "ibv_srq_pingpong",
    "ibv_xsrq_pingpong",
];
const PERFTESTS: [&str; 6] = [
    "ib_send_bw",
    "ib_send_lat",
    "ib_write_bw",
    "ib_write_lat",
    "ib_read_bw",
    "ib_read_lat",
];
/// The smallest, one byte more than the MTU, and the largest, each with a number of messages.
const PERFTEST_SIZES: [(u64, u64); 3] = [(2, 200), (4097, 200), (8 << 20, 5)];
/// Without a pattern perftest calls `rand` for each byte of its buffers, which takes seconds.
const PATTERN_FILE: &str = "/tmp/pattern";
const CHECKED_SIZES: [u64; 8] = [2, 255, 1024, 4096, 4097, 65_537, 1 << 20, 8 << 20];

fn pairs() -> Vec<(String, Pair)> {
    let mut pairs = Vec::new();
    for program in PINGPONGS {
        pairs.push((program.replace(' ', ""), Pair::pingpong(program, 200, 8192)));
    }
    for transport in ["rc", "xrc"] {
        pairs.push((
            format!("checked_transfer-{transport}"),
            Pair::checked(transport, 2, &CHECKED_SIZES),
        ));
        for program in PERFTESTS {
            for (size, messages) in PERFTEST_SIZES {
                let mut pair = Pair::perftest(program, &transport.to_uppercase(), messages, size);
                if size > 1 << 20 {
                    pair.command += &format!(" --payload_file_path={PATTERN_FILE}");
                }
                pairs.push((format!("{program}-{transport}-{size}"), pair));
            }
        }
    }
    pairs
}

pub fn cases(harness: &mut Harness) -> Result<()> {
    for (place, nodes) in [("between", 2), ("within", 1)] {
        let config = static_subnet(nodes);
        for (name, pair) in pairs() {
            harness.guest_case(&format!("{place}/{name}"), &config, |cluster| {
                if pair.command.contains(PATTERN_FILE) {
                    cluster.on_each(|node| {
                        node.shell(&format!("printf 0x5a3cc3a5 >{PATTERN_FILE}"))
                    })?;
                }
                pair.run(cluster).map(drop)
            });
        }
    }
    Ok(())
}
