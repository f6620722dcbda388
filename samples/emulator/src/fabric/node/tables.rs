// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A switch's forwarding tables, and the attributes by which a manager programs them.

use ferro_ib::{
    management::{MadStatus, Query, PKEYS},
    wire::mad::Field,
};

const SWITCH_INFO: u16 = 0x12;
const LINEAR_TABLE: u16 = 0x19;
const MULTICAST_TABLE: u16 = 0x1b;

const UNICAST_LIDS: usize = 0xc000;
const MULTICAST_LIDS: usize = 1024;
const NO_PORT: u8 = 0xff;
/// Entries in a block of the multicast table; each is a mask of 16 ports.
const MASKS_PER_BLOCK: usize = 32;

const LINEAR_TOP: Field = Field(48, 16);
const LIFETIME: Field = Field(88, 5);
const PORT_STATE_CHANGE: Field = Field(93, 1);
/// One Set of an SL-to-VL table may name all ingress or egress ports.
const OPTIMIZED_SL_TO_VL: Field = Field(94, 2);
const PARTITION_CAPACITY: Field = Field(112, 16);
/// Partitions can be enforced inbound and outbound.
const ENFORCEMENT: Field = Field(128, 2);
const ENHANCED_PORT_0: Field = Field(132, 1);

/// A set of a switch's ports, in masks of 16 as the multicast table has them.
#[derive(Clone, Copy, Debug, Default)]
pub struct PortSet([u16; 16]);

impl PortSet {
    pub fn insert(&mut self, port: u8) {
        self.0[usize::from(port / 16)] |= 1 << (port % 16);
    }

    /// Its external ports.
    pub fn iter(self) -> impl DoubleEndedIterator<Item = u8> {
        let masks = (0..16).filter(move |&mask| self.0[usize::from(mask)] != 0);
        let ports = masks.flat_map(|mask| 16 * mask..=16 * mask + 15);
        ports.filter(move |port| {
            *port != 0 && self.0[usize::from(port / 16)] & (1 << (port % 16)) != 0
        })
    }
}

/// Both tables grow as blocks are set.
#[derive(Debug)]
pub struct Tables {
    external_ports: u8,
    has_enhanced_port_0: bool,
    /// The linear forwarding table: the egress port of each LID.
    linear: Vec<u8>,
    linear_top: u16,
    multicast: Vec<PortSet>,
    /// The ports of each group that is beyond `multicast`.
    pub other_groups: PortSet,
    lifetime: u64,
    /// Whether a link has gone up or down since the manager last cleared this.
    pub port_state_change: bool,
}

impl Tables {
    pub fn new(external_ports: u8, has_enhanced_port_0: bool) -> Self {
        Self {
            external_ports,
            has_enhanced_port_0,
            linear: Vec::new(),
            linear_top: 0,
            multicast: Vec::new(),
            other_groups: PortSet::default(),
            lifetime: 0,
            port_state_change: false,
        }
    }

    /// Makes room for the LIDs up to `top`, for [`Self::preassign`].
    pub fn extend_to(&mut self, top: u16) {
        self.linear_top = top;
        self.linear_block(usize::from(top) / 64);
    }

    /// Routes a LID without a subnet manager.
    #[inline]
    pub fn preassign(&mut self, lid: u16, port: u8) {
        self.linear[usize::from(lid)] = port;
    }

    fn linear_block(&mut self, block: usize) -> &mut [u8] {
        let end = 64 * (block + 1);
        self.linear.resize(self.linear.len().max(end), NO_PORT);
        &mut self.linear[end - 64..end]
    }

    /// The external port that a packet for a unicast LID leaves by.
    #[inline]
    pub fn port_for(&self, lid: u16) -> Option<u8> {
        let port = *self.linear.get(usize::from(lid))?;
        let is_valid = (1..=self.external_ports).contains(&port) && port != NO_PORT;
        (is_valid && lid <= self.linear_top).then_some(port)
    }

    /// The ports of a multicast LID.
    pub fn group(&self, lid: u16) -> PortSet {
        match usize::from(lid) - UNICAST_LIDS {
            MULTICAST_LIDS.. => PortSet::default(),
            group => *self.multicast.get(group).unwrap_or(&self.other_groups),
        }
    }

    /// Executes a Get or a Set, and leaves the attribute's new value in `data`.
    pub fn answer(&mut self, query: Query, data: &mut [u8]) -> Result<(), MadStatus> {
        match query.attribute {
            SWITCH_INFO => self.switch_info(query.is_set, data),
            LINEAR_TABLE if query.modifier as usize >= UNICAST_LIDS / 64 => {
                Err(MadStatus::BadValue)
            }
            LINEAR_TABLE => {
                let block = self.linear_block(query.modifier as usize);
                match query.is_set {
                    true => block.copy_from_slice(data),
                    false => data.copy_from_slice(block),
                }
                Ok(())
            }
            MULTICAST_TABLE => self.multicast_block(query, data),
            _ => Err(MadStatus::Unsupported),
        }
    }

    fn switch_info(&mut self, is_set: bool, data: &mut [u8]) -> Result<(), MadStatus> {
        if is_set {
            if LINEAR_TOP.get(data) as usize >= UNICAST_LIDS {
                return Err(MadStatus::BadValue);
            }
            (self.linear_top, self.lifetime) = (LINEAR_TOP.get(data) as u16, LIFETIME.get(data));
            // Writing one clears the bit.
            self.port_state_change &= PORT_STATE_CHANGE.get(data) == 0;
        }
        data.fill(0);
        Field(0, 16).set(data, UNICAST_LIDS as u64);
        Field(32, 16).set(data, MULTICAST_LIDS as u64);
        OPTIMIZED_SL_TO_VL.set(data, 1);
        PARTITION_CAPACITY.set(data, PKEYS.into());
        ENFORCEMENT.set(data, 3);
        ENHANCED_PORT_0.set(data, self.has_enhanced_port_0.into());
        LINEAR_TOP.set(data, self.linear_top.into());
        LIFETIME.set(data, self.lifetime);
        PORT_STATE_CHANGE.set(data, self.port_state_change.into());
        Ok(())
    }

    /// The modifier has the group of 16 ports in its top four bits, and the block in its low nine.
    fn multicast_block(&mut self, query: Query, data: &mut [u8]) -> Result<(), MadStatus> {
        let (position, block) = (
            query.modifier as usize >> 28,
            query.modifier as usize & 0x1ff,
        );
        let end = MASKS_PER_BLOCK * (block + 1);
        let last_port = usize::from(self.external_ports).checked_sub(16 * position);
        let last_port = (last_port.filter(|_| end <= MULTICAST_LIDS)).ok_or(MadStatus::BadValue)?;
        (self.multicast).resize(self.multicast.len().max(end), self.other_groups);
        for (index, ports) in self.multicast[end - MASKS_PER_BLOCK..end]
            .iter_mut()
            .enumerate()
        {
            let (field, mask) = (Field(16 * index, 16), &mut ports.0[position]);
            if query.is_set {
                *mask = field.get(data) as u16 & (u16::MAX >> (15 - last_port.min(15)));
            }
            field.set(data, (*mask).into());
        }
        Ok(())
    }
}
