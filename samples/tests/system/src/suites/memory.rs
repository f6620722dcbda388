// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Regions that are not pinned pages of the process, on the stock kernel with 1 GiB.

use crate::harness::Harness;
use crate::support::service::{numbers, COUNTERS};
use crate::support::traffic::Pair;
use crate::support::{
    contains_in_order, emulator_resident_kib, ensure_eq, eventually, objects_in_hca, static_subnet,
};
use anyhow::{ensure, Result};
use ferro_cluster::Cluster;

const DMABUF_EXAMPLE: &str = include_str!("../../../../examples/dmabuf/udmabuf.c");
const TOUCHED_PAGES: u64 = 512;
/// What the emulator may take for each. A table for the whole region would have 128 MiB.
const KIB_PER_PAGE: u64 = 2;

/// The program has no privilege, and may lock 1 MiB.
fn sparse(cluster: &Cluster) -> Result<()> {
    let node = &cluster.nodes[0];
    let leaves = || objects_in_hca(cluster, node, ["page_table_leaves"]);
    let before = emulator_resident_kib(cluster)?;
    let command = format!(
        "prlimit --memlock=1048576 setpriv --reuid=nobody ferro-paging sparse {TOUCHED_PAGES}"
    );
    let mut program = node.start_interactive(command.split(' '))?;
    program.read_line()?;
    ensure_eq(leaves()?, [0])?;
    program.request("")?;
    ensure_eq(leaves()?, [TOUCHED_PAGES])?;
    let growth = emulator_resident_kib(cluster)?.saturating_sub(before);
    println!("the emulator took {growth} KiB for {TOUCHED_PAGES} pages");
    ensure!(growth <= KIB_PER_PAGE * TOUCHED_PAGES, "that is too much");
    program.request("")?;
    ensure_eq(leaves()?, [0])?;
    program.finish()
}

/// Root has more faults stuck than it gets workers for, and another user's are still served.
fn stuck_faults(cluster: &Cluster) -> Result<()> {
    const QPS: u64 = 300;
    let node = &cluster.nodes[0];
    let mut flood = node.start_interactive(["ferro-paging", "flood", &QPS.to_string()])?;
    flood.read_line()?;
    eventually(|| ensure_eq(objects_in_hca(cluster, node, ["page_faults"])?, [QPS]))?;
    let workers = || node.shell("grep -l userfault /proc/*/wchan | wc -l");
    eventually(|| ensure_eq(workers()?.trim(), "256"))?;
    node.shell("setpriv --reuid=nobody ferro-paging sparse 8")?;
    flood.finish()
}

/// Runs `work`, during which every node must have page faults.
pub fn faulting<T>(cluster: &Cluster, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let count = || cluster.on_each(|node| numbers(node, COUNTERS, ["page_faults"]));
    let (before, value, after) = (count()?, work()?, count()?);
    let all_rose = before
        .iter()
        .zip(&after)
        .all(|(before, after)| after > before);
    ensure!(
        all_rose,
        "the page faults went from {before:?} to {after:?}"
    );
    Ok(value)
}

pub fn perftest(cluster: &Cluster, program: &str) -> Result<()> {
    let mut pair = Pair::perftest(program, "RC", 200, 65_537);
    pair.command += " --odp";
    faulting(cluster, || pair.run(cluster).map(drop))
}

fn dmabuf_example(cluster: &Cluster) -> Result<()> {
    let script =
        "printf %s \"$0\" | gcc -Wall -Werror -o /tmp/udmabuf -x c - -libverbs; /tmp/udmabuf";
    let node = &cluster.nodes[0];
    let sent = || numbers(node, COUNTERS, ["tx_bytes"]).map(|[bytes]| bytes);
    let before = sent()?;
    contains_in_order(
        &node.run(["sh", "-ec", script, DMABUF_EXAMPLE])?,
        &["65536 bytes arrived"],
    )?;
    ensure_eq(sent()? - before, 65536)
}

pub fn cases(harness: &mut Harness) -> Result<()> {
    let config = static_subnet(2);
    harness.guest_case("sparse", &config, sparse);
    harness.guest_case("stuck-faults", &config, stuck_faults);
    for program in ["ib_write_bw", "ib_read_bw", "ib_send_bw"] {
        harness.guest_case(&format!("{program}-odp"), &config, |cluster| {
            perftest(cluster, program)
        });
    }
    harness.guest_case("dmabuf-example", &config, dmabuf_example);
    Ok(())
}
