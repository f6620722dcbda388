// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A port as a subnet manager sees and sets it.

mod settings;

pub(super) use settings::Clearance;

use super::{
    performance::Traffic,
    port_info::{self as info, Record},
    traps::{Trap, Traps},
};
use crate::{
    wire::{mad::Field, Gid, Packet},
    Nanos,
};
use ferro_abi::{
    event::EventKind,
    port::{PortInfo, PortState},
};

/// The length of a P_Key table.
pub const PKEYS: u16 = 16;
/// The length of a GUID table, and so of a GID table.
pub const GUIDS: u16 = 8;

const LINK_LOCAL_PREFIX: u64 = 0xfe80 << 48;
const FULL_MEMBER: u16 = 0x8000;

/// Traps, system image GUID, and notices of changes to the capabilities and the description.
const AGENT_CAPABILITIES: u32 = (1 << 3) | (1 << 11) | (1 << 22) | (1 << 26);

/// A key that a packet got wrong.
#[derive(Clone, Copy, Debug)]
pub enum Violation {
    PKey,
    QKey,
}

#[derive(Clone, Debug)]
pub struct ManagedPort {
    info: Record,
    pub(super) pkeys: [u16; PKEYS as usize],
    /// The first is the port's own, and zero in a switch's external port. Zero is an empty entry.
    pub(super) guids: [u64; GUIDS as usize],
    pub traffic: Traffic,
    pub traps: Traps,
    /// Whether the port becomes active by itself, for a subnet without a manager.
    self_starting: bool,
    /// Whether the link has been told to go down and train again.
    retraining: bool,
    /// When the M_Key stops hiding the port, unless its holder shows up.
    lease_ends: Option<Nanos>,
    /// What software has yet to hear of: a bit for each [`EventKind`].
    changes: u32,
}

impl ManagedPort {
    /// A switch's port that has a cable and no address.
    pub fn external() -> Self {
        Self {
            info: info::initial(),
            pkeys: Default::default(),
            guids: Default::default(),
            traffic: Traffic::default(),
            traps: Traps::default(),
            self_starting: false,
            retraining: false,
            lease_ends: None,
            changes: 0,
        }
    }

    /// A port that gets an address, in the default partition.
    pub fn addressed(guid: u64) -> Self {
        let mut port = Self::external();
        (port.guids[0], port.pkeys[0]) = (guid, 0xffff);
        port.set(info::GID_PREFIX, LINK_LOCAL_PREFIX);
        port.set(info::GUID_CAPACITY, GUIDS.into());
        port.set(info::CAPABILITIES, AGENT_CAPABILITIES.into());
        port
    }

    /// Does a manager's work in advance, and makes the port active whenever its link is up.
    pub fn preassigned(mut self, lid: u16, pkeys: &[u16]) -> Self {
        self.set(info::LID, lid.into());
        self.pkeys[..pkeys.len()].copy_from_slice(pkeys);
        Self {
            self_starting: true,
            ..self
        }
    }

    #[inline]
    fn get(&self, field: Field) -> u64 {
        field.get(&self.info)
    }

    fn set(&mut self, field: Field, value: u64) {
        field.set(&mut self.info, value);
    }

    fn announce(&mut self, change: EventKind) {
        self.changes |= 1 << change as u8;
    }

    /// What has changed since the last call. A failure comes before the recovery from it.
    pub fn take_changes(&mut self) -> impl Iterator<Item = EventKind> {
        use EventKind::*;
        let changes = std::mem::take(&mut self.changes);
        let order = [
            PortError,
            LidChange,
            PkeyChange,
            GidChange,
            SmChange,
            ClientReregister,
            PortActive,
        ];
        order
            .into_iter()
            .filter(move |&kind| changes & (1 << kind as u8) != 0)
    }

    #[inline]
    pub fn state(&self) -> PortState {
        PortState::from_raw(self.get(info::STATE) as u8).unwrap_or(PortState::Down)
    }

    fn enter(&mut self, state: PortState) {
        match (
            self.state() == PortState::Active,
            state == PortState::Active,
        ) {
            (false, true) => self.announce(EventKind::PortActive),
            (true, false) => self.announce(EventKind::PortError),
            _ => {}
        }
        self.set(info::STATE, state as u64);
    }

    #[inline]
    pub fn can_send(&self, packet: &Packet) -> bool {
        self.state() == PortState::Active || (packet.is_subnet_management() && self.link_is_up())
    }

    #[inline]
    pub fn can_receive(&self, packet: &Packet) -> bool {
        self.state() == PortState::Armed || self.can_send(packet)
    }

    /// The most payload that a packet on the link may have.
    #[inline]
    pub fn mtu(&self) -> u32 {
        128 << self.get(info::NEIGHBOUR_MTU)
    }

    #[inline]
    pub fn fits_mtu(&self, packet: &Packet) -> bool {
        packet.header.packet_bytes() <= self.mtu()
    }

    #[inline]
    pub fn link_is_up(&self) -> bool {
        self.state() != PortState::Down
    }

    pub fn is_enabled(&self) -> bool {
        self.get(info::PHYSICAL_STATE) != info::DISABLED
    }

    /// Allows or forbids the link. It follows once [`Self::set_link`] has heard from both ends.
    pub fn set_enabled(&mut self, enabled: bool) {
        if enabled != self.is_enabled() {
            self.set(
                info::PHYSICAL_STATE,
                if enabled {
                    info::POLLING
                } else {
                    info::DISABLED
                },
            );
            self.retrain();
        }
    }

    /// Has the link go down, if only for a moment.
    pub fn retrain(&mut self) {
        self.retraining = true;
    }

    pub fn take_retraining(&mut self) -> bool {
        std::mem::take(&mut self.retraining)
    }

    /// Follows the physical link, and says whether that has changed.
    pub fn set_link(&mut self, up: bool) -> bool {
        if up == self.link_is_up() {
            return false;
        }
        self.enter(match (up, self.self_starting) {
            (true, true) => PortState::Active,
            (true, false) => PortState::Init,
            (false, _) => PortState::Down,
        });
        if self.is_enabled() {
            self.set(
                info::PHYSICAL_STATE,
                if up { info::LINK_UP } else { info::POLLING },
            );
        }
        self.traffic.add(super::Tally::LinkDowned, (!up).into());
        true
    }

    #[inline]
    pub fn lid(&self) -> u16 {
        self.get(info::LID) as u16
    }

    pub(super) fn manager_lid(&self) -> u16 {
        self.get(info::MANAGER_LID) as u16
    }

    /// The bits of a LID that choose among this port's LIDs.
    #[inline]
    pub fn path_bits(&self, lid: u16) -> u8 {
        (lid & ((1 << self.get(info::LMC)) - 1)) as u8
    }

    #[inline]
    pub fn has_lid(&self, lid: u16) -> bool {
        lid != 0 && lid - u16::from(self.path_bits(lid)) == self.lid()
    }

    /// An empty entry has the prefix too: Linux takes the subnet's from the last one.
    pub fn gid(&self, index: u16) -> Option<Gid> {
        let guid = *self.guids.get(usize::from(index))?;
        let prefix = self.get(info::GID_PREFIX);
        Some(((u128::from(prefix) << 64) | u128::from(guid)).to_be_bytes())
    }

    /// A port answers to its GUIDs under the link-local prefix too.
    pub fn has_gid(&self, gid: Gid) -> bool {
        let gid = u128::from_be_bytes(gid);
        let (prefix, guid) = ((gid >> 64) as u64, gid as u64);
        [LINK_LOCAL_PREFIX, self.get(info::GID_PREFIX)].contains(&prefix)
            && guid != 0
            && self.guids.contains(&guid)
    }

    #[inline]
    pub fn pkey(&self, index: u16) -> Option<u16> {
        self.pkeys.get(usize::from(index)).copied()
    }

    /// Whether a QP with this P_Key index may hear a packet: one of the two is a full member.
    #[inline]
    pub fn shares_partition(&self, index: u16, pkey: u16) -> bool {
        self.pkey(index).is_some_and(|own| {
            let partition = own & !FULL_MEMBER;
            partition != 0 && partition == pkey & !FULL_MEMBER && (own | pkey) & FULL_MEMBER != 0
        })
    }

    /// The entry that best matches a packet's P_Key: a full membership before a limited one.
    pub fn partition_of(&self, pkey: u16) -> Option<u16> {
        let matching = (0..PKEYS).filter(|&index| self.shares_partition(index, pkey));
        matching.min_by_key(|&index| !self.pkeys[usize::from(index)])
    }

    /// Queues a trap, if there is a manager to send it to.
    pub fn raise(&mut self, trap: Trap) {
        if self.manager_lid() != 0 {
            self.traps.queue(trap);
        }
    }

    fn count(&mut self, violations: Field, packets: u32) {
        let sum = self.get(violations) + u64::from(packets);
        self.set(violations, sum.min(violations.max()));
    }

    /// Counts a packet that was dropped for its key, and tells the manager.
    pub fn note_violation(&mut self, violation: Violation, packet: &Packet) {
        let counter = match violation {
            Violation::PKey => info::P_KEY_VIOLATIONS,
            Violation::QKey => info::Q_KEY_VIOLATIONS,
        };
        self.count(counter, packet.header.packets);
        self.raise(Trap::BadKey(violation, *packet));
    }

    pub fn capabilities(&self) -> u32 {
        self.get(info::CAPABILITIES) as u32
    }

    /// Sets the capabilities that are not the agent's own.
    pub fn set_capabilities(&mut self, capabilities: u32) {
        let capabilities = capabilities | AGENT_CAPABILITIES;
        if capabilities != self.capabilities() {
            self.set(info::CAPABILITIES, capabilities.into());
            self.note_local_change(false);
        }
    }

    /// Tells the manager of new capabilities, or of a new node description.
    pub fn note_local_change(&mut self, description: bool) {
        let capabilities = self.capabilities();
        self.raise(Trap::LocalChange {
            capabilities,
            description,
        });
    }

    /// The port as the driver sees it.
    pub fn summary(&self) -> PortInfo {
        let byte = |field| self.get(field) as u8;
        PortInfo {
            capabilities: self.capabilities(),
            bad_pkeys: self.get(info::P_KEY_VIOLATIONS) as u32,
            qkey_violations: self.get(info::Q_KEY_VIOLATIONS) as u32,
            lid: self.lid(),
            sm_lid: self.manager_lid(),
            state: byte(info::STATE),
            physical_state: byte(info::PHYSICAL_STATE),
            lmc: byte(info::LMC),
            sm_service_level: byte(info::MANAGER_SL),
            max_mtu: byte(info::MTU_CAPACITY),
            active_mtu: byte(info::NEIGHBOUR_MTU),
            active_width: byte(info::WIDTH_ACTIVE),
            active_speed: byte(info::SPEED_ACTIVE),
            virtual_lanes: byte(info::VL_CAPACITY),
            subnet_timeout: byte(info::SUBNET_TIMEOUT),
            ..PortInfo::default()
        }
    }
}
