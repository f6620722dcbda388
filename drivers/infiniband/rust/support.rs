// SPDX-License-Identifier: GPL-2.0

//! Wrappers that verbs drivers need and that the `kernel` crate lacks. None is about RDMA.

mod periodic;
mod signal;

pub use periodic::{Periodic, Task};
pub use signal::Signal;

use crate::bindings;
use kernel::device::{Bound, Device};

/// The C structure of a device.
pub(crate) fn raw_device(device: &Device<Bound>) -> *mut bindings::device {
    // `Device` is a transparent wrapper of an `Opaque<bindings::device>`.
    core::ptr::from_ref(device).cast_mut().cast()
}

/// Turns off a PCI device's bus mastering. When this returns, its writes to memory have landed.
#[cfg(CONFIG_PCI)]
pub fn stop_bus_mastering(device: &kernel::pci::Device<Bound>) {
    let raw = core::ptr::from_ref(device)
        .cast_mut()
        .cast::<bindings::pci_dev>();
    let mut command = 0;
    // SAFETY: `pci::Device` is a transparent wrapper of a valid `pci_dev`. Both functions access
    // configuration space under the PCI core's lock. A read does not pass the device's earlier
    // writes.
    unsafe {
        bindings::pci_clear_master(raw);
        bindings::pci_read_config_word(raw, bindings::PCI_COMMAND as i32, &mut command);
    }
}
