// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Two clusters, each in a network namespace of its own, joined by a bridge and then by a router.

mod namespace;

use crate::harness::Harness;
use crate::support::caller::Caller;
use crate::support::service::COUNTERS;
use crate::support::traffic::{fresh_port, Pair};
use crate::support::{contains_in_order, ensure_eq, eventually, output_of};
use anyhow::{ensure, Context, Result};
use ferro_cluster::Kernel;
use namespace::Namespace;
use std::process::Command;
use std::thread;

type Case = fn(&Caller) -> Result<()>;

const SIZE: u64 = 300_000;

/// Display filters that must each find a packet in the first cluster's capture.
const FILTERS: [&str; 6] = [
    "eth.src == 02:fe:22:00:0a:01 && ip.src == 198.51.100.11 && infiniband.bth.opcode == 6",
    "ip.src == 198.51.100.21 && infiniband.cm.req.serviceid.dport",
    "ip.src == 10.0.1.2 && ip.ttl == 9 && infiniband.bth",
    "ip.src == 10.0.2.2 && ip.ttl == 8 && infiniband.bth",
    "ipv6.tclass == 106 && ipv6.flow == 0x12345 && infiniband.reth.dmalen == 5000",
    "ip.dsfield.dscp == 48 && infiniband.bth.opcode == 0x81",
];

/// Prints how many ICRCs Scapy has computed, and how many differ.
const CHECK_ICRCS: &str = "
import sys
from scapy.contrib.roce import BTH
from scapy.utils import rdpcap
packets = [packet for packet in rdpcap(sys.argv[1]) if BTH in packet]
print(len(packets), sum(p[BTH].compute_icrc(b'') != p.original[-4:] for p in packets))
";

/// A machine with a tap device, bridged to its cable, and a cluster of one node.
struct Machine<'a> {
    caller: &'a Caller,
    namespace: Namespace,
    name: String,
}

impl<'a> Machine<'a> {
    /// `cable` is the name of the cable's other end, in `network`.
    fn new(caller: &'a Caller, network: &Namespace, cable: &str) -> Result<Self> {
        let namespace = Namespace::new()?;
        namespace.shell(&format!(
            "ip link add br0 up type bridge; ip tuntap add tap0 mode tap; ip link set tap0 master br0 up
             ip link add cable master br0 up type veth peer name {cable} netns {}",
            network.pid
        ))?;
        network.shell(&format!("ip link set {cable} master br0 up"))?;
        let unique = std::fs::read_to_string("/proc/sys/kernel/random/uuid")?;
        let name = format!("{cable}-{}", &unique[..8]);
        Ok(Self {
            caller,
            namespace,
            name,
        })
    }

    fn ferro(&self, subcommand: &str, arguments: &[&str]) -> Result<String> {
        let arguments = [&["--name", &self.name], arguments].concat();
        let finished = self
            .caller
            .ferro_under(&self.namespace.enter(), subcommand, &arguments)?;
        Ok(finished.with_status(0)?.stdout())
    }

    fn up(&self, options: &str) -> Result<String> {
        let options = format!("--no-build --link roce --uplink tap0 {options}");
        self.ferro("up", &Vec::from_iter(options.split(' ')))
    }

    fn shell(&self, script: &str) -> Result<String> {
        self.ferro("exec", &["--timeout", "300", "--", "sh", "-ec", script])
    }

    fn counter(&self, name: &str) -> Result<u64> {
        let text = self.shell(&format!("cat {COUNTERS}/{name}"))?;
        Ok(text.trim().parse()?)
    }
}

impl Drop for Machine<'_> {
    fn drop(&mut self) {
        _ = self.ferro("down", &[]);
    }
}

fn at_once(
    first: impl FnOnce() -> Result<String> + Send,
    second: impl FnOnce() -> Result<String>,
) -> Result<()> {
    thread::scope(|scope| {
        let (first, second) = (scope.spawn(first), second());
        second
            .and(first.join().expect("it does not panic"))
            .map(drop)
    })
}

/// Runs a server and, once that listens in the way that `ferro-await` calls `kind`, its client.
fn serve(
    [server, client]: &[Machine<'_>; 2],
    kind: &str,
    lines: impl Fn(u16) -> [String; 2],
) -> Result<()> {
    let port = fresh_port();
    let [serving, connecting] = lines(port);
    at_once(
        || server.shell(&serving),
        || {
            server
                .shell(&format!("ferro-await {kind} {port}"))
                .and_then(|_| client.shell(&connecting))
        },
    )
}

fn checked_transfer(machines: &[Machine<'_>; 2], address: &str) -> Result<()> {
    let (pair, before) = (
        Pair::checked("rc", 1, &[SIZE]),
        machines[0].counter("rx_bytes")?,
    );
    serve(machines, "listener", |port| {
        ["", address].map(|server| format!("{} --port {port} {server}", pair.command))
    })?;
    let received = machines[0].counter("rx_bytes")? - before;
    ensure!(
        received >= pair.to_server.bytes,
        "the HCA received {received} bytes"
    );
    Ok(())
}

fn bridged(machines: &[Machine<'_>; 2], network: &Namespace) -> Result<()> {
    let identity = machines[1].shell("hostname; echo $FERRO_NODE; cat /sys/class/net/eth1/mtu")?;
    ensure_eq(&*identity, "node20\n20\n1500\n")?;
    machines[0].ferro("fault", &["ecn node=10 opcode=write every=100"])?;
    checked_transfer(machines, "node10-rdma")?;
    ensure!(machines[0].counter("rx_cnps")? > 0, "no CNP came back");
    serve(machines, "cm-listener", |port| {
        ["-s", "-c"].map(|role| format!("rping {role} -a node10-rdma -p {port} -C 3 -V"))
    })?;
    serve(machines, "listener", |port| {
        let options = format!("-F -x 2 --tclass 106 --flow_label 74565 -s 5000 -n 5 -p {port}");
        ["", "node10-rdma"].map(|server| format!("ib_write_bw {options} {server}"))
    })?;

    // The guests' own ssh works, and nothing outside gets to it by any address.
    machines[0].shell("ssh node10-rdma true")?;
    let probes = network.shell(
        "ip address add 198.51.100.254/24 dev br0; ip route add 192.0.2.0/24 via 198.51.100.11
         ping -c 1 -w 60 198.51.100.11; ! ping -c 1 -w 1 192.0.2.11 || exit 1
         ! (: </dev/tcp/198.51.100.11/22) 2>&1",
    )?;
    contains_in_order(&probes, &["1 received", "0 received", "Connection refused"])
}

fn routed(machines: &[Machine<'_>; 2], network: &Namespace) -> Result<()> {
    network.shell(
        "ip link delete br0; echo 1 >/proc/sys/net/ipv4/ip_forward
         ip address add 10.0.1.1/24 dev first; ip address add 10.0.2.1/24 dev second",
    )?;
    for (machine, subnet) in machines.iter().zip(1..) {
        machine.shell(&format!(
            "ip address add 10.0.{subnet}.2/24 dev eth1; ip route add 10.0.0.0/16 via 10.0.{subnet}.1 hoplimit 9"
        ))?;
        eventually(|| machine.shell(&format!("ibv_devinfo -v | grep -F ::ffff:10.0.{subnet}.2")))?;
    }
    checked_transfer(machines, "10.0.1.2")
}

fn check_capture(caller: &Caller) -> Result<()> {
    let file = caller.file("first.pcap");
    let matching = |filter: &str| {
        let mut tshark = Command::new("tshark");
        // It would try an empty send as RPC over RDMA, and find that malformed.
        tshark.args(["--disable-protocol", "rpcordma"]);
        tshark.args(["-o", "ip.check_checksum:TRUE", "-Y", filter, "-r"]);
        output_of(tshark.arg(&file))
    };
    let bad = matching(
        "_ws.malformed || ip.checksum.status == 0 || (udp.dstport == 4791 && !infiniband.bth)",
    )?;
    ensure!(bad.is_empty(), "tshark finds these malformed:\n{bad}");
    for filter in FILTERS {
        ensure!(!matching(filter)?.is_empty(), "no packet has {filter}");
    }
    let report = output_of(Command::new("python3").args(["-c", CHECK_ICRCS]).arg(&file))?;
    let (checked, wrong) = report
        .trim()
        .split_once(' ')
        .context("Scapy gave no counts")?;
    ensure!(
        checked.parse::<u64>()? > 4 * SIZE / 1024 && wrong == "0",
        "of {checked} ICRCs, {wrong} differ"
    );
    Ok(())
}

fn two_clusters(caller: &Caller) -> Result<()> {
    let network = Namespace::new()?;
    network.shell("ip link add br0 up type bridge")?;
    let machines = [
        Machine::new(caller, &network, "first")?,
        Machine::new(caller, &network, "second")?,
    ];
    at_once(
        || machines[0].up("--first-node 10 --capture first.pcap"),
        || machines[1].up("--first-node 20"),
    )?;
    bridged(&machines, &network).context("over the bridge")?;
    routed(&machines, &network).context("over the router")?;
    machines[0].ferro("down", &[])?;
    check_capture(caller)
}

fn refusals(caller: &Caller) -> Result<()> {
    let namespace = Namespace::new()?;
    namespace.shell("ip tuntap add tap0 mode tap")?;
    for (options, cause) in [
        (
            "--uplink tap0",
            "--uplink and --first-node need --link roce",
        ),
        (
            "--link roce --nodes 2 --first-node 249",
            "their numbers end at 249",
        ),
        ("--fault ecn", "ecn needs --link roce"),
        ("--link roce --uplink tap1", "there is no such interface"),
        ("--link roce --uplink lo", "it is not a tap device"),
        ("--link roce --uplink tap0", "it is down"),
    ] {
        let words = Vec::from_iter(options.split(' ').chain(["--", "true"]));
        caller
            .ferro_under(&namespace.enter(), "run", &words)?
            .with_status(125)?
            .stderr_contains(cause)?;
    }
    Ok(())
}

pub fn cases(harness: &mut Harness) -> Result<()> {
    let cases: [(_, Case); 2] = [("refusals", refusals), ("two-clusters", two_clusters)];
    for (name, case) in cases {
        harness.case(name, |harness| {
            harness.shut_down();
            harness.build(&Kernel::Stock)?;
            case(&Caller::new()?)
        });
    }
    Ok(())
}
