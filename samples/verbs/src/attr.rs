// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Address vectors and QP attributes as plain, comparable values.

use crate::{sys, Access, Mask, Migration, QpType, State};

pub type Gid = [u8; 16];

/// `struct ibv_global_route`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grh {
    pub dgid: Gid,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub flow_label: u32,
}

/// `struct ibv_ah_attr`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Path {
    pub port: u8,
    pub dlid: u16,
    pub sl: u8,
    pub grh: Option<Grh>,
}

impl From<Path> for sys::ibv_ah_attr {
    fn from(path: Path) -> Self {
        let grh = path.grh.unwrap_or_default();
        Self {
            grh: sys::ibv_global_route {
                dgid: sys::ibv_gid { raw: grh.dgid },
                flow_label: grh.flow_label,
                sgid_index: grh.sgid_index,
                hop_limit: grh.hop_limit,
                traffic_class: grh.traffic_class,
            },
            dlid: path.dlid,
            sl: path.sl,
            is_global: path.grh.is_some().into(),
            port_num: path.port,
            ..Default::default()
        }
    }
}

impl From<sys::ibv_ah_attr> for Path {
    fn from(raw: sys::ibv_ah_attr) -> Self {
        let grh = (raw.is_global != 0).then_some(Grh {
            // SAFETY: Both members of the union cover all sixteen bytes, and any bits are valid.
            dgid: unsafe { raw.grh.dgid.raw },
            sgid_index: raw.grh.sgid_index,
            hop_limit: raw.grh.hop_limit,
            traffic_class: raw.grh.traffic_class,
            flow_label: raw.grh.flow_label,
        });
        Self {
            port: raw.port_num,
            dlid: raw.dlid,
            sl: raw.sl,
            grh,
        }
    }
}

/// Defines [`QpAttr`] and its conversions from the list of fields that C spells the same way.
macro_rules! qp_attr {
    ($($field:ident: $type:ty,)*) => {
        /// `struct ibv_qp_attr`.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct QpAttr {
            pub state: State,
            pub cur_state: State,
            pub migration: Migration,
            pub access: Access,
            $(pub $field: $type,)*
        }

        impl From<QpAttr> for sys::ibv_qp_attr {
            fn from(attr: QpAttr) -> Self {
                Self {
                    qp_state: attr.state.0,
                    cur_qp_state: attr.cur_state.0,
                    path_mig_state: attr.migration.0,
                    qp_access_flags: attr.access.bits(),
                    cap: Default::default(),
                    $($field: attr.$field.into(),)*
                }
            }
        }

        impl From<sys::ibv_qp_attr> for QpAttr {
            fn from(raw: sys::ibv_qp_attr) -> Self {
                Self {
                    state: State(raw.qp_state),
                    cur_state: State(raw.cur_qp_state),
                    migration: Migration(raw.path_mig_state),
                    access: Access::from_bits_retain(raw.qp_access_flags),
                    $($field: raw.$field.into(),)*
                }
            }
        }
    };
}

qp_attr! {
    path_mtu: u32,
    qkey: u32,
    rq_psn: u32,
    sq_psn: u32,
    dest_qp_num: u32,
    ah_attr: Path,
    alt_ah_attr: Path,
    pkey_index: u16,
    alt_pkey_index: u16,
    en_sqd_async_notify: u8,
    sq_draining: u8,
    max_rd_atomic: u8,
    max_dest_rd_atomic: u8,
    min_rnr_timer: u8,
    port_num: u8,
    timeout: u8,
    retry_cnt: u8,
    rnr_retry: u8,
    alt_port_num: u8,
    alt_timeout: u8,
    rate_limit: u32,
}

impl QpAttr {
    /// Attributes for connecting to `dest_qp_num` that suit most programs, with an MTU of 1024.
    pub fn towards(path: Path, dest_qp_num: u32) -> Self {
        Self {
            access: Access::REMOTE_WRITE | Access::REMOTE_READ,
            path_mtu: sys::IBV_MTU_1024,
            dest_qp_num,
            ah_attr: path,
            port_num: path.port,
            max_rd_atomic: 4,
            max_dest_rd_atomic: 4,
            min_rnr_timer: 12,
            timeout: 18,
            retry_cnt: 7,
            rnr_retry: 7,
            ..Self::default()
        }
    }

    /// These values, with `state` as the state to move to.
    pub fn to(self, state: State) -> Self {
        Self { state, ..self }
    }
}

impl Mask {
    /// The minimal mask for the transition to `state` on the way from RESET to RTS.
    pub fn required(kind: QpType, state: State) -> Self {
        let path = Self::AV | Self::PATH_MTU | Self::DEST_QPN | Self::RQ_PSN;
        let responder = Self::MAX_DEST_RD_ATOMIC | Self::MIN_RNR_TIMER;
        let requester = Self::MAX_QP_RD_ATOMIC | Self::RETRY_CNT | Self::RNR_RETRY;
        let attributes = match (state, kind) {
            (State::INIT, QpType::UD) => Self::PKEY_INDEX | Self::PORT | Self::QKEY,
            (State::INIT, _) => Self::PKEY_INDEX | Self::PORT | Self::ACCESS_FLAGS,
            (State::RTR, QpType::UC | QpType::XRC_SEND) => path,
            (State::RTR, QpType::RC | QpType::XRC_RECV) => path | responder,
            (State::RTS, QpType::UD | QpType::UC) => Self::SQ_PSN,
            (State::RTS, QpType::XRC_RECV) => Self::SQ_PSN | Self::TIMEOUT,
            (State::RTS, _) => Self::SQ_PSN | Self::TIMEOUT | requester,
            _ => Self::empty(),
        };
        Self::STATE | attributes
    }

    /// The attributes' names, without `IBV_QP_`.
    pub fn names(self) -> Vec<&'static str> {
        self.iter_names().map(|(name, _)| name).collect()
    }
}
