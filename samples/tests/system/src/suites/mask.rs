// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The user's exact mask reaches the driver on an unpatched kernel, as `rdma res show qp` tells.

use crate::harness::Harness;
use crate::support::{contains_in_order, static_subnet};
use anyhow::{ensure, Result};

/// What Linux strips from an XRC initiator's move to RTR, and from a target's move to RTS.
const STRIPPED: [&str; 2] = [
    "MIN_RNR_TIMER, MAX_DEST_RD_ATOMIC",
    "RETRY_CNT, RNR_RETRY, MAX_QP_RD_ATOMIC",
];

pub fn cases(harness: &mut Harness) -> Result<()> {
    harness.guest_case("xrc-reaches-the-driver", &static_subnet(1), |cluster| {
        // It fails unless the driver validated each mask as the program sent it.
        let output = cluster.nodes[0].run(["ferro-trace-mask"])?;
        let lists = output
            .lines()
            .filter_map(|line| line.split_once("  without "));
        let stripped = Vec::from_iter(lists.map(|(_, names)| names));
        ensure!(
            stripped == STRIPPED,
            "the core stripped {stripped:?}:\n{output}"
        );
        Ok(())
    });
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
