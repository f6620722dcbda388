// SPDX-License-Identifier: GPL-2.0 OR MIT

//! On-demand paging on the debug kernel, behind node1's IOMMU.

use super::teardown::no_context_is_left;
use crate::harness::Harness;
use crate::support::{checked, ensure_eq, eventually, objects_in_hca};
use anyhow::{Context, Result};
use ferro_cluster::Cluster;
use std::time::Duration;

/// Huge pages take all of the free memory but 64 MiB.
const SHORT_OF_MEMORY: &str = "modprobe brd rd_nr=1 rd_size=1048576
    busybox mkswap /dev/ram0; busybox swapon /dev/ram0; cd /proc/sys/vm; echo 1 >drop_caches
    set -- $(grep MemFree /proc/meminfo); echo $(($2 / 2048 - 32)) >nr_hugepages";
const ENOUGH_MEMORY: &str =
    "echo 0 >/proc/sys/vm/nr_hugepages; busybox swapoff /dev/ram0; rmmod brd";

/// Scripts that take the device away. They run in its driver's directory in sysfs.
const DEVICE_LOSSES: [(&str, &str); 2] = [
    ("unbind", "echo $hca >unbind"),
    ("reset", "echo 1 >$hca/reset; echo $hca >unbind"),
];

fn races(cluster: &Cluster, seed: u32, rounds: u64) -> Result<()> {
    let node = &cluster.nodes[1];
    node.shell(SHORT_OF_MEMORY)?;
    let command = format!("ferro-paging races {seed} {rounds}");
    let output = node
        .start(command.split(' '))?
        .wait(Duration::from_secs(300 + 10 * rounds));
    node.shell(ENOUGH_MEMORY)?;
    print!("{}", output?.success().context(command)?.stdout);
    nothing_is_left(cluster)
}

/// The checkers' last word comes when the guests shut down.
fn nothing_is_left(cluster: &Cluster) -> Result<()> {
    let node = &cluster.nodes[1];
    no_context_is_left(cluster)?;
    ensure_eq(
        objects_in_hca(cluster, node, ["page_table_leaves", "page_faults"])?,
        [0, 0],
    )?;
    eventually(|| {
        ensure_eq(
            node.shell("grep -l userfault /proc/*/wchan || :")?.trim(),
            "",
        )
    })
}

/// Takes the device with a script, or else kills the process.
fn in_a_fault(cluster: &Cluster, loss: Option<&str>) -> Result<()> {
    let node = &cluster.nodes[1];
    let mut program = node.start_interactive(["ferro-paging", "stall"])?;
    program.read_line()?;
    ensure_eq(objects_in_hca(cluster, node, ["page_faults"])?, [1])?;
    node.shell("grep -l userfault /proc/*/wchan")?;
    let Some(loss) = loss else {
        program.kill()?;
        return nothing_is_left(cluster);
    };
    let script =
        format!("cd /sys/bus/pci/drivers/ferro; hca=0000:01:00.0; {loss}; echo $hca >bind");
    let rebinding = node.start(["sh", "-ec", &script])?;
    ensure_eq(program.request("")?.trim(), "lost the device")?;
    program.finish()?;
    rebinding.finish()?;
    node.run(["ferro-await", "--timeout=0", "port"])?;
    nothing_is_left(cluster)
}

pub fn cases(harness: &mut Harness) -> Result<()> {
    let (config, seed) = (checked::static_pair(), harness.seed);
    harness.guest_case("races", &config, |cluster| races(cluster, seed, 20));
    harness.guest_case("kill", &config, |cluster| in_a_fault(cluster, None));
    for (name, loss) in DEVICE_LOSSES {
        harness.guest_case(name, &config, |cluster| in_a_fault(cluster, Some(loss)));
    }
    Ok(())
}

pub fn soak(harness: &mut Harness) -> Result<()> {
    let (config, seed) = (checked::static_pair(), harness.seed);
    harness.guest_case("races", &config, |cluster| races(cluster, seed, 400));
    Ok(())
}
