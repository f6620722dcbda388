// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Queue pairs: their types, states, attributes and rings.

use crate::{
    memory::Access,
    port::Mac,
    ring::{Ring, RingKind, RingShape},
    work::{RECEIVE_RING, SEND_RING},
};
use core::fmt;

numbered! {
    /// The transport service of a QP.
    enum QpType: u8 {
        Smi = 0,
        Gsi = 1,
        Rc = 2,
        Uc = 3,
        Ud = 4,
        XrcInitiator = 9,
        XrcTarget = 10,
    }

    /// The state of a QP.
    enum QpState: u8 {
        Reset = 0,
        Init = 1,
        Rtr = 2,
        Rts = 3,
        Sqd = 4,
        Sqe = 5,
        Error = 6,
    }

    /// The state of automatic path migration.
    enum MigrationState: u8 {
        Migrated = 0,
        Rearm = 1,
        Armed = 2,
    }
}

impl QpType {
    /// Whether such a QP has a send queue.
    #[inline]
    pub fn sends(self) -> bool {
        self != Self::XrcTarget
    }

    /// Whether such a QP has a receive queue, or an SRQ in its place.
    #[inline]
    pub fn receives(self) -> bool {
        !matches!(self, Self::XrcInitiator | Self::XrcTarget)
    }

    /// Whether such a QP is its port's QP 0 or QP 1.
    #[inline]
    pub fn is_management(self) -> bool {
        matches!(self, Self::Smi | Self::Gsi)
    }

    /// Whether each send on such a QP names its destination.
    #[inline]
    pub fn is_datagram(self) -> bool {
        matches!(self, Self::Ud | Self::Smi | Self::Gsi)
    }
}

impl fmt::Display for QpType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Smi => "SMI",
            Self::Gsi => "GSI",
            Self::Rc => "RC",
            Self::Uc => "UC",
            Self::Ud => "UD",
            Self::XrcInitiator => "XRC_SEND",
            Self::XrcTarget => "XRC_RECV",
        })
    }
}

impl fmt::Display for QpState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"][*self as usize])
    }
}

flags! {
    /// The attributes that a modification sets.
    struct QpMask: u32 {
        STATE = 0,
        CUR_STATE = 1,
        EN_SQD_ASYNC_NOTIFY = 2,
        ACCESS_FLAGS = 3,
        PKEY_INDEX = 4,
        PORT = 5,
        QKEY = 6,
        AV = 7,
        PATH_MTU = 8,
        TIMEOUT = 9,
        RETRY_CNT = 10,
        RNR_RETRY = 11,
        RQ_PSN = 12,
        MAX_QP_RD_ATOMIC = 13,
        ALT_PATH = 14,
        MIN_RNR_TIMER = 15,
        SQ_PSN = 16,
        MAX_DEST_RD_ATOMIC = 17,
        PATH_MIG_STATE = 18,
        CAP = 19,
        DEST_QPN = 20,
        RATE_LIMIT = 25,
    }

    /// Options of a QP, fixed when it is created.
    struct QpFlags: u8 {
        /// Every send completes, as if it were signalled.
        SIGNAL_ALL = 0,
        /// The QP does not receive its own multicast packets.
        BLOCK_MULTICAST_LOOPBACK = 1,
    }
}

layout! {
    /// The way to a destination: an address vector.
    struct Path[32] {
        0 => destination_gid: [u8; 16],
        16 => flow_label: u32,
        20 => destination_lid: u16,
        22 => port: u8,
        23 => service_level: u8,
        24 => source_path_bits: u8,
        25 => static_rate: u8,
        /// Not zero if packets carry a GRH. The GRH's fields mean nothing otherwise.
        26 => global: u8,
        27 => source_gid_index: u8,
        28 => hop_limit: u8,
        29 => traffic_class: u8,
    }

    /// What modifying a QP sets and querying it returns, coded as in the verbs.
    struct QpAttributes[128] {
        0 => path: Path,
        32 => alternate_path: Path,
        /// Bits that mean nothing for a QP are kept and ignored, as on other adapters.
        64 => access: Access,
        68 => qkey: u32,
        72 => receive_psn: u32,
        76 => send_psn: u32,
        80 => destination_qpn: u32,
        84 => pkey_index: u16,
        86 => alternate_pkey_index: u16,
        /// A [`QpState`].
        88 => state: u8,
        89 => port: u8,
        /// 1 for 256 bytes, up to 5 for 4096.
        90 => path_mtu: u8,
        91 => timeout: u8,
        92 => alternate_timeout: u8,
        93 => retry_count: u8,
        94 => rnr_retry: u8,
        95 => min_rnr_timer: u8,
        96 => max_reads_out: u8,
        97 => max_reads_in: u8,
        /// A [`MigrationState`].
        98 => migration_state: u8,
        99 => notify_drained: u8,
        /// From a query: not zero while a QP in SQD has sends under way.
        100 => draining: u8,
        /// On RoCE: the next hop of `path`, and set with it.
        101 => destination_mac: Mac,
    }

    /// The rings of a QP as they travel, unchecked.
    struct QpShapes[16] {
        0 => send: RingShape,
        8 => receive: RingShape,
    }
}

/// The sizes of the tables that attributes index.
#[derive(Clone, Copy, Debug)]
pub struct Tables {
    /// Ports of the device.
    pub ports: u8,
    /// P_Keys of each port.
    pub pkeys: u16,
    /// GIDs of each port.
    pub gids: u16,
    /// Whether the ports are Ethernet, so that every path needs a GRH.
    pub is_roce: bool,
}

impl Tables {
    /// Whether the device has this port.
    pub fn has_port(self, port: u8) -> bool {
        (1..=self.ports).contains(&port)
    }
}

/// The rings of a QP, which lie one after the other in one buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpRings {
    /// The send queue, at the start of the buffer.
    pub send: Option<Ring>,
    /// The receive queue, at [`Self::receive_offset`].
    pub receive: Option<Ring>,
}

impl QpRings {
    /// Checks that `shapes` has the rings that such a QP needs, and no other.
    pub fn from_shapes(shapes: QpShapes, qp_type: QpType, has_srq: bool) -> Option<Self> {
        let ring = |needed: bool, kind: RingKind, shape: RingShape| match needed {
            true => Ring::from_shape(kind, shape).map(Some),
            false => (shape == RingShape::default()).then_some(None),
        };
        Some(Self {
            send: ring(qp_type.sends(), SEND_RING, shapes.send)?,
            receive: ring(qp_type.receives() && !has_srq, RECEIVE_RING, shapes.receive)?,
        })
    }

    /// The geometry as it travels.
    pub fn shapes(self) -> QpShapes {
        QpShapes {
            send: self.send.map(Ring::shape).unwrap_or_default(),
            receive: self.receive.map(Ring::shape).unwrap_or_default(),
            reserved: [],
        }
    }

    /// Where the receive queue starts in the buffer.
    pub fn receive_offset(self) -> usize {
        self.send.map_or(0, Ring::bytes)
    }

    /// The size of the buffer.
    pub fn bytes(self) -> usize {
        self.receive_offset() + self.receive.map_or(0, Ring::bytes)
    }
}
