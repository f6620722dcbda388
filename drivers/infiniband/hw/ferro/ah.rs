// SPDX-License-Identifier: GPL-2.0

//! Address handles. The device has none: each datagram carries its path.

use crate::{device::Ferro, domain::Pd, hca::Hca};
use ferro_abi::{port::Mac, qp::Path, user::AhReply};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};
use rdma::{
    ah::{AddressVector, GlobalRoute},
    udata::Udata,
};

/// Bounds the kernel memory that users' address handles take. The kernel's own do not count.
pub(crate) const MAX_ADDRESS_HANDLES: u32 = 65_536;

/// Cuts a number to a byte in such a way that one which is too large stays out of range.
pub(crate) fn saturate(value: u32) -> u8 {
    value.try_into().unwrap_or(u8::MAX)
}

pub(crate) fn to_path(address: &AddressVector) -> Path {
    let global = address.global.unwrap_or_default();
    Path {
        destination_gid: global.destination_gid,
        flow_label: global.flow_label,
        destination_lid: address.destination_lid,
        port: saturate(address.port),
        service_level: address.service_level,
        source_path_bits: address.source_path_bits,
        static_rate: address.static_rate,
        global: address.global.is_some().into(),
        source_gid_index: global.source_gid_index,
        hop_limit: global.hop_limit,
        traffic_class: global.traffic_class,
        ..Default::default()
    }
}

pub(crate) fn from_path(path: &Path, destination_mac: Option<Mac>) -> AddressVector {
    AddressVector {
        port: path.port.into(),
        destination_mac,
        destination_lid: path.destination_lid,
        source_path_bits: path.source_path_bits,
        service_level: path.service_level,
        static_rate: path.static_rate,
        global: (path.global != 0).then_some(GlobalRoute {
            destination_gid: path.destination_gid,
            source_gid_index: path.source_gid_index,
            flow_label: path.flow_label,
            hop_limit: path.hop_limit,
            traffic_class: path.traffic_class,
        }),
    }
}

pub(crate) struct AddressHandle<'a> {
    pub(crate) path: Path,
    pub(crate) destination_mac: Option<Mac>,
    /// The adapter whose count a user's handle is in.
    counted_in: Option<Arc<Hca<'a>>>,
}

#[vtable]
impl<'a> rdma::ah::Operations<Ferro<'a>> for AddressHandle<'a> {
    fn create(
        pd: &Pd<'a>,
        address: &AddressVector,
        udata: Option<&Udata<'_, Ferro<'a>>>,
    ) -> Result<impl PinInit<Self, Error>> {
        udata.map(Udata::exchange_nothing).transpose()?;
        let hca = &pd.0.hca;
        let path = to_path(address);
        if path.out_of_range(hca.info.tables()).is_some() {
            return Err(EINVAL);
        }
        let destination_mac = address.destination_mac;
        if let Some(udata) = udata {
            udata.reply(&AhReply {
                destination_mac: destination_mac.unwrap_or_default(),
                hop_limit: path.hop_limit,
                ..Default::default()
            })?;
        }
        let counted_in = udata.map(|_| hca.clone());
        let others = counted_in
            .as_ref()
            .map_or(0, |hca| hca.address_handles.fetch_add(1, Relaxed));
        let this = Self {
            path,
            destination_mac,
            counted_in,
        };
        Ok((others < MAX_ADDRESS_HANDLES).then_some(this).ok_or(ENOMEM))
    }

    fn query(&self) -> AddressVector {
        from_path(&self.path, self.destination_mac)
    }
}

impl Drop for AddressHandle<'_> {
    fn drop(&mut self) {
        if let Some(hca) = &self.counted_in {
            hca.address_handles.fetch_sub(1, Relaxed);
        }
    }
}
