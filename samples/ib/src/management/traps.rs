// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Traps: a node's unsolicited notices to its subnet manager.

use super::{NodeKind, Violation};
use crate::{
    wire::{
        mad::{class, method, Field, Mad},
        Body, Packet,
    },
    Nanos,
};

const NOTICE: u16 = 0x02;
/// A trap is repeated at this interval until it is repressed, up to [`MAX_SENDS`] times.
const INTERVAL: Nanos = 1_000_000_000;
const MAX_SENDS: u8 = 8;

#[derive(Clone, Debug)]
pub enum Trap {
    LinkChange,
    /// A port has passed its threshold of physical errors.
    LinkIntegrity(u8),
    /// A port has passed its threshold of buffer overruns.
    ExcessiveOverruns(u8),
    LocalChange {
        capabilities: u32,
        description: bool,
    },
    BadMKey {
        source_lid: u16,
        request: Box<Mad>,
    },
    BadKey(Violation, Packet),
    /// A port of a switch has discarded a packet for its P_Key.
    SwitchBadPKey(u8, Packet),
}

impl Trap {
    /// The trap's number and type: urgent, informational or security.
    fn kind(&self) -> (u16, u8) {
        match self {
            Self::LinkChange => (128, 1),
            Self::LinkIntegrity(_) => (129, 1),
            Self::ExcessiveOverruns(_) => (130, 1),
            Self::LocalChange { .. } => (144, 4),
            Self::BadMKey { .. } => (256, 2),
            Self::BadKey(Violation::PKey, _) => (257, 2),
            Self::BadKey(Violation::QKey, _) => (258, 2),
            Self::SwitchBadPKey(..) => (259, 2),
        }
    }

    fn write_notice(&self, data: &mut [u8], producer: NodeKind, lid: u16) {
        let mut put = |bit, width, value| Field(bit, width).set(data, value);
        let (number, severity) = self.kind();
        // The top bit says that the notice is a generic one.
        put(0, 8, 0x80 | u64::from(severity));
        put(8, 24, producer as u64);
        put(32, 16, number.into());
        put(48, 16, lid.into());
        match self {
            Self::LinkChange => put(80, 16, lid.into()),
            Self::LinkIntegrity(port) | Self::ExcessiveOverruns(port) => {
                put(96, 16, lid.into());
                put(112, 8, (*port).into());
            }
            Self::LocalChange {
                capabilities,
                description,
            } => {
                put(96, 16, lid.into());
                put(127, 1, (*description).into());
                put(128, 32, (*capabilities).into());
                put(175, 1, (*description).into());
            }
            Self::BadMKey {
                source_lid,
                request,
            } => {
                put(96, 16, (*source_lid).into());
                put(128, 8, request.get(Mad::METHOD));
                put(144, 16, request.get(Mad::ATTRIBUTE));
                put(160, 32, request.get(Mad::MODIFIER));
                put(192, 64, request.get(Mad::M_KEY));
            }
            Self::BadKey(_, Packet { route, header })
            | Self::SwitchBadPKey(_, Packet { route, header }) => {
                let (qkey, source_qpn) = match header.body {
                    Body::Datagram {
                        qkey, source_qpn, ..
                    } => (qkey, source_qpn),
                    _ => (0, 0),
                };
                put(96, 16, route.source_lid.into());
                put(112, 16, route.destination_lid.into());
                // Where the key's field ends.
                let end = match self {
                    Self::SwitchBadPKey(port, _) => {
                        // DataValid has a bit for each field, and two of them for the GIDs.
                        put(80, 16, if route.grh.is_some() { 0xff00 } else { 0xfc00 });
                        put(464, 16, lid.into());
                        put(480, 8, (*port).into());
                        144
                    }
                    _ => 160,
                };
                match self {
                    Self::BadKey(Violation::QKey, _) => put(128, 32, qkey.into()),
                    _ => put(end - 16, 16, route.pkey.into()),
                }
                put(end, 4, route.service_level.into());
                put(end + 8, 24, source_qpn.into());
                put(end + 40, 24, header.destination_qpn.into());
                if let Some(grh) = route.grh {
                    let gids = [grh.source, grh.destination];
                    data[end / 8 + 8..][..32].copy_from_slice(gids.as_flattened());
                }
            }
        }
    }
}

#[derive(Clone, Debug)]
struct Pending {
    trap: Trap,
    transaction: u64,
    due: Nanos,
    sends_left: u8,
}

/// The traps that a port's manager has not yet repressed: at most one of each number.
#[derive(Clone, Debug, Default)]
pub struct Traps {
    pending: Vec<Pending>,
    transactions: u64,
    /// Violations of keys and thresholds may come in floods, so their traps are rate-limited even
    /// when repressed.
    next_violation_trap: Nanos,
}

impl Traps {
    pub(super) fn queue(&mut self, mut trap: Trap) {
        let is_violation = !matches!(trap, Trap::LinkChange | Trap::LocalChange { .. });
        if let Some(place) = self
            .pending
            .iter()
            .position(|old| old.trap.kind() == trap.kind())
        {
            if is_violation {
                return;
            }
            let old = self.pending.swap_remove(place).trap;
            if let (
                Trap::LocalChange {
                    description: true, ..
                },
                Trap::LocalChange { description, .. },
            ) = (old, &mut trap)
            {
                *description = true;
            }
        }
        self.transactions += 1;
        self.pending.push(Pending {
            trap,
            transaction: self.transactions,
            due: if is_violation {
                self.next_violation_trap
            } else {
                0
            },
            sends_left: MAX_SENDS,
        });
    }

    pub(super) fn repress(&mut self, transaction: u64) {
        self.pending
            .retain(|pending| pending.transaction != transaction);
    }

    #[inline]
    pub fn next_due(&self) -> Option<Nanos> {
        self.pending.iter().map(|pending| pending.due).min()
    }

    pub(super) fn due(&mut self, now: Nanos, producer: NodeKind, lid: u16) -> Option<Mad> {
        let pending = self.pending.iter_mut().find(|pending| pending.due <= now)?;
        let mut mad = Mad::request(class::LID_ROUTED, method::TRAP, NOTICE);
        mad.set(Mad::TRANSACTION, pending.transaction);
        pending.trap.write_notice(mad.data(), producer, lid);
        (pending.due, pending.sends_left) = (now + INTERVAL, pending.sends_left - 1);
        self.next_violation_trap = now + INTERVAL;
        self.pending.retain(|pending| pending.sends_left != 0);
        Some(mad)
    }
}
