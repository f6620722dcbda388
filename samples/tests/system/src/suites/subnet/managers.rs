// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Traffic continues while subnet managers start, restart and hand over.

use crate::support::eventually;
use crate::support::opensm::OpenSm;
use crate::support::probe::{lid, nodes, port, refused, Printout};
use crate::support::traffic::Pair;
use anyhow::{ensure, Result};
use ferro_cluster::{Cluster, Counters, Node, Running, COMMAND_TIMEOUT};

pub fn cold_ports(cluster: &Cluster) -> Result<()> {
    let [first, second] = nodes(cluster);
    for node in [first, second] {
        let cold = ["state 2: INIT", "5: LinkUp", "\nlid 0x0\n", "sm_lid 0x0\n"];
        port(node)?.shows(&cold)?;
    }
    // Directed routes need no manager.
    Printout::of(second, "smpquery -D nodedesc 0,1,1")?.shows(&["node0 ferro0"])?;

    let waiter = second.start(["strace", "--trace=%process", "ferro-await", "port"])?;
    let _manager = OpenSm::master(first, &[])?;
    let lids = [lid(first)?, lid(second)?];
    ensure!(lids[0] != lids[1] && !lids.contains(&0), "LIDs {lids:?}");
    for node in [first, second] {
        port(node)?.shows(&["state 4: ACTIVE", &format!("sm_lid {:#x}\n", lids[0])])?;
    }
    // Nodes that fork as they wait starve the manager of a large cluster.
    let calls = waiter.wait(COMMAND_TIMEOUT)?.success()?.stderr;
    let forks = calls.matches("clone(").count() + calls.matches("fork(").count();
    ensure!(forks == 1, "ferro-await made these calls:\n{calls}");
    Pair::checked("rc", 1, &[4097]).run(cluster)?;

    cluster.on_each(|node| node.shell("ferro-up ipoib; ferro-await ipoib"))?;
    second.shell("ping -c 1 -w 60 node0-ib")?;
    // Later cases count every packet.
    cluster.on_each(|node| node.run(["rmmod", "ib_ipoib"]))?;
    Ok(())
}

/// One RC connection that moves checked data until it is dropped, and ends at any error.
struct Stream<'a> {
    cluster: &'a Cluster,
    ends: [Running<'a>; 2],
}

impl<'a> Stream<'a> {
    fn start(cluster: &'a Cluster, tcp_port: &str) -> Result<Self> {
        let [first, second] = nodes(cluster);
        let command = "nice -n 19 checked_transfer --iterations 4000000000 --sizes 65537 --port";
        let argv = || command.split(' ').chain([tcp_port]);
        let server = first.start(argv())?;
        first.run(["ferro-await", "listener", tcp_port])?;
        let ends = [server, second.start(argv().chain(["node0"]))?];
        let mut stream = Self { cluster, ends };
        stream.check_progress()?;
        Ok(stream)
    }

    /// Waits for a further MiB to arrive, which is far more than managers send.
    fn check_progress(&mut self) -> Result<()> {
        let node = &self.cluster.nodes[1];
        let before = Counters::read(node)?;
        eventually(|| {
            let alive = self.ends.iter_mut().try_for_each(Running::check_running);
            let bytes = Counters::read(node)?.since(before).rx_bytes;
            ensure!(alive.is_err() || bytes > 1 << 20, "{bytes} bytes arrived");
            Ok(alive)
        })?
    }
}

/// Waits until both ports follow the manager on `master`, and its SA answers them.
fn await_master(cluster: &Cluster, master: &Node) -> Result<()> {
    let manager_lid = format!("sm_lid {:#x}\n", lid(master)?);
    let names = ["node0 ferro0", "node1 ferro0", "Ferro switch"];
    cluster.nodes.iter().try_for_each(|node| {
        eventually(|| {
            port(node)?.shows(&["state 4: ACTIVE", &manager_lid])?;
            let records = Printout::of(node, "saquery NR")?;
            records.lists(&["NodeDescription"], &names).map(drop)
        })
    })
}

pub fn restart(cluster: &Cluster) -> Result<()> {
    let [first, second] = nodes(cluster);
    let manager = OpenSm::master(first, &[])?;
    let mut stream = Stream::start(cluster, "19001")?;
    drop(manager);
    refused(second, "sminfo -t 50", "query")?;
    stream.check_progress()?;
    let _manager = OpenSm::master(first, &[])?;
    await_master(cluster, first)?;
    stream.check_progress()
}

fn await_role(node: &Node, manager: &Node, role: &str) -> Result<()> {
    let command = format!("sminfo {}", lid(manager)?);
    eventually(|| Printout::of(node, &command)?.shows(&[role]).map(drop))
}

pub fn handover(cluster: &Cluster) -> Result<()> {
    let [first, second] = nodes(cluster);
    let master = OpenSm::master(first, &["sm_priority 5"])?;
    let quick_polling = ["sminfo_polling_timeout 1000", "polling_retry_number 2"];
    let _standby = OpenSm::start(second, &quick_polling)?;
    await_role(first, second, "SMINFO_STANDBY")?;
    let mut stream = Stream::start(cluster, "19002")?;

    // The standby takes over from a master that has died, and then yields to a higher priority.
    drop(master);
    await_role(first, second, "SMINFO_MASTER")?;
    await_master(cluster, second)?;
    stream.check_progress()?;
    let _master = OpenSm::master(first, &["sm_priority 5"])?;
    await_role(first, second, "SMINFO_STANDBY")?;
    await_master(cluster, first)?;
    stream.check_progress()
}
