// SPDX-License-Identifier: GPL-2.0

//! The attributes of a queue pair.

use crate::{ah::AddressVector, bindings};

c_enum! {
    /// The transport service of a QP.
    pub enum QpType {
        Smi = IB_QPT_SMI,
        Gsi = IB_QPT_GSI,
        Rc = IB_QPT_RC,
        Uc = IB_QPT_UC,
        Ud = IB_QPT_UD,
        XrcInitiator = IB_QPT_XRC_INI,
        XrcTarget = IB_QPT_XRC_TGT,
    }
}

c_enum! {
    /// The state of a QP.
    pub enum QpState {
        Reset = IB_QPS_RESET,
        Init = IB_QPS_INIT,
        Rtr = IB_QPS_RTR,
        Rts = IB_QPS_RTS,
        Sqd = IB_QPS_SQD,
        Sqe = IB_QPS_SQE,
        Error = IB_QPS_ERR,
    }
}

c_flags! {
    /// The attributes that a modification sets.
    pub struct QpMask(u32) {
        STATE = IB_QP_STATE,
        CUR_STATE = IB_QP_CUR_STATE,
        EN_SQD_ASYNC_NOTIFY = IB_QP_EN_SQD_ASYNC_NOTIFY,
        ACCESS_FLAGS = IB_QP_ACCESS_FLAGS,
        PKEY_INDEX = IB_QP_PKEY_INDEX,
        PORT = IB_QP_PORT,
        QKEY = IB_QP_QKEY,
        AV = IB_QP_AV,
        PATH_MTU = IB_QP_PATH_MTU,
        TIMEOUT = IB_QP_TIMEOUT,
        RETRY_CNT = IB_QP_RETRY_CNT,
        RNR_RETRY = IB_QP_RNR_RETRY,
        RQ_PSN = IB_QP_RQ_PSN,
        MAX_QP_RD_ATOMIC = IB_QP_MAX_QP_RD_ATOMIC,
        ALT_PATH = IB_QP_ALT_PATH,
        MIN_RNR_TIMER = IB_QP_MIN_RNR_TIMER,
        SQ_PSN = IB_QP_SQ_PSN,
        MAX_DEST_RD_ATOMIC = IB_QP_MAX_DEST_RD_ATOMIC,
        PATH_MIG_STATE = IB_QP_PATH_MIG_STATE,
        CAP = IB_QP_CAP,
        DEST_QPN = IB_QP_DEST_QPN,
        RATE_LIMIT = IB_QP_RATE_LIMIT,
    }
}

c_fields! {
    /// What a QP's queues hold.
    pub struct Capacity: ib_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }
}

/// Declares [`Settings`], each field with the bit of the mask that says it is set.
macro_rules! settings {
    ($($field:ident: $type:ty = $bit:ident,)*) => {
        c_fields! {
            /// The plain numbers among a QP's attributes, coded as in the verbs. In a modification
            /// any of them may be out of range.
            pub struct Settings: ib_qp_attr {
                sq_draining: u8,
                $($field: $type,)*
            }
        }

        impl Settings {
            /// # Safety
            ///
            /// The fields of `raw` that `mask` names are initialized.
            unsafe fn load_masked(raw: *const bindings::ib_qp_attr, mask: QpMask) -> Self {
                let mut this = Self::default();
                $(if mask.contains(QpMask::$bit) {
                    // SAFETY: The caller vouches for the fields that the mask names.
                    this.$field = unsafe { (*raw).$field };
                })*
                this
            }
        }
    };
}

settings! {
    qp_state: u32 = STATE,
    cur_qp_state: u32 = CUR_STATE,
    en_sqd_async_notify: u8 = EN_SQD_ASYNC_NOTIFY,
    qp_access_flags: i32 = ACCESS_FLAGS,
    pkey_index: u16 = PKEY_INDEX,
    port_num: u32 = PORT,
    qkey: u32 = QKEY,
    path_mtu: u32 = PATH_MTU,
    timeout: u8 = TIMEOUT,
    retry_cnt: u8 = RETRY_CNT,
    rnr_retry: u8 = RNR_RETRY,
    rq_psn: u32 = RQ_PSN,
    max_rd_atomic: u8 = MAX_QP_RD_ATOMIC,
    alt_port_num: u32 = ALT_PATH,
    alt_pkey_index: u16 = ALT_PATH,
    alt_timeout: u8 = ALT_PATH,
    min_rnr_timer: u8 = MIN_RNR_TIMER,
    sq_psn: u32 = SQ_PSN,
    max_dest_rd_atomic: u8 = MAX_DEST_RD_ATOMIC,
    path_mig_state: u32 = PATH_MIG_STATE,
    dest_qp_num: u32 = DEST_QPN,
    rate_limit: u32 = RATE_LIMIT,
}

/// What modifying a QP sets and querying it returns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QpAttributes {
    /// The primary path.
    pub path: AddressVector,
    /// The path to migrate to.
    pub alternate_path: AddressVector,
    /// Everything else.
    pub settings: Settings,
}

impl QpAttributes {
    /// Copies the attributes that `mask` names. Callers in the kernel leave the others unset.
    ///
    /// # Safety
    ///
    /// The fields of `raw` that `mask` names are initialized.
    pub(super) unsafe fn load(raw: *const bindings::ib_qp_attr, mask: QpMask) -> Self {
        // SAFETY: The caller vouches for the fields that the mask names.
        unsafe {
            let path = |bit, raw: *const bindings::rdma_ah_attr| match mask.contains(bit) {
                true => AddressVector::load(&*raw),
                false => AddressVector::default(),
            };
            Self {
                path: path(QpMask::AV, &raw const (*raw).ah_attr),
                alternate_path: path(QpMask::ALT_PATH, &raw const (*raw).alt_ah_attr),
                settings: Settings::load_masked(raw, mask),
            }
        }
    }

    pub(super) fn to_raw(self, capacity: Capacity) -> bindings::ib_qp_attr {
        let mut raw = bindings::ib_qp_attr {
            ah_attr: self.path.to_raw(),
            alt_ah_attr: self.alternate_path.to_raw(),
            ..Default::default()
        };
        self.settings.store(&mut raw);
        capacity.store(&mut raw.cap);
        raw
    }
}
