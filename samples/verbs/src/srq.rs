// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Shared receive queues.

use crate::{handle::Handle, post::post_receives, sys, Cq, Element, Pd, RecvWr, Result, Xrcd};

pub use sys::ibv_srq_attr as SrqAttr;

/// A shared receive queue.
#[derive(Clone)]
pub struct Srq(pub(crate) Handle<sys::ibv_srq>);

impl Pd {
    pub fn create_srq(&self, max_wr: u32, max_sge: u32) -> Result<Srq> {
        let mut init = sys::ibv_srq_init_attr {
            attr: SrqAttr {
                max_wr,
                max_sge,
                srq_limit: 0,
            },
            ..Default::default()
        };
        let pd = self.0.raw();
        // SAFETY: The PD is live, `init` is a local, and the new SRQ holds the PD.
        let srq = unsafe { adopt!(ibv_create_srq(pd, &mut init), sys::ibv_destroy_srq) }?;
        Ok(Srq(srq.with_parent(self)))
    }

    /// An SRQ that the XRC targets in `xrcd` deliver to, with completions on `cq`.
    pub fn create_xrc_srq(&self, xrcd: &Xrcd, cq: &Cq, max_wr: u32, max_sge: u32) -> Result<Srq> {
        let mut init = sys::ibv_srq_init_attr_ex {
            attr: SrqAttr {
                max_wr,
                max_sge,
                srq_limit: 0,
            },
            comp_mask: sys::IBV_SRQ_INIT_ATTR_TYPE
                | sys::IBV_SRQ_INIT_ATTR_PD
                | sys::IBV_SRQ_INIT_ATTR_XRCD
                | sys::IBV_SRQ_INIT_ATTR_CQ,
            srq_type: sys::IBV_SRQT_XRC,
            pd: self.0.raw(),
            xrcd: xrcd.handle.raw(),
            cq: cq.handle.raw(),
            ..Default::default()
        };
        let context = field!(self.0, context);
        // SAFETY: `init` points to the borrowed PD, XRCD and CQ, which the new SRQ then holds.
        let srq = unsafe { adopt!(ibv_create_srq_ex(context, &mut init), sys::ibv_destroy_srq) }?;
        Ok(Srq(srq.with_parent(self).with_parent(xrcd).with_parent(cq)))
    }
}

impl Srq {
    pub fn element(&self) -> Element {
        Element::Object(self.0.raw() as usize)
    }

    /// The SRQ number, by which XRC initiators address it.
    pub fn number(&self) -> Result<u32> {
        let mut number = 0;
        // SAFETY: The handle keeps the SRQ live, and the output is the local `number`.
        unsafe { call!(ibv_get_srq_num(self.0.raw(), &mut number)) }.map(|()| number)
    }

    pub fn query(&self) -> Result<SrqAttr> {
        let mut attr = SrqAttr::default();
        // SAFETY: The handle keeps the SRQ live, and the output is the local `attr`.
        unsafe { call!(ibv_query_srq(self.0.raw(), &mut attr)) }.map(|()| attr)
    }

    pub fn resize(&self, max_wr: u32) -> Result {
        let attr = SrqAttr {
            max_wr,
            ..SrqAttr::default()
        };
        self.modify(attr, sys::IBV_SRQ_MAX_WR)
    }

    /// Arms the SRQ limit: one event when fewer than `srq_limit` WRs are left.
    pub fn arm(&self, srq_limit: u32) -> Result {
        let attr = SrqAttr {
            srq_limit,
            ..SrqAttr::default()
        };
        self.modify(attr, sys::IBV_SRQ_LIMIT)
    }

    fn modify(&self, mut attr: SrqAttr, mask: u32) -> Result {
        // SAFETY: The handle keeps the SRQ live, and `attr` is our own copy for the verb to update.
        unsafe { call!(ibv_modify_srq(self.0.raw(), &mut attr, mask as i32)) }
    }

    pub fn post_recv(&self, requests: &[RecvWr]) -> Result {
        post_receives("ibv_post_srq_recv", requests, |first, bad| {
            // SAFETY: The handle keeps the SRQ live, and `post_receives` links a valid list.
            unsafe { sys::ibv_post_srq_recv(self.0.raw(), first, bad) }
        })
    }
}
