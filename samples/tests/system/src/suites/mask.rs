// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The user's exact mask reaches the driver on an unpatched kernel, as `rdma res show qp` tells.

use crate::harness::Harness;
use crate::support::{contains_in_order, static_subnet};
use anyhow::{ensure, Result};
use ferro_cluster::Node;

/// What Linux strips from an XRC initiator's move to RTR, and from a target's move to RTS.
const STRIPPED: [&str; 2] = [
    "MIN_RNR_TIMER, MAX_DEST_RD_ATOMIC",
    "RETRY_CNT, RNR_RETRY, MAX_QP_RD_ATOMIC",
];

type Case = fn(&Node) -> Result<()>;

/// Those that need nothing optional of the kernel, so that `series` can run them on its own.
pub const CASES: [(&str, Case); 3] = [
    ("xrc-reaches-the-driver", |node| {
        exact_masks_arrive(node, "")
    }),
    ("legacy-write", |node| through_write(node, "", PLAIN)),
    ("legacy-write-extended", |node| {
        through_write(node, "FERRO_EXPLAIN=1", EXTENDED)
    }),
];

/// How a request to modify a QP starts, as strace prints it.
const PLAIN: &str = r#""\x1a\x00\x00\x00"#;
const EXTENDED: &str = r#""\x1a\x00\x00\x80"#;

pub fn cases(harness: &mut Harness) -> Result<()> {
    for (name, case) in CASES {
        harness.guest_case(name, &static_subnet(1), |cluster| case(&cluster.nodes[0]));
    }
    harness.guest_case(
        "stalled-refusal-holds-no-lock",
        &static_subnet(1),
        |cluster| {
            let shown = cluster.nodes[0].shell("ferro-stall-fault rdma resource show qp -dd")?;
            contains_in_order(&shown, &["RC RESET -> RTS: no such transition"])
        },
    );
    Ok(())
}

fn exact_masks_arrive(node: &Node, prefix: &str) -> Result<()> {
    // It fails unless the driver validated each mask as the program sent it.
    let output = node.shell(&format!("{prefix} ferro-trace-mask"))?;
    let lists = output
        .lines()
        .filter_map(|line| line.split_once("  without "));
    let stripped = Vec::from_iter(lists.map(|(_, names)| names));
    ensure!(
        stripped == STRIPPED,
        "the core stripped {stripped:?}:\n{output}"
    );
    Ok(())
}

/// libibverbs falls back on `write` when the kernel seems to lack the ioctl.
fn through_write(node: &Node, variables: &str, request: &str) -> Result<()> {
    let strace = "strace -f -o /tmp/writes -xx -e trace=write,ioctl -e inject=ioctl:error=ENOTTY";
    exact_masks_arrive(node, &format!("{variables} {strace}"))?;
    contains_in_order(&node.run(["cat", "/tmp/writes"])?, &[request])
}
