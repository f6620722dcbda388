// SPDX-License-Identifier: GPL-2.0

//! Converting QP attributes between the verbs' form and the device's.

use crate::ah::{from_path, saturate, to_path};
use ferro_abi::{memory::Access, qp as device};
use rdma::qp::{QpAttributes, Settings};

/// A value that is out of range stays out of range.
pub(super) fn to_device(attributes: &QpAttributes) -> device::QpAttributes {
    let settings = &attributes.settings;
    device::QpAttributes {
        path: to_path(&attributes.path),
        alternate_path: device::Path {
            port: saturate(settings.alt_port_num),
            ..to_path(&attributes.alternate_path)
        },
        destination_mac: attributes.path.destination_mac.unwrap_or_default(),
        access: Access(settings.qp_access_flags as u32),
        qkey: settings.qkey,
        receive_psn: settings.rq_psn,
        send_psn: settings.sq_psn,
        destination_qpn: settings.dest_qp_num,
        pkey_index: settings.pkey_index,
        alternate_pkey_index: settings.alt_pkey_index,
        state: saturate(settings.qp_state),
        port: saturate(settings.port_num),
        path_mtu: saturate(settings.path_mtu),
        timeout: settings.timeout,
        alternate_timeout: settings.alt_timeout,
        retry_count: settings.retry_cnt,
        rnr_retry: settings.rnr_retry,
        min_rnr_timer: settings.min_rnr_timer,
        max_reads_out: settings.max_rd_atomic,
        max_reads_in: settings.max_dest_rd_atomic,
        migration_state: saturate(settings.path_mig_state),
        notify_drained: settings.en_sqd_async_notify,
        ..Default::default()
    }
}

pub(super) fn from_device(attributes: &device::QpAttributes, is_roce: bool) -> QpAttributes {
    QpAttributes {
        path: from_path(
            &attributes.path,
            is_roce.then_some(attributes.destination_mac),
        ),
        alternate_path: from_path(&attributes.alternate_path, None),
        settings: Settings {
            qp_state: attributes.state.into(),
            cur_qp_state: attributes.state.into(),
            sq_draining: attributes.draining,
            en_sqd_async_notify: attributes.notify_drained,
            qp_access_flags: attributes.access.0 as i32,
            pkey_index: attributes.pkey_index,
            port_num: attributes.port.into(),
            qkey: attributes.qkey,
            path_mtu: attributes.path_mtu.into(),
            timeout: attributes.timeout,
            retry_cnt: attributes.retry_count,
            rnr_retry: attributes.rnr_retry,
            rq_psn: attributes.receive_psn,
            max_rd_atomic: attributes.max_reads_out,
            alt_port_num: attributes.alternate_path.port.into(),
            alt_pkey_index: attributes.alternate_pkey_index,
            alt_timeout: attributes.alternate_timeout,
            min_rnr_timer: attributes.min_rnr_timer,
            sq_psn: attributes.send_psn,
            max_dest_rd_atomic: attributes.max_reads_in,
            path_mig_state: attributes.migration_state.into(),
            dest_qp_num: attributes.destination_qpn,
            rate_limit: 0,
        },
    }
}
