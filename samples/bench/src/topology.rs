// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The part `topology`: how long large fabrics take to come up, and what they cost the emulator.

use crate::args::Part;
use crate::cost::{cpu_time, own_kib};
use crate::each_round;
use crate::results::Target::{AtMost, Under};
use crate::results::{Section, FERRO};
use anyhow::{ensure, Context, Result};
use ferro_cluster::{Cluster, Config, FabricArgs, FatTree, SubnetManager, TopologyFile};
use std::{path::PathBuf, time::Instant};

const OPENSM: &str = "OpenSM";
const TICKS_PER_SECOND: f64 = 100.0;

pub fn measure(rounds: usize) -> Result<Section> {
    let small = FatTree::new(600, 30, 10);
    let large = FatTree {
        pods: 10,
        cores: 20,
        ..FatTree::new(6000, 30, 10)
    };
    let mut section = Section::new(Part::Topology);
    for _ in each_round(Part::Topology, rounds) {
        bring_up(&small, &mut section)?;
        bring_up(&large, &mut section)?;
    }
    let growth = |what, subject| {
        let [small, large] = [small, large].map(|it| section.median(&case(&it, what), subject));
        large / small
    };
    let (growth, of_opensm) = (growth("subnet up", FERRO), growth("CPU", OPENSM));
    section.record("growth of the time", "times", FERRO, growth);
    section.compare(&case(&small, "subnet up"), None, Some(Under(30.0)));
    let reference = ("OpenSM's CPU", of_opensm);
    section.compare("growth of the time", Some(reference), Some(AtMost(1.0)));
    section.compare(&case(&large, "memory"), None, Some(Under(100.0)));
    Ok(section)
}

fn case(tree: &FatTree, what: &str) -> String {
    format!("{} adapters, {what}", tree.adapters)
}

/// The guests are at the tree's two ends. The time runs from when they are ready until they have
/// joined IPoIB's group, which needs the whole subnet routed.
fn bring_up(tree: &FatTree, section: &mut Section) -> Result<()> {
    let topology = tree.build()?;
    let cluster = Cluster::start(&Config {
        nodes: 2,
        subnet_manager: SubnetManager::None,
        fabric: FabricArgs {
            topology: Some(TopologyFile::with_text(&topology)),
            adapters: [0, tree.adapters - 1].map(|it| format!("host{it}")).into(),
            ..FabricArgs::default()
        },
        ..Config::default()
    })?;
    let (manager, started) = (&cluster.nodes[0], Instant::now());
    manager.shell("opensm --daemon --pidfile /run/opensm.pid")?;
    cluster.on_each(|node| node.shell("ferro-up ipoib; ferro-await --timeout=0 ipoib"))?;
    let seconds = started.elapsed().as_secs_f64();

    let ticks = manager.shell("cut -d ' ' -f 14,15 /proc/$(cat /run/opensm.pid)/stat")?;
    let ticks = ticks.split_whitespace().map(str::parse::<f64>);
    let of_opensm = ticks.sum::<Result<f64, _>>()? / TICKS_PER_SECOND;
    let process = PathBuf::from(format!("/proc/{}", cluster.emulator()?.pid()));
    let of_emulator = cpu_time(&process)?.as_secs_f64();
    section.record(&case(tree, "subnet up"), "s", FERRO, seconds);
    section.record(&case(tree, "CPU"), "s", FERRO, of_emulator);
    section.record(&case(tree, "CPU"), "s", OPENSM, of_opensm);
    let mebibytes = own_kib(&process)? / 1024.0;
    section.record(&case(tree, "memory"), "MiB", FERRO, mebibytes);

    let script = "ferro-await peers; iblinkinfo --line | grep -c ' Active/'";
    let active: usize = manager.shell(script)?.trim().parse().context(script)?;
    let ports = 2 * topology.cables.len();
    ensure!(active == ports, "{active} of {ports} ports are active");
    cluster.check()
}
