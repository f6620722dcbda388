// SPDX-License-Identifier: GPL-2.0

//! RoCEv2 ports: their network interfaces, and the GID tables that follow those.
//!
//! A port is bound to the interface whose permanent address the driver names, whenever and in
//! whichever network namespace that appears. The core then derives GIDs from the addresses of that
//! interface and of those on top of it, and resolves the next hop of each
//! [`AddressVector`](crate::ah::AddressVector). A driver never holds a reference to an interface,
//! so it cannot keep one from being removed.

mod notifier;

pub(crate) use notifier::{Callback, Notifier};

use crate::{bindings, object::errno, port::Gid, registration::driver_of, Driver};
use kernel::{error::to_result, prelude::*};

/// An Ethernet address.
pub type Mac = [u8; 6];

/// What the core puts for a VLAN id where there is none.
pub(crate) const NO_VLAN: u16 = 0xffff;

/// An IP address of an interface, as a source of RoCEv2 packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidEntry {
    /// The address. One of IPv4 is mapped to IPv6.
    pub gid: Gid,
    /// The interface's present address.
    pub mac: Mac,
    /// The interface's VLAN id.
    pub vlan: Option<u16>,
}

/// The state of a port's interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Netdev {
    /// Whether it is up and has a carrier.
    pub is_up: bool,
    /// The size of its largest IP packet.
    pub mtu: u32,
}

/// A device whose ports can be [`LinkLayer::Roce`](crate::port::LinkLayer::Roce).
/// [`Verbs::with_roce`](crate::Verbs::with_roce) enables that.
///
/// The methods may sleep. They may be called under the RTNL.
pub trait HasRoce: Driver {
    /// The permanent address of the interface that belongs to a port.
    fn permanent_mac(&self, port: u32) -> Option<Mac>;

    /// Learns the state of a port's interface, or that it has gone. The port's state and MTU should
    /// follow, and the driver reports the port's events.
    fn netdev_changed(&self, port: u32, netdev: Option<Netdev>);

    /// Fills an empty entry of a port's GID table.
    fn add_gid(&self, port: u32, index: u16, entry: &GidEntry) -> Result;

    /// Empties an entry. The core reuses it only once no QP or address handle refers to it.
    fn remove_gid(&self, port: u32, index: u16);
}

/// Returns the callback for the device's [`Notifier`].
pub(crate) const fn install<T: HasRoce>(ops: &mut bindings::ib_device_ops) -> Callback {
    ops.add_gid = Some(add_gid::<T>);
    ops.del_gid = Some(remove_gid::<T>);
    ops.report_port_event = Some(ignore_port_event);
    notifier::netdev_event::<T>
}

/// # Safety
///
/// Only the core calls this, as `add_gid` of a device registered for `T`.
unsafe extern "C" fn add_gid<T: HasRoce>(
    raw: *const bindings::ib_gid_attr,
    _context: *mut *mut c_void,
) -> c_int {
    // SAFETY: The core passes an entry of our device. These fields never change, and a GID is
    // plain bytes.
    let (driver, port, index, gid) = unsafe {
        (
            driver_of::<T>((*raw).device),
            (*raw).port_num,
            (*raw).index,
            (*raw).gid.raw,
        )
    };
    let (mut mac, mut vlan) = (Mac::default(), NO_VLAN);
    errno(|| {
        // Linux copies an address in 16-bit words.
        let mut words = [0u16; 3];
        // SAFETY: The entry is live during the callback, and the outputs have the right sizes.
        to_result(unsafe {
            bindings::rdma_read_gid_l2_fields(raw, &mut vlan, words.as_mut_ptr().cast())
        })?;
        mac.copy_from_slice(words.map(u16::to_ne_bytes).as_flattened());
        let vlan = (vlan != NO_VLAN).then_some(vlan);
        driver.add_gid(port, index, &GidEntry { gid, mac, vlan })
    })
}

/// # Safety
///
/// Only the core calls this, as `del_gid` of a device registered for `T`.
unsafe extern "C" fn remove_gid<T: HasRoce>(
    raw: *const bindings::ib_gid_attr,
    _context: *mut *mut c_void,
) -> c_int {
    // SAFETY: The core passes an entry of our device, and these fields never change.
    let (driver, port, index) =
        unsafe { (driver_of::<T>((*raw).device), (*raw).port_num, (*raw).index) };
    driver.remove_gid(port, index);
    0
}

/// Without this the core would report a port as active before its driver has made it so.
extern "C" fn ignore_port_event(
    _device: *mut bindings::ib_device,
    _netdev: *mut bindings::net_device,
    _event: c_ulong,
) {
}
