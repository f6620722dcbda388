// SPDX-License-Identifier: GPL-2.0 OR MIT

//! RoCE nodes, their addresses, and the far ends of the Ethernet switch's ports.

use crate::pair::*;
use ferro_abi::port::NO_VLAN;
use ferro_control::{network::port_mac, Shape};
use ferro_emulator::fabric::{Addresses, Fabric, Timing, LENGTH_BYTES};
use ferro_ib::wire::Gid;
use std::net::{Ipv4Addr, Ipv6Addr};

/// Indices in each node's GID table.
pub const IPV4: u8 = 0;
pub const IPV6: u8 = 1;
pub const VLAN: u8 = 2;
pub const VLAN_ID: u16 = 100;

pub fn roce_fabric(first_node: usize) -> Fabric {
    timed_roce_fabric(first_node, Timing::default())
}

pub fn timed_roce_fabric(first_node: usize, timing: Timing) -> Fabric {
    let addresses = Addresses::Roce {
        first_node,
        mac: port_mac,
    };
    Fabric::of(Shape::roce(2, 1, first_node).topology, addresses, timing)
}

/// Two nodes, whose ports are up and have their GIDs.
pub fn boot_roce(first_node: usize) -> [Rc<Node>; 2] {
    let nodes = Subnet::boot_on(roce_fabric(first_node));
    nodes.iter().for_each(|node| node.configure_netdev());
    nodes
}

impl Node {
    pub fn mac(&self) -> [u8; 6] {
        port_mac(
            self.subnet.fabric.borrow().subnet.first_node + self.index,
            1,
        )
    }

    pub fn gid(&self, index: u8) -> Gid {
        let host = self.mac()[4] + 1;
        match index {
            IPV6 => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host.into()).octets(),
            _ => Ipv4Addr::new(10, 0, index, host).to_ipv6_mapped().octets(),
        }
    }

    pub fn configure_netdev(&self) {
        self.set_netdev(true, 9000);
        for index in [IPV4, IPV6, VLAN] {
            self.set_gid(index, self.gid(index));
        }
    }

    pub fn set_netdev(&self, up: bool, mtu: u32) {
        self.run(with!(SetNetdev {
            port: 1,
            up: up.into(),
            mtu
        }))
        .unwrap();
    }

    pub fn set_gid(&self, index: u8, gid: Gid) {
        let vlan = if index == VLAN { VLAN_ID } else { NO_VLAN };
        self.run(with!(SetGid {
            port: 1,
            index: index.into(),
            gid,
            mac: self.mac(),
            vlan
        }))
        .unwrap();
    }
}

impl End {
    /// The path to this end's GID with that index, from the same index.
    pub fn roce_path(&self, index: u8) -> Path {
        with!(Path {
            port: 1,
            global: 1,
            hop_limit: 64,
            source_gid_index: index,
            destination_gid: self.node.gid(index)
        })
    }

    pub fn roce_datagram(&self, index: u8) -> Datagram {
        with!(Datagram {
            path: self.roce_path(index),
            destination_mac: self.node.mac(),
            qpn: self.qpn,
            qkey: QKEY
        })
    }

    pub fn roce_attributes(&self, index: u8) -> QpAttributes {
        QpAttributes {
            path: self.roce_path(index),
            destination_mac: self.node.mac(),
            ..self.attributes_of_peer()
        }
    }
}

/// Connected QPs of a program on two nodes, which need not share a fabric.
pub fn roce_pair([a, b]: [&Rc<Node>; 2], qp_type: QpType, index: u8) -> (End, End) {
    let options = with!(Options { user_context: true });
    let (a, b) = (
        End::new(a, qp_type, options),
        End::new(b, peer_type(qp_type), options),
    );
    a.bring_up(b.roce_attributes(index));
    b.bring_up(a.roce_attributes(index));
    (a, b)
}

impl Subnet {
    pub fn attach(&self, port: u8) {
        self.fabric
            .borrow_mut()
            .subnet
            .ethernet
            .set_attached(port, true);
    }

    /// Takes up to `most` of the frames that wait at a port of the switch.
    pub fn take_frames(&self, port: u8, most: usize) -> Vec<Vec<u8>> {
        let (mut frames, mut fabric) = (Vec::new(), self.fabric.borrow_mut());
        fabric.set_time(self.now.get());
        fabric.subnet.drain_frames(port, |bytes| {
            if frames.len() == most {
                return 0;
            }
            let (length, rest) = bytes.split_first_chunk().unwrap();
            let frame = &rest[..u32::from_be_bytes(*length) as usize];
            frames.push(frame.to_vec());
            LENGTH_BYTES + frame.len()
        });
        frames
    }

    pub fn give_frame(&self, port: u8, frame: &[u8]) {
        let mut fabric = self.fabric.borrow_mut();
        fabric.set_time(self.now.get());
        fabric
            .subnet
            .receive_frame(port, frame, &mut *self.inspector.borrow_mut());
    }
}

/// Makes the checksum and the ICRC of an untagged frame right again.
pub fn reseal(frame: &mut [u8]) {
    let Some(ip) = frame.get_mut(14..).filter(|ip| ip.len() >= 24) else {
        return;
    };
    if ip[0] >> 4 == 4 {
        ip[10..12].fill(0);
        let words = ip[..20]
            .chunks(2)
            .map(|word| u32::from(u16::from_be_bytes([word[0], word[1]])));
        let checksum = !((words.sum::<u32>() % 0xffff) as u16);
        ip[10..12].copy_from_slice(&checksum.to_be_bytes());
    }
    let (covered, icrc) = ip.split_last_chunk_mut().unwrap();
    *icrc = ferro_ib::wire::crc::invariant_over_ip(covered).unwrap_or_default();
}
