// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A port as a subnet manager sees and sets it.

mod partitions;
mod settings;
mod training;

pub(super) use settings::MKeyAccess;

use super::{
    counters::PortCounters,
    port_info::{self as info, Record},
    traps::{Trap, Traps},
    virtual_lanes::{ArbitrationTables, LaneTables},
    LinkMode,
};
use crate::{
    wire::{mad::Field, mtu_bytes, Gid, Packet, MANAGEMENT_VL},
    Nanos,
};

use std::collections::BTreeSet;

/// The length of a P_Key table.
pub const PKEYS: u16 = 16;
/// The length of a GUID table, and so of a GID table.
pub const GUIDS: u16 = 8;

const LINK_LOCAL_PREFIX: u64 = 0xfe80 << 48;

/// Traps, SL-to-VL tables, system image GUID, and notices of changes to the capabilities and the
/// description.
const AGENT_CAPABILITIES: u32 = (1 << 3) | (1 << 6) | (1 << 11) | (1 << 22) | (1 << 26);
/// A larger HOQLife is for ever.
const MAX_LIFETIME: u64 = 19;

/// The logical state of a port, coded as in PortInfo.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortState {
    Down = 1,
    Init,
    Armed,
    Active,
}

impl PortState {
    #[inline]
    fn from_raw(code: u8) -> Option<Self> {
        [Self::Down, Self::Init, Self::Armed, Self::Active]
            .get(usize::from(code).wrapping_sub(1))
            .copied()
    }
}

/// A change to a port that software gets an asynchronous event for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PortEvent {
    PortError,
    LidChange,
    PkeyChange,
    GidChange,
    SmChange,
    ClientReregister,
    PortActive,
}

/// The kind of key that was wrong in a packet.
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
    pub(super) lanes: LaneTables,
    mode: LinkMode,
    /// `None` unless the port supports FDR10.
    is_fdr10_enabled: Option<bool>,
    /// The capabilities that software cannot clear.
    fixed_capabilities: u32,
    pub counters: PortCounters,
    pub traps: Traps,
    /// Whether the port becomes active by itself, for a subnet without a manager.
    activates_itself: bool,
    /// Whether the link has been told to go down and train again.
    retraining: bool,
    /// When the M_Key lease expires, unless an SMP with the right key comes first.
    lease_ends: Option<Nanos>,
    /// The events that software has yet to get.
    events: BTreeSet<PortEvent>,
}

impl ManagedPort {
    /// An external port of a switch, which has no LID.
    pub fn external(best: LinkMode) -> Self {
        let mut port = Self {
            lanes: LaneTables::default(),
            mode: best,
            is_fdr10_enabled: None,
            fixed_capabilities: AGENT_CAPABILITIES,
            info: info::initial(),
            pkeys: Default::default(),
            guids: Default::default(),
            counters: PortCounters::default(),
            traps: Traps::default(),
            activates_itself: false,
            retraining: false,
            lease_ends: None,
            events: BTreeSet::new(),
        };
        port.support(best);
        port
    }

    /// An end port, in the default partition.
    pub fn addressed(guid: u64, best: LinkMode) -> Self {
        let mut port = Self::external(best);
        (port.guids[0], port.pkeys[0]) = (guid, 0xffff);
        port.set(info::GID_PREFIX, LINK_LOCAL_PREFIX);
        port.set(info::GUID_CAPACITY, GUIDS.into());
        port.set(info::CAPABILITIES, port.fixed_capabilities.into());
        port
    }

    /// Configures the port without a subnet manager. It is then active whenever its link is up.
    pub fn preassign(&mut self, lid: u16, pkeys: &[u16]) {
        self.set(info::LID, lid.into());
        self.pkeys[..pkeys.len()].copy_from_slice(pkeys);
        self.activates_itself = true;
    }

    /// A field of the [PortInfo](info).
    #[inline]
    pub fn get(&self, field: Field) -> u64 {
        field.get(&self.info)
    }

    fn set(&mut self, field: Field, value: u64) {
        field.set(&mut self.info, value);
    }

    /// The next event for software. PortError comes before PortActive.
    #[inline]
    pub fn take_event(&mut self) -> Option<PortEvent> {
        self.events.pop_first()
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
            (false, true) => _ = self.events.insert(PortEvent::PortActive),
            (true, false) => _ = self.events.insert(PortEvent::PortError),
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

    /// The link's MTU in bytes.
    #[inline]
    pub fn mtu(&self) -> u32 {
        mtu_bytes(self.get(info::NEIGHBOUR_MTU))
    }

    /// Sets the link's MTU, by its code, where no subnet manager does.
    pub fn set_mtu(&mut self, code: u8) {
        self.set(info::NEIGHBOUR_MTU, code.into());
    }

    #[inline]
    pub fn fits_mtu(&self, packet: &Packet) -> bool {
        packet.header.packet_bytes() <= self.mtu()
    }

    /// The VL of an outgoing packet, which at a switch came in by `ingress`. `None` if the SL-to-VL
    /// table discards it.
    #[inline]
    pub fn lane_of(&self, ingress: u8, packet: &Packet) -> Option<u8> {
        match packet.is_subnet_management() {
            true => Some(MANAGEMENT_VL),
            false => self.data_lane(ingress, packet.route.service_level),
        }
    }

    #[inline]
    pub fn data_lane(&self, ingress: u8, service_level: u8) -> Option<u8> {
        (self.lanes).lane(ingress, service_level, self.operational_lanes())
    }

    #[inline]
    pub(super) fn operational_lanes(&self) -> u8 {
        1 << (self.get(info::OPERATIONAL_VLS) - 1)
    }

    /// The arbitration tables, and VLHighLimit.
    pub fn arbitration(&self) -> (&ArbitrationTables, u8) {
        (&self.lanes.arbitration, self.get(info::VL_HIGH_LIMIT) as u8)
    }

    /// How long a packet may wait at the head of a switch's queue, unless that is for ever.
    pub fn head_of_queue_lifetime(&self) -> Option<Nanos> {
        let code = self.get(info::HEAD_OF_QUEUE_LIFETIME);
        (code <= MAX_LIFETIME).then(|| 4096 << code)
    }

    #[inline]
    pub fn link_is_up(&self) -> bool {
        self.state() != PortState::Down
    }

    #[inline]
    pub fn is_enabled(&self) -> bool {
        self.get(info::PHYSICAL_STATE) != info::DISABLED
    }

    /// Enables or disables the port. The link follows at the next [`Self::set_link`].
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

    /// Takes the link down, to train again.
    pub fn retrain(&mut self) {
        self.retraining = true;
    }

    #[inline]
    pub fn is_retraining(&self) -> bool {
        self.retraining
    }

    pub fn take_retraining(&mut self) -> bool {
        std::mem::take(&mut self.retraining)
    }

    /// Sets the state of the physical link, and says whether that has changed.
    #[inline]
    pub fn set_link(&mut self, up: bool) -> bool {
        if up == self.link_is_up() {
            return false;
        }
        self.enter(match (up, self.activates_itself) {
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
        self.counters
            .add(super::PortCounter::LinkDowned, (!up).into());
        true
    }

    #[inline]
    pub fn lid(&self) -> u16 {
        self.get(info::LID) as u16
    }

    pub(super) fn sm_lid(&self) -> u16 {
        self.get(info::SM_LID) as u16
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

    /// An empty entry has the subnet prefix too, since Linux reads the prefix from the last entry.
    pub fn gid(&self, index: u16) -> Option<Gid> {
        let guid = *self.guids.get(usize::from(index))?;
        let prefix = self.get(info::GID_PREFIX);
        Some(((u128::from(prefix) << 64) | u128::from(guid)).to_be_bytes())
    }

    /// Whether this is one of the port's GIDs, under the subnet's prefix or the link-local one.
    pub fn has_gid(&self, gid: Gid) -> bool {
        let gid = u128::from_be_bytes(gid);
        let (prefix, guid) = ((gid >> 64) as u64, gid as u64);
        [LINK_LOCAL_PREFIX, self.get(info::GID_PREFIX)].contains(&prefix)
            && guid != 0
            && self.guids.contains(&guid)
    }

    /// Queues a trap, if there is a manager to send it to.
    pub fn raise(&mut self, trap: Trap) {
        if self.sm_lid() != 0 {
            self.traps.queue(trap);
        }
    }

    fn count(&mut self, violations: Field, packets: u32) {
        let sum = self.get(violations) + u64::from(packets);
        self.set(violations, sum.min(violations.max()));
    }

    /// Counts a P_Key or Q_Key violation, and queues its trap.
    pub fn record_violation(&mut self, violation: Violation, packet: &Packet) {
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

    /// Sets the capability mask. The agent's own bits stay set.
    pub fn set_capabilities(&mut self, capabilities: u32) {
        let capabilities = capabilities | self.fixed_capabilities;
        if capabilities != self.capabilities() {
            self.set(info::CAPABILITIES, capabilities.into());
            self.trap_local_change(false);
        }
    }

    /// Queues trap 144, for new capabilities or a new node description.
    pub fn trap_local_change(&mut self, description: bool) {
        let capabilities = self.capabilities();
        self.raise(Trap::LocalChange {
            capabilities,
            description,
        });
    }
}
