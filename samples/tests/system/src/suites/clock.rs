// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A guest's clock runs at the host's rate, however busy the host was while the guest booted.

use crate::harness::Harness;
use crate::support::static_subnet;
use anyhow::{ensure, Context, Result};
use ferro_cluster::{Accelerator, ClockReading, Config, Node};
use std::{thread, time::Duration};

/// A reading takes about a millisecond, so this shows an error of half a percent.
const INTERVAL: Duration = Duration::from_secs(1);
/// The host's clock may be slewed by NTP, by up to 500 ppm.
const TOLERANCE: f64 = 0.002;

pub fn cases(harness: &mut Harness) -> Result<()> {
    // Under KVM a guest has kvm-clock, which needs no help.
    let config = Config {
        accelerator: Accelerator::Tcg,
        ..static_subnet(1)
    };
    harness.guest_case("host-rate", &config, |cluster| {
        let node = &cluster.nodes[0];
        let start = ClockReading::take(node)?;
        thread::sleep(INTERVAL);
        start.check_rate(node, TOLERANCE)?;
        uses_the_given_rate(node)
    });
    Ok(())
}

/// A guest that calibrates its TSC itself is right only if the host did not stall it meanwhile, so
/// the measurement above would seldom catch one.
fn uses_the_given_rate(node: &Node) -> Result<()> {
    // A saved guest has the rate that an earlier run measured.
    let args = node.run(["cat", "/proc/cmdline"])?;
    let given = args
        .split_whitespace()
        .find_map(|arg| arg.strip_prefix("tsc_early_khz="));
    let khz: u64 = given
        .context("guests are not given the TSC's rate")?
        .parse()?;
    let log = node.shell("dmesg | grep tsc")?;
    let line = format!("tsc: Detected {}.{:03} MHz", khz / 1000, khz % 1000);
    ensure!(log.contains(&line), "{} lacks {line:?}:\n{log}", node.name);
    let source = node.shell("cat /sys/devices/system/clocksource/*/current_clocksource")?;
    ensure!(source == "tsc\n", "{} keeps time by {source}", node.name);
    Ok(())
}
