// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `--link roce`. `test` runs a choice of each kind of client, and `soak` all of them.

mod netdev;
mod removal;
mod rxe;

use super::{cm, conformance, explain::explained, hpc, pyverbs, storage};
use crate::harness::{Harness, Outcome};
use crate::support::service::{numbers, with_faults, COUNTERS};
use crate::support::traffic::Pair;
use crate::support::{contains_in_order, roce, tap};
use anyhow::{ensure, Result};
use ferro_cluster::{Cluster, Config};

const SIZES: [u64; 3] = [2, 4097, 1 << 20];
/// The conformance tests in which the link layer matters most, and one of each kind of memory.
const CONFORMANCE: &str = "datagram::names datagram::grh datagram::reply datagram::bad_address \
    multicast::every multicast::groups multicast::bad ports::identity ports::down \
    paging::explicit paging::datagrams dmabuf::traffic device_memory::traffic statistics::manual";
const QUICK_CM: [&str; 3] = ["udaddy", "mckey", "rdma_xserver/xrc"];
const QUICK_HPC: [&str; 2] = ["ucx/ud_verbs/am_lat", "libfabric/verbs-msg"];

/// Scripts for node0, and what `--explain` says about each.
const MISTAKES: [(&str, &str, &[&str]); 6] = [
    ("no-grh", "mistakes no-grh", &["ah_attr.is_global is 0, but RoCE has no LIDs and needs a GRH", "1 (198.51.100.1)"]),
    ("gid-index", "mistakes gid-index", &["sgid_index is 40, which is an empty entry", "2 (2001:db8:1::1)"]),
    ("address-family", "mistakes address-family", &["sgid_index 0 is fe80::", "198.51.100.1, which are of different address families"]),
    ("neighbour", "mistakes neighbour", &["the neighbour is unreachable: nothing answers ARP for ah_attr.grh.dgid 198.51.100.253"]),
    (
        "path-mtu",
        "ip link set eth1 mtu 1500; pingpong='ibv_rc_pingpong -g 1 -m 4096 -p 7400'
         $pingpong & ferro-await listener 7400; ! $pingpong node0; kill $!; ip link set eth1 mtu 9000",
        &["RETRY_EXC_ERR", "path_mtu is 4096 bytes, but the link of node0 port 1 has an MTU of 1024"],
    ),
    ("no-listener", "! rping -c -a node1-rdma -p 7300", &["198.51.100.2:7300 fails: node1 has no listener"]),
];

fn config() -> Config {
    Config {
        explain: true,
        ..roce(2)
    }
}

fn conformance_sample(cluster: &Cluster) -> Result<()> {
    let report = cluster.nodes[0].shell(&format!("ferro-conformance {CONFORMANCE}"))?;
    let results = tap::parse(&report, "");
    let all_passed = results.iter().all(|result| result.1 == Outcome::Passed);
    ensure!(all_passed && !results.is_empty(), "{report}");
    Ok(())
}

fn faults(cluster: &Cluster) -> Result<()> {
    let inject = "ferro-fault 'drop probability=1% opcode=write'; ferro-fault 'ecn every=100'";
    let transfer = || Pair::checked("rc", 1, &[1 << 20]).run(cluster);
    with_faults(&cluster.nodes[0], inject, transfer)?;
    let names = ["retransmissions", "rx_ecn_marked", "tx_cnps", "rx_cnps"];
    let counted = numbers(&cluster.nodes[0], COUNTERS, names)?;
    ensure!(!counted.contains(&0), "{names:?} are {counted:?}");
    Ok(())
}

/// The cases of the suite `cm` that need no IPoIB.
fn declare_cm(harness: &mut Harness, config: &Config, is_chosen: impl Fn(&str) -> bool) {
    for (name, case) in cm::CORE.into_iter().chain(cm::MORE) {
        if !name.starts_with("ipoib") && is_chosen(name) {
            harness.guest_case(&format!("cm/{name}"), config, case);
        }
    }
}

pub fn cases(harness: &mut Harness) -> Result<()> {
    let config = config();
    for (transport, server) in [("rc", "node0-rdma"), ("xrc", "node0-rdma-ipv6")] {
        harness.guest_case(&format!("checked/{transport}"), &config, |cluster| {
            Pair::checked(transport, 1, &SIZES)
                .run_to(cluster, server)
                .map(drop)
        });
    }
    harness.guest_case("conformance", &config, conformance_sample);
    declare_cm(harness, &config, |name| QUICK_CM.contains(&name));
    hpc::on_two_nodes(harness, &config, |name| QUICK_HPC.contains(&name));
    harness.guest_case("faults", &config, faults);
    for (name, script, phrases) in MISTAKES {
        harness.guest_case(&format!("explain/{name}"), &config, |cluster| {
            contains_in_order(&explained(cluster, script)?, phrases)
        });
    }
    for (name, case) in netdev::CASES {
        harness.guest_case(&format!("netdev/{name}"), &config, case);
    }
    harness.guest_case("netdev/removal", &config, removal::case);
    rxe::declare(harness, &config, false);
    Ok(())
}

pub fn soak(harness: &mut Harness) -> Result<()> {
    conformance::run(harness, &roce(1), false)?;
    pyverbs::run(harness, &roce(1))?;
    let config = roce(2);
    declare_cm(harness, &config, |_| true);
    hpc::on_two_nodes(harness, &config, |_| true);
    harness.guest_case("storage/nvme", &config, storage::nvme);
    harness.guest_case("storage/nfs", &config, storage::nfs);
    harness.shut_down();
    rxe::declare(harness, &config, true);
    harness.guest_case(
        "debug/netdev/removal",
        &removal::debug_config(),
        removal::case,
    );
    Ok(())
}
