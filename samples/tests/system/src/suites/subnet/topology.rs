// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The diagnostics, run on the node without the manager, describe the subnet as it is.

use crate::support::eventually;
use crate::support::probe::{nodes, Printout};
use anyhow::Result;
use ferro_cluster::Cluster;

pub const SWITCH_GUID: u64 = 0x02fe_2200_0000_ff00;
/// The lowest LID that no HCA has.
pub const SWITCH_LID: u64 = 3;

/// A port of an adapter, and its place in the subnet as the manual gives it.
#[derive(Clone, Copy)]
pub struct Port {
    pub node: u64,
    pub number: u64,
}

pub const PORTS: [Port; 4] = [
    Port { node: 0, number: 1 },
    Port { node: 0, number: 2 },
    Port { node: 1, number: 1 },
    Port { node: 1, number: 2 },
];

impl Port {
    pub fn name(self) -> String {
        format!("node{} ferro0", self.node)
    }

    pub fn node_guid(self) -> u64 {
        0x02fe_2200_0000_0100 + (self.node << 8)
    }

    pub fn guid(self) -> u64 {
        self.node_guid() + self.number
    }

    pub fn gid(self) -> std::net::Ipv6Addr {
        ((0xfe80 << 112) | u128::from(self.guid())).into()
    }

    pub fn lid(self) -> u64 {
        (self.number - 1) * 256 + self.node + 1
    }

    pub fn switch_port(self) -> u64 {
        self.node * 2 + self.number
    }
}

fn query(cluster: &Cluster, script: &str) -> Result<Printout> {
    Printout::of(&cluster.nodes[1], script)
}

pub fn ibstat(cluster: &Cluster) -> Result<()> {
    for (node, ports) in cluster.nodes.iter().zip(PORTS.chunks(2)) {
        let expected = ports.iter().map(|port| {
            let (guid, lid) = (port.guid(), port.lid());
            format!("{guid:#018x} {lid} 1 Active LinkUp 40 InfiniBand")
        });
        let labels = [
            "Port GUID:",
            "Base lid:",
            "SM lid:",
            "State:",
            "Physical state:",
            "Rate:",
            "Link layer:",
        ];
        Printout::of(node, "ibstat")?
            .shows(&[&format!("Node GUID: {:#018x}", ports[0].node_guid())])?
            .shows(&["CA type: Ferro\n", "Hardware version: 1\n"])?
            .lists(&labels, &expected.collect::<Vec<_>>())?;
    }
    Ok(())
}

/// What collectors read from sysfs, netlink and PCI configuration space.
pub fn inventory(cluster: &Cluster) -> Result<()> {
    let script = "ibv_devinfo; rdma link; cd /sys/class/infiniband/ferro0/device
        grep -H . max_link_speed current_link_speed max_link_width power_state";
    query(cluster, script)?.shows(&[
        "board_id: FERRO_0000000001\n",
        "link ferro0/1 subnet_prefix fe80:0000:0000:0000 lid 2 ",
        "max_link_speed:8.0 GT/s PCIe\ncurrent_link_speed:8.0 GT/s PCIe\n",
        "max_link_width:16\npower_state:D0\n",
    ])?;
    Ok(())
}

pub fn renamed(cluster: &Cluster) -> Result<()> {
    let script = "rdma dev set ferro0 name ibp1s0; trap 'rdma dev set ibp1s0 name ferro0' EXIT
        ferro-await link; ferro-await port; ferro-up ipoib; ferro-await ipoib; ibv_devices";
    query(cluster, script)?.shows(&["ibp1s0"]).map(drop)
}

pub fn ibnetdiscover(cluster: &Cluster) -> Result<()> {
    let ends = |port: Port| {
        let (lid, number, guid, far) = (port.lid(), port.number, port.guid(), port.switch_port());
        let switch = format!("{SWITCH_LID} {far} {SWITCH_GUID:#018x}");
        (format!("{lid} {number} {guid:#018x}"), switch, port.name())
    };
    let from_adapters = PORTS.map(ends).map(|(adapter, switch, name)| {
        format!("{adapter} 4x QDR - SW {switch} ( '{name}' - 'Ferro switch' )")
    });
    let from_switch = PORTS.map(ends).map(|(adapter, switch, name)| {
        format!("{switch} 4x QDR - CA {adapter} ( 'Ferro switch' - '{name}' )")
    });
    query(cluster, "ibnetdiscover --ports")?
        .lists(&["CA"], &from_adapters)?
        .lists(&["SW"], &from_switch)?;
    Ok(())
}

pub fn iblinkinfo(cluster: &Cluster) -> Result<()> {
    let links = PORTS.map(|port| {
        let (far, lid, number, name) = (port.switch_port(), port.lid(), port.number, port.name());
        format!(r#"{far}[ ] ==( 4X 10.0 Gbps Active/ LinkUp)==> {lid} {number}[ ] "{name}" ( )"#)
    });
    query(cluster, "iblinkinfo --switches-only")?.lists(&[&SWITCH_LID.to_string()], &links)?;
    Ok(())
}

pub fn ibtracert(cluster: &Cluster) -> Result<()> {
    for (from, to) in [(PORTS[2], PORTS[0]), (PORTS[1], PORTS[3])] {
        let (guid, lid, name) = (to.guid(), to.lid(), to.name());
        let hops = format!(
            "[{}] -> switch port {{{SWITCH_GUID:#018x}}}[{}] lid {SWITCH_LID}-{SWITCH_LID} \"Ferro switch\"\n\
             [{}] -> ca port {{{guid:#018x}}}[{}] lid {lid}-{lid} \"{name}\"\nTo ca",
            from.number,
            from.switch_port(),
            to.switch_port(),
            to.number,
        );
        query(cluster, &format!("ibtracert {} {lid}", from.lid()))?.shows(&[&hops])?;
    }
    Ok(())
}

pub fn smpquery(cluster: &Cluster) -> Result<()> {
    for port in PORTS {
        let (lid, route) = (port.lid(), format!("0,1,{}", port.switch_port()));
        let script = format!(
            "smpquery nodeinfo {lid}; smpquery -D portinfo {route}; smpquery pkeys {lid} {}",
            port.number
        );
        query(cluster, &script)?.shows(&[
            "\n0: 0xffff 0x0000 ",
            "NodeType: Channel Adapter\nNumPorts: 2\n",
            &format!("PortGuid: {:#018x}\n", port.guid()),
            &format!("\nLid: {lid}\nSMLid: 1\n"),
            "LinkState: Active\n",
        ])?;
    }
    query(cluster, &format!("smpquery nodeinfo {SWITCH_LID}"))?
        .shows(&["NodeType: Switch\nNumPorts: 4\n"])?;
    let highest = PORTS[3].lid();
    query(cluster, &format!("smpquery switchinfo {SWITCH_LID}"))?
        .shows(&[&format!("LinearFdbTop: {highest}\n")])?;
    Ok(())
}

pub fn ibping(cluster: &Cluster) -> Result<()> {
    let [first, _] = nodes(cluster);
    let _server = first.start(["ibping", "--Server"])?;
    // The server does not say when it listens.
    eventually(|| query(cluster, "ibping -c 1 1")?.shows(&["Pong"]).map(drop))?;
    query(cluster, "ibping --flood -c 100 1")?
        .shows(&["--- node0.", "100 packets transmitted, 100 received"])?;
    Ok(())
}
