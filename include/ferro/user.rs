// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The driver-provider ABI: what follows the standard part of each uverbs request and reply.
//!
//! The provider allocates every ring, zeroed and aligned to a page, and the driver pins it.
//!
//! Structures grow at the end. The driver reads a short request as if the rest were zero, and
//! refuses a long one with `EOPNOTSUPP` unless the rest is zero. It cuts a reply to the room that
//! the provider gave, and zeroes any room left over.

use crate::{qp::QpShapes, ring::RingShape};

/// The version of this ABI. It changes only when an old provider could not work.
pub const USER_ABI_VERSION: u32 = 1;

/// The `mmap` offset of a context's doorbell page. It is fixed so that a process that imports the
/// context can map the page too.
pub const DOORBELL_MMAP_OFFSET: u64 = 0;

/// The method of `UVERBS_OBJECT_DM` that copies. Its `UHW_IN` is a [`MemoryCopy`].
pub const MEMORY_COPY_METHOD: u16 = 0x1000;
/// That method's attribute for the handle of the device memory.
pub const MEMORY_COPY_HANDLE: u16 = 0x1002;
/// The offset and the length of a copy are multiples of this, as on other adapters.
pub const MEMORY_COPY_ALIGNMENT: u64 = 4;

layout! {
    /// Goes with a request for a context.
    struct ContextRequest[16] {
        /// Optional abilities of the provider, a bit each. None is defined.
        0 => features: u64,
        8 => version: u32,
    }

    /// Answers a request for a context, even one that fails for its version.
    struct ContextReply[16] {
        /// Those of the provider's features that the driver has too.
        0 => features: u64,
        8 => version: u32,
    }

    /// Goes with a request to create or resize a CQ or an SRQ.
    struct RingRequest[16] {
        0 => address: u64,
        8 => ring: RingShape,
    }

    /// Answers a request to create an SRQ.
    struct SrqReply[8] {
        /// The number by which CQEs name the SRQ.
        0 => number: u32,
    }

    /// Goes with a request to create a QP other than an XRC target.
    struct QpRequest[24] {
        0 => address: u64,
        8 => rings: QpShapes,
    }

    /// Answers a request to create an address handle, with what the kernel has resolved on RoCE.
    struct AhReply[8] {
        /// The next hop.
        0 => destination_mac: [u8; 6],
        /// The route's, which replaces the program's.
        6 => hop_limit: u8,
    }

    /// Asks to copy between device memory and the caller's.
    struct MemoryCopy[32] {
        0 => offset: u64,
        8 => address: u64,
        16 => bytes: u64,
        /// 1 to write device memory, and 0 to read it.
        24 => write: u32,
    }

    /// Answers a request to modify a QP that the driver refuses, if the provider left room.
    struct Refusal[512] {
        /// Why, as text padded with zeros.
        0 => text: [u8; 512],
    }
}
