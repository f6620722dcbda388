// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A guest's clock does not depend on how busy the host was while it booted.

use crate::cluster::{clock::TSC_KHZ, Node};
use crate::commands::test::Harness;
use crate::options::Options;
use anyhow::{ensure, Result};

pub fn cases(harness: &mut Harness) -> Result<()> {
    harness.guest_case("host-rate", &Options::default(), |cluster| {
        has_host_rate(&cluster.nodes[0])
    });
    Ok(())
}

fn has_host_rate(node: &Node) -> Result<()> {
    let log = node.shell("dmesg | grep tsc")?;
    let rate = format!(
        "tsc: Detected {}.{:03} MHz",
        *TSC_KHZ / 1000,
        *TSC_KHZ % 1000
    );
    ensure!(log.contains(&rate), "{} lacks {rate:?}:\n{log}", node.name);
    let source = node.shell("cat /sys/devices/system/clocksource/*/current_clocksource")?;
    ensure!(source == "tsc\n", "{} keeps time by {source}", node.name);
    Ok(())
}
