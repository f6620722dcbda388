// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A port's network interface is renamed, moved and deleted under traffic.

use super::netdev::{await_gid, PORT};
use crate::support::traffic::{fresh_port, Pair};
use crate::support::{checked, ensure_eq, service::SERVER};
use anyhow::Result;
use ferro_cluster::{Cluster, Config, LinkArgs, Node};

/// Scripts that take the interface away, and that bring it back as `eth1`.
const REMOVALS: [(&str, &str); 2] = [
    (
        "ip netns add box; ip link set renamed netns box",
        "ip -n box link set renamed netns 1 name eth1; ip netns delete box",
    ),
    (
        "ip link add link renamed name tagged up type vlan id 7; ip address add 10.7.0.2/24 dev tagged
         echo 0000:01:00.1 >/sys/bus/pci/drivers/virtio-pci/unbind",
        "echo 0000:01:00.1 >/sys/bus/pci/drivers/virtio-pci/bind",
    ),
];

pub fn debug_config() -> Config {
    Config {
        link: LinkArgs::ROCE,
        ..checked::static_pair()
    }
}

fn await_traffic(node: &Node) -> Result<()> {
    node.shell(&format!(
        "cd {PORT}/hw_counters; read start <rx_bytes
         until read now <rx_bytes; [ $((now - start)) -gt 20000 ]; do sleep 0.05; done"
    ))
    .map(drop)
}

pub fn case(cluster: &Cluster) -> Result<()> {
    let [server, node] = [&cluster.nodes[0], &cluster.nodes[1]];
    for (remove, restore) in REMOVALS {
        let port = fresh_port().to_string();
        let rping = |role| ["rping", role, "-a", SERVER, "-p", &port, "-S", "4000", "-V"];
        let mut serving = server.start(rping("-s"))?;
        server.run(["ferro-await", "cm-listener", &port])?;
        let mut pinging = node.start(rping("-c"))?;
        await_traffic(node)?;
        node.shell("ip link set eth1 name renamed; rdma link | grep 'netdev renamed'")?;
        await_traffic(node)?;

        node.shell(remove)?;
        ensure_eq(&*node.shell(&format!("cat {PORT}/state"))?, "1: DOWN\n")?;
        await_gid(node, "c633:6402", false)?;
        pinging.kill()?;
        serving.kill()?;

        node.shell(&format!(
            "{restore}; ip link set eth1 mtu 9000 up; ip address add 198.51.100.2/24 dev eth1
             ip address replace 2001:db8:1::2/64 dev eth1 nodad; ferro-await port"
        ))?;
        await_gid(node, "c633:6402", true)?;
    }
    Pair::checked("rc", 1, &[4097]).run(cluster).map(drop)
}
