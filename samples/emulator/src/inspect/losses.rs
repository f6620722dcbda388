// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Puts into words where the fabric has discarded a packet, and why.

use crate::fabric::{Loss, LostPacket, PortId, Subnet};
use ferro_ib::wire::Packet;

/// A comment for a capture. `fault` is the last that hit a packet on a cable.
pub(super) fn comment(subnet: &Subnet, lost: &LostPacket<'_>, fault: usize) -> String {
    let Packet { route, header } = lost.packet;
    format!(
        "PSN {} from LID {} for LID {} QP {:#x} was lost {}",
        header.psn.get(),
        route.source_lid,
        route.destination_lid,
        header.destination_qpn,
        place_and_cause(subnet, lost, fault)
    )
}

/// Such as `at switch "leaf0" port 3: its link is down`.
pub(super) fn place_and_cause(subnet: &Subnet, lost: &LostPacket<'_>, fault: usize) -> String {
    let (Packet { route, header }, at) = (lost.packet, lost.at);
    let (lid, pkey) = (route.destination_lid, route.pkey);
    let cause = match lost.loss {
        Loss::NotSending | Loss::NotReceiving => why_inactive(subnet, at),
        Loss::TooLong => format!(
            "a payload of {} bytes exceeds its MTU of {}",
            header.packet_bytes(),
            subnet.port(at).mtu()
        ),
        Loss::OutboundPartition | Loss::InboundPartition => {
            format!("it enforces partitions, and its table does not admit P_Key {pkey:#06x}")
        }
        Loss::NoLane => format!(
            "its SL-to-VL table has no VL for SL {}",
            route.service_level
        ),
        Loss::QueueFull => "its queue was full".into(),
        Loss::HeadOfQueue => {
            "it got no credits within its HOQLife, as when the routes form a credit loop".into()
        }
        Loss::BadCable => format!("fault {fault} hit its cable{}", to_peer(subnet, at)),
        Loss::NoRoute => format!("the forwarding table has no port for LID {lid}"),
        Loss::Loop => format!("the forwarding tables send LID {lid} round in a loop"),
        Loss::NoQp => "that node has no guest, and so no QPs".into(),
    };
    format!("at {}: {cause}", subnet.topology.port_name(at))
}

fn to_peer(subnet: &Subnet, at: PortId) -> String {
    let peer = subnet.topology.peer(at);
    peer.map_or(String::new(), |it| {
        format!(" to {}", subnet.topology.port_name(it))
    })
}

fn why_inactive(subnet: &Subnet, at: PortId) -> String {
    let Some(peer) = subnet.topology.peer(at) else {
        return "it has no cable".into();
    };
    let mut nodes = [at.node, peer.node].into_iter();
    match nodes.find(|&node| !subnet.has_power(node)) {
        Some(dead) => format!("a fault took {} down", subnet.topology.nodes[dead].label),
        None if subnet.is_unplugged(at) => {
            format!("a fault took down its link{}", to_peer(subnet, at))
        }
        None if subnet.port(at).link_is_up() => "no subnet manager has activated it".into(),
        None => format!("its link{} is down", to_peer(subnet, at)),
    }
}
