// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Posting and polling make no system call: `strace -c` counts as many for few messages as for many.

use crate::harness::Harness;
use crate::support::static_subnet;
use crate::support::traffic::Pair;
use anyhow::{ensure, Context, Result};
use ferro_cluster::{Cluster, Output};

const FEW: u64 = 100;
const MANY: u64 = 3100;
/// Connecting over TCP, and memory for per-message statistics, vary the count by a few calls.
const SLACK: u64 = 10;

pub fn cases(harness: &mut Harness) -> Result<()> {
    let config = static_subnet(2);
    for program in ["ibv_rc_pingpong", "ibv_srq_pingpong", "ibv_xsrq_pingpong"] {
        harness.guest_case(program, &config, |c| {
            compare(c, |n| Pair::pingpong(program, n, 64))
        });
    }
    for program in ["ib_write_bw", "ib_read_bw"] {
        harness.guest_case(program, &config, |c| {
            compare(c, |n| Pair::perftest(program, "RC", n, 64))
        });
    }
    Ok(())
}

fn compare(cluster: &Cluster, pair: impl Fn(u64) -> Pair) -> Result<()> {
    let traced = |messages| {
        let mut pair = pair(messages);
        pair.command.insert_str(0, "strace -f -c -U calls,name ");
        pair.run(cluster)
    };
    let (few, many) = (traced(FEW)?, traced(MANY)?);
    for (few, many) in [(few.0, many.0), (few.1, many.1)] {
        ensure!(
            calls(&many)? <= calls(&few)? + SLACK,
            "with {FEW} messages:\n{}with {MANY}:\n{}",
            few.stderr,
            many.stderr
        );
    }
    Ok(())
}

fn calls(output: &Output) -> Result<u64> {
    let total = output
        .stderr
        .lines()
        .find_map(|line| line.strip_suffix(" total"));
    Ok(total
        .with_context(|| format!("strace printed no total:\n{}", output.stderr))?
        .trim()
        .parse()?)
}
