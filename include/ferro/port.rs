// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Ports. They are numbered from 1, and their attributes are coded as in InfiniBand's PortInfo.

/// The size of a management datagram.
pub const MAD_BYTES: usize = 256;
/// The size of a node's description.
pub const DESCRIPTION_BYTES: usize = 64;

/// In a field for a VLAN id: the frames have no tag.
pub const NO_VLAN: u16 = 0xffff;

/// An Ethernet address.
pub type Mac = [u8; 6];

/// How a node describes itself after a reset.
pub const DEFAULT_DESCRIPTION: [u8; DESCRIPTION_BYTES] = description("Ferro HCA");

/// A description of at most [`DESCRIPTION_BYTES`], padded with zeros.
pub const fn description(text: &str) -> [u8; DESCRIPTION_BYTES] {
    let mut padded = [0; DESCRIPTION_BYTES];
    let mut place = 0;
    while place < text.len() && place < DESCRIPTION_BYTES {
        padded[place] = text.as_bytes()[place];
        place += 1;
    }
    padded
}

/// Whether the device's agents take a management datagram. Others are for software.
pub fn is_for_agents(mad: &[u8; MAD_BYTES]) -> bool {
    const LID_ROUTED: u8 = 0x01;
    const PERFORMANCE: u8 = 0x04;
    const DIRECTED: u8 = 0x81;
    const GET: u8 = 0x01;
    const SET: u8 = 0x02;
    const TRAP_REPRESS: u8 = 0x07;
    /// The one attribute that a subnet manager answers for.
    const SM_INFO: u16 = 0x20;

    let (class, method, attribute) = (mad[1], mad[3], u16::from_be_bytes([mad[16], mad[17]]));
    match (class, method) {
        (LID_ROUTED | DIRECTED, GET | SET) => attribute != SM_INFO,
        (LID_ROUTED | DIRECTED, TRAP_REPRESS) | (PERFORMANCE, GET | SET) => true,
        _ => false,
    }
}

layout! {
    /// The attributes of a port.
    struct PortInfo[64] {
        0 => capabilities: u32,
        4 => bad_pkeys: u32,
        8 => qkey_violations: u32,
        12 => lid: u16,
        14 => sm_lid: u16,
        /// A [`PortState`].
        16 => state: u8,
        17 => physical_state: u8,
        18 => lmc: u8,
        19 => sm_service_level: u8,
        20 => max_mtu: u8,
        21 => active_mtu: u8,
        22 => active_width: u8,
        23 => active_speed: u8,
        24 => virtual_lanes: u8,
        25 => subnet_timeout: u8,
        /// On RoCE: the permanent address of the network interface that shares the port.
        26 => mac: Mac,
        /// Unless it is zero, the speed, whose code is then too large for `active_speed`.
        32 => extended_speed: u16,
    }
}

numbered! {
    /// The logical state of a port.
    enum PortState: u8 {
        Down = 1,
        Init = 2,
        Armed = 3,
        Active = 4,
    }
}
