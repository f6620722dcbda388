// SPDX-License-Identifier: GPL-2.0

//! The device numbers these things as the kernel does, so the driver converts them by number.

use ferro_abi as device;
use kernel::prelude::*;

macro_rules! same_variants {
    ($($theirs:ty, $ours:ty: $($variant:ident $(= $other:ident)?)+;)*) => {
        $($(same_variants!(@one $theirs, $ours, $variant, $($other,)? $variant);)+)*
    };
    (@one $theirs:ty, $ours:ty, $variant:ident, $other:ident $(, $_:ident)?) => {
        static_assert!(<$theirs>::$variant as u32 == <$ours>::$other as u32);
    };
}

macro_rules! same_flags {
    ($($theirs:ty, $ours:ty: $($flag:ident)+;)*) => {
        $($(static_assert!(<$theirs>::$flag.0 as u64 == <$ours>::$flag.0 as u64);)+)*
    };
}

same_variants! {
    device::qp::QpType, rdma::qp::QpType: Smi Gsi Rc Uc Ud XrcInitiator XrcTarget;
    device::qp::QpState, rdma::qp::QpState: Reset Init Rtr Rts Sqd Sqe Error;
    device::port::PortState, rdma::port::PortState: Down Init Armed Active;
    device::completion::CompletionStatus, rdma::kernel_verbs::Status:
        Success LocalLength LocalQpOperation LocalProtection Flushed WindowBind BadResponse
        LocalAccess RemoteInvalidRequest RemoteAccess RemoteOperation RetryExceeded
        RnrRetryExceeded General;
    device::completion::CompletionOpcode, rdma::kernel_verbs::Opcode:
        Send Write Read CompareSwap FetchAdd LocalInvalidate Receive ReceiveWriteWithImmediate;
    device::event::EventKind, rdma::event::PortEvent:
        PortActive = Active PortError = Error LidChange PkeyChange SmChange ClientReregister
        GidChange;
    device::event::EventKind, rdma::event::QpEvent:
        QpFatal = Fatal QpRequestError = RequestError QpAccessError = AccessError
        CommunicationEstablished SendQueueDrained PathMigrated PathMigrationError LastWqeReached;
    device::event::EventKind, rdma::event::SrqEvent:
        SrqError = Error SrqLimitReached = LimitReached;
}

same_flags! {
    device::qp::QpMask, rdma::qp::QpMask:
        STATE CUR_STATE EN_SQD_ASYNC_NOTIFY ACCESS_FLAGS PKEY_INDEX PORT QKEY AV PATH_MTU TIMEOUT
        RETRY_CNT RNR_RETRY RQ_PSN MAX_QP_RD_ATOMIC ALT_PATH MIN_RNR_TIMER SQ_PSN
        MAX_DEST_RD_ATOMIC PATH_MIG_STATE CAP DEST_QPN RATE_LIMIT;
    device::memory::Access, rdma::mr::Access:
        LOCAL_WRITE REMOTE_WRITE REMOTE_READ REMOTE_ATOMIC MW_BIND ZERO_BASED FLUSH_GLOBAL
        RELAXED_ORDERING;
    device::work::SendFlags, rdma::kernel_verbs::SendFlags: FENCE SIGNALED SOLICITED INLINE;
}
