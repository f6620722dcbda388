// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Memory regions, memory windows and how memory is described to the device.

/// The low bits of a key, which software may choose when it registers or binds. The bits above
/// them number the region or window. A region's local and remote keys are equal.
pub const KEY_TAG_MASK: u32 = 0xff;

/// The most device memory that one command reads or writes.
pub const COPY_BYTES: usize = 472;

layout! {
    /// A run of bytes that is contiguous on the bus. A buffer is a list of these, in order.
    struct Extent[16] {
        0 => address: u64,
        8 => bytes: u64,
    }
}

flags! {
    /// Access rights of a region, a window or a QP.
    struct Access: u32 {
        LOCAL_WRITE = 0,
        REMOTE_WRITE = 1,
        REMOTE_READ = 2,
        REMOTE_ATOMIC = 3,
        MW_BIND = 4,
        /// Addresses are offsets from the start of the window.
        ZERO_BASED = 5,
        FLUSH_GLOBAL = 8,
        /// Writes may become visible out of address order.
        RELAXED_ORDERING = 20,
    }
}

numbered! {
    /// What a key stands for.
    enum RegionKind: u8 {
        /// The command's extents, which add up to the region's length, seen at its IOVA.
        Mapped = 0,
        /// All of memory, by bus address.
        Physical = 1,
        /// Nothing until a fast registration gives it pages.
        Fast = 2,
        /// A window of type 1.
        Window1 = 3,
        /// A window of type 2B, tied to the PD and to the QP that binds it.
        Window2 = 4,
        /// Whatever its page table has. [`CreateOdpRegion`](crate::command::CreateOdpRegion) makes
        /// one.
        OnDemand = 5,
    }

    /// Why a page fault cannot be resolved.
    enum FaultError: u8 {
        /// The process has no readable memory there, or has ended.
        BadAddress = 0,
        /// The access is a write, and the process may only read the page.
        ReadOnly = 1,
        NoMemory = 2,
    }
}
