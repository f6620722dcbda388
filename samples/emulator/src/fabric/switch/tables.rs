// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The switch's forwarding tables, and the attributes by which a manager programs them.

use ferro_ib::{
    management::{MadStatus, Query},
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

/// A set of the switch's ports, a bit each.
pub type Ports = u64;

#[derive(Debug)]
pub struct Tables {
    /// Every port, port 0 included.
    all: Ports,
    /// The linear forwarding table: the egress port of each LID. It grows as blocks are set.
    linear: Vec<u8>,
    linear_top: u16,
    multicast: Vec<Ports>,
    lifetime: u64,
    /// Whether a link has gone up or down since the manager last cleared this.
    pub port_state_change: bool,
}

impl Tables {
    pub fn new(external_ports: u8) -> Self {
        Self {
            all: (2 << external_ports) - 1,
            linear: Vec::new(),
            linear_top: 0,
            multicast: vec![0; MULTICAST_LIDS],
            lifetime: 0,
            port_state_change: false,
        }
    }

    /// Routes a LID without a subnet manager. Multicast then floods to every port.
    pub fn preassign(&mut self, lid: u16, port: u8) {
        self.linear_block(usize::from(lid) / 64)[usize::from(lid) % 64] = port;
        self.linear_top = self.linear_top.max(lid);
        self.multicast.fill(self.all);
    }

    fn linear_block(&mut self, block: usize) -> &mut [u8] {
        let end = 64 * (block + 1);
        self.linear.resize(self.linear.len().max(end), NO_PORT);
        &mut self.linear[end - 64..end]
    }

    /// Where a packet for `lid` goes.
    #[inline]
    pub fn ports_for(&self, lid: u16) -> Ports {
        let found = match usize::from(lid).checked_sub(UNICAST_LIDS) {
            Some(group) => self.multicast.get(group).map(|ports| ports & !1),
            None => (self.linear.get(usize::from(lid)))
                .filter(|_| lid <= self.linear_top)
                .and_then(|&port| 1u64.checked_shl(port.into())),
        };
        found.unwrap_or(0) & self.all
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
        LINEAR_TOP.set(data, self.linear_top.into());
        LIFETIME.set(data, self.lifetime);
        PORT_STATE_CHANGE.set(data, self.port_state_change.into());
        Ok(())
    }

    /// The modifier has the group of 16 ports in its top four bits, and the block in its low nine.
    fn multicast_block(&mut self, query: Query, data: &mut [u8]) -> Result<(), MadStatus> {
        let shift = 16 * (query.modifier >> 28);
        let has_ports = self.all.checked_shr(shift).is_some_and(|ports| ports != 0);
        let block = self
            .multicast
            .chunks_mut(MASKS_PER_BLOCK)
            .nth(query.modifier as usize & 0x1ff);
        for (index, ports) in block
            .filter(|_| has_ports)
            .ok_or(MadStatus::BadValue)?
            .iter_mut()
            .enumerate()
        {
            let mask = Field(16 * index, 16);
            if query.is_set {
                *ports = ((*ports & !(0xffff << shift)) | (mask.get(data) << shift)) & self.all;
            }
            mask.set(data, *ports >> shift);
        }
        Ok(())
    }
}
