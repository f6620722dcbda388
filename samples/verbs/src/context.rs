// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Devices and their ports.

use crate::{
    error::{check, check_errno},
    handle::Handle,
    sys, DeviceCaps, Error, Gid, Grh, Path, Result,
};
use std::{
    ffi::{CStr, OsStr},
    net::{IpAddr, Ipv6Addr},
    os::{
        fd::{AsRawFd, RawFd},
        unix::ffi::OsStrExt,
    },
    path::PathBuf,
    ptr, slice,
};

pub use sys::{
    ibv_device_attr as DeviceAttr, ibv_device_attr_ex as DeviceAttrEx, ibv_port_attr as PortAttr,
};

/// Calls `visit` with each device's name and a pointer that is valid during the call.
fn with_devices<T>(
    visit: impl FnOnce(Vec<(String, *mut sys::ibv_device)>) -> Result<T>,
) -> Result<T> {
    let mut count = 0;
    // SAFETY: The only pointer is to the local `count`.
    let list = unsafe { sys::ibv_get_device_list(&mut count) };
    if list.is_null() {
        return Err(Error::last("ibv_get_device_list"));
    }
    // SAFETY: The list is not null, and holds `count` devices until it is freed below.
    let devices = unsafe { slice::from_raw_parts(list, count as usize) };
    let named = |&device| {
        // SAFETY: The device is in the list, and its name is a NUL-terminated field of it.
        let name = unsafe { CStr::from_ptr(sys::ibv_get_device_name(device)) };
        (name.to_string_lossy().into_owned(), device)
    };
    let result = visit(devices.iter().map(named).collect());
    // SAFETY: The list is not used again, and an opened device holds a reference of its own.
    unsafe { sys::ibv_free_device_list(list) };
    result
}

pub fn device_names() -> Result<Vec<String>> {
    with_devices(|devices| Ok(devices.into_iter().map(|(name, _)| name).collect()))
}

/// The address of a port.
#[derive(Clone, Copy, Debug)]
pub struct Address {
    pub port: u8,
    pub lid: u16,
    pub gid: Gid,
    pub gid_index: u8,
    /// On Ethernet every path needs a GRH.
    pub ethernet: bool,
}

impl Address {
    /// The path from this port to a peer, with a GRH only if the link layer needs one.
    pub fn path_to(&self, lid: u16, gid: Gid) -> Path {
        let global = self.global_path_to(lid, gid);
        Path {
            grh: global.grh.filter(|_| self.ethernet),
            ..global
        }
    }

    pub fn global_path_to(&self, lid: u16, gid: Gid) -> Path {
        let grh = Grh {
            dgid: gid,
            sgid_index: self.gid_index,
            hop_limit: 64,
            ..Grh::default()
        };
        Path {
            port: self.port,
            dlid: lid,
            sl: 0,
            grh: Some(grh),
        }
    }

    /// The path from this port to itself.
    pub fn loopback(&self) -> Path {
        self.path_to(self.lid, self.gid)
    }
}

/// An open device.
#[derive(Clone)]
pub struct Context(pub(crate) Handle<sys::ibv_context>);

/// The uverbs file.
impl AsRawFd for Context {
    fn as_raw_fd(&self) -> RawFd {
        field!(self.0, cmd_fd)
    }
}

impl Context {
    /// Opens the device called `name`, or else the first one.
    pub fn open(name: Option<&str>) -> Result<Self> {
        with_devices(|devices| {
            let found = devices
                .iter()
                .find(|(candidate, _)| name.is_none_or(|name| name == candidate));
            let Some(&(_, device)) = found else {
                let names: Vec<_> = devices.iter().map(|(name, _)| name).collect();
                let what = match name {
                    Some(name) => format!("{name:?} is not among the RDMA devices {names:?}"),
                    None => "this machine has no RDMA device".to_owned(),
                };
                return Err(Error::new(what, libc::ENODEV));
            };
            // SAFETY: `with_devices` keeps `device` valid, and nothing else owns the new context.
            unsafe { adopt!(ibv_open_device(device), sys::ibv_close_device) }.map(Self)
        })
    }

    /// A second context that shares this one's kernel objects, as another process would get it.
    pub fn import(&self) -> Result<Self> {
        let original = field!(self.0, cmd_fd);
        // SAFETY: Duplicating a descriptor touches no memory.
        let fd = check_errno("dup", unsafe { libc::dup(original) })?;
        // Some failures close `fd` and others do not, so after one it can only be left alone.
        // SAFETY: The new context takes over `fd`, which nothing else knows.
        let imported = unsafe { adopt!(ibv_import_device(fd), sys::ibv_close_device) };
        imported.map(Self)
    }

    pub fn name(&self) -> String {
        self.sysfs()
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    }

    /// The device's directory in sysfs.
    pub fn sysfs(&self) -> PathBuf {
        let device = field!(self.0, device);
        // SAFETY: An open context holds a reference to its device, whose path is NUL-terminated.
        let path = unsafe { CStr::from_ptr((*device).ibdev_path.as_ptr()) };
        OsStr::from_bytes(path.to_bytes()).into()
    }

    pub fn completion_vectors(&self) -> u32 {
        field!(self.0, num_comp_vectors) as u32
    }

    pub fn query(&self) -> Result<DeviceAttrEx> {
        let mut attr = DeviceAttrEx::default();
        // SAFETY: The handle keeps the context live, the input may be null, and `attr` is a local.
        unsafe { call!(ibv_query_device_ex(self.0.raw(), ptr::null(), &mut attr)) }.map(|()| attr)
    }

    /// The device's clock, in the ticks of completion timestamps.
    pub fn clock(&self) -> Result<u64> {
        let mut values = sys::ibv_values_ex {
            comp_mask: sys::IBV_VALUES_MASK_RAW_CLOCK,
            ..Default::default()
        };
        // SAFETY: The handle keeps the context live, and `values` is a local with its mask set.
        unsafe { call!(ibv_query_rt_values_ex(self.0.raw(), &mut values)) }?;
        Ok(values.raw_clock.tv_sec as u64 * 1_000_000_000 + values.raw_clock.tv_nsec as u64)
    }

    pub fn capabilities(&self) -> Result<DeviceCaps> {
        Ok(DeviceCaps::from_bits_retain(
            self.query()?.orig_attr.device_cap_flags,
        ))
    }

    pub fn port(&self, port: u8) -> Result<PortAttr> {
        let mut attr = PortAttr::default();
        // SAFETY: The handle keeps the context live, and `attr` is a whole `ibv_port_attr`.
        let code = unsafe { sys::___ibv_query_port(self.0.raw(), port, &mut attr) };
        check("ibv_query_port", code).map(|()| attr)
    }

    pub fn gid(&self, port: u8, index: i32) -> Result<Gid> {
        let mut gid = sys::ibv_gid::default();
        // SAFETY: The handle keeps the context live, and a bad port or index is only an error.
        unsafe { call_errno!(ibv_query_gid(self.0.raw(), port, index, &mut gid)) }?;
        // SAFETY: Both members of the union cover all sixteen bytes, and any bits are valid.
        Ok(unsafe { gid.raw })
    }

    pub fn pkey(&self, port: u8, index: u16) -> Result<u16> {
        let mut pkey = 0;
        // SAFETY: The handle keeps the context live, and the output is the local `pkey`.
        unsafe { call_errno!(ibv_query_pkey(self.0.raw(), port, index.into(), &mut pkey)) }?;
        Ok(u16::from_be(pkey))
    }

    /// The port's address. On Ethernet an IPv4 GID is preferred, since it can be routed.
    pub fn address(&self, port: u8) -> Result<Address> {
        self.address_preferring(port, None)
    }

    /// The same, but on Ethernet with the GID of this IP address if the port has it.
    pub fn address_preferring(&self, port: u8, wanted: Option<IpAddr>) -> Result<Address> {
        let attr = self.port(port)?;
        let ethernet = u32::from(attr.link_layer) == sys::IBV_LINK_LAYER_ETHERNET;
        let candidates = if ethernet { attr.gid_tbl_len } else { 0 };
        let find = |matches: &dyn Fn(IpAddr) -> bool| {
            (0..=u8::MAX).take(candidates as usize).find(|&index| {
                let gid = self.gid(port, index.into());
                gid.is_ok_and(|gid| matches(Ipv6Addr::from(gid).to_canonical()))
            })
        };
        let gid_index = wanted
            .and_then(|wanted| find(&|address| address == wanted.to_canonical()))
            .or_else(|| find(&|address| address.is_ipv4()))
            .unwrap_or(0);
        let gid = self.gid(port, gid_index.into())?;
        Ok(Address {
            port,
            lid: attr.lid,
            gid,
            gid_index,
            ethernet,
        })
    }
}
