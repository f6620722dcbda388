// SPDX-License-Identifier: GPL-2.0 OR MIT

//! How much an emulated HCA holds.

/// Room for 1024 doorbell pages of 4 KiB, the kernel's included.
pub const DOORBELL_BAR_BYTES: u32 = 4 << 20;
/// Event queues, and so MSI-X vectors.
pub const EVENT_QUEUES: u32 = 5;
/// Of each kind: PDs, XRCDs, CQs, SRQs, QPs and counter sets.
pub const OBJECTS: u32 = 16_384;
/// Regions, and as many windows.
pub const REGIONS: u32 = 65_536;
pub const REGION_BYTES: u64 = 16 << 30;
/// Extents of all rings and regions together: 32 GiB of scattered pages, in 128 MiB.
pub const EXTENTS: usize = 8 << 20;
/// Leaves of all page tables together: 64 GiB of adjacent pages, in 128 MiB.
pub const PAGE_TABLE_LEAVES: usize = 256 << 10;
pub const DEVICE_MEMORY_BYTES: u32 = 1 << 20;
pub const MULTICAST_GROUPS: u32 = 1024;
pub const QPS_PER_GROUP: u32 = 64;
/// The length of a RoCE port's GID table.
pub const ROCE_GIDS: u16 = 64;
pub use ferro_ib::management::{GUIDS as GIDS, PKEYS};
