// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The performance management agent, and the link counters that it reports.

use super::{Node, NodeKind, Query, Refusal};
use crate::wire::{is_multicast_lid, mad::Field, Packet};

const CLASS_PORT_INFO: u16 = 0x01;
const PORT_COUNTERS: u16 = 0x12;
const PORT_COUNTERS_EXTENDED: u16 = 0x1d;

const PORT_SELECT: Field = Field(8, 8);
const COUNTER_SELECT: Field = Field(16, 16);
const EXTENDED_WIDTH_SUPPORTED: u64 = 1 << 9;

/// What a port counts on its link. Data is in words of four bytes, headers included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tally {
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

const TALLIES: usize = Tally::ReceivedMulticast as usize + 1;

/// The counters of an attribute: where each is, and the bit of CounterSelect that resets it.
type Layout = &'static [(Tally, Field, u8)];

const NARROW: Layout = &[
    (Tally::LinkDowned, Field(56, 8), 2),
    (Tally::ReceiveErrors, Field(64, 16), 3),
    (Tally::RelayErrors, Field(96, 16), 5),
    (Tally::Discards, Field(112, 16), 6),
    (Tally::Vl15Dropped, Field(176, 16), 11),
    (Tally::SentData, Field(192, 32), 12),
    (Tally::ReceivedData, Field(224, 32), 13),
    (Tally::SentPackets, Field(256, 32), 14),
    (Tally::ReceivedPackets, Field(288, 32), 15),
];

const WIDE: Layout = &[
    (Tally::SentData, Field(64, 64), 0),
    (Tally::ReceivedData, Field(128, 64), 1),
    (Tally::SentPackets, Field(192, 64), 2),
    (Tally::ReceivedPackets, Field(256, 64), 3),
    (Tally::SentUnicast, Field(320, 64), 4),
    (Tally::ReceivedUnicast, Field(384, 64), 5),
    (Tally::SentMulticast, Field(448, 64), 6),
    (Tally::ReceivedMulticast, Field(512, 64), 7),
];

/// The counters of a link's end. Each attribute is reset without disturbing the other.
#[derive(Clone, Debug, Default)]
pub struct Traffic {
    totals: [u64; TALLIES],
    /// The totals at the last reset, for the narrow and the wide attribute.
    baselines: [[u64; TALLIES]; 2],
}

impl Traffic {
    #[inline]
    pub fn add(&mut self, tally: Tally, amount: u64) {
        self.totals[tally as usize] = self.totals[tally as usize].wrapping_add(amount);
    }

    #[inline]
    pub fn sent(&mut self, packet: &Packet) {
        use Tally::*;
        self.add_packet(packet, [SentData, SentPackets, SentUnicast, SentMulticast]);
    }

    #[inline]
    pub fn received(&mut self, packet: &Packet) {
        use Tally::*;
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

    /// Only the data VL counts, so that a manager's sweeps do not blur a measurement.
    #[inline]
    fn add_packet(&mut self, packet: &Packet, [data, packets, unicast, multicast]: [Tally; 4]) {
        if !packet.is_subnet_management() {
            let count = packet.header.packets.into();
            let is_multicast = is_multicast_lid(packet.route.destination_lid);
            self.add(data, packet.link_bytes() / 4);
            self.add(packets, count);
            self.add(if is_multicast { multicast } else { unicast }, count);
        }
    }
}

/// Leaves the attribute as it is afterwards in `data`.
pub(super) fn answer(
    node: &mut impl Node,
    home: u8,
    query: Query,
    data: &mut [u8],
) -> Result<(), Refusal> {
    let (selected, resets) = (PORT_SELECT.get(data), COUNTER_SELECT.get(data));
    data.fill(0);
    let (layout, view) = match query.attribute {
        PORT_COUNTERS => (NARROW, 0),
        PORT_COUNTERS_EXTENDED => (WIDE, 1),
        CLASS_PORT_INFO if !query.is_set => {
            // Both versions are 1, and a response takes at most 4.096 us times two to the 18th.
            Field(0, 16).set(data, 0x0101);
            Field(16, 16).set(data, EXTENDED_WIDTH_SUPPORTED);
            Field(59, 5).set(data, 18);
            return Ok(());
        }
        _ => return Err(Refusal::Unsupported),
    };
    PORT_SELECT.set(data, selected);
    COUNTER_SELECT.set(data, resets);
    let number = match (selected, node.info().kind) {
        (0, NodeKind::Adapter) => home,
        _ => selected as u8,
    };
    let traffic = &mut node.port(number).ok_or(Refusal::BadValue)?.traffic;
    for &(tally, field, reset_bit) in layout {
        let (total, baseline) = (
            traffic.totals[tally as usize],
            &mut traffic.baselines[view][tally as usize],
        );
        if query.is_set && resets & (1 << reset_bit) != 0 {
            *baseline = total;
        }
        field.set(data, total.wrapping_sub(*baseline).min(field.max()));
    }
    Ok(())
}
