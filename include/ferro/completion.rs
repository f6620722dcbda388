// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Completion queue entries.

use crate::{
    limits::MAX_COMPLETIONS,
    ring::{Ring, RingKind},
    work::SendOpcode,
};

const ENTRY_BYTES: u32 = size_of::<Completion>() as u32;

/// The geometries of completion queues.
pub const COMPLETION_RING: RingKind = RingKind {
    max_depth: MAX_COMPLETIONS,
    min_entry_bytes: ENTRY_BYTES,
    max_entry_bytes: ENTRY_BYTES,
};

impl Ring {
    /// The smallest completion queue with room for `entries`, or `None` past the limit.
    pub fn for_completions(entries: u32) -> Option<Self> {
        Self::holding(COMPLETION_RING, entries, ENTRY_BYTES)
    }
}

layout! {
    /// The end of a work request. `id`, `qpn`, `opcode` and `queue` are valid whatever the status.
    struct Completion[64] {
        0 => id: u64,
        /// Nanoseconds, or zero unless the queue was created with timestamps.
        8 => timestamp: u64,
        16 => bytes: u32,
        /// Immediate data, its bytes in the order of the wire, or the key that was invalidated.
        20 => immediate_or_key: u32,
        24 => qpn: u32,
        28 => source_qpn: u32,
        /// The SRQ that held the request, if one did.
        32 => srq: u32,
        /// A [`Cause`](crate::cause::Cause), which is finer than the status, or zero.
        36 => vendor_error: u32,
        40 => pkey_index: u16,
        42 => source_lid: u16,
        /// A [`CompletionStatus`].
        44 => status: u8,
        /// A [`CompletionOpcode`].
        45 => opcode: u8,
        46 => flags: CompletionFlags,
        /// A [`Queue`].
        47 => queue: u8,
        48 => service_level: u8,
        49 => path_bits: u8,
        50 => port: u8,
        /// For a datagram on RoCE 4 or 6, and otherwise zero.
        51 => ip_version: u8,
        /// With an IP version: the VLAN id, or [`NO_VLAN`](crate::port::NO_VLAN).
        52 => vlan: u16,
    }
}

flags! {
    /// What a receive completion comes with.
    struct CompletionFlags: u8 {
        GRH = 0,
        IMMEDIATE = 1,
        INVALIDATED = 3,
    }
}

numbered! {
    /// The queue that a completed request came from.
    enum Queue: u8 {
        Send = 0,
        Receive = 1,
        SharedReceive = 2,
    }

    /// The operation that completed.
    enum CompletionOpcode: u8 {
        Send = 0,
        Write = 1,
        Read = 2,
        CompareSwap = 3,
        FetchAdd = 4,
        BindWindow = 5,
        LocalInvalidate = 6,
        Flush = 8,
        AtomicWrite = 9,
        FastRegister = 32,
        Receive = 128,
        ReceiveWriteWithImmediate = 129,
    }

    /// How a work request ended.
    enum CompletionStatus: u8 {
        Success = 0,
        LocalLength = 1,
        LocalQpOperation = 2,
        LocalProtection = 4,
        Flushed = 5,
        WindowBind = 6,
        BadResponse = 7,
        LocalAccess = 8,
        RemoteInvalidRequest = 9,
        RemoteAccess = 10,
        RemoteOperation = 11,
        RetryExceeded = 12,
        RnrRetryExceeded = 13,
        General = 21,
    }
}

impl From<SendOpcode> for CompletionOpcode {
    fn from(opcode: SendOpcode) -> Self {
        use SendOpcode::*;
        match opcode {
            Send | SendWithImmediate | SendWithInvalidate => Self::Send,
            Write | WriteWithImmediate => Self::Write,
            Read => Self::Read,
            CompareSwap => Self::CompareSwap,
            FetchAdd => Self::FetchAdd,
            LocalInvalidate => Self::LocalInvalidate,
            BindWindow => Self::BindWindow,
            Flush => Self::Flush,
            AtomicWrite => Self::AtomicWrite,
            FastRegister => Self::FastRegister,
        }
    }
}
