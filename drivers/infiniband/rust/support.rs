// SPDX-License-Identifier: GPL-2.0

//! Wrappers that verbs drivers need and that the `kernel` crate lacks. None is about RDMA.

#[cfg(CONFIG_DEBUG_FS)]
mod controls;
mod periodic;
mod semaphore;
mod signal;

#[cfg(CONFIG_DEBUG_FS)]
pub use controls::{Control, Controls};
pub use periodic::{Periodic, Task};
pub use semaphore::Semaphore;
pub use signal::Signal;

use crate::bindings;
use kernel::device::{Bound, Device};

/// The C structure of a device.
pub(crate) fn raw_device(device: &Device<Bound>) -> *mut bindings::device {
    // `Device` is a transparent wrapper of an `Opaque<bindings::device>`.
    core::ptr::from_ref(device).cast_mut().cast()
}

/// The C structure of a PCI device.
#[cfg(CONFIG_PCI)]
pub(crate) fn raw_pci_device(device: &kernel::pci::Device<Bound>) -> *mut bindings::pci_dev {
    // `pci::Device` is a transparent wrapper of an `Opaque<bindings::pci_dev>`.
    core::ptr::from_ref(device).cast_mut().cast()
}

/// Turns off a PCI device's bus mastering. When this returns, its writes to memory have landed.
#[cfg(CONFIG_PCI)]
pub fn stop_bus_mastering(device: &kernel::pci::Device<Bound>) {
    const COMMAND: i32 = bindings::PCI_COMMAND as i32;
    const MASTER: u16 = bindings::PCI_COMMAND_MASTER as u16;

    let (raw, mut command) = (raw_pci_device(device), 0);
    // `pci_clear_master` would also write a bit field of the `pci_dev`, whose neighbours a function
    // reset changes under the device's lock. The last read does not pass the device's writes.
    // SAFETY: The device is valid, and these functions only access its configuration space.
    unsafe {
        bindings::pci_read_config_word(raw, COMMAND, &mut command);
        bindings::pci_write_config_word(raw, COMMAND, command & !MASTER);
        bindings::pci_read_config_word(raw, COMMAND, &mut command);
    }
}
