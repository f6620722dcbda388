// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The part `uplink`: two emulators whose tap devices are on one bridge.
//!
//! The benchmark starts itself again in a network namespace of its own to take the samples.

use crate::args::Part;
use crate::device::Device;
use crate::each_round;
use crate::perftest::Metric::{Bandwidth, Latency};
use crate::perftest::Perftest;
use crate::results::{Section, Target::AtLeast, FERRO};
use crate::testbed::Testbed;
use anyhow::{ensure, Context, Result};
use ferro_cluster::{runtime, Config, LinkArgs};
use std::io::Write;
use std::net::UdpSocket;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

const CASES: [Perftest; 4] = [
    Perftest::new("ib_send_lat", 64, Latency),
    Perftest::new("ib_write_bw", 64 << 10, Bandwidth),
    Perftest::new("ib_read_bw", 64 << 10, Bandwidth),
    Perftest::new("ib_write_bw", 1 << 20, Bandwidth),
];
const UDP: &str = "udp";
const UDP_TIME: Duration = Duration::from_millis(300);
const NETWORK: &str = "link set lo up
    link add br0 up type bridge
    tuntap add tap0 mode tap
    tuntap add tap1 mode tap
    link set tap0 master br0 mtu 9000 up
    link set tap1 master br0 mtu 9000 up
";

pub fn measure(rounds: usize) -> Result<Section> {
    let bench = runtime::program("ferro-bench")?;
    let mut unshare = Command::new("unshare");
    unshare.args(["--map-current-user", "--keep-caps", "--net"]);
    unshare.arg(bench.get_program()).args(bench.get_args());
    unshare.args(["--in-namespace", "--rounds", &rounds.to_string()]);
    let output = unshare
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run unshare")?;
    ensure!(output.status.success(), "it failed in its namespace");

    let mut section = Section::new(Part::Uplink);
    let text = String::from_utf8(output.stdout)?;
    for (line, test) in text.lines().zip(CASES.iter().cycle()) {
        for (subject, figure) in [FERRO, Device::Rxe.name(), UDP]
            .into_iter()
            .zip(line.split(' '))
        {
            section.record(&test.name(), test.metric.unit(), subject, figure.parse()?);
        }
    }
    for test in &CASES {
        let (name, rxe) = (test.name(), Device::Rxe.name());
        let is_bulk = test.metric == Bandwidth;
        section.compare(
            &name,
            Some((rxe, section.median(&name, rxe))),
            is_bulk.then_some(AtLeast(10.0)),
        );
        if is_bulk {
            section.compare(&name, Some((UDP, section.median(&name, UDP))), None);
        }
    }
    Ok(section)
}

/// Prints a line for each case of each round: the figures of Ferro, of rxe and, for bandwidth, of UDP.
pub fn print_samples(rounds: usize) -> Result<()> {
    let mut ip = runtime::program("debian/usr/bin/ip")?;
    let mut ip = ip.args(["-batch", "-"]).stdin(Stdio::piped()).spawn()?;
    (ip.stdin.take().expect("stdin is piped")).write_all(NETWORK.as_bytes())?;
    ensure!(ip.wait()?.success(), "cannot make the tap devices");

    let ferro = Testbed::start_all(&[0, 1].map(|first_node| Config {
        link: LinkArgs {
            uplink: Some(format!("tap{first_node}")),
            first_node,
            ..LinkArgs::ROCE
        },
        ..Testbed::roce(1)
    }))?;
    let rxe = Testbed::start_all(&[Config {
        no_driver: true,
        ..Testbed::roce(2)
    }])?;
    rxe.clusters[0]
        .on_each(|node| node.shell("modprobe rdma_rxe; rdma link add rxe0 type rxe netdev eth1"))?;
    for _ in each_round(Part::Uplink, rounds) {
        for test in &CASES {
            let mut figures = vec![
                test.run(&ferro, Device::Ferro)?,
                test.run(&rxe, Device::Rxe)?,
            ];
            figures.extend((test.metric == Bandwidth).then(udp_bandwidth).transpose()?);
            println!(
                "{}",
                Vec::from_iter(figures.iter().map(f64::to_string)).join(" ")
            );
        }
    }
    ferro.finish().and(rxe.finish())
}

/// The MiB/s that one thread receives over loopback, while another sends datagrams of 4 KiB.
fn udp_bandwidth() -> Result<f64> {
    let (receiver, sender) = (
        UdpSocket::bind("127.0.0.1:0")?,
        UdpSocket::bind("127.0.0.1:0")?,
    );
    sender.connect(receiver.local_addr()?)?;
    receiver.set_read_timeout(Some(UDP_TIME))?;
    let (started, mut buffer, mut bytes) = (Instant::now(), [0; 4096], 0);
    thread::scope(|scope| {
        scope.spawn(|| while started.elapsed() < UDP_TIME && sender.send(&[1; 4096]).is_ok() {});
        while let Ok(received) = receiver.recv(&mut buffer) {
            bytes += received;
        }
    });
    Ok(bytes as f64 / f64::from(1 << 20) / UDP_TIME.as_secs_f64())
}
