// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The layout of PortInfo, and which of its values a manager may set.

use super::MadStatus;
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
pub const SPEED_SUPPORTED: Field = Field(256, 4);
pub const STATE: Field = Field(260, 4);
pub const PHYSICAL_STATE: Field = Field(264, 4);
pub const DOWN_DEFAULT: Field = Field(268, 4);
pub const M_KEY_PROTECTION: Field = Field(272, 2);
pub const LMC: Field = Field(277, 3);
pub const SPEED_ACTIVE: Field = Field(280, 4);
pub const SPEED_ENABLED: Field = Field(284, 4);
pub const NEIGHBOUR_MTU: Field = Field(288, 4);
pub const SM_SL: Field = Field(292, 4);
pub const VL_CAPACITY: Field = Field(296, 4);
pub const MTU_CAPACITY: Field = Field(332, 4);
pub const OPERATIONAL_VLS: Field = Field(344, 4);
pub const M_KEY_VIOLATIONS: Field = Field(352, 16);
pub const P_KEY_VIOLATIONS: Field = Field(368, 16);
pub const Q_KEY_VIOLATIONS: Field = Field(384, 16);
pub const GUID_CAPACITY: Field = Field(400, 8);
pub const CLIENT_REREGISTER: Field = Field(408, 1);
pub const SUBNET_TIMEOUT: Field = Field(411, 5);
pub const RESPONSE_TIME: Field = Field(419, 5);

/// VLHighLimit; VLStallCount and HOQLife; LocalPhyErrors and OverrunErrors. These are stored, and
/// have no effect.
const STORED_ONLY: [Field; 3] = [Field(304, 8), Field(336, 8), Field(424, 8)];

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
const WIDTH_4X: u64 = 2;
const SPEED_QDR: u64 = 4;
/// 1X and 4X.
const WIDTHS: u64 = 3;
/// SDR, DDR and QDR.
const SPEEDS: u64 = 7;
const FIRST_MULTICAST_LID: u64 = 0xc000;

/// The PortInfo of an unconfigured port whose link is down.
pub(super) fn initial() -> Record {
    let mut record = [0; 64];
    let values = [
        (WIDTH_ENABLED, WIDTHS),
        (WIDTH_SUPPORTED, WIDTHS),
        (WIDTH_ACTIVE, WIDTH_4X),
        (SPEED_SUPPORTED, SPEEDS),
        (SPEED_ENABLED, SPEEDS),
        (SPEED_ACTIVE, SPEED_QDR),
        (STATE, 1),
        (PHYSICAL_STATE, POLLING),
        (DOWN_DEFAULT, POLLING),
        (NEIGHBOUR_MTU, MTU_4096),
        (MTU_CAPACITY, MTU_4096),
        (VL_CAPACITY, 1),
        (OPERATIONAL_VLS, 1),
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
    let addressed = END_PORT_FIELDS.iter().filter(|_| is_end_port);
    for field in STORED_ONLY.iter().chain(addressed) {
        field.set(&mut current, field.get(wanted));
    }
    let last_lid = LID.get(&current) + (1 << LMC.get(&current)) - 1;
    if last_lid.max(SM_LID.get(&current)) >= FIRST_MULTICAST_LID {
        return Err(MadStatus::BadValue);
    }

    // In these fields, zero means no change. The link trains only as 4X QDR, with one data VL.
    let enabling = |field: Field, supported: u64, needed: u64| match field.get(wanted) {
        all if all == field.max() => (field, supported, true),
        some => (field, some, some & needed != 0 && some & !supported == 0),
    };
    let within = |field: Field, most: u64| (field, field.get(wanted), field.get(wanted) <= most);
    let optional = [
        enabling(WIDTH_ENABLED, WIDTHS, WIDTH_4X),
        enabling(SPEED_ENABLED, SPEEDS, SPEED_QDR),
        within(DOWN_DEFAULT, POLLING),
        within(NEIGHBOUR_MTU, MTU_4096),
        within(OPERATIONAL_VLS, 1),
    ];
    for (field, value, is_valid) in optional.into_iter().filter(|entry| entry.1 != 0) {
        if !is_valid {
            return Err(MadStatus::BadValue);
        }
        field.set(&mut current, value);
    }
    Ok(current)
}
