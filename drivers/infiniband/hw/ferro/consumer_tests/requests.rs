// SPDX-License-Identifier: GPL-2.0

//! Connecting the test's QPs, and building their requests.

use super::consumer::{eventually, Owned, Qp, Rig, PORT, QKEY};
use kernel::prelude::*;
use rdma_sys as c;

const REMOTE_RIGHTS: u32 =
    c::IB_ACCESS_REMOTE_READ | c::IB_ACCESS_REMOTE_WRITE | c::IB_ACCESS_REMOTE_ATOMIC;

/// Takes an RC QP from reset to RTS.
pub(super) fn connect(rig: &Rig, qp: &Qp, peer: &Qp) -> Result {
    let mut attributes = c::ib_qp_attr {
        port_num: PORT,
        qp_access_flags: REMOTE_RIGHTS as c_int,
        ah_attr: rig.loopback()?,
        path_mtu: c::IB_MTU_256,
        dest_qp_num: peer.number(),
        max_dest_rd_atomic: 1,
        max_rd_atomic: 1,
        min_rnr_timer: 12,
        timeout: 18,
        retry_cnt: 7,
        rnr_retry: 7,
        ..Default::default()
    };
    let receiving = c::IB_QP_AV
        | c::IB_QP_PATH_MTU
        | c::IB_QP_DEST_QPN
        | c::IB_QP_RQ_PSN
        | c::IB_QP_MAX_DEST_RD_ATOMIC
        | c::IB_QP_MIN_RNR_TIMER;
    let sending = c::IB_QP_SQ_PSN
        | c::IB_QP_TIMEOUT
        | c::IB_QP_RETRY_CNT
        | c::IB_QP_RNR_RETRY
        | c::IB_QP_MAX_QP_RD_ATOMIC;
    qp.modify(
        c::IB_QPS_INIT,
        c::IB_QP_PKEY_INDEX | c::IB_QP_PORT | c::IB_QP_ACCESS_FLAGS,
        &mut attributes,
    )?;
    qp.modify(c::IB_QPS_RTR, receiving, &mut attributes)?;
    qp.modify(c::IB_QPS_RTS, sending, &mut attributes)
}

/// Two connected RC QPs on the rig's polled CQ. The second may have an SRQ.
pub(super) fn pair(rig: &Rig, srq: Option<&Owned<c::ib_srq>>) -> Result<(Qp, Qp)> {
    let (first, second) = (
        rig.qp(c::IB_QPT_RC, &rig.cq, None)?,
        rig.qp(c::IB_QPT_RC, &rig.cq, srq)?,
    );
    connect(rig, &first, &second)?;
    connect(rig, &second, &first)?;
    Ok((first, second))
}

/// A UD QP in RTS.
pub(super) fn datagram_qp(rig: &Rig, cq: &Owned<c::ib_cq>) -> Result<Qp> {
    let qp = rig.qp(c::IB_QPT_UD, cq, None)?;
    let mut attributes = c::ib_qp_attr {
        port_num: PORT,
        qkey: QKEY,
        ..Default::default()
    };
    qp.modify(
        c::IB_QPS_INIT,
        c::IB_QP_PKEY_INDEX | c::IB_QP_PORT | c::IB_QP_QKEY,
        &mut attributes,
    )?;
    qp.modify(c::IB_QPS_RTR, 0, &mut attributes)?;
    qp.modify(c::IB_QPS_RTS, c::IB_QP_SQ_PSN, &mut attributes)?;
    Ok(qp)
}

/// What a request does, with its operands.
#[derive(Clone, Copy)]
pub(super) enum Request<'a> {
    Send,
    SendInline(&'a [u8]),
    SendInvalidating(u32),
    SendTo(&'a Owned<c::ib_ah>, &'a Qp),
    Write(u64, u32),
    Read(u64, u32),
    FetchAdd(u64, u32, u64),
    Register(&'a Owned<c::ib_mr>, u32),
    Invalidate(u32),
}

pub(super) fn post(
    qp: &Qp,
    request: Request<'_>,
    id: u64,
    signaled: bool,
    sges: &[c::ib_sge],
) -> Result {
    let head = |opcode, key| {
        let mut wr = c::ib_send_wr {
            opcode,
            send_flags: if signaled { c::IB_SEND_SIGNALED } else { 0 },
            sg_list: sges.as_ptr().cast_mut(),
            num_sge: sges.len() as c_int,
            ..Default::default()
        };
        (wr.__bindgen_anon_1.wr_id, wr.ex.invalidate_rkey) = (id, key);
        wr
    };
    macro_rules! post {
        ($request:expr) => {{
            let request = $request;
            // SAFETY: Each use below passes the structure of its opcode, whose pointers are to
            // things that this function borrows.
            unsafe { qp.post_send((&raw const request).cast()) }
        }};
    }
    match request {
        Request::Send => post!(head(c::IB_WR_SEND, 0)),
        Request::SendInline(data) => {
            let mut sge = c::ib_sge {
                addr: data.as_ptr() as u64,
                length: data.len() as u32,
                lkey: 0,
            };
            let wr = head(c::IB_WR_SEND, 0);
            post!(c::ib_send_wr {
                sg_list: &mut sge,
                num_sge: 1,
                send_flags: wr.send_flags | c::IB_SEND_INLINE,
                ..wr
            })
        }
        Request::SendInvalidating(key) => post!(head(c::IB_WR_SEND_WITH_INV, key)),
        Request::SendTo(address, peer) => post!(c::ib_ud_wr {
            wr: head(c::IB_WR_SEND, 0),
            ah: address.0,
            remote_qpn: peer.number(),
            remote_qkey: QKEY,
            ..Default::default()
        }),
        Request::Write(remote_addr, rkey) => post!(c::ib_rdma_wr {
            wr: head(c::IB_WR_RDMA_WRITE, 0),
            remote_addr,
            rkey
        }),
        Request::Read(remote_addr, rkey) => post!(c::ib_rdma_wr {
            wr: head(c::IB_WR_RDMA_READ, 0),
            remote_addr,
            rkey
        }),
        Request::FetchAdd(remote_addr, rkey, compare_add) => post!(c::ib_atomic_wr {
            wr: head(c::IB_WR_ATOMIC_FETCH_AND_ADD, 0),
            remote_addr,
            rkey,
            compare_add,
            ..Default::default()
        }),
        Request::Register(region, key) => post!(c::ib_reg_wr {
            wr: head(c::IB_WR_REG_MR, 0),
            mr: region.0,
            key,
            access: (REMOTE_RIGHTS | c::IB_ACCESS_LOCAL_WRITE) as c_int
        }),
        Request::Invalidate(key) => post!(head(c::IB_WR_LOCAL_INV, key)),
    }
}

/// The parts of a completion that the tests look at.
#[derive(Debug, PartialEq)]
pub(super) struct Outcome {
    pub(super) id: u64,
    pub(super) status: c::ib_wc_status,
    pub(super) opcode: c::ib_wc_opcode,
    pub(super) bytes: u32,
    pub(super) qp: *mut c::ib_qp,
    pub(super) source_qpn: u32,
    pub(super) invalidated: Option<u32>,
}

pub(super) fn next_outcome(rig: &Rig) -> Result<Outcome> {
    let raw = eventually(|| rig.poll())?;
    // SAFETY: Both unions hold only integers, and the completion was initialized.
    let (id, key) = unsafe { (raw.__bindgen_anon_1.wr_id, raw.ex.invalidate_rkey) };
    let invalidated = (raw.wc_flags as u32 & c::IB_WC_WITH_INVALIDATE != 0).then_some(key);
    Ok(Outcome {
        id,
        status: raw.status,
        opcode: raw.opcode,
        bytes: raw.byte_len,
        qp: raw.qp,
        source_qpn: raw.src_qp,
        invalidated,
    })
}

/// Posts a signalled request, and returns the status and opcode of its completion.
pub(super) fn perform(
    rig: &Rig,
    qp: &Qp,
    request: Request<'_>,
    sges: &[c::ib_sge],
) -> Result<(u32, u32)> {
    const ID: u64 = 0xfeed_0000_0000_0001;
    post(qp, request, ID, true, sges)?;
    let outcome = next_outcome(rig)?;
    (outcome.id == ID && outcome.qp == qp.0 .0)
        .then_some((outcome.status, outcome.opcode))
        .ok_or(EPROTO)
}

/// A mapped region's first address, and a key for it with a new tag.
pub(super) fn address_and_key(region: &Owned<c::ib_mr>, tag: u8) -> (u64, u32) {
    // SAFETY: The region is alive.
    unsafe { ((*region.0).iova, (*region.0).rkey & !0xff | u32::from(tag)) }
}
