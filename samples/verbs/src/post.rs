// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Posting WRs, through `ibv_post_*` and through `ibv_wr_*`.

use crate::{
    error::check, sys, Binding, Data, Destination, Error, Mw, Op, Qp, QpType, RecvWr, Result,
    SendWr, Sge,
};
use std::{borrow::Cow, ffi::c_int, ptr};

/// Links `list` through the field that `next` selects, and passes it to `post`.
fn post_list<T>(
    verb: &'static str,
    list: &mut [T],
    next: fn(&mut T) -> &mut *mut T,
    post: impl FnOnce(*mut T, &mut *mut T) -> c_int,
) -> Result {
    if list.is_empty() {
        return Ok(());
    }
    let first = list.as_mut_ptr();
    for index in 1..list.len() {
        // SAFETY: Both elements are in `list`, which is borrowed exclusively.
        unsafe { *next(&mut *first.add(index - 1)) = first.add(index) };
    }
    let mut bad = ptr::null_mut();
    check(verb, post(first, &mut bad)).map_err(|mut error: Error| {
        error.bad_request = (0..list.len()).find(|&index| first.wrapping_add(index) == bad);
        error
    })
}

pub(crate) fn post_receives(
    verb: &'static str,
    requests: &[RecvWr],
    post: impl FnOnce(*mut sys::ibv_recv_wr, &mut *mut sys::ibv_recv_wr) -> c_int,
) -> Result {
    let raw = |request: &RecvWr| sys::ibv_recv_wr {
        wr_id: request.id,
        next: ptr::null_mut(),
        sg_list: request.sges.as_ptr().cast_mut(),
        num_sge: request.sges.len() as c_int,
    };
    let mut list: Vec<_> = requests.iter().map(raw).collect();
    post_list(verb, &mut list, |wr| &mut wr.next, post)
}

impl SendWr<'_> {
    fn sges(&self) -> Cow<'_, [Sge]> {
        let unregistered = |piece: &&[u8]| Sge {
            addr: piece.as_ptr() as u64,
            length: piece.len() as u32,
            lkey: 0,
        };
        match &self.data {
            Data::Registered(sges) => sges.into(),
            Data::Inline(pieces) => pieces.iter().map(unregistered).collect(),
        }
    }

    fn raw(&self, sges: &[Sge]) -> sys::ibv_send_wr {
        let mut wr = sys::ibv_send_wr {
            wr_id: self.id,
            sg_list: sges.as_ptr().cast_mut(),
            num_sge: sges.len() as c_int,
            opcode: self.op.codes().0,
            send_flags: self.flags.bits() & !sys::IBV_SEND_INLINE,
            ..Default::default()
        };
        if let Data::Inline(_) = self.data {
            wr.send_flags |= sys::IBV_SEND_INLINE;
        }
        match self.op {
            Op::SendImm(value) | Op::WriteImm(_, value) => {
                wr.__bindgen_anon_1.imm_data = value.to_be()
            }
            Op::SendInv(rkey) | Op::LocalInv(rkey) => wr.__bindgen_anon_1.invalidate_rkey = rkey,
            _ => {}
        }
        let mut atomic = |at: crate::Remote, compare_add, swap| {
            wr.wr.atomic.remote_addr = at.addr;
            wr.wr.atomic.rkey = at.rkey;
            wr.wr.atomic.compare_add = compare_add;
            wr.wr.atomic.swap = swap;
        };
        match self.op {
            Op::CompareSwap { at, compare, swap } => atomic(at, compare, swap),
            Op::FetchAdd(at, addend) => atomic(at, addend, 0),
            Op::Write(at) | Op::WriteImm(at, _) | Op::Read(at) => {
                wr.wr.rdma.remote_addr = at.addr;
                wr.wr.rdma.rkey = at.rkey;
            }
            Op::Bind { mw, rkey, binding } => {
                wr.__bindgen_anon_2.bind_mw.mw = mw.0.raw();
                wr.__bindgen_anon_2.bind_mw.rkey = rkey;
                wr.__bindgen_anon_2.bind_mw.bind_info = binding.into();
            }
            Op::AtomicWrite(..) | Op::Flush { .. } => panic!("ibv_post_send cannot express this"),
            Op::Send | Op::SendImm(_) | Op::SendInv(_) | Op::LocalInv(_) => {}
        }
        match &self.to {
            Destination::Connected => {}
            Destination::Srq(number) => wr.qp_type.xrc.remote_srqn = *number,
            Destination::Datagram { ah, qp_num, qkey } => {
                wr.wr.ud.ah = ah.0.raw();
                wr.wr.ud.remote_qpn = *qp_num;
                wr.wr.ud.remote_qkey = *qkey;
            }
        }
        wr
    }

    /// Adds this WR to the open batch of `qp`.
    ///
    /// # Safety
    ///
    /// `qp` is live, inside `ibv_wr_start`, and was made for this operation and destination.
    unsafe fn build(&self, qp: *mut sys::ibv_qp_ex) {
        // SAFETY: The batch is open, and the QP has the builder and setters for this WR. Every
        // pointer passed is borrowed from `self`, and the provider copies what it needs at once.
        unsafe {
            (*qp).wr_id = self.id;
            (*qp).wr_flags = self.flags.bits() & !sys::IBV_SEND_INLINE;
            match self.op {
                Op::Send => sys::ibv_wr_send(qp),
                Op::SendImm(value) => sys::ibv_wr_send_imm(qp, value.to_be()),
                Op::SendInv(rkey) => sys::ibv_wr_send_inv(qp, rkey),
                Op::Write(at) => sys::ibv_wr_rdma_write(qp, at.rkey, at.addr),
                Op::WriteImm(at, value) => {
                    sys::ibv_wr_rdma_write_imm(qp, at.rkey, at.addr, value.to_be())
                }
                Op::Read(at) => sys::ibv_wr_rdma_read(qp, at.rkey, at.addr),
                Op::CompareSwap { at, compare, swap } => {
                    sys::ibv_wr_atomic_cmp_swp(qp, at.rkey, at.addr, compare, swap)
                }
                Op::FetchAdd(at, addend) => {
                    sys::ibv_wr_atomic_fetch_add(qp, at.rkey, at.addr, addend)
                }
                Op::LocalInv(rkey) => sys::ibv_wr_local_inv(qp, rkey),
                Op::Bind { mw, rkey, binding } => {
                    sys::ibv_wr_bind_mw(qp, mw.0.raw(), rkey, &binding.into())
                }
                Op::AtomicWrite(at, ref value) => {
                    sys::ibv_wr_atomic_write(qp, at.rkey, at.addr, ptr::from_ref(value).cast())
                }
                Op::Flush {
                    at,
                    len,
                    whole_region,
                } => {
                    let level = match whole_region {
                        true => sys::IBV_FLUSH_MR,
                        false => sys::IBV_FLUSH_RANGE,
                    };
                    let kind = sys::IBV_FLUSH_GLOBAL as u8;
                    sys::ibv_wr_flush(qp, at.rkey, at.addr, len, kind, level as u8);
                }
            }
            match &self.to {
                Destination::Connected => {}
                Destination::Srq(number) => sys::ibv_wr_set_xrc_srqn(qp, *number),
                Destination::Datagram { ah, qp_num, qkey } => {
                    sys::ibv_wr_set_ud_addr(qp, ah.0.raw(), *qp_num, *qkey)
                }
            }
            if matches!(
                self.op,
                Op::LocalInv(_) | Op::Bind { .. } | Op::AtomicWrite(..) | Op::Flush { .. }
            ) {
                return;
            }
            let buffer = |piece: &&[u8]| sys::ibv_data_buf {
                addr: piece.as_ptr().cast_mut().cast(),
                length: piece.len(),
            };
            match &self.data {
                Data::Registered(sges) => match sges[..] {
                    [one] => sys::ibv_wr_set_sge(qp, one.lkey, one.addr, one.length),
                    _ => sys::ibv_wr_set_sge_list(qp, sges.len(), sges.as_ptr()),
                },
                Data::Inline(pieces) => match pieces.iter().map(buffer).collect::<Vec<_>>()[..] {
                    [one] => sys::ibv_wr_set_inline_data(qp, one.addr, one.length),
                    ref many => sys::ibv_wr_set_inline_data_list(qp, many.len(), many.as_ptr()),
                },
            }
        }
    }
}

impl Qp {
    /// A provider dereferences the AH of any WR on a UD QP, so the destination must fit the type.
    fn assert_destination_fits(&self, request: &SendWr<'_>) {
        let fits = match request.to {
            Destination::Connected => matches!(self.kind(), QpType::RC | QpType::UC),
            Destination::Srq(_) => self.kind() == QpType::XRC_SEND,
            Destination::Datagram { .. } => self.kind() == QpType::UD,
        };
        assert!(
            fits,
            "the destination does not suit a {:?} queue pair",
            self.kind()
        );
    }

    /// Posts `requests` in one `ibv_post_send`.
    ///
    /// # Panics
    ///
    /// If a destination does not suit the transport, or an operation needs `ibv_wr_*`.
    pub fn post_send(&self, requests: &[SendWr<'_>]) -> Result {
        requests
            .iter()
            .for_each(|request| self.assert_destination_fits(request));
        let sges: Vec<_> = requests.iter().map(SendWr::sges).collect();
        let mut list: Vec<_> = requests
            .iter()
            .zip(&sges)
            .map(|(request, sges)| request.raw(sges))
            .collect();
        let post = |first, bad: &mut _| {
            // SAFETY: The QP is live, and the SGEs, AHs and inline bytes outlive the call. The
            // device reaches only registered memory, which lends no references.
            unsafe { sys::ibv_post_send(self.handle.raw(), first, bad) }
        };
        post_list("ibv_post_send", &mut list, |wr| &mut wr.next, post)
    }

    /// Posts `requests` between `ibv_wr_start` and `ibv_wr_complete`.
    ///
    /// # Panics
    ///
    /// If a destination does not suit the transport, or an operation was not named at creation.
    pub fn post_batch(&self, requests: &[SendWr<'_>]) -> Result {
        let qp = self.start_batch(requests);
        // SAFETY: `start_batch` has just called `ibv_wr_start` on this QP.
        unsafe { call!(ibv_wr_complete(qp)) }
    }

    /// Builds `requests` as [`Self::post_batch`] does, then calls `ibv_wr_abort`.
    pub fn abort_batch(&self, requests: &[SendWr<'_>]) {
        let qp = self.start_batch(requests);
        // SAFETY: `start_batch` left a batch open, and nothing has ended it.
        unsafe { sys::ibv_wr_abort(qp) };
    }

    fn start_batch(&self, requests: &[SendWr<'_>]) -> *mut sys::ibv_qp_ex {
        for request in requests {
            self.assert_destination_fits(request);
            let needed = request.op.codes().1;
            assert!(self.send_ops.contains(needed), "not created for {needed:?}");
        }
        // SAFETY: The handle keeps the QP live, and a QP that is not extended gives null.
        let qp = unsafe { sys::ibv_qp_to_qp_ex(self.handle.raw()) };
        assert!(!qp.is_null(), "not an extended queue pair");
        // SAFETY: `qp` is live and extended, and each request was checked against it above.
        unsafe {
            sys::ibv_wr_start(qp);
            requests.iter().for_each(|request| request.build(qp));
        }
        qp
    }

    /// Posts a signalled bind of a type 1 MW, which changes its rkey.
    pub fn bind(&self, id: u64, mw: &Mw, binding: Binding<'_>) -> Result {
        let mut bind = sys::ibv_mw_bind {
            wr_id: id,
            send_flags: sys::IBV_SEND_SIGNALED,
            bind_info: binding.into(),
        };
        // SAFETY: `self`, `mw` and `binding` borrow the handles of the QP, the MW and the MR.
        unsafe { call!(ibv_bind_mw(self.handle.raw(), mw.0.raw(), &mut bind)) }
    }

    pub fn post_recv(&self, requests: &[RecvWr]) -> Result {
        post_receives("ibv_post_recv", requests, |first, bad| {
            // SAFETY: The handle keeps the QP live, and `post_receives` links a valid list.
            unsafe { sys::ibv_post_recv(self.handle.raw(), first, bad) }
        })
    }
}
