// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The layout of PortInfo, and which of its values a manager may set.

use super::{virtual_lanes::ARBITRATION_ENTRIES, MadStatus};
use crate::wire::mad::Field;

pub type Record = [u8; 64];

pub const M_KEY: Field = Field(0, 64);
pub const GID_PREFIX: Field = Field(64, 64);
pub const LID: Field = Field(128, 16);
pub const SM_LID: Field = Field(144, 16);
pub const CAPABILITIES: Field = Field(160, 32);
pub const M_KEY_LEASE: Field = Field(208, 16);
pub const LOCAL_PORT: Field = Field(224, 8);
pub const WIDTH_ENABLED: Field = Field(232, 8);
pub const WIDTH_SUPPORTED: Field = Field(240, 8);
pub const WIDTH_ACTIVE: Field = Field(248, 8);
pub const STATE: Field = Field(260, 4);
pub const PHYSICAL_STATE: Field = Field(264, 4);
pub const DOWN_DEFAULT: Field = Field(268, 4);
pub const M_KEY_PROTECTION: Field = Field(272, 2);
pub const LMC: Field = Field(277, 3);
pub const NEIGHBOUR_MTU: Field = Field(288, 4);
pub const SM_SL: Field = Field(292, 4);
pub const VL_CAPACITY: Field = Field(296, 4);
pub const VL_HIGH_LIMIT: Field = Field(304, 8);
pub const ARBITRATION_HIGH_CAPACITY: Field = Field(312, 8);
pub const ARBITRATION_LOW_CAPACITY: Field = Field(320, 8);
pub const MTU_CAPACITY: Field = Field(332, 4);
pub const HEAD_OF_QUEUE_LIFETIME: Field = Field(339, 5);
pub const OPERATIONAL_VLS: Field = Field(344, 4);
pub const ENFORCES_INBOUND: Field = Field(348, 1);
pub const ENFORCES_OUTBOUND: Field = Field(349, 1);
pub const M_KEY_VIOLATIONS: Field = Field(352, 16);
pub const P_KEY_VIOLATIONS: Field = Field(368, 16);
pub const Q_KEY_VIOLATIONS: Field = Field(384, 16);
pub const GUID_CAPACITY: Field = Field(400, 8);
pub const CLIENT_REREGISTER: Field = Field(408, 1);
pub const SUBNET_TIMEOUT: Field = Field(411, 5);
pub const RESPONSE_TIME: Field = Field(419, 5);
pub const CAPABILITIES_2: Field = Field(480, 16);

// Each has the supported speeds, the enabled ones and the active one.
pub const SPEEDS: [Field; 3] = [Field(256, 4), Field(284, 4), Field(280, 4)];
pub const EXTENDED_SPEEDS: [Field; 3] = [Field(500, 4), Field(507, 5), Field(496, 4)];
pub const EXTENDED_SPEEDS_2: [Field; 3] = [Field(451, 2), Field(453, 3), Field(449, 2)];
/// In [`EXTENDED_SPEEDS_2`].
pub const XDR: u64 = 1;
/// Enables none of [`EXTENDED_SPEEDS`].
const NO_EXTENDED_SPEEDS: u64 = 30;

/// The last two are VLStallCount, and LocalPhyErrors with OverrunErrors. They have no effect.
const COMMON_FIELDS: [Field; 4] = [
    VL_HIGH_LIMIT,
    HEAD_OF_QUEUE_LIFETIME,
    Field(336, 3),
    Field(424, 8),
];

const SWITCH_PORT_FIELDS: [Field; 2] = [ENFORCES_INBOUND, ENFORCES_OUTBOUND];

/// The fields that a switch's external ports lack.
const END_PORT_FIELDS: [Field; 12] = [
    M_KEY,
    GID_PREFIX,
    LID,
    SM_LID,
    M_KEY_LEASE,
    M_KEY_PROTECTION,
    LMC,
    SM_SL,
    M_KEY_VIOLATIONS,
    P_KEY_VIOLATIONS,
    Q_KEY_VIOLATIONS,
    SUBNET_TIMEOUT,
];

// Physical states.
pub const POLLING: u64 = 2;
pub const DISABLED: u64 = 3;
pub const LINK_UP: u64 = 5;

const MTU_4096: u64 = 5;
const EIGHT_VLS: u64 = 4;
const FIRST_MULTICAST_LID: u64 = 0xc000;

/// The PortInfo of an unconfigured port whose link is down, without widths and speeds.
pub(super) fn initial() -> Record {
    let mut record = [0; 64];
    let values = [
        (STATE, 1),
        (PHYSICAL_STATE, POLLING),
        (DOWN_DEFAULT, POLLING),
        (NEIGHBOUR_MTU, MTU_4096),
        (MTU_CAPACITY, MTU_4096),
        (VL_CAPACITY, EIGHT_VLS),
        (OPERATIONAL_VLS, EIGHT_VLS),
        (ARBITRATION_HIGH_CAPACITY, ARBITRATION_ENTRIES as u64),
        (ARBITRATION_LOW_CAPACITY, ARBITRATION_ENTRIES as u64),
        (HEAD_OF_QUEUE_LIFETIME, 18),
        (SUBNET_TIMEOUT, 18),
        (RESPONSE_TIME, 16),
    ];
    for (field, value) in values {
        field.set(&mut record, value);
    }
    record
}

/// `current` after a Set of `wanted`, except for the port's states.
pub(super) fn merged(
    mut current: Record,
    wanted: &[u8],
    is_end_port: bool,
) -> Result<Record, MadStatus> {
    let own: &[Field] = match is_end_port {
        true => &END_PORT_FIELDS,
        false => &SWITCH_PORT_FIELDS,
    };
    for field in COMMON_FIELDS.iter().chain(own) {
        field.set(&mut current, field.get(wanted));
    }
    let last_lid = LID.get(&current) + (1 << LMC.get(&current)) - 1;
    if last_lid.max(SM_LID.get(&current)) >= FIRST_MULTICAST_LID {
        return Err(MadStatus::BadValue);
    }

    // In the other fields, zero means no change. Widths and speeds apply from the next training.
    let enabling = [SPEEDS, EXTENDED_SPEEDS, EXTENDED_SPEEDS_2]
        .map(|[supported, enabled, _]| (supported, enabled));
    for (supported, enabled) in enabling
        .into_iter()
        .chain([(WIDTH_SUPPORTED, WIDTH_ENABLED)])
    {
        let supported = supported.get(&current);
        let value = match enabled.get(wanted) {
            0 => continue,
            all if all == enabled.max() || supported == 0 => supported,
            NO_EXTENDED_SPEEDS if enabled == EXTENDED_SPEEDS[1] => 0,
            some if some & !supported == 0 => some,
            _ => return Err(MadStatus::BadValue),
        };
        enabled.set(&mut current, value);
    }
    for (field, most) in [
        (DOWN_DEFAULT, POLLING),
        (NEIGHBOUR_MTU, MTU_4096),
        (OPERATIONAL_VLS, EIGHT_VLS),
    ] {
        match field.get(wanted) {
            0 => {}
            value if value <= most => field.set(&mut current, value),
            _ => return Err(MadStatus::BadValue),
        }
    }
    Ok(current)
}
