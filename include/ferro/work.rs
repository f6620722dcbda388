// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Work queue entries.
//!
//! A send entry is a [`SendHeader`] followed by [`Sge`]s or by inline data. A receive entry is a
//! [`ReceiveHeader`] followed by [`Sge`]s. The rest of the slot is ignored.

use crate::{
    limits::{MAX_INLINE_BYTES, MAX_SGES, MAX_WORK_REQUESTS},
    memory::Access,
    port::Mac,
    qp::{Path, QpType},
    ring::{Ring, RingKind},
};

const SEND_HEADER_BYTES: u32 = size_of::<SendHeader>() as u32;
const RECEIVE_HEADER_BYTES: u32 = size_of::<ReceiveHeader>() as u32;
const SGE_BYTES: u32 = size_of::<Sge>() as u32;

/// The geometries of send queues.
pub const SEND_RING: RingKind = RingKind {
    max_depth: MAX_WORK_REQUESTS,
    min_entry_bytes: 128,
    max_entry_bytes: 512,
};

/// The geometries of receive queues, shared or not.
pub const RECEIVE_RING: RingKind = RingKind {
    max_depth: MAX_WORK_REQUESTS,
    min_entry_bytes: 32,
    max_entry_bytes: 512,
};

impl Ring {
    /// The smallest send queue with these capacities, or `None` if one is past its limit.
    pub fn for_sends(requests: u32, sges: u32, inline_bytes: u32) -> Option<Self> {
        if sges > MAX_SGES || inline_bytes > MAX_INLINE_BYTES {
            return None;
        }
        Self::holding(
            SEND_RING,
            requests,
            SEND_HEADER_BYTES + inline_bytes.max(sges * SGE_BYTES),
        )
    }

    /// The smallest receive queue with these capacities, or `None` if one is past its limit.
    pub fn for_receives(requests: u32, sges: u32) -> Option<Self> {
        if sges > MAX_SGES {
            return None;
        }
        Self::holding(
            RECEIVE_RING,
            requests,
            RECEIVE_HEADER_BYTES + sges * SGE_BYTES,
        )
    }

    /// How many SGEs an entry of this send queue takes.
    #[inline]
    pub fn send_sges(self) -> u32 {
        (self.room_after(SEND_HEADER_BYTES) / SGE_BYTES).min(MAX_SGES)
    }

    /// How many inline bytes an entry of this send queue takes.
    #[inline]
    pub fn inline_bytes(self) -> u32 {
        self.room_after(SEND_HEADER_BYTES).min(MAX_INLINE_BYTES)
    }

    /// How many SGEs an entry of this receive queue takes.
    #[inline]
    pub fn receive_sges(self) -> u32 {
        (self.room_after(RECEIVE_HEADER_BYTES) / SGE_BYTES).min(MAX_SGES)
    }

    #[inline]
    fn room_after(self, header_bytes: u32) -> u32 {
        (self.entry_bytes() as u32).saturating_sub(header_bytes)
    }
}

numbered! {
    /// What a send entry asks for, and which operands it has.
    enum SendOpcode: u8 {
        /// [`Remote`].
        Write = 0,
        /// [`Remote`].
        WriteWithImmediate = 1,
        /// [`Remote`], for its SRQ number alone; [`Datagram`] on a datagram QP.
        Send = 2,
        /// As [`Self::Send`].
        SendWithImmediate = 3,
        /// [`Remote`].
        Read = 4,
        /// [`Remote`].
        CompareSwap = 5,
        /// [`Remote`].
        FetchAdd = 6,
        /// No operands; the key is in the header.
        LocalInvalidate = 7,
        /// [`Bind`].
        BindWindow = 8,
        /// As [`Self::Send`]; the key is in the header.
        SendWithInvalidate = 9,
        /// [`Remote`].
        Flush = 14,
        /// [`Remote`]; the data is [`Remote::operand`] and there is no SGE.
        AtomicWrite = 15,
        /// [`FastRegister`]. Only QPs of the kernel's context may post it.
        FastRegister = 32,
    }
}

impl SendOpcode {
    /// Whether a QP of this type has the operation.
    #[inline]
    pub fn is_valid_on(self, qp_type: QpType) -> bool {
        use SendOpcode::*;
        match qp_type {
            QpType::Rc | QpType::XrcInitiator => true,
            QpType::Uc => !matches!(
                self,
                SendWithInvalidate | Read | CompareSwap | FetchAdd | Flush | AtomicWrite
            ),
            QpType::Ud | QpType::Smi | QpType::Gsi => matches!(self, Send | SendWithImmediate),
            QpType::XrcTarget => false,
        }
    }

    /// Whether the operation sends its SGEs' bytes, so that they could be inline instead.
    #[inline]
    pub fn carries_data(self) -> bool {
        use SendOpcode::*;
        matches!(
            self,
            Write | WriteWithImmediate | Send | SendWithImmediate | SendWithInvalidate
        )
    }
}

flags! {
    /// Modifiers of a send entry.
    struct SendFlags: u8 {
        FENCE = 0,
        SIGNALED = 1,
        SOLICITED = 2,
        /// Data follows the header, and [`SendHeader::count`] is in bytes.
        INLINE = 3,
    }
}

layout! {
    /// A piece of local memory. An SGE of zero bytes is skipped without a look at its key.
    struct Sge[16] {
        0 => address: u64,
        8 => bytes: u32,
        12 => key: u32,
    }

    /// The start of a receive entry.
    struct ReceiveHeader[16] {
        /// Comes back in the completion.
        0 => id: u64,
        8 => sges: u16,
    }

    /// The start of a send entry.
    struct SendHeader[64] {
        /// Comes back in the completion.
        0 => id: u64,
        /// A [`SendOpcode`].
        8 => opcode: u8,
        9 => flags: SendFlags,
        /// SGEs, or inline bytes.
        10 => count: u16,
        /// Immediate data, its bytes in the order of the wire, or the key to invalidate.
        12 => immediate_or_key: u32,
        /// The structure that the opcode names; `zerocopy::transmute!` converts.
        16 => operands: [u64; 6],
    }

    /// Operands of a request on a connected QP.
    struct Remote[48] {
        0 => address: u64,
        8 => key: u32,
        /// The SRQ at the target, on XRC.
        12 => srq: u32,
        /// The value to swap in, add or write.
        16 => operand: u64,
        24 => compare: u64,
        32 => flush_bytes: u32,
        /// Bit 0 asks for global visibility, bit 1 for persistence.
        36 => flush_type: u8,
        /// 0 flushes the range, 1 the whole region.
        37 => flush_level: u8,
    }

    /// Operands of a send on a datagram QP.
    struct Datagram[48] {
        0 => path: Path,
        32 => qpn: u32,
        /// With its top bit set, the QP's own Q_Key is sent.
        36 => qkey: u32,
        /// Used on a GSI QP alone.
        40 => pkey_index: u16,
        /// On RoCE: the next hop.
        42 => destination_mac: Mac,
    }

    /// Operands of a window bind. Zero bytes unbind a window of type 1.
    struct Bind[48] {
        0 => address: u64,
        8 => bytes: u64,
        /// Names the window, and gives it its new tag.
        16 => window_key: u32,
        20 => region_key: u32,
        24 => access: Access,
    }

    /// Operands of a fast registration.
    struct FastRegister[48] {
        /// The region starts as far into its first page as this does into a page.
        0 => iova: u64,
        8 => bytes: u64,
        /// The bus address of an array of the pages' 64-bit bus addresses.
        16 => page_list: u64,
        /// Names the region, and gives it its new tag.
        24 => key: u32,
        28 => access: Access,
        32 => pages: u32,
        36 => page_shift: u8,
    }
}
