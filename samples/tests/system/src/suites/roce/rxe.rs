// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Ferro on node0 against stock Soft-RoCE on node1, each as the server and as the client.

use crate::harness::Harness;
use crate::suites::storage;
use crate::support::ensure_eq;
use crate::support::service::{numbers, with_faults, COUNTERS};
use crate::support::traffic::{fresh_port, Flow, Pair};
use anyhow::{ensure, Context, Result};
use ferro_cluster::{Cluster, Config, Counters, Node};

const RXE_COUNTERS: &str = "/sys/class/infiniband/rxe0/ports/1/hw_counters";
const RXE_ERRORS: [&str; 9] = [
    "duplicate_request",
    "out_of_seq_request",
    "rcvd_rnr_err",
    "send_rnr_err",
    "rcvd_seq_err",
    "retry_exceeded_err",
    "retry_rnr_exceeded_err",
    "completer_retry_err",
    "send_err",
];
const FERRO_ERRORS: [&str; 4] = [
    "dropped_bad_crc",
    "dropped_malformed",
    "out_of_sequence",
    "retransmissions",
];
const LARGEST: u64 = 8 << 20;

/// What `test` runs. It leaves out `ibv_rc_pingpong`, whose timeout of 67 ms a busy host exceeds.
const QUICK: [&str; 8] = [
    "ferro-serves/ipv4/checked_transfer",
    "ferro-serves/ipv6/ibv_ud_pingpong",
    "ferro-serves/ipv6/rping",
    "ferro-serves/ipv6/ib_atomic_bw-8",
    "rxe-serves/ipv4/ibv_uc_pingpong",
    "rxe-serves/ipv4/nvme",
    "rxe-serves/ipv6/ib_read_bw-65537",
    "rxe-serves/ipv6/lossy",
];

/// Who serves, and over which family.
#[derive(Clone, Copy)]
struct Setting {
    server: usize,
    is_ipv6: bool,
}

type Client = Box<dyn Fn(&Cluster, Setting) -> Result<()>>;

impl Setting {
    fn name(self) -> String {
        let server = ["ferro", "rxe"][self.server];
        format!("{server}-serves/ipv{}", if self.is_ipv6 { 6 } else { 4 })
    }

    fn gid_index(self) -> u8 {
        1 + u8::from(self.is_ipv6)
    }

    fn address(self) -> String {
        let network = if self.is_ipv6 {
            "2001:db8:1::"
        } else {
            "198.51.100."
        };
        format!("{network}{}", self.server + 1)
    }

    /// The server's node and the client's.
    fn nodes(self, cluster: &Cluster) -> [&Node; 2] {
        [self.server, 1 - self.server].map(|index| &cluster.nodes[index])
    }

    /// Calls `work`, during which Ferro must count these flows, to the server and to the client.
    fn carrying(
        self,
        cluster: &Cluster,
        flows: [Flow; 2],
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let before = Counters::read(&cluster.nodes[0])?;
        work()?;
        let moved = Counters::read(&cluster.nodes[0])?.since(before);
        let (received, sent) = (flows[self.server], flows[1 - self.server]);
        ensure!(
            moved.rx_bytes >= received.bytes
                && moved.rx_packets >= received.messages
                && moved.tx_bytes >= sent.bytes
                && moved.tx_packets >= sent.messages,
            "Ferro counted too little: {moved:?}"
        );
        Ok(())
    }

    /// `peer` is the name by which the client's TCP connection finds the server.
    fn run_pair(self, cluster: &Cluster, pair: &Pair, options: &str, peer: &str) -> Result<()> {
        let (port, [server, client]) = (fresh_port().to_string(), self.nodes(cluster));
        let command = pair.command.replace(" -d ferro0", "");
        let argv = || {
            command
                .split(' ')
                .chain(options.split_whitespace())
                .chain(["--port", &port])
        };
        let ready = ["ferro-await", "listener", &port];
        self.carrying(cluster, [pair.to_server, pair.to_client], || {
            server
                .serve(argv(), ready, client, argv().chain([peer]))
                .map(drop)
        })
    }
}

fn use_rxe(node: &Node) -> Result<()> {
    node.shell(&format!(
        "[ ! -e /sys/module/ferro ] || {{
             rmmod ferro; modprobe rdma_rxe; rdma link add rxe0 type rxe netdev eth1
             echo 0 >{RXE_COUNTERS}/lifespan
         }}"
    ))
    .map(drop)
}

/// Calls `work`, during which neither device may count an error.
fn without_errors(cluster: &Cluster, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let errors = || -> Result<_> {
        let of_rxe = numbers(&cluster.nodes[1], RXE_COUNTERS, RXE_ERRORS)?;
        Ok((of_rxe, numbers(&cluster.nodes[0], COUNTERS, FERRO_ERRORS)?))
    };
    let before = errors()?;
    work()?;
    ensure_eq(errors()?, before).with_context(|| format!("of {RXE_ERRORS:?} and {FERRO_ERRORS:?}"))
}

fn rping(cluster: &Cluster, setting: Setting) -> Result<()> {
    let (port, [server, client]) = (fresh_port().to_string(), setting.nodes(cluster));
    let command = format!("rping -a {} -p {port} -C 10 -S 8193 -V", setting.address());
    let argv = |role| command.split(' ').chain([role]);
    setting.carrying(cluster, [Flow::new(10, 8193); 2], || {
        let ready = ["ferro-await", "cm-listener", &port];
        server
            .serve(argv("-s"), ready, client, argv("-c"))
            .map(drop)
    })
}

fn nvme(cluster: &Cluster, setting: Setting) -> Result<()> {
    let [target, host] = setting.nodes(cluster);
    storage::export_disk(target, &setting.address())?;
    storage::connect_to(host, &setting.address(), "")?;
    setting.carrying(cluster, storage::disk_flows(), || {
        storage::verify_disk(target, host)
    })?;
    storage::disconnect(host)
}

fn checked(cluster: &Cluster, setting: Setting, sizes: &[u64]) -> Result<()> {
    setting.run_pair(
        cluster,
        &Pair::checked("rc", 1, sizes),
        "",
        &setting.address(),
    )
}

fn lossy(cluster: &Cluster, setting: Setting, largest: u64) -> Result<()> {
    let inject = "ferro-fault --seed 1 'drop probability=5% node=0'; ferro-fault 'drop probability=5% node=1'";
    let transfer = || checked(cluster, setting, &[largest]);
    let ((), report) = with_faults(&cluster.nodes[0], inject, transfer)?;
    let latest = Vec::from_iter(report.lines().rev().take(2));
    ensure!(
        latest.iter().all(|line| !line.contains("never")),
        "{report}"
    );
    Ok(())
}

/// The clients during which no error may be counted.
fn clients(largest: u64) -> Vec<(String, Client)> {
    let mut clients: Vec<(String, Client)> = vec![
        ("rping".into(), Box::new(rping)),
        ("nvme".into(), Box::new(nvme)),
        (
            "checked_transfer".into(),
            Box::new(move |cluster, setting| checked(cluster, setting, &[2, 4097, largest])),
        ),
    ];
    let mut add = |name: String, pair: Pair, gid_option: &'static str| {
        let run = move |cluster: &Cluster, setting: Setting| {
            let options = format!("{gid_option} {}", setting.gid_index());
            setting.run_pair(cluster, &pair, &options, &setting.nodes(cluster)[0].name)
        };
        clients.push((name, Box::new(run)));
    };
    for (program, size) in [
        ("ibv_rc_pingpong", 8193),
        ("ibv_uc_pingpong", 8193),
        ("ibv_ud_pingpong", 4096),
    ] {
        add(program.into(), Pair::pingpong(program, 20, size), "-g");
    }
    for kind in ["send", "write", "read", "atomic"] {
        let (sizes, options): (&[u64], _) = match kind {
            // The client asks for the server's depth, and rxe's is above Ferro's.
            "atomic" => (&[8], "-u 20 -o 16 -x"),
            "read" => (&[2, 65_537, LARGEST], "-u 20 -o 16 -x"),
            _ => (&[2, 65_537, LARGEST], "-u 20 -x"),
        };
        for program in ["bw", "lat"].map(|metric| format!("ib_{kind}_{metric}")) {
            for &size in sizes {
                let mut pair = Pair::perftest(&program, "RC", 5, size);
                if kind == "atomic" {
                    pair.command = format!("{program} -F -n 5");
                    (pair.to_server, pair.to_client) = (Flow::new(5, 0), Flow::new(5, 0));
                }
                add(format!("{program}-{size}"), pair, options);
            }
        }
    }
    clients
}

/// These leave node1 with rxe in place of Ferro's driver.
pub fn declare(harness: &mut Harness, config: &Config, is_soak: bool) {
    let (largest, largest_lossy) = if is_soak {
        (LARGEST, 1 << 20)
    } else {
        (1 << 20, 40_000)
    };
    for (server, is_ipv6) in [(0, false), (0, true), (1, false), (1, true)] {
        let setting = Setting { server, is_ipv6 };
        let mut declare = |name: &str, test: &dyn Fn(&Cluster) -> Result<()>| {
            let name = format!("{}/{name}", setting.name());
            if is_soak || QUICK.contains(&&*name) {
                harness.guest_case(&format!("rxe/{name}"), config, |cluster| {
                    use_rxe(&cluster.nodes[1]).and_then(|()| test(cluster))
                });
            }
        };
        for (name, client) in clients(largest) {
            declare(&name, &|cluster| {
                without_errors(cluster, || client(cluster, setting))
            });
        }
        declare("lossy", &|cluster| lossy(cluster, setting, largest_lossy));
    }
}
