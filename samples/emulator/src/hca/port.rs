// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Ports: their addresses, their tables and their counters.

use super::limits::{GIDS, PKEYS};
use crate::wire::{is_multicast_lid, Gid, Grh, Route};
use ferro_abi::{
    counters::{Counter, Counters},
    port::{PortInfo, PortState},
    qp::Path,
};

const DEFAULT_PREFIX: u128 = 0xfe80 << 112;
const FULL_MEMBER: u16 = 0x8000;
const MIGRATION_SUPPORTED: u32 = 1 << 5;
const SYSTEM_IMAGE_GUID_SUPPORTED: u32 = 1 << 11;

// PortInfo's codes.
const POLLING: u8 = 2;
const DISABLED: u8 = 3;
const LINK_UP: u8 = 5;
const MTU_4096: u8 = 5;
const WIDTH_4X: u8 = 2;
const SPEED_QDR: u8 = 4;

/// What a subnet manager tells a port.
#[derive(Clone, Copy, Debug, Default)]
pub struct Assignment {
    pub lid: u16,
    pub lmc: u8,
    pub pkeys: [u16; PKEYS as usize],
}

#[derive(Debug)]
pub(super) struct Port {
    gids: [Gid; GIDS as usize],
    pub assignment: Assignment,
    pub capabilities: u32,
    /// Whether the adapter has a guest.
    pub powered: bool,
    /// Whether software lets the link come up.
    pub enabled: bool,
    pub counters: Counters,
}

impl Port {
    pub fn new(guid: u64, assignment: Assignment) -> Self {
        let mut gids = [Gid::default(); GIDS as usize];
        gids[0] = (DEFAULT_PREFIX | u128::from(guid)).to_be_bytes();
        let mut port = Self {
            gids,
            assignment,
            capabilities: 0,
            powered: false,
            enabled: false,
            counters: Counters::default(),
        };
        port.reset();
        port
    }

    /// Undoes whatever the driver did.
    pub fn reset(&mut self) {
        self.capabilities = MIGRATION_SUPPORTED | SYSTEM_IMAGE_GUID_SUPPORTED;
        self.enabled = true;
        self.counters = Counters::default();
    }

    #[inline]
    pub fn is_active(&self) -> bool {
        self.powered && self.enabled
    }

    #[inline]
    pub fn add(&mut self, counter: Counter, amount: u32) {
        let value = &mut self.counters.values[counter as usize];
        *value = value.wrapping_add(amount.into());
    }

    pub fn info(&self) -> PortInfo {
        let (state, physical_state) = match (self.is_active(), self.enabled) {
            (true, _) => (PortState::Active, LINK_UP),
            (false, true) => (PortState::Down, POLLING),
            (false, false) => (PortState::Down, DISABLED),
        };
        let saturated = |c: Counter| self.counters.values[c as usize].min(u16::MAX.into()) as u32;
        PortInfo {
            capabilities: self.capabilities,
            bad_pkeys: saturated(Counter::DroppedPkey),
            qkey_violations: saturated(Counter::DroppedQkey),
            lid: self.assignment.lid,
            state: state as u8,
            physical_state,
            lmc: self.assignment.lmc,
            max_mtu: MTU_4096,
            active_mtu: MTU_4096,
            active_width: WIDTH_4X,
            active_speed: SPEED_QDR,
            virtual_lanes: 1,
            subnet_timeout: 18,
            ..PortInfo::default()
        }
    }

    pub fn gid(&self, index: u16) -> Option<Gid> {
        self.gids.get(usize::from(index)).copied()
    }

    #[inline]
    pub fn pkey(&self, index: u16) -> Option<u16> {
        self.assignment.pkeys.get(usize::from(index)).copied()
    }

    /// The bits of a LID that choose among this port's LIDs.
    #[inline]
    pub fn path_bits(&self, lid: u16) -> u8 {
        (lid & ((1 << self.assignment.lmc) - 1)) as u8
    }

    #[inline]
    pub fn has_lid(&self, lid: u16) -> bool {
        lid - u16::from(self.path_bits(lid)) == self.assignment.lid
    }

    /// Whether a packet is meant for this port, or for a group.
    pub fn is_destination(&self, route: &Route) -> bool {
        let own_gid =
            |grh: &Grh| grh.destination != Gid::default() && self.gids.contains(&grh.destination);
        is_multicast_lid(route.destination_lid)
            || (self.has_lid(route.destination_lid) && route.grh.as_ref().is_none_or(own_gid))
    }

    /// Whether a QP with this P_Key index may hear a packet: one of the two is a full member.
    #[inline]
    pub fn shares_partition(&self, index: u16, pkey: u16) -> bool {
        self.pkey(index).is_some_and(|own| {
            let partition = own & !FULL_MEMBER;
            partition != 0 && partition == pkey & !FULL_MEMBER && (own | pkey) & FULL_MEMBER != 0
        })
    }

    /// The addresses of a packet that leaves this port by `path`.
    #[inline]
    pub fn route(&self, path: &Path, pkey_index: u16) -> Route {
        let path_bits = self.path_bits(path.source_path_bits.into());
        Route {
            destination_lid: path.destination_lid,
            source_lid: self.assignment.lid | u16::from(path_bits),
            service_level: path.service_level,
            pkey: self.pkey(pkey_index).unwrap_or(0),
            grh: (path.global != 0).then(|| Grh {
                traffic_class: path.traffic_class,
                flow_label: path.flow_label,
                hop_limit: path.hop_limit,
                source: self.gid(path.source_gid_index.into()).unwrap_or_default(),
                destination: path.destination_gid,
            }),
        }
    }
}
