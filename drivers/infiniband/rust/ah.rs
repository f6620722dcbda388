// SPDX-License-Identifier: GPL-2.0

//! Address vectors and address handles.

use crate::{
    bindings,
    object::{errno, Object},
    pd::PdObject,
    port::Gid,
    roce::Mac,
    udata::Udata,
    verbs::slot,
    Driver,
};
use kernel::{error::VTABLE_DEFAULT_ERROR, prelude::*};

/// The fields of a global route header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GlobalRoute {
    /// The destination.
    pub destination_gid: Gid,
    /// The source's place in its port's GID table.
    pub source_gid_index: u8,
    /// The flow label. Only 20 bits fit in a packet.
    pub flow_label: u32,
    /// How many routers the packet may cross. On RoCE the core takes it from the route.
    pub hop_limit: u8,
    /// The traffic class.
    pub traffic_class: u8,
}

/// The way to a destination. Nothing in it is known to be in range.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AddressVector {
    /// The local port.
    pub port: u32,
    /// On RoCE, the next hop as the core has resolved it. The LID and the path bits are then zero.
    pub destination_mac: Option<Mac>,
    /// The destination's LID.
    pub destination_lid: u16,
    /// The low bits of the source LID.
    pub source_path_bits: u8,
    /// The service level.
    pub service_level: u8,
    /// The highest rate at which to send, as an `ib_rate`.
    pub static_rate: u8,
    /// The global route, if packets carry one.
    pub global: Option<GlobalRoute>,
}

impl AddressVector {
    pub(crate) fn load(raw: &bindings::rdma_ah_attr) -> Self {
        // SAFETY: Both unions hold only integers, and callers initialize all of the structure.
        let (local, mac, destination_gid) = unsafe {
            (
                raw.__bindgen_anon_1.ib,
                raw.__bindgen_anon_1.roce.dmac,
                raw.grh.dgid.raw,
            )
        };
        let is_roce = raw.type_ == bindings::RDMA_AH_ATTR_TYPE_ROCE;
        let local = if is_roce { Default::default() } else { local };
        Self {
            port: raw.port_num,
            destination_mac: is_roce.then_some(mac),
            destination_lid: local.dlid,
            source_path_bits: local.src_path_bits,
            service_level: raw.sl,
            static_rate: raw.static_rate,
            global: (u32::from(raw.ah_flags) & bindings::IB_AH_GRH != 0).then_some(GlobalRoute {
                destination_gid,
                source_gid_index: raw.grh.sgid_index,
                flow_label: raw.grh.flow_label,
                hop_limit: raw.grh.hop_limit,
                traffic_class: raw.grh.traffic_class,
            }),
        }
    }

    pub(crate) fn to_raw(self) -> bindings::rdma_ah_attr {
        let mut raw = bindings::rdma_ah_attr {
            type_: bindings::RDMA_AH_ATTR_TYPE_IB,
            port_num: self.port,
            sl: self.service_level,
            static_rate: self.static_rate,
            ..Default::default()
        };
        raw.__bindgen_anon_1.ib.dlid = self.destination_lid;
        raw.__bindgen_anon_1.ib.src_path_bits = self.source_path_bits;
        if let Some(mac) = self.destination_mac {
            raw.type_ = bindings::RDMA_AH_ATTR_TYPE_ROCE;
            raw.__bindgen_anon_1.roce.dmac = mac;
        }
        if let Some(global) = self.global {
            raw.ah_flags = bindings::IB_AH_GRH as u8;
            raw.grh.dgid.raw = global.destination_gid;
            raw.grh.sgid_index = global.source_gid_index;
            raw.grh.flow_label = global.flow_label;
            raw.grh.hop_limit = global.hop_limit;
            raw.grh.traffic_class = global.traffic_class;
        }
        raw
    }
}

/// Refuses a source GID that has no GUID. The core refuses an entry of zeros, but on InfiniBand an
/// empty one may have the subnet prefix.
///
/// # Safety
///
/// `raw` is an address that the core has prepared for a callback which is still running.
pub(crate) unsafe fn check_source_gid(raw: &bindings::rdma_ah_attr) -> Result {
    let has_grh = u32::from(raw.ah_flags) & bindings::IB_AH_GRH != 0;
    if !has_grh || raw.type_ == bindings::RDMA_AH_ATTR_TYPE_ROCE {
        return Ok(());
    }
    // SAFETY: For the call the core holds a reference to the entry of an address with a GRH, and
    // an entry's GID, which is plain bytes, never changes.
    match unsafe {
        raw.grh
            .sgid_attr
            .as_ref()
            .map(|entry| entry.gid.global.interface_id)
    } {
        Some(0) => Err(ENODATA),
        _ => Ok(()),
    }
}

/// A device with address handles. [`Verbs::with_ah`](crate::Verbs::with_ah) enables them.
pub trait HasAh: Driver {
    /// An address handle.
    type Ah: Operations<Self>;
}

/// A driver's address handle. For a caller in the kernel nothing here may sleep, nor may `Drop`.
#[vtable]
pub trait Operations<T: Driver>: Send + Sync + Sized {
    /// Creates a handle; `udata` is `None` for a caller in the kernel.
    fn create(
        pd: &T::Pd,
        address: &AddressVector,
        udata: Option<&Udata<'_, T>>,
    ) -> Result<impl PinInit<Self, Error>>;

    /// The address that the handle stands for.
    fn query(&self) -> AddressVector {
        build_error!(VTABLE_DEFAULT_ERROR)
    }
}

pub(crate) type AhObject<T> = Object<bindings::ib_ah, <T as HasAh>::Ah>;

pub(crate) const fn install<T: HasAh>(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_ah = AhObject::<T>::SIZE;
    ops.create_ah = Some(create::<T>);
    ops.create_user_ah = Some(create::<T>);
    ops.query_ah = slot(T::Ah::HAS_QUERY, Some(query::<T>));
    ops.destroy_ah = Some(destroy::<T>);
}

/// # Safety
///
/// Only the core calls this, as `create_ah` or `create_user_ah` of a device registered for `T`.
unsafe extern "C" fn create<T: HasAh>(
    ah: *mut bindings::ib_ah,
    init: *mut bindings::rdma_ah_init_attr,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a new handle in a domain of our device, its address, and the
    // call's udata.
    let (pd, address, udata) = unsafe {
        (
            PdObject::<T>::data((*ah).pd),
            &*(*init).ah_attr,
            Udata::optional((*ah).device, udata),
        )
    };
    errno(|| {
        // SAFETY: The core has prepared the address for this callback.
        unsafe { check_source_gid(address) }?;
        let address = AddressVector::load(address);
        let data = T::Ah::create(pd, &address, udata.as_ref())?;
        // SAFETY: The core allocated `size_ib_ah` bytes, and frees them after `destroy`.
        unsafe { AhObject::<T>::init(ah, (), data) }.map(drop)
    })
}

/// # Safety
///
/// Only the core calls this, as `query_ah` of a device registered for `T`.
unsafe extern "C" fn query<T: HasAh>(
    ah: *mut bindings::ib_ah,
    raw: *mut bindings::rdma_ah_attr,
) -> c_int {
    // SAFETY: The core passes a live handle, and room for its address.
    unsafe { raw.write(AhObject::<T>::data(ah).query().to_raw()) };
    0
}

/// # Safety
///
/// Only the core calls this, as `destroy_ah` of a device registered for `T`.
unsafe extern "C" fn destroy<T: HasAh>(ah: *mut bindings::ib_ah, _flags: u32) -> c_int {
    // SAFETY: The core destroys a handle that `create` made once, after its last use.
    unsafe { AhObject::<T>::drop_in_place(ah) };
    0
}
