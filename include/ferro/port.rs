// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Ports. They are numbered from 1, and their attributes are coded as in InfiniBand's PortInfo.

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
