// SPDX-License-Identifier: GPL-2.0 OR MIT

//! IPoIB, and the stock programs that connect through rdma_cm.

mod echo;
mod ipoib;

use crate::harness::Harness;
use crate::support::managed;
use crate::support::service::{numbers, Service, SERVER};
use crate::support::traffic::{Flow, Pair};
use anyhow::{ensure, Result};
use ferro_cluster::Cluster;

const MESSAGES: u64 = 50;

pub type Case = fn(&Cluster) -> Result<()>;

/// Between them these reach every part of the kernel that IPoIB and rdma_cm use, so the `storage`
/// suite repeats them on the debug kernel.
pub const CORE: [(&str, Case); 5] = [
    ("ipoib/datagram", ipoib::datagram),
    ("ipoib/connected", ipoib::connected),
    ("rping", |cluster| rping(cluster, 7101, "")),
    ("cm_echo/data-before-ready", echo::data_before_ready),
    ("cm_echo/killed-client", echo::killed_client),
];

pub const MORE: [(&str, Case); 10] = [
    ("udaddy", udaddy),
    ("mckey", mckey),
    ("rdma_xserver/xrc", |cluster| xserver(cluster, 7105, 'x')),
    ("cm_echo/in-order", echo::in_order),
    ("cm_echo/rejections", echo::rejections),
    ("cm_echo/many-clients", echo::many_clients),
    ("rping/own-qp", |cluster| rping(cluster, 7102, "-q")),
    ("ucmatose", ucmatose),
    ("rstream", rstream),
    ("rdma_xserver/rc", |cluster| xserver(cluster, 7106, 'r')),
];

const PERFTESTS: [(&str, u64); 6] = [
    ("ib_send_bw", 65_537),
    ("ib_write_bw", 65_537),
    ("ib_read_bw", 65_537),
    ("ib_send_lat", 4097),
    ("ib_write_lat", 4097),
    ("ib_read_lat", 4097),
];

/// A service whose server listens on that port of rdma_cm.
fn listening(port: u16, [server, client]: [String; 2], flows: [Flow; 2]) -> Service {
    Service {
        server,
        ready: format!("ferro-await cm-listener {port}"),
        client,
        flows,
    }
}

/// Runs `work`, during which node0's connection manager must count at least these messages.
fn with_messages<T, const N: usize>(
    cluster: &Cluster,
    expected: [(&str, u64); N],
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let port = "/sys/class/infiniband/ferro0/ports/1";
    let read = || numbers(&cluster.nodes[0], port, expected.map(|(file, _)| file));
    let before = read()?;
    let value = work()?;
    for ((after, before), (file, least)) in read()?.into_iter().zip(before).zip(expected) {
        let counted = after - before;
        ensure!(counted >= least, "{file} rose by {counted}, not {least}");
    }
    Ok(value)
}

/// The server reads each message and writes it back, and `-V` compares the two.
fn rping(cluster: &Cluster, port: u16, options: &str) -> Result<()> {
    let command = format!("rping -a {SERVER} -p {port} -C {MESSAGES} -S 8193 -V {options}");
    let lines = ["-s", "-c"].map(|role| format!("{command} {role}"));
    let flow = Flow::new(MESSAGES, 8193);
    listening(port, lines, [flow; 2]).run(cluster).map(drop)
}

/// `ucmatose` and `udaddy` take the same options. `port` is the program's default.
fn four_connections(program: &str, port: u16) -> Service {
    let command = format!("{program} -c 4 -C {MESSAGES} -S 1000");
    let lines = ["-b", "-s"].map(|role| format!("{command} {role} {SERVER}"));
    listening(port, lines, [Flow::new(4 * MESSAGES, 1000); 2])
}

fn ucmatose(cluster: &Cluster) -> Result<()> {
    let messages = ["cm_rx_msgs/req", "cm_tx_msgs/rep", "cm_rx_msgs/rtu"].map(|file| (file, 4));
    with_messages(cluster, messages, || {
        four_connections("ucmatose", 7471).run(cluster).map(drop)
    })
}

/// Datagram endpoints find each other by service id resolution.
fn udaddy(cluster: &Cluster) -> Result<()> {
    let messages = [("cm_rx_msgs/sidr_req", 4), ("cm_tx_msgs/sidr_rep", 4)];
    with_messages(cluster, messages, || {
        four_connections("udaddy", 7174).run(cluster).map(drop)
    })
}

fn mckey(cluster: &Cluster) -> Result<()> {
    let command = format!("mckey -m 239.1.1.1 -C {MESSAGES} -S 1000");
    let service = Service {
        server: format!("{command} -b node0-ib"),
        // The group's GID ends with the low 28 bits of its address.
        ready: match cluster.config().is_roce() {
            true => "until grep -q 010101EF /proc/net/igmp && ferro-fault --objects | grep -q '^node0.*attachments=1'; do sleep 0.1; done",
            false => "until saquery -g | grep -q ':f01:101$'; do sleep 0.1; done",
        }.into(),
        client: format!("{command} -b node1-ib -s"),
        flows: [Flow::new(MESSAGES, 1000), Flow::default()],
    };
    service.run(cluster).map(drop)
}

/// `-T v` checks the data.
fn rstream(cluster: &Cluster) -> Result<()> {
    let command = "rstream -p 7107 -S 65536 -C 8 -I 2 -T v";
    let lines = ["-b", "-s"].map(|role| format!("{command} {role} {SERVER}"));
    let flow = Flow::new(16, 65536);
    listening(7107, lines, [flow; 2]).run(cluster).map(drop)
}

/// The server waits for the client's one message.
fn xserver(cluster: &Cluster, port: u16, transport: char) -> Result<()> {
    let lines = [
        format!("rdma_xserver -p {port} -c {transport}"),
        format!("rdma_xclient -p {port} -c {transport} -s {SERVER}"),
    ];
    let service = listening(port, lines, [Flow::new(1, 16), Flow::default()]);
    let messages = [("cm_rx_msgs/req", 1), ("cm_tx_msgs/rep", 1)];
    with_messages(cluster, messages, || service.run(cluster).map(drop))
}

fn perftest(cluster: &Cluster, port: u16, program: &str, size: u64) -> Result<()> {
    let pair = Pair::perftest(program, "RC", MESSAGES, size);
    let server = format!("{} -R -p {port}", pair.command);
    let client = format!("{server} {SERVER}");
    let service = listening(port, [server, client], [pair.to_server, pair.to_client]);
    with_messages(cluster, [("cm_rx_msgs/req", 2)], || {
        service.run(cluster).map(drop)
    })
}

pub fn cases(harness: &mut Harness) -> Result<()> {
    let config = managed(2);
    for (name, case) in CORE.into_iter().chain(MORE) {
        harness.guest_case(name, &config, case);
    }
    for (port, (program, size)) in (7110..).zip(PERFTESTS) {
        harness.guest_case(program, &config, |cluster| {
            perftest(cluster, port, program, size)
        });
    }
    Ok(())
}
