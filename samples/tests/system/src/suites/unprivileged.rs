// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A user without privileges who misuses rings, doorbells, keys and limits harms only themselves.

use crate::harness::Harness;
use crate::support::checked;
use crate::support::service::with_faults;
use anyhow::{ensure, Context, Result};
use ferro_cluster::Cluster;
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(2 * 3600);

pub fn cases(harness: &mut Harness) -> Result<()> {
    misuse(harness, "misuse/node0", "");
    harness.guest_case(
        "slow-commands/node0",
        &checked::static_pair(),
        slow_commands,
    );
    Ok(())
}

pub fn soak(harness: &mut Harness) -> Result<()> {
    misuse(harness, "long-misuse/node0", " --long");
    Ok(())
}

/// Slow commands widen the race: the window is made after the deregistration has begun, and bound
/// before the device gets to that.
fn slow_commands(cluster: &Cluster) -> Result<()> {
    let node = &cluster.nodes[0];
    let inject = "ferro-fault 'hang-command node=0 command=create-region every=1 time=50ms' \
        'hang-command node=0 command=destroy every=1 time=100ms'";
    let race = || node.run(["ferro-unprivileged", "bind-during-deregistration"]);
    print!("{}", with_faults(node, inject, race)?.0);
    Ok(())
}

/// Runs on node0, where no IOMMU would hide a device that reaches too far.
fn misuse(harness: &mut Harness, name: &str, options: &str) {
    let command = format!("ferro-unprivileged --seed {}{options}", harness.seed);
    harness.guest_case(name, &checked::static_pair(), |cluster| {
        let running = cluster.nodes[0].start(command.split(' '))?;
        let output = running.wait(TIMEOUT)?.success().context(command)?.stdout;
        ensure!(output.contains("rounds beside it"), "nothing ran");
        print!("{output}");
        Ok(())
    });
}
