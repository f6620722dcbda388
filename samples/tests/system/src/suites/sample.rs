// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The sample driver, built outside the kernel's tree and loaded beside Ferro on the debug kernel.

use crate::harness::Harness;
use crate::support::root::{env_path, script};
use crate::support::traffic::Pair;
use crate::support::{checked, contains_in_order, ensure_eq, output_of};
use anyhow::{ensure, Result};
use ferro_cluster::{Cluster, Node};
use std::fs;

const WITH_PROVIDER: [&str; 2] = ["env", "RDMAV_DRIVERS=/tmp/librust_rdma"];

pub fn cases(harness: &mut Harness) -> Result<()> {
    harness.guest_case("beside-ferro", &checked::static_pair(), beside_ferro);
    Ok(())
}

fn beside_ferro(cluster: &Cluster) -> Result<()> {
    output_of(script("lint").arg("clippy-sample"))?;
    let module = env_path("FERRO_OUT")?.join("lint-sample/rust_rdma.ko");
    let node = &cluster.nodes[0];
    node.write_file("/tmp/rust_rdma.ko", &fs::read(module)?)?;
    node.run(["insmod", "/tmp/rust_rdma.ko"])?;
    serves_programs(node)?;

    // Unloading takes the objects of a program that is still running.
    let mut holder = node.start_interactive(hold())?;
    holder.read_line()?;
    node.run(["rmmod", "rust_rdma"])?;
    holder.finish()?;
    ensure_eq(node.run(["ls", "/sys/class/infiniband"])?.trim(), "ferro0")?;
    Pair::pingpong("ibv_rc_pingpong", 5, 4096)
        .run(cluster)
        .map(drop)
}

/// A command that keeps two connected QPs until its input ends.
fn hold() -> Vec<&'static str> {
    [
        &WITH_PROVIDER[..],
        &["ferro-measure", "rust_rdma0", "hold", "2"],
    ]
    .concat()
}

/// Stock tools show the sample's device beside Ferro's, and a program's objects on it.
pub fn serves_programs(node: &Node) -> Result<()> {
    let provider = env_path("CARGO_TARGET_DIR")?.join("release/librust_rdma.so");
    node.write_file("/tmp/provider", &fs::read(provider)?)?;
    node.shell(
        "set -- /usr/lib/*/libibverbs/libferro-*; mv /tmp/provider /tmp/librust_rdma-${1##*-}",
    )?;
    let devices = node.run([&WITH_PROVIDER[..], &["ibv_devinfo"]].concat())?;
    contains_in_order(&devices, &["ferro0"])?;
    contains_in_order(
        &devices,
        &["rust_rdma0", "0200:0000:0000:0001", "PORT_ACTIVE"],
    )?;

    let mut holder = node.start_interactive(hold())?;
    holder.read_line()?;
    let counts = || node.run(["rdma", "resource", "show", "rust_rdma0"]);
    contains_in_order(&counts()?, &["pd 1 cq 1 qp 2"])?;
    let qps = node.shell("rdma resource show qp link rust_rdma0")?;
    ensure_eq(qps.matches("type RC state RTS").count(), 2)?;
    holder.finish()?;
    contains_in_order(&counts()?, &["pd 0 cq 0 qp 0"])?;

    // It has no MRs and no kernel verbs, so the core refuses the one and attaches no consumer.
    let register = "ferro-measure rust_rdma0 register 4096 2>&1 || :";
    let refusal = node.run([&WITH_PROVIDER[..], &["sh", "-c", register]].concat())?;
    contains_in_order(&refusal, &["not supported"])?;
    let agents = node.shell("cat /sys/class/infiniband_mad/umad*/ibdev")?;
    ensure!(!agents.contains("rust_rdma"), "ib_umad attached to it");
    Ok(())
}
