// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The performance management agent (PMA), and the port counters that it reports.

use super::{MadStatus, Node, NodeKind, Query};
use crate::wire::{mad::Field, Packet};

const CLASS_PORT_INFO: u16 = 0x01;
const PORT_COUNTERS: u16 = 0x12;
const PORT_COUNTERS_EXTENDED: u16 = 0x1d;

const PORT_SELECT: Field = Field(8, 8);
const COUNTER_SELECT: Field = Field(16, 16);
const EXTENDED_WIDTH_SUPPORTED: u64 = 1 << 9;

/// What a port counts on its link. Data is in words of four bytes, headers included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortCounter {
    LinkDowned,
    ReceiveErrors,
    RelayErrors,
    Discards,
    Vl15Dropped,
    SentData,
    ReceivedData,
    SentPackets,
    ReceivedPackets,
    SentUnicast,
    ReceivedUnicast,
    SentMulticast,
    ReceivedMulticast,
}

const COUNTERS: usize = PortCounter::ReceivedMulticast as usize + 1;

/// The counters of an attribute: where each is, and the bit of CounterSelect that resets it.
type Layout = &'static [(PortCounter, Field, u8)];

const LAYOUT: Layout = &[
    (PortCounter::LinkDowned, Field(56, 8), 2),
    (PortCounter::ReceiveErrors, Field(64, 16), 3),
    (PortCounter::RelayErrors, Field(96, 16), 5),
    (PortCounter::Discards, Field(112, 16), 6),
    (PortCounter::Vl15Dropped, Field(176, 16), 11),
    (PortCounter::SentData, Field(192, 32), 12),
    (PortCounter::ReceivedData, Field(224, 32), 13),
    (PortCounter::SentPackets, Field(256, 32), 14),
    (PortCounter::ReceivedPackets, Field(288, 32), 15),
];

const EXTENDED_LAYOUT: Layout = &[
    (PortCounter::SentData, Field(64, 64), 0),
    (PortCounter::ReceivedData, Field(128, 64), 1),
    (PortCounter::SentPackets, Field(192, 64), 2),
    (PortCounter::ReceivedPackets, Field(256, 64), 3),
    (PortCounter::SentUnicast, Field(320, 64), 4),
    (PortCounter::ReceivedUnicast, Field(384, 64), 5),
    (PortCounter::SentMulticast, Field(448, 64), 6),
    (PortCounter::ReceivedMulticast, Field(512, 64), 7),
];

/// A port's counters. PortCounters and PortCountersExtended are reset independently.
#[derive(Clone, Debug, Default)]
pub struct PortCounters {
    totals: [u64; COUNTERS],
    /// The totals at the last reset of PortCounters, and of PortCountersExtended.
    baselines: [[u64; COUNTERS]; 2],
}

impl PortCounters {
    #[inline]
    pub fn add(&mut self, counter: PortCounter, amount: u64) {
        self.totals[counter as usize] = self.totals[counter as usize].wrapping_add(amount);
    }

    #[inline]
    pub fn sent(&mut self, packet: &Packet) {
        use PortCounter::*;
        self.add_packet(packet, [SentData, SentPackets, SentUnicast, SentMulticast]);
    }

    #[inline]
    pub fn received(&mut self, packet: &Packet) {
        use PortCounter::*;
        self.add_packet(
            packet,
            [
                ReceivedData,
                ReceivedPackets,
                ReceivedUnicast,
                ReceivedMulticast,
            ],
        );
    }

    /// SMPs are not counted, so that a subnet manager's sweeps do not disturb a measurement.
    #[inline]
    fn add_packet(
        &mut self,
        packet: &Packet,
        [data, packets, unicast, multicast]: [PortCounter; 4],
    ) {
        if !packet.is_subnet_management() {
            let count = packet.header.packets.into();
            let is_multicast = packet.route.is_multicast();
            self.add(data, packet.link_bytes() / 4);
            self.add(packets, count);
            self.add(if is_multicast { multicast } else { unicast }, count);
        }
    }
}

/// Executes a Get or a Set, and leaves the attribute's new value in `data`.
pub(super) fn answer(
    node: &mut impl Node,
    own_port: u8,
    query: Query,
    data: &mut [u8],
) -> Result<(), MadStatus> {
    let (selected, resets) = (PORT_SELECT.get(data), COUNTER_SELECT.get(data));
    data.fill(0);
    let (layout, view) = match query.attribute {
        PORT_COUNTERS => (LAYOUT, 0),
        PORT_COUNTERS_EXTENDED => (EXTENDED_LAYOUT, 1),
        CLASS_PORT_INFO if !query.is_set => {
            // BaseVersion and ClassVersion are 1, and RespTimeValue is 18.
            Field(0, 16).set(data, 0x0101);
            Field(16, 16).set(data, EXTENDED_WIDTH_SUPPORTED);
            Field(59, 5).set(data, 18);
            return Ok(());
        }
        _ => return Err(MadStatus::Unsupported),
    };
    PORT_SELECT.set(data, selected);
    COUNTER_SELECT.set(data, resets);
    let number = match (selected, node.info().kind) {
        (0, NodeKind::Hca) => own_port,
        _ => selected as u8,
    };
    let counters = &mut node
        .managed_port(number)
        .ok_or(MadStatus::BadValue)?
        .counters;
    for &(counter, field, reset_bit) in layout {
        let (total, baseline) = (
            counters.totals[counter as usize],
            &mut counters.baselines[view][counter as usize],
        );
        if query.is_set && resets & (1 << reset_bit) != 0 {
            *baseline = total;
        }
        field.set(data, total.wrapping_sub(*baseline).min(field.max()));
    }
    Ok(())
}
