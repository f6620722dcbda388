// SPDX-License-Identifier: GPL-2.0

//! Binding network interfaces to ports as they come and go.

use super::{HasRoce, Netdev};
use crate::{bindings, registration::shared_of};
use core::ptr;
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    types::Opaque,
};

pub(crate) type Callback =
    unsafe extern "C" fn(*mut bindings::notifier_block, c_ulong, *mut c_void) -> c_int;

/// Ahead of the core's notifier, whose work looks for a new interface's port at once.
const PRIORITY: c_int = 1;

#[repr(C)]
struct Block {
    raw: Opaque<bindings::notifier_block>,
    device: *mut bindings::ib_device,
}

impl Block {
    fn as_raw(&self) -> *mut bindings::notifier_block {
        ptr::from_ref(self).cast_mut().cast()
    }
}

/// Watches all network interfaces for a device. Dropping it waits for a callback that is running,
/// and unbinds every interface.
///
/// # Invariants
///
/// The block is registered.
pub(crate) struct Notifier(Pin<KBox<Block>>);

impl Notifier {
    /// Binds the interfaces that exist, and has the core add their GIDs.
    ///
    /// # Safety
    ///
    /// `callback` is [`netdev_event`] for `T`, and `device` is registered for `T`. It may be
    /// unregistered later, but stays allocated and initialized until the result is dropped.
    pub(crate) unsafe fn new(device: *mut bindings::ib_device, callback: Callback) -> Result<Self> {
        let raw = Opaque::new(bindings::notifier_block {
            notifier_call: Some(callback),
            next: ptr::null_mut(),
            priority: PRIORITY,
        });
        let block = KBox::pin(Block { raw, device }, GFP_KERNEL)?;
        // SAFETY: The block is pinned, and stays until it is unregistered. The pointer is derived
        // from all of it, as the callback needs.
        to_result(unsafe { bindings::register_netdevice_notifier(block.as_raw()) })?;
        // SAFETY: The device is registered.
        unsafe { bindings::rdma_roce_rescan_device(device) };
        // INVARIANT: The block was registered above.
        Ok(Self(block))
    }
}

impl Drop for Notifier {
    fn drop(&mut self) {
        // SAFETY: By the invariant the block is registered.
        unsafe { bindings::unregister_netdevice_notifier(self.0.as_raw()) };
    }
}

/// # Safety
///
/// Only the netdev notifier chain calls this, for the block of a [`Notifier`] for `T`.
pub(super) unsafe extern "C" fn netdev_event<T: HasRoce>(
    block: *mut bindings::notifier_block,
    event: c_ulong,
    info: *mut c_void,
) -> c_int {
    // SAFETY: `raw` is the first field of a `Block`, which lives while it is registered, and its
    // device for longer. Every event's `info` names an interface that is live during the call.
    unsafe {
        let device = (*block.cast::<Block>()).device;
        handle::<T>(device, bindings::rdma_helper_netdev_of(info), event as u32);
    }
    bindings::NOTIFY_DONE as c_int
}

/// # Safety
///
/// `device` is as [`Notifier::new`] requires, and `netdev` is live.
unsafe fn handle<T: HasRoce>(
    device: *mut bindings::ib_device,
    netdev: *mut bindings::net_device,
    event: u32,
) {
    // SAFETY: The device is initialized for `T`.
    let shared = unsafe { shared_of::<T>(device) };
    let bound_port = || {
        let mut port = 0;
        // SAFETY: The device is allocated, and `netdev` is only compared.
        (unsafe { bindings::ib_query_netdev_port(device, netdev, &mut port) } == 0).then_some(port)
    };
    let is_own_port = |&port: &u32| {
        shared.driver.permanent_mac(port).is_some_and(|mac| {
            // SAFETY: Both are live, the port exists, and `mac` has the six bytes that are read.
            unsafe { bindings::rdma_helper_port_wants_netdev(device, port, netdev, mac.as_ptr()) }
        })
    };
    let port = match event {
        bindings::NETDEV_REGISTER => (1..=shared.config.ports.get().into()).find(is_own_port),
        bindings::NETDEV_UNREGISTER
        | bindings::NETDEV_UP
        | bindings::NETDEV_DOWN
        | bindings::NETDEV_CHANGE
        | bindings::NETDEV_CHANGEMTU => bound_port(),
        _ => None,
    };
    let Some(port) = port else { return };
    if event == bindings::NETDEV_UNREGISTER {
        // SAFETY: The device has been registered, so the port has its data and its GID table.
        unsafe {
            bindings::ib_device_set_netdev(device, ptr::null_mut(), port);
            remove_gids(device, port, shared.config.gids);
        }
        return shared.driver.netdev_changed(port, None);
    }
    if event == bindings::NETDEV_REGISTER {
        // SAFETY: The port has its data, so this cannot fail. The core takes a reference of its
        // own to the live interface.
        unsafe { bindings::ib_device_set_netdev(device, netdev, port) };
    }
    // SAFETY: The interface is live.
    let state = unsafe {
        Netdev {
            is_up: bindings::rdma_helper_netdev_is_up(netdev),
            mtu: bindings::rdma_helper_netdev_mtu(netdev),
        }
    };
    shared.driver.netdev_changed(port, Some(state));
}

/// Once a port has no interface, the core could not tell that a bridge or a bond was on top of it.
///
/// # Safety
///
/// `device` is allocated and has been registered, and `port` is one of its RoCE ports.
unsafe fn remove_gids(device: *mut bindings::ib_device, port: u32, entries: u16) {
    for index in 0..entries {
        // SAFETY: The port's table lasts until the device is freed.
        let entry = unsafe { bindings::rdma_get_gid_attr(device, port, index.into()) };
        if let Ok(entry) = from_err_ptr(entry.cast_mut()) {
            // SAFETY: Our reference keeps the entry. Its interface is only compared.
            unsafe {
                let netdev = (&raw const (*entry).ndev).read_volatile();
                bindings::rdma_put_gid_attr(entry);
                bindings::roce_del_all_netdev_gids(device, port, netdev);
            }
        }
    }
}
