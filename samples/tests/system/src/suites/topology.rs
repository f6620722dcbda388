// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Fabrics of many switches under stock OpenSM and the stock diagnostics, and links that take time.

mod commands;
mod failures;
mod files;
mod routing;

use crate::harness::Harness;
use crate::support::{contains_in_order, managed, roce, traffic::Pair};
use anyhow::{ensure, Result};
use ferro_cluster::{Cluster, Config, FabricArgs, FatTree, SubnetManager, TopologyFile};
use std::{num::NonZeroU64, time::Duration};

const OSMTEST_TIMEOUT: Duration = Duration::from_secs(4 * 3600);

/// Two nodes, on these adapters.
fn on(file: impl ToString, adapters: [&str; 2], subnet_manager: SubnetManager) -> Config {
    Config {
        subnet_manager,
        fabric: FabricArgs {
            topology: Some(TopologyFile::with_text(file)),
            adapters: adapters.map(Into::into).into(),
            ..FabricArgs::default()
        },
        ..managed(2)
    }
}

fn slow(mut config: Config) -> Config {
    config.fabric.rate = NonZeroU64::new(1_000_000_000);
    config.fabric.delay = Some(100_000);
    config
}

pub fn cases(harness: &mut Harness) -> Result<()> {
    let fat_tree = FatTree::new(16, 4, 4).build()?;
    let unmanaged = on(&fat_tree, ["host0", "host15"], SubnetManager::None);
    harness.guest_case("fat-tree/ibnetdiscover", &unmanaged, files::comes_back);
    for engine in ["minhop", "updn", "ftree", "dfsssp"] {
        let name = format!("fat-tree/{engine}");
        harness.guest_case(&name, &unmanaged, |it| routing::engine(it, engine));
    }
    harness.guest_case("fat-tree/qos", &unmanaged, routing::qos);
    harness.guest_case("fat-tree/loop", &unmanaged, routing::wrong_tables);

    let rated = slow(on(&fat_tree, ["host0", "host15"], SubnetManager::OpenSm));
    harness.guest_case("slow/bad-cable", &rated, failures::bad_cable);
    harness.guest_case("slow/counters", &rated, failures::counters);
    harness.guest_case("slow/degraded", &rated, failures::degraded);
    harness.guest_case("slow/pulled-cable", &rated, failures::pulled_cable);
    harness.guest_case("slow/dead-switch", &rated, failures::dead_switch);
    harness.guest_case("slow/roce", &slow(roce(2)), |cluster| {
        Pair::checked("rc", 2, &[1, 1 << 20]).run_to(cluster, "node0-rdma")?;
        Ok(())
    });

    let ring = on(files::ring()?, ["h0", "h2"], SubnetManager::None);
    harness.guest_case("ring/ibnetdiscover", &ring, files::comes_back);
    for engine in ["updn", "dfsssp"] {
        harness.guest_case(&format!("ring/{engine}"), &ring, |it| {
            routing::engine(it, engine)
        });
    }

    for (name, manager) in [
        ("opensm", SubnetManager::OpenSm),
        ("static", SubnetManager::Static),
    ] {
        let site = on(files::site()?, ["gpu1 mlx5_0", "store"], manager);
        harness.guest_case(&format!("site/{name}"), &site, files::site_works);
    }

    // The long form asks for each of 409,600 paths twice.
    harness.guest_case("600/osmtest", &large()?, |it| osmtest(it, "-d1"));
    harness.shut_down();
    commands::cases(harness);
    Ok(())
}

pub fn soak(harness: &mut Harness) -> Result<()> {
    // The table of all paths takes seconds. Some queries must time out, so more would only be slower.
    harness.guest_case("600/osmtest", &large()?, |it| osmtest(it, "-t 30000"));
    Ok(())
}

fn large() -> Result<Config> {
    let tree = FatTree::new(600, 30, 10).build()?;
    Ok(on(tree, ["host0", "host599"], SubnetManager::OpenSm))
}

fn osmtest(cluster: &Cluster, options: &str) -> Result<()> {
    let node = &cluster.nodes[1];
    for (flow, name) in [("c", "Create Inventory"), ("a", "All Validations")] {
        let command = format!("osmtest {options} -f {flow} 2>&1 | tail -n 30");
        let output = node.start(["sh", "-c", &command])?.wait(OSMTEST_TIMEOUT)?;
        contains_in_order(&output.success()?.stdout, &[&format!("TEST {name:?} PASS")])?;
    }
    let nodes = node.shell("grep -c ^DEFINE_NODE osmtest.dat")?;
    ensure!(nodes.trim() == "640", "osmtest found {nodes} nodes");
    Ok(())
}
