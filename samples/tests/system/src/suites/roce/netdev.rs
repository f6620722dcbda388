// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The GID table, the MTU and the port's state follow the network interface.

use crate::suites::cm::Case;
use crate::support::service::Service;
use crate::support::traffic::{fresh_port, Flow, Pair};
use crate::support::{contains_in_order, ensure_eq, eventually};
use anyhow::{ensure, Result};
use ferro_cluster::{Cluster, Node};

pub const CASES: [(&str, Case); 5] = [
    ("addresses-mtu-and-state", addresses_mtu_and_state),
    ("pulled-cable", pulled_cable),
    ("vlan", vlan),
    ("macvlan-in-a-namespace", macvlan),
    ("bridge", bridge),
];

pub const PORT: &str = "/sys/class/infiniband/ferro0/ports/1";

/// Waits until port 1 has a GID that ends in these hexadecimal groups, or has none.
pub fn await_gid(node: &Node, ending: &str, is_wanted: bool) -> Result<()> {
    eventually(|| {
        let gids = node.shell(&format!("cat {PORT}/gids/?"))?;
        ensure!(
            gids.contains(&format!("{ending}\n")) == is_wanted,
            "the GIDs are\n{gids}"
        );
        Ok(())
    })
}

/// `rping` goes through rdma_cm, and `checked_transfer` names a GID. `prefix` is for the client.
fn exchange(cluster: &Cluster, address: &str, prefix: &str) -> Result<()> {
    let (port, checked) = (fresh_port(), Pair::checked("rc", 1, &[65_537]));
    let command = format!("{} --port {port}", checked.command);
    let rping = format!("rping -a {address} -p {port} -C 5 -S 1000 -V");
    let services = [
        Service {
            client: format!("{prefix} {command} {address}"),
            server: command,
            ready: format!("ferro-await listener {port}"),
            flows: [checked.to_server, checked.to_client],
        },
        Service {
            server: format!("{rping} -s"),
            ready: format!("ferro-await cm-listener {port}"),
            client: format!("{prefix} {rping} -c"),
            flows: [Flow::new(5, 1000); 2],
        },
    ];
    services
        .iter()
        .try_for_each(|service| service.run(cluster).map(drop))
}

fn addresses_mtu_and_state(cluster: &Cluster) -> Result<()> {
    let node = &cluster.nodes[0];
    for (verb, is_wanted) in [("add", true), ("delete", false)] {
        node.shell(&format!(
            "for a in 10.1.2.3/24 fd00::5/64; do ip address {verb} $a dev eth1; done"
        ))?;
        await_gid(node, "ffff:0a01:0203", is_wanted)?;
        await_gid(node, "0000:0005", is_wanted)?;
    }
    let shown = node.shell(
        "echo 1 >/proc/sys/net/ipv6/conf/eth1/keep_addr_on_down
         for change in 'mtu 1500' down 'mtu 9000 up'; do ip link set eth1 $change; ibv_devinfo; done",
    )?;
    contains_in_order(
        &shown,
        &[
            "PORT_ACTIVE",
            "active_mtu:\t\t1024",
            "PORT_DOWN",
            "PORT_ACTIVE",
            "active_mtu:\t\t4096",
        ],
    )?;
    await_gid(node, "ffff:c633:6401", true)
}

fn pulled_cable(cluster: &Cluster) -> Result<()> {
    let node = &cluster.nodes[1];
    for (fault, expected) in [("link-down", "0\n1: DOWN\n"), ("link-up", "1\n4: ACTIVE\n")] {
        cluster.inject(&format!("{fault} node=1"))?;
        eventually(|| {
            ensure_eq(
                &*node.shell(&format!("cat /sys/class/net/eth1/carrier {PORT}/state"))?,
                expected,
            )
        })?;
    }
    Pair::checked("rc", 1, &[4097]).run(cluster).map(drop)
}

fn vlan(cluster: &Cluster) -> Result<()> {
    cluster.on_each(|node| {
        let host = node.index + 1;
        node.shell(&format!(
            "ip link add link eth1 name tagged up type vlan id 100; ip address add 10.100.0.{host}/24 dev tagged"
        ))?;
        await_gid(node, &format!("0a64:000{host}"), true)
    })?;
    exchange(cluster, "10.100.0.1", "")?;
    cluster.on_each(|node| node.shell("ip link delete tagged"))?;
    await_gid(&cluster.nodes[0], "0a64:0001", false)
}

fn macvlan(cluster: &Cluster) -> Result<()> {
    let node = &cluster.nodes[1];
    node.shell(
        "ip netns add box; ip link add link eth1 name inner netns box type macvlan mode bridge
         ip -n box link set inner up; ip -n box address add 198.51.100.200/24 dev inner",
    )?;
    await_gid(node, "c633:64c8", true)?;
    exchange(cluster, "198.51.100.1", "ip netns exec box")?;
    node.shell("ip netns delete box")?;
    await_gid(node, "c633:64c8", false)
}

/// A bridge's GIDs must go when the port's interface does, although the bridge stays.
fn bridge(cluster: &Cluster) -> Result<()> {
    let node = &cluster.nodes[0];
    node.shell("ip link add br0 up type bridge; ip link set eth1 master br0; ip address add 10.9.0.1/24 dev br0")?;
    await_gid(node, "0a09:0001", true)?;
    node.shell("echo 0000:01:00.1 >/sys/bus/pci/drivers/virtio-pci/unbind")?;
    await_gid(node, "0a09:0001", false)?;
    node.shell("ip link delete br0; echo 0000:01:00.1 >/sys/bus/pci/drivers/virtio-pci/bind; ip link set eth1 mtu 9000")?;
    node.shell("echo 0 >/proc/sys/net/ipv6/conf/eth1/accept_dad; ip link set eth1 up; ip address add 198.51.100.1/24 dev eth1")?;
    // The order decides the indices, on which later cases rely.
    await_gid(node, "c633:6401", true)?;
    node.shell("ip address add 2001:db8:1::1/64 dev eth1; ferro-await port")?;
    await_gid(node, "0000:0000:0001", true)
}
