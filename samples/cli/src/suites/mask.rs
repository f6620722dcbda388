// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The user's exact mask reaches the driver on an unpatched kernel, as `rdma res show qp` tells.

use super::service::says;
use crate::commands::test::Harness;
use crate::masks;
use crate::options::Options;
use anyhow::{ensure, Result};

/// What Linux strips from an XRC initiator's move to RTR, and from a target's move to RTS.
const STRIPPED: [&[&str]; 2] = [
    &["MIN_RNR_TIMER", "MAX_DEST_RD_ATOMIC"],
    &["RETRY_CNT", "RNR_RETRY", "MAX_QP_RD_ATOMIC"],
];

pub fn cases(harness: &mut Harness) -> Result<()> {
    harness.guest_case("xrc-reaches-the-driver", &Options::default(), |cluster| {
        let traces = masks::trace(&cluster.nodes[0])?;
        let stripped: Vec<_> = traces.iter().map(masks::Trace::stripped).collect();
        ensure!(
            stripped == STRIPPED,
            "the core stripped {stripped:?}: {traces:#x?}"
        );
        traces.iter().try_for_each(masks::Trace::check)
    });
    harness.guest_case(
        "stalled-refusal-holds-no-lock",
        &Options::default(),
        |cluster| {
            let shown = cluster.nodes[0].shell("ferro-stall-fault rdma resource show qp -dd")?;
            says(&shown, &["RC RESET -> RTS: no such transition"])
        },
    );
    Ok(())
}
