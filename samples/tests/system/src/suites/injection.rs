// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Each allocation, user copy and device command fails in turn, in probe and in every verb.
//!
//! node1's IOMMU adds allocations. It also joins a region's pages into one extent, so only node0
//! needs several commands for one.

use crate::harness::Harness;
use crate::support::checked;
use anyhow::{ensure, Context, Result};
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(4 * 3600);

pub fn cases(harness: &mut Harness) -> Result<()> {
    sweep(harness, 1, "verbs", Some(3));
    sweep(harness, 0, "verb-commands", None);
    sweep(harness, 1, "fatal-commands", Some(1));
    sweep(harness, 0, "probe", Some(2));
    sweep(harness, 0, "probe-commands", Some(2));
    Ok(())
}

pub fn soak(harness: &mut Harness) -> Result<()> {
    for node in [0, 1] {
        for part in ["verbs", "verb-commands", "fatal-commands", "probe"] {
            sweep(harness, node, part, None);
        }
    }
    sweep(harness, 0, "probe-commands", None);
    sweep(harness, 0, "probe-core", None);
    Ok(())
}

/// Runs a part of `ferro-sweep`, and shows how often each verb met a failure.
fn sweep(harness: &mut Harness, node: usize, part: &str, sample: Option<u32>) {
    let mut command = format!("ferro-sweep {part} --seed {}", harness.seed);
    command.extend(sample.map(|sample| format!(" --sample {sample}")));
    let name = format!("{part}/node{node}");
    harness.guest_case(&name, &checked::static_pair(), |cluster| {
        let running = cluster.nodes[node].start(command.split(' '))?;
        let output = running.wait(TIMEOUT)?.success().context(command)?.stdout;
        ensure!(output.contains(" steps, "), "nothing was swept");
        let is_scattered = node == 1 || !output.contains("mr/scattered: 1 steps");
        ensure!(is_scattered, "no region took several commands");
        print!("{output}");
        Ok(())
    });
}
