// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The performance management agent (PMA), which reports and resets the ports' counters.

use super::{
    counters::{
        CounterView,
        PortCounter::{self, *},
    },
    MadStatus, Node, NodeKind, Query,
};
use crate::wire::mad::Field;

const CLASS_PORT_INFO: u16 = 0x01;
const PORT_COUNTERS: u16 = 0x12;
const RECEIVE_ERROR_DETAILS: u16 = 0x15;
const DISCARD_DETAILS: u16 = 0x16;
const PORT_COUNTERS_EXTENDED: u16 = 0x1d;

const PORT_SELECT: Field = Field(8, 8);
const COUNTER_SELECT: Field = Field(16, 16);
const ALL_PORTS: u64 = 0xff;

/// AllPortSelect, PortCountersExtended, PortXmitWait and QP1Dropped.
const CAPABILITIES: u64 = (1 << 8) | (1 << 9) | (1 << 12) | (1 << 15);
/// The error counters of PortCountersExtended.
const CAPABILITIES_2: u64 = 1 << 1;

/// An attribute's counters, in the order of the bits that reset them.
struct Layout {
    view: CounterView,
    /// Those that CounterSelect resets.
    counters: &'static [(PortCounter, Field)],
    /// CounterSelect2, and those that it resets.
    more: Option<(Field, &'static [(PortCounter, Field)])>,
}

const BASIC: Layout = Layout {
    view: CounterView::Basic,
    counters: &[
        (SymbolErrors, Field(32, 16)),
        (LinkRecoveries, Field(48, 8)),
        (LinkDowned, Field(56, 8)),
        (ReceiveErrors, Field(64, 16)),
        (RemotePhysicalErrors, Field(80, 16)),
        (RelayErrors, Field(96, 16)),
        (Discards, Field(112, 16)),
        (SendConstraintErrors, Field(128, 8)),
        (ReceiveConstraintErrors, Field(136, 8)),
        (LinkIntegrityErrors, Field(152, 4)),
        (ExcessiveOverruns, Field(156, 4)),
        (Vl15Dropped, Field(176, 16)),
        (SentData, Field(192, 32)),
        (ReceivedData, Field(224, 32)),
        (SentPackets, Field(256, 32)),
        (ReceivedPackets, Field(288, 32)),
    ],
    more: Some((
        Field(144, 8),
        &[(SendWait, Field(320, 32)), (Qp1Dropped, Field(160, 16))],
    )),
};

const EXTENDED: Layout = Layout {
    view: CounterView::Extended,
    counters: &packed(
        Field(64, 64),
        [
            SentData,
            ReceivedData,
            SentPackets,
            ReceivedPackets,
            SentUnicast,
            ReceivedUnicast,
            SentMulticast,
            ReceivedMulticast,
        ],
    ),
    more: Some((
        Field(32, 32),
        &packed(
            Field(576, 64),
            [
                SymbolErrors,
                LinkRecoveries,
                LinkDowned,
                ReceiveErrors,
                RemotePhysicalErrors,
                RelayErrors,
                Discards,
                SendConstraintErrors,
                ReceiveConstraintErrors,
                LinkIntegrityErrors,
                ExcessiveOverruns,
                Vl15Dropped,
                SendWait,
                Qp1Dropped,
            ],
        ),
    )),
};

const RECEIVE_DETAILS: Layout = Layout {
    view: CounterView::Basic,
    counters: &packed(
        Field(32, 16),
        [
            LocalPhysicalErrors,
            MalformedPackets,
            BufferOverruns,
            DlidMappingErrors,
            VlMappingErrors,
            LoopingErrors,
        ],
    ),
    more: None,
};

const SEND_DETAILS: Layout = Layout {
    view: CounterView::Basic,
    counters: &packed(
        Field(32, 16),
        [
            InactiveDiscards,
            MtuDiscards,
            LifetimeDiscards,
            HeadOfQueueDiscards,
        ],
    ),
    more: None,
};

/// Counters of one width that follow each other from `first` on.
const fn packed<const N: usize>(
    first: Field,
    counters: [PortCounter; N],
) -> [(PortCounter, Field); N] {
    let (mut fields, mut index) = ([(counters[0], first); N], 1);
    while index < N {
        fields[index] = (counters[index], Field(first.0 + index * first.1, first.1));
        index += 1;
    }
    fields
}

/// Executes a Get or a Set, and leaves the attribute's new value in `data`.
pub(super) fn answer(
    node: &mut impl Node,
    own_port: u8,
    query: Query,
    data: &mut [u8],
) -> Result<(), MadStatus> {
    let request = data.to_vec();
    data.fill(0);
    let layout = match query.attribute {
        PORT_COUNTERS => BASIC,
        PORT_COUNTERS_EXTENDED => EXTENDED,
        RECEIVE_ERROR_DETAILS => RECEIVE_DETAILS,
        DISCARD_DETAILS => SEND_DETAILS,
        CLASS_PORT_INFO if !query.is_set => {
            // BaseVersion and ClassVersion are 1, and RespTimeValue is 18.
            Field(0, 16).set(data, 0x0101);
            Field(16, 16).set(data, CAPABILITIES);
            Field(32, 27).set(data, CAPABILITIES_2);
            Field(59, 5).set(data, 18);
            return Ok(());
        }
        _ => return Err(MadStatus::Unsupported),
    };
    let (selected, info) = (PORT_SELECT.get(&request), node.info());
    PORT_SELECT.set(data, selected);
    let ports = match selected {
        ALL_PORTS => 1..=info.ports,
        0 if info.kind != NodeKind::Switch => own_port..=own_port,
        _ => selected as u8..=selected as u8,
    };
    for number in ports {
        let port = node.managed_port(number).ok_or(MadStatus::BadValue)?;
        for (select, counters) in [(COUNTER_SELECT, layout.counters)]
            .into_iter()
            .chain(layout.more)
        {
            let resets = select.get(&request);
            select.set(data, resets);
            for (bit, &(counter, field)) in counters.iter().enumerate() {
                if query.is_set && resets & (1 << bit) != 0 {
                    port.counters.reset(layout.view, counter);
                }
                let own = port.counters.read(layout.view, counter);
                field.set(data, field.get(data).saturating_add(own).min(field.max()));
            }
        }
    }
    Ok(())
}
