// SPDX-License-Identifier: GPL-2.0 OR MIT

//! UCX, libfabric and Open MPI. Options restrict them to RDMA, so that TCP cannot pass.

use super::memory::faulting;
use crate::harness::Harness;
use crate::support::service::{by_rdma, Service, SERVER};
use crate::support::traffic::Flow;
use crate::support::{contains_in_order, managed, TIMEOUT};
use anyhow::{ensure, Result};
use ferro_cluster::{Cluster, Config};

const MESSAGES: u64 = 50;

/// Transport, test and message size.
const UCX_TESTS: [(&str, &str, u64); 5] = [
    ("rc_verbs", "am_bw -D bcopy", 4096),
    ("rc_verbs", "put_bw -D zcopy", 65536),
    ("rc_verbs", "get -D zcopy", 65536),
    ("rc_verbs", "fadd", 8),
    ("ud_verbs", "am_lat -D bcopy", 2048),
];

/// Name, provider, kind of endpoint and message size. The last is large enough for rendezvous.
const FABRIC_TESTS: [(&str, &str, &str, u64); 3] = [
    ("verbs-msg", "verbs", "msg", 65536),
    ("verbs-dgram", "verbs", "dgram", 1024),
    ("rxm", "verbs;ofi_rxm", "rdm", 262_144),
];

const MPI_JOB: &str = include_str!("../../../../examples/mpi/checked.c");
/// The job's largest message.
const MPI_BYTES: u64 = 256 << 10;
/// Debian turns UCX off by default. `btl self` and `UCX_TLS` leave out TCP and shared memory.
const MPIRUN: &str = "mpirun --allow-run-as-root --mca pml ucx --mca osc ucx --mca btl self \
    -x UCX_TLS=rc_verbs,ud_verbs,self";
/// What UCX says at a fence on any adapter but mlx5, whose vendor interface it would need.
const NO_STRONG_FENCE: [&str; 2] = [
    "flush(remote) is not supported",
    "error during flush: Unsupported operation",
];

fn ucx(cluster: &Cluster, port: u16, (transport, test, size): (&str, &str, u64)) -> Result<()> {
    // Debian's build assumes that it is an MPI job unless its input is a terminal.
    let server = format!(
        "</dev/ptmx ucx_perftest -p {port} -d ferro0:1 -x {transport} -t {test} -s {size} \
         -n {MESSAGES} -w 1 -f"
    );
    let (flow, none) = (Flow::new(MESSAGES, size), Flow::default());
    let service = Service {
        ready: format!("ferro-await listener {port}"),
        client: format!("{server} node0"),
        server,
        flows: match test.split(' ').next() {
            Some("get") => [none, flow],
            Some("am_lat") => [flow, flow],
            // An atomic's operands travel in headers.
            Some("fadd") => [Flow::new(MESSAGES, 0); 2],
            _ => [flow, none],
        },
    };
    service.run(cluster).map(drop)
}

fn libfabric(
    cluster: &Cluster,
    port: u16,
    provider: &str,
    endpoint: &str,
    size: u64,
) -> Result<()> {
    let command = format!("fi_pingpong -c -p '{provider}' -e {endpoint} -S {size} -I 10");
    let service = Service {
        server: format!("{command} -B {port}"),
        ready: format!("ferro-await listener {port}"),
        client: format!("{command} -P {port} {SERVER}"),
        flows: [Flow::new(10, size); 2],
    };
    match endpoint {
        "rdm" => by_rdma(cluster, service.flows, || rxm(cluster, &service)),
        _ => service.run(cluster).map(drop),
    }
}

/// When its peer disconnects, rxm destroys the QP before it polls again, and then misses the
/// completions that went with it. An end may fail or hang only if the provider shows just that.
fn rxm(cluster: &Cluster, service: &Service) -> Result<()> {
    let start = |node: usize, line: &str| {
        let script = format!("FERRO_EXPLAIN=1 {line} 2>&1 && echo finished");
        cluster.nodes[node].start(["sh", "-c", &script])
    };
    let server = start(0, &service.server)?;
    cluster.nodes[0].shell(&service.ready)?;
    for mut end in [start(1, &service.client)?, server] {
        let outcomes = ["finished", "with successful completions unpolled"];
        if end.wait_for_output(&outcomes, TIMEOUT)? != 0 {
            println!(
                "libfabric destroyed a QP with completions unpolled, as clients.rst describes"
            );
        }
    }
    Ok(())
}

/// Runs the example job with a rank on each node.
fn mpi(cluster: &Cluster) -> Result<()> {
    let (first, ranks) = (&cluster.nodes[0], cluster.nodes.len() as u64);
    let names: Vec<_> = cluster.nodes.iter().map(|node| &*node.name).collect();
    let build = "printf %s \"$0\" | mpicc -Wall -Werror -o job -x c -
        for node; do ssh $node 'cat >/tmp/job; chmod +x /tmp/job' <job; done";
    first.run([&["sh", "-ec", build, MPI_JOB], &names[1..]].concat())?;

    // Every rank has a ping-pong, the all-reduce, a put and a get in each direction.
    let flow = Flow::new(4, MPI_BYTES);
    let line = format!("{MPIRUN} --host {} /tmp/job 2>&1", names.join(","));
    let output = by_rdma(cluster, [flow; 2], || first.shell(&line))?;
    let reports = ["ping-pong", "all-reduce", "one-sided"];
    let reports = reports.map(|what| format!("{what}: correct on {ranks} ranks"));
    contains_in_order(&output, &reports.each_ref().map(String::as_str))?;
    let mut warnings = output.lines().filter(|line| line.contains(" UCX  "));
    let harmless = warnings.all(|line| NO_STRONG_FENCE.iter().any(|end| line.ends_with(end)));
    ensure!(harmless, "UCX has warnings:\n{output}");
    Ok(())
}

pub fn cases(harness: &mut Harness) -> Result<()> {
    on_two_nodes(harness, &managed(2), |_| true);
    Ok(())
}

pub fn soak(harness: &mut Harness) -> Result<()> {
    harness.guest_case("mpi/four-nodes", &managed(4), mpi);
    Ok(())
}

/// Declares the cases whose names `is_chosen` accepts.
pub fn on_two_nodes(harness: &mut Harness, config: &Config, is_chosen: impl Fn(&str) -> bool) {
    let mut declare = |name: &str, test: &dyn Fn(&Cluster) -> Result<()>| {
        if is_chosen(name) {
            harness.guest_case(name, config, test);
        }
    };
    declare("mpi/two-nodes", &mpi);
    for (port, test) in (7200..).zip(UCX_TESTS) {
        let name = format!(
            "ucx/{}/{}",
            test.0,
            test.1.split(' ').next().unwrap_or_default()
        );
        declare(&name, &|cluster| ucx(cluster, port, test));
    }
    // A registration that does not block is how UCX asks for on-demand paging.
    declare("ucx/odp", &|cluster| {
        faulting(cluster, || {
            ucx(cluster, 7219, ("rc_verbs", "put_bw -D zcopy -B", 65536))
        })
    });
    for (port, (name, provider, endpoint, size)) in (7220..).zip(FABRIC_TESTS) {
        declare(&format!("libfabric/{name}"), &|cluster| {
            libfabric(cluster, port, provider, endpoint, size)
        });
    }
}
