// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The PCI function: its identity, its control registers and its doorbell pages.
//!
//! Registers are 32 bits wide, and are accessed whole.

/// PCI vendor id.
pub const VENDOR_ID: u16 = 0x1af4;
/// PCI device id.
pub const DEVICE_ID: u16 = 0x10f0;
/// PCI class code: an InfiniBand controller.
pub const CLASS_CODE: u32 = 0x02_07_00;

/// The version of the device ABI. It changes only when an old driver could not work; additions
/// are announced in [`DeviceInfo::features`](crate::command::DeviceInfo::features).
pub const DEVICE_ABI_VERSION: u32 = 1;

/// The BAR of the control registers and the MSI-X structures.
pub const CONTROL_BAR: u32 = 0;
/// The size of [`CONTROL_BAR`].
pub const CONTROL_BAR_BYTES: usize = 0x4000;
/// Where the MSI-X table is in [`CONTROL_BAR`].
pub const MSIX_TABLE: usize = 0x1000;
/// Where the MSI-X pending bits are in [`CONTROL_BAR`].
pub const MSIX_PENDING: usize = 0x2000;

/// Reads as [`DEVICE_ABI_VERSION`].
pub const VERSION: usize = 0x00;
/// Reads as a [`DeviceState`].
pub const STATE: usize = 0x04;
/// Takes a [`Control`].
pub const CONTROL: usize = 0x08;
/// The low half of the command queue's address, which is aligned to a page.
pub const COMMAND_QUEUE_LOW: usize = 0x10;
/// The high half of the command queue's address.
pub const COMMAND_QUEUE_HIGH: usize = 0x14;
/// Takes the count of commands submitted since [`Control::Enable`].
pub const COMMAND_DOORBELL: usize = 0x18;
/// Takes the number of an event queue in which the driver has made room.
pub const EVENT_DOORBELL: usize = 0x1c;
/// The distance between doorbell pages: a power of two, from 4 KiB after a reset up to
/// [`MAX_DOORBELL_STRIDE`]. It takes a new value in the reset state, and reads as the one in use.
pub const DOORBELL_STRIDE: usize = 0x20;
/// The largest [`DOORBELL_STRIDE`].
pub const MAX_DOORBELL_STRIDE: u32 = 64 << 10;

/// The BAR of the doorbell pages. That of context `n` starts at `n` times the stride.
pub const DOORBELL_BAR: u32 = 2;
/// The context of kernel queues. It exists without being created.
pub const KERNEL_CONTEXT: u32 = 0;
/// In a doorbell page: takes the number of a QP of that context whose rings have new work.
pub const QP_DOORBELL: usize = 0x00;
/// In a doorbell page: reads, as one 64-bit word, the nanosecond clock of completion timestamps.
pub const CLOCK: usize = 0x08;

numbered! {
    /// What [`STATE`] reads as. Anything else, such as all ones, means that the device is gone.
    enum DeviceState: u32 {
        /// The device holds no object and makes no access to memory.
        Reset = 0,
        Running = 1,
        /// The device has stopped for good, until it is reset.
        Fatal = 2,
    }

    /// What [`CONTROL`] takes. The next read of [`STATE`] shows the result.
    enum Control: u32 {
        /// Drops every object and stops all access to memory, as a function-level reset does.
        Reset = 0,
        /// Starts the command queue. Ignored unless the state is [`DeviceState::Reset`].
        Enable = 1,
    }
}
