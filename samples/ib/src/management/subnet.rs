// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The subnet management agent (SMA): the attributes that every node has.

use super::{port::MKeyAccess, MadStatus, Node, NodeKind, Origin, Query, PKEYS};
use crate::wire::mad::Field;

const NODE_DESCRIPTION: u16 = 0x10;
const NODE_INFO: u16 = 0x11;
const GUID_INFO: u16 = 0x14;
const PORT_INFO: u16 = 0x15;
const P_KEY_TABLE: u16 = 0x16;

/// The port that a query of PortInfo names. Zero is the management port.
pub(super) fn named_port(query: Query) -> Option<u8> {
    // The top bit only says that the manager knows of extended speeds.
    let number = u8::try_from(query.modifier & !(1 << 31));
    number.ok().filter(|_| query.attribute == PORT_INFO)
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
    match query.attribute {
        NODE_DESCRIPTION if !query.is_set => data.copy_from_slice(&info.description),
        NODE_INFO if !query.is_set => {
            let port_guid = node
                .managed_port(own_port)
                .ok_or(MadStatus::BadValue)?
                .guids[0];
            let values = [
                (Field(0, 8), 1),
                (Field(8, 8), 1),
                (Field(16, 8), info.kind as u64),
                (Field(24, 8), info.ports.into()),
                (Field(32, 64), info.guid),
                (Field(96, 64), info.guid),
                (Field(160, 64), port_guid),
                (Field(224, 16), PKEYS.into()),
                (Field(240, 16), info.device_id.into()),
                (Field(256, 32), info.revision.into()),
                (Field(288, 8), origin.port.into()),
                // The vendor is the GUID's OUI.
                (Field(296, 24), info.guid >> 40),
            ];
            values
                .into_iter()
                .for_each(|(field, value)| field.set(data, value));
        }
        PORT_INFO => {
            let number = match named_port(query).ok_or(MadStatus::BadValue)? {
                0 => own_port,
                number => number,
            };
            let port = node.managed_port(number).ok_or(MadStatus::BadValue)?;
            let outcome = query.is_set.then(|| port.set_port_info(data, number != 0));
            data.copy_from_slice(&port.port_info(origin.port, access));
            return outcome.unwrap_or(Ok(()));
        }
        // Both tables fit in their first block, and a switch has them at port 0 alone. The upper
        // half of a P_KeyTable's modifier names a switch's port, and an HCA ignores it.
        P_KEY_TABLE if query.modifier as u16 != 0 => return Err(MadStatus::BadValue),
        P_KEY_TABLE if query.modifier != 0 && info.kind == NodeKind::Switch => {
            return Err(MadStatus::BadValue)
        }
        GUID_INFO if query.modifier != 0 => return Err(MadStatus::BadValue),
        P_KEY_TABLE => {
            let port = node.managed_port(own_port).ok_or(MadStatus::BadValue)?;
            if query.is_set {
                port.set_pkeys(std::array::from_fn(|index| {
                    Field(16 * index, 16).get(data) as u16
                }));
            }
            write_table(data, 16, port.pkeys.map(u64::from));
        }
        GUID_INFO => {
            let port = node.managed_port(own_port).ok_or(MadStatus::BadValue)?;
            if query.is_set {
                port.set_guids(std::array::from_fn(|index| Field(64 * index, 64).get(data)));
            }
            write_table(data, 64, port.guids);
        }
        _ => return node.own_attribute(query, data),
    }
    Ok(())
}

fn write_table(data: &mut [u8], width: usize, entries: impl IntoIterator<Item = u64>) {
    data.fill(0);
    for (index, entry) in entries.into_iter().enumerate() {
        Field(width * index, width).set(data, entry);
    }
}
