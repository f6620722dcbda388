// SPDX-License-Identifier: GPL-2.0

//! Work completions for consumers in the kernel.

use super::WorkId;
use crate::{bindings, event::QpEvents};
use core::marker::PhantomData;
use kernel::prelude::*;

c_enum! {
    /// How a work request ended.
    pub enum Status {
        Success = IB_WC_SUCCESS,
        LocalLength = IB_WC_LOC_LEN_ERR,
        LocalQpOperation = IB_WC_LOC_QP_OP_ERR,
        LocalProtection = IB_WC_LOC_PROT_ERR,
        Flushed = IB_WC_WR_FLUSH_ERR,
        WindowBind = IB_WC_MW_BIND_ERR,
        BadResponse = IB_WC_BAD_RESP_ERR,
        LocalAccess = IB_WC_LOC_ACCESS_ERR,
        RemoteInvalidRequest = IB_WC_REM_INV_REQ_ERR,
        RemoteAccess = IB_WC_REM_ACCESS_ERR,
        RemoteOperation = IB_WC_REM_OP_ERR,
        RetryExceeded = IB_WC_RETRY_EXC_ERR,
        RnrRetryExceeded = IB_WC_RNR_RETRY_EXC_ERR,
        RemoteAbort = IB_WC_REM_ABORT_ERR,
        Fatal = IB_WC_FATAL_ERR,
        ResponseTimeout = IB_WC_RESP_TIMEOUT_ERR,
        General = IB_WC_GENERAL_ERR,
    }
}

c_enum! {
    /// The operation that completed.
    pub enum Opcode {
        Send = IB_WC_SEND,
        Write = IB_WC_RDMA_WRITE,
        Read = IB_WC_RDMA_READ,
        CompareSwap = IB_WC_COMP_SWAP,
        FetchAdd = IB_WC_FETCH_ADD,
        LocalInvalidate = IB_WC_LOCAL_INV,
        Register = IB_WC_REG_MR,
        Receive = IB_WC_RECV,
        ReceiveWriteWithImmediate = IB_WC_RECV_RDMA_WITH_IMM,
    }
}

c_flags! {
    /// What a receive completion comes with.
    pub struct CompletionFlags(u32) {
        GRH = IB_WC_GRH,
        IMMEDIATE = IB_WC_WITH_IMM,
        INVALIDATED = IB_WC_WITH_INVALIDATE,
    }
}

c_fields! {
    /// The plain numbers of a completion.
    pub struct Details: ib_wc {
        vendor_err: u32,
        byte_len: u32,
        src_qp: u32,
        slid: u32,
        pkey_index: u16,
        sl: u8,
        dlid_path_bits: u8,
        port_num: u32,
    }
}

c_enum! {
    /// What a RoCEv2 datagram has in place of a GRH.
    pub enum IpVersion {
        V4 = RDMA_NETWORK_IPV4,
        V6 = RDMA_NETWORK_IPV6,
    }
}

/// How a RoCEv2 datagram arrived. The core needs this to answer it.
#[derive(Clone, Copy, Debug)]
pub struct RoceSource {
    /// The kind of header in the receive's first 40 bytes.
    pub ip_version: IpVersion,
    /// The VLAN id of the GID that it was sent to.
    pub vlan: Option<u16>,
}

/// The end of a work request.
#[derive(Clone, Copy, Debug)]
pub struct Completion {
    /// How it ended.
    pub status: Status,
    /// What it was.
    pub opcode: Opcode,
    /// Which of the other fields apply.
    pub flags: CompletionFlags,
    /// Immediate data, its bytes in the order of the wire, or the key that was invalidated.
    pub immediate_or_key: u32,
    /// For a datagram on RoCE.
    pub roce: Option<RoceSource>,
    /// Everything else.
    pub details: Details,
}

/// Which completion an armed CQ reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arm {
    /// The next one.
    Any,
    /// The next one that is solicited or failed.
    Solicited,
}

/// The array that a consumer polls into.
///
/// # Invariants
///
/// `array` has room for `room` entries during `'a`, and the first `count` are written.
pub struct Completions<'a> {
    array: *mut bindings::ib_wc,
    room: c_int,
    count: c_int,
    _array: PhantomData<&'a mut [bindings::ib_wc]>,
}

impl Completions<'_> {
    /// # Safety
    ///
    /// `array` has room for `room` entries for as long as the result is used.
    pub(super) unsafe fn new(array: *mut bindings::ib_wc, room: c_int) -> Self {
        Self {
            array,
            room,
            count: 0,
            _array: PhantomData,
        }
    }

    pub(super) fn count(&self) -> c_int {
        self.count
    }

    /// Whether the consumer wants no more.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.count >= self.room
    }

    /// Completes a request of `qp`. [`KernelVerbs`](super::KernelVerbs) says when that is allowed.
    ///
    /// # Errors
    ///
    /// `ENOSPC` if the array is full.
    pub fn push(&mut self, id: WorkId, qp: &QpEvents, completion: &Completion) -> Result {
        if self.is_full() {
            return Err(ENOSPC);
        }
        let mut raw = bindings::ib_wc {
            qp: qp.0.address(),
            status: completion.status as u32,
            opcode: completion.opcode as u32,
            wc_flags: completion.flags.0 as c_int,
            ..Default::default()
        };
        raw.__bindgen_anon_1.wr_id = id.0;
        raw.ex.imm_data = completion.immediate_or_key;
        completion.details.store(&mut raw);
        if let Some(RoceSource { ip_version, vlan }) = completion.roce {
            raw.wc_flags |= bindings::IB_WC_WITH_NETWORK_HDR_TYPE as c_int;
            raw.network_hdr_type = ip_version as u8;
            if let Some(vlan) = vlan {
                raw.wc_flags |= bindings::IB_WC_WITH_VLAN as c_int;
                raw.vlan_id = vlan;
            }
        }
        // SAFETY: By the invariant the array has room for this entry, since it is not full.
        unsafe { self.array.add(self.count as usize).write(raw) };
        self.count += 1;
        Ok(())
    }
}
