// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Limits that the formats themselves impose. A device reports how many objects it can hold in
//! [`DeviceInfo`](crate::command::DeviceInfo).

/// The unit of a ring's size and alignment, whatever the host's page size.
pub const PAGE_BYTES: usize = 4096;
/// Work requests in one send, receive or shared receive queue.
pub const MAX_WORK_REQUESTS: u32 = 16_384;
/// Entries in one completion queue.
pub const MAX_COMPLETIONS: u32 = 262_144;
/// Entries in one event queue.
pub const MAX_EVENTS: u32 = 65_536;
/// Scatter/gather entries in one work request.
pub const MAX_SGES: u32 = 16;
/// Bytes of data carried inside one send work request.
pub const MAX_INLINE_BYTES: u32 = 256;
/// Bytes in one message.
pub const MAX_MESSAGE_BYTES: u32 = 1 << 31;
/// Reads and atomics outstanding on one QP, in each direction.
pub const MAX_OUTSTANDING_READS: u8 = 16;
/// Pages in one fast registration.
pub const MAX_FAST_REGISTER_PAGES: u32 = 512;
/// Pages that one page fault asks for, and that one command maps.
pub const MAX_FAULT_PAGES: u16 = 512;
/// QP numbers, SRQ numbers and PSNs are 24 bits wide.
pub const MAX_24_BITS: u32 = 0xff_ffff;
