// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The subnet management agent (SMA): the attributes that every node has.

use super::{
    port::MKeyAccess, virtual_lanes::ArbitrationEntry, MadStatus, ManagedPort, Node, NodeKind,
    Origin, Query, PKEYS,
};
use crate::wire::mad::Field;
use std::ops::RangeInclusive;

const NODE_DESCRIPTION: u16 = 0x10;
const NODE_INFO: u16 = 0x11;
const GUID_INFO: u16 = 0x14;
const PORT_INFO: u16 = 0x15;
const P_KEY_TABLE: u16 = 0x16;
const SL_TO_VL_TABLE: u16 = 0x17;
const VL_ARBITRATION_TABLE: u16 = 0x18;
const MELLANOX_PORT_INFO: u16 = 0xff90;

/// In a switch's SLtoVLMappingTable modifier: every egress port, and every ingress port.
const ALL_EGRESS_PORTS: u32 = 1 << 16;
const ALL_INGRESS_PORTS: u32 = 1 << 17;

/// The port that a query of PortInfo, or of its extension, names. Zero is the management port.
pub(super) fn named_port(query: Query) -> Option<u8> {
    // The top bit only says that the manager knows of extended speeds.
    let number = u8::try_from(query.modifier & !(1 << 31));
    number
        .ok()
        .filter(|_| matches!(query.attribute, PORT_INFO | MELLANOX_PORT_INFO))
}

/// Executes a Get or a Set, and leaves the attribute's new value in `data`.
pub(super) fn answer(
    node: &mut impl Node,
    origin: Origin,
    access: MKeyAccess,
    query: Query,
    data: &mut [u8],
) -> Result<(), MadStatus> {
    let (info, own_port) = (node.info(), origin.management_port(node));
    // An adapter ignores the port in a table's modifier.
    let table_port = |named: u32| match info.kind {
        NodeKind::Switch => u8::try_from(named).map_err(|_| MadStatus::BadValue),
        _ => Ok(own_port),
    };
    match query.attribute {
        NODE_DESCRIPTION if !query.is_set => data.copy_from_slice(&info.description),
        NODE_INFO if !query.is_set => {
            let port_guid = port_of(node, own_port)?.guids[0];
            let values = [
                (Field(0, 8), 1),
                (Field(8, 8), 1),
                (Field(16, 8), info.kind as u64),
                (Field(24, 8), info.ports.into()),
                (Field(32, 64), info.system_guid),
                (Field(96, 64), info.guid),
                (Field(160, 64), port_guid),
                (Field(224, 16), PKEYS.into()),
                (Field(240, 16), info.device_id.into()),
                (Field(256, 32), info.revision.into()),
                (Field(288, 8), origin.port.into()),
                (Field(296, 24), info.vendor_id.into()),
            ];
            values
                .into_iter()
                .for_each(|(field, value)| field.set(data, value));
        }
        PORT_INFO | MELLANOX_PORT_INFO => {
            let number = match named_port(query).ok_or(MadStatus::BadValue)? {
                0 => own_port,
                number => number,
            };
            let port = port_of(node, number)?;
            if query.attribute == MELLANOX_PORT_INFO {
                port.vendor_port_info(query, data);
                return Ok(());
            }
            let outcome = query.is_set.then(|| port.set_port_info(data, number != 0));
            data.copy_from_slice(&port.port_info(origin.port, access));
            return outcome.unwrap_or(Ok(()));
        }
        // Both tables fit in their first block.
        P_KEY_TABLE if query.modifier as u16 != 0 => return Err(MadStatus::BadValue),
        GUID_INFO if query.modifier != 0 => return Err(MadStatus::BadValue),
        P_KEY_TABLE => {
            let port = port_of(node, table_port(query.modifier >> 16)?)?;
            if query.is_set {
                port.set_pkeys(std::array::from_fn(|index| {
                    Field(16 * index, 16).get(data) as u16
                }));
            }
            write_table(data, 16, port.pkeys.map(u64::from));
        }
        GUID_INFO => {
            let port = port_of(node, own_port)?;
            if query.is_set {
                port.set_guids(std::array::from_fn(|index| Field(64 * index, 64).get(data)));
            }
            write_table(data, 64, port.guids);
        }
        SL_TO_VL_TABLE if info.kind == NodeKind::Switch => {
            let named = |shift: u32, all: u32| match (query.modifier >> shift) as u8 {
                _ if query.modifier & all != 0 => Ok(0..=info.ports),
                port if port <= info.ports => Ok(port..=port),
                _ => Err(MadStatus::BadValue),
            };
            let ingress = named(8, ALL_INGRESS_PORTS)?;
            for egress in named(0, ALL_EGRESS_PORTS)? {
                sl_to_vl(port_of(node, egress)?, ingress.clone(), query, data);
            }
        }
        SL_TO_VL_TABLE => sl_to_vl(port_of(node, own_port)?, 0..=0, query, data),
        VL_ARBITRATION_TABLE => {
            let port = port_of(node, table_port(query.modifier & 0xffff)?)?;
            // Blocks 1 and 3 start the two tables, and hold all of them.
            let table = match query.modifier >> 16 {
                1 => &mut port.lanes.arbitration[0],
                3 => &mut port.lanes.arbitration[1],
                _ => return Err(MadStatus::BadValue),
            };
            if query.is_set {
                *table = std::array::from_fn(|index| ArbitrationEntry {
                    lane: data[2 * index] & 15,
                    weight: data[2 * index + 1],
                });
            }
            let words = table.map(|entry| u16::from_be_bytes([entry.lane, entry.weight]).into());
            write_table(data, 16, words);
        }
        _ => return node.own_attribute(query, data),
    }
    Ok(())
}

fn port_of(node: &mut impl Node, number: u8) -> Result<&mut ManagedPort, MadStatus> {
    node.managed_port(number).ok_or(MadStatus::BadValue)
}

fn sl_to_vl(port: &mut ManagedPort, ingress: RangeInclusive<u8>, query: Query, data: &mut [u8]) {
    let (first, operational) = (*ingress.start(), port.operational_lanes());
    if query.is_set {
        ingress.for_each(|ingress| port.lanes.set_sl_to_vl(ingress, data));
    }
    let lanes = (0..16).map(|level| port.lanes.mapped(first, level, operational).into());
    write_table(data, 4, lanes);
}

fn write_table(data: &mut [u8], width: usize, entries: impl IntoIterator<Item = u64>) {
    data.fill(0);
    for (index, entry) in entries.into_iter().enumerate() {
        Field(width * index, width).set(data, entry);
    }
}
