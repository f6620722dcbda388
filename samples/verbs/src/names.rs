// SPDX-License-Identifier: GPL-2.0 OR MIT

//! libibverbs' enumerations and flags, printable by name.

use crate::sys;
use std::fmt;

/// An enumeration that can also hold a value that libibverbs does not define.
macro_rules! values {
    ($(#[$doc:meta])* $type:ident { $($name:ident = $value:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
        pub struct $type(pub u32);

        impl $type {
            $(pub const $name: Self = Self(sys::$value);)*
        }

        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match *self {
                    $(Self::$name => f.write_str(stringify!($name)),)*
                    Self(other) => write!(f, "{}({other})", stringify!($type)),
                }
            }
        }
    };
}

macro_rules! flags {
    ($(#[$doc:meta])* $type:ident { $($name:ident = $value:ident,)* }) => {
        bitflags::bitflags! {
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            pub struct $type: u32 {
                $(const $name = sys::$value;)*
            }
        }
    };
}

values! {
    /// `enum ibv_qp_type`.
    QpType {
        RC = IBV_QPT_RC,
        UC = IBV_QPT_UC,
        UD = IBV_QPT_UD,
        XRC_SEND = IBV_QPT_XRC_SEND,
        XRC_RECV = IBV_QPT_XRC_RECV,
    }
}

values! {
    /// `enum ibv_qp_state`.
    State {
        RESET = IBV_QPS_RESET,
        INIT = IBV_QPS_INIT,
        RTR = IBV_QPS_RTR,
        RTS = IBV_QPS_RTS,
        SQD = IBV_QPS_SQD,
        SQE = IBV_QPS_SQE,
        ERR = IBV_QPS_ERR,
    }
}

values! {
    /// `enum ibv_mig_state`.
    Migration {
        MIGRATED = IBV_MIG_MIGRATED,
        REARM = IBV_MIG_REARM,
        ARMED = IBV_MIG_ARMED,
    }
}

values! {
    /// `enum ibv_port_state`.
    PortState {
        DOWN = IBV_PORT_DOWN,
        INIT = IBV_PORT_INIT,
        ARMED = IBV_PORT_ARMED,
        ACTIVE = IBV_PORT_ACTIVE,
    }
}

values! {
    /// `enum ibv_mw_type`.
    MwType {
        TYPE_1 = IBV_MW_TYPE_1,
        TYPE_2 = IBV_MW_TYPE_2,
    }
}

values! {
    /// `enum ibv_wc_status`.
    Status {
        SUCCESS = IBV_WC_SUCCESS,
        LOC_LEN_ERR = IBV_WC_LOC_LEN_ERR,
        LOC_QP_OP_ERR = IBV_WC_LOC_QP_OP_ERR,
        LOC_PROT_ERR = IBV_WC_LOC_PROT_ERR,
        WR_FLUSH_ERR = IBV_WC_WR_FLUSH_ERR,
        MW_BIND_ERR = IBV_WC_MW_BIND_ERR,
        BAD_RESP_ERR = IBV_WC_BAD_RESP_ERR,
        LOC_ACCESS_ERR = IBV_WC_LOC_ACCESS_ERR,
        REM_INV_REQ_ERR = IBV_WC_REM_INV_REQ_ERR,
        REM_ACCESS_ERR = IBV_WC_REM_ACCESS_ERR,
        REM_OP_ERR = IBV_WC_REM_OP_ERR,
        RETRY_EXC_ERR = IBV_WC_RETRY_EXC_ERR,
        RNR_RETRY_EXC_ERR = IBV_WC_RNR_RETRY_EXC_ERR,
        REM_ABORT_ERR = IBV_WC_REM_ABORT_ERR,
        FATAL_ERR = IBV_WC_FATAL_ERR,
        GENERAL_ERR = IBV_WC_GENERAL_ERR,
    }
}

values! {
    /// `enum ibv_wc_opcode`.
    Opcode {
        SEND = IBV_WC_SEND,
        RDMA_WRITE = IBV_WC_RDMA_WRITE,
        RDMA_READ = IBV_WC_RDMA_READ,
        COMP_SWAP = IBV_WC_COMP_SWAP,
        FETCH_ADD = IBV_WC_FETCH_ADD,
        BIND_MW = IBV_WC_BIND_MW,
        LOCAL_INV = IBV_WC_LOCAL_INV,
        FLUSH = IBV_WC_FLUSH,
        ATOMIC_WRITE = IBV_WC_ATOMIC_WRITE,
        RECV = IBV_WC_RECV,
        RECV_RDMA_WITH_IMM = IBV_WC_RECV_RDMA_WITH_IMM,
    }
}

values! {
    /// `enum ibv_event_type`.
    EventType {
        CQ_ERR = IBV_EVENT_CQ_ERR,
        QP_FATAL = IBV_EVENT_QP_FATAL,
        QP_REQ_ERR = IBV_EVENT_QP_REQ_ERR,
        QP_ACCESS_ERR = IBV_EVENT_QP_ACCESS_ERR,
        COMM_EST = IBV_EVENT_COMM_EST,
        SQ_DRAINED = IBV_EVENT_SQ_DRAINED,
        PATH_MIG = IBV_EVENT_PATH_MIG,
        PATH_MIG_ERR = IBV_EVENT_PATH_MIG_ERR,
        DEVICE_FATAL = IBV_EVENT_DEVICE_FATAL,
        PORT_ACTIVE = IBV_EVENT_PORT_ACTIVE,
        PORT_ERR = IBV_EVENT_PORT_ERR,
        LID_CHANGE = IBV_EVENT_LID_CHANGE,
        PKEY_CHANGE = IBV_EVENT_PKEY_CHANGE,
        SM_CHANGE = IBV_EVENT_SM_CHANGE,
        SRQ_ERR = IBV_EVENT_SRQ_ERR,
        SRQ_LIMIT_REACHED = IBV_EVENT_SRQ_LIMIT_REACHED,
        QP_LAST_WQE_REACHED = IBV_EVENT_QP_LAST_WQE_REACHED,
        CLIENT_REREGISTER = IBV_EVENT_CLIENT_REREGISTER,
        GID_CHANGE = IBV_EVENT_GID_CHANGE,
    }
}

values! {
    /// `enum rdma_cm_event_type`.
    CmEventType {
        ADDR_RESOLVED = RDMA_CM_EVENT_ADDR_RESOLVED,
        ADDR_ERROR = RDMA_CM_EVENT_ADDR_ERROR,
        ROUTE_RESOLVED = RDMA_CM_EVENT_ROUTE_RESOLVED,
        ROUTE_ERROR = RDMA_CM_EVENT_ROUTE_ERROR,
        CONNECT_REQUEST = RDMA_CM_EVENT_CONNECT_REQUEST,
        CONNECT_RESPONSE = RDMA_CM_EVENT_CONNECT_RESPONSE,
        CONNECT_ERROR = RDMA_CM_EVENT_CONNECT_ERROR,
        UNREACHABLE = RDMA_CM_EVENT_UNREACHABLE,
        REJECTED = RDMA_CM_EVENT_REJECTED,
        ESTABLISHED = RDMA_CM_EVENT_ESTABLISHED,
        DISCONNECTED = RDMA_CM_EVENT_DISCONNECTED,
        DEVICE_REMOVAL = RDMA_CM_EVENT_DEVICE_REMOVAL,
        ADDR_CHANGE = RDMA_CM_EVENT_ADDR_CHANGE,
        TIMEWAIT_EXIT = RDMA_CM_EVENT_TIMEWAIT_EXIT,
    }
}

flags! {
    /// `enum ibv_qp_attr_mask`.
    Mask {
        STATE = IBV_QP_STATE,
        CUR_STATE = IBV_QP_CUR_STATE,
        EN_SQD_ASYNC_NOTIFY = IBV_QP_EN_SQD_ASYNC_NOTIFY,
        ACCESS_FLAGS = IBV_QP_ACCESS_FLAGS,
        PKEY_INDEX = IBV_QP_PKEY_INDEX,
        PORT = IBV_QP_PORT,
        QKEY = IBV_QP_QKEY,
        AV = IBV_QP_AV,
        PATH_MTU = IBV_QP_PATH_MTU,
        TIMEOUT = IBV_QP_TIMEOUT,
        RETRY_CNT = IBV_QP_RETRY_CNT,
        RNR_RETRY = IBV_QP_RNR_RETRY,
        RQ_PSN = IBV_QP_RQ_PSN,
        MAX_QP_RD_ATOMIC = IBV_QP_MAX_QP_RD_ATOMIC,
        ALT_PATH = IBV_QP_ALT_PATH,
        MIN_RNR_TIMER = IBV_QP_MIN_RNR_TIMER,
        SQ_PSN = IBV_QP_SQ_PSN,
        MAX_DEST_RD_ATOMIC = IBV_QP_MAX_DEST_RD_ATOMIC,
        PATH_MIG_STATE = IBV_QP_PATH_MIG_STATE,
        CAP = IBV_QP_CAP,
        DEST_QPN = IBV_QP_DEST_QPN,
        RATE_LIMIT = IBV_QP_RATE_LIMIT,
    }
}

flags! {
    /// `enum ibv_access_flags`.
    Access {
        LOCAL_WRITE = IBV_ACCESS_LOCAL_WRITE,
        REMOTE_WRITE = IBV_ACCESS_REMOTE_WRITE,
        REMOTE_READ = IBV_ACCESS_REMOTE_READ,
        REMOTE_ATOMIC = IBV_ACCESS_REMOTE_ATOMIC,
        MW_BIND = IBV_ACCESS_MW_BIND,
        ZERO_BASED = IBV_ACCESS_ZERO_BASED,
        ON_DEMAND = IBV_ACCESS_ON_DEMAND,
        FLUSH_GLOBAL = IBV_ACCESS_FLUSH_GLOBAL,
        FLUSH_PERSISTENT = IBV_ACCESS_FLUSH_PERSISTENT,
        RELAXED_ORDERING = IBV_ACCESS_RELAXED_ORDERING,
    }
}

flags! {
    /// `enum ibv_send_flags`.
    SendFlags {
        FENCE = IBV_SEND_FENCE,
        SIGNALED = IBV_SEND_SIGNALED,
        SOLICITED = IBV_SEND_SOLICITED,
    }
}

flags! {
    /// `enum ibv_qp_create_send_ops_flags`.
    SendOps {
        RDMA_WRITE = IBV_QP_EX_WITH_RDMA_WRITE,
        RDMA_WRITE_WITH_IMM = IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM,
        SEND = IBV_QP_EX_WITH_SEND,
        SEND_WITH_IMM = IBV_QP_EX_WITH_SEND_WITH_IMM,
        RDMA_READ = IBV_QP_EX_WITH_RDMA_READ,
        ATOMIC_CMP_AND_SWP = IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP,
        ATOMIC_FETCH_AND_ADD = IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD,
        LOCAL_INV = IBV_QP_EX_WITH_LOCAL_INV,
        BIND_MW = IBV_QP_EX_WITH_BIND_MW,
        SEND_WITH_INV = IBV_QP_EX_WITH_SEND_WITH_INV,
        TSO = IBV_QP_EX_WITH_TSO,
        FLUSH = IBV_QP_EX_WITH_FLUSH,
        ATOMIC_WRITE = IBV_QP_EX_WITH_ATOMIC_WRITE,
    }
}

flags! {
    /// `enum ibv_device_cap_flags`.
    DeviceCaps {
        BAD_PKEY_CNTR = IBV_DEVICE_BAD_PKEY_CNTR,
        BAD_QKEY_CNTR = IBV_DEVICE_BAD_QKEY_CNTR,
        AUTO_PATH_MIG = IBV_DEVICE_AUTO_PATH_MIG,
        CHANGE_PHY_PORT = IBV_DEVICE_CHANGE_PHY_PORT,
        CURR_QP_STATE_MOD = IBV_DEVICE_CURR_QP_STATE_MOD,
        PORT_ACTIVE_EVENT = IBV_DEVICE_PORT_ACTIVE_EVENT,
        SYS_IMAGE_GUID = IBV_DEVICE_SYS_IMAGE_GUID,
        RC_RNR_NAK_GEN = IBV_DEVICE_RC_RNR_NAK_GEN,
        SRQ_RESIZE = IBV_DEVICE_SRQ_RESIZE,
        MEM_WINDOW = IBV_DEVICE_MEM_WINDOW,
        XRC = IBV_DEVICE_XRC,
        MEM_MGT_EXTENSIONS = IBV_DEVICE_MEM_MGT_EXTENSIONS,
        MEM_WINDOW_TYPE_2A = IBV_DEVICE_MEM_WINDOW_TYPE_2A,
        MEM_WINDOW_TYPE_2B = IBV_DEVICE_MEM_WINDOW_TYPE_2B,
    }
}
