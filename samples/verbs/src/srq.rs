// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Shared receive queues.

use crate::{
    error::check,
    handle::{field, Handle},
    post::post_receives,
    sys, Cq, Element, Pd, RecvWr, Result, Xrcd,
};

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
        // SAFETY: The domain is live and the queue is new.
        let srq = unsafe {
            Handle::adopt(
                "ibv_create_srq",
                sys::ibv_create_srq(self.0.raw(), &mut init),
                sys::ibv_destroy_srq,
            )
        }?;
        Ok(Srq(srq.keeping(self)))
    }

    /// A queue that the targets in `xrcd` deliver to, with completions on `cq`.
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
        // SAFETY: The context and all that `init` points to are live, and the queue is new.
        let srq = unsafe {
            Handle::adopt(
                "ibv_create_srq_ex",
                sys::ibv_create_srq_ex(context, &mut init),
                sys::ibv_destroy_srq,
            )
        }?;
        Ok(Srq(srq.keeping(self).keeping(xrcd).keeping(cq)))
    }
}

impl Srq {
    pub fn element(&self) -> Element {
        Element::Object(self.0.raw() as usize)
    }

    /// The number by which XRC initiators name this queue.
    pub fn number(&self) -> Result<u32> {
        let mut number = 0;
        // SAFETY: The queue is live and `number` is writable.
        check("ibv_get_srq_num", unsafe {
            sys::ibv_get_srq_num(self.0.raw(), &mut number)
        })
        .map(|()| number)
    }

    pub fn query(&self) -> Result<SrqAttr> {
        let mut attr = SrqAttr::default();
        // SAFETY: The queue is live and `attr` is writable.
        check("ibv_query_srq", unsafe {
            sys::ibv_query_srq(self.0.raw(), &mut attr)
        })
        .map(|()| attr)
    }

    pub fn resize(&self, max_wr: u32) -> Result {
        self.modify(
            SrqAttr {
                max_wr,
                ..SrqAttr::default()
            },
            sys::IBV_SRQ_MAX_WR,
        )
    }

    /// Asks for one event when fewer than `srq_limit` receives are left.
    pub fn arm(&self, srq_limit: u32) -> Result {
        self.modify(
            SrqAttr {
                srq_limit,
                ..SrqAttr::default()
            },
            sys::IBV_SRQ_LIMIT,
        )
    }

    fn modify(&self, mut attr: SrqAttr, mask: u32) -> Result {
        // SAFETY: The queue is live and `attr` is writable.
        check("ibv_modify_srq", unsafe {
            sys::ibv_modify_srq(self.0.raw(), &mut attr, mask as i32)
        })
    }

    pub fn post_recv(&self, requests: &[RecvWr]) -> Result {
        post_receives("ibv_post_srq_recv", requests, |first, bad| {
            // SAFETY: The queue is live, and `post_receives` passes a valid list.
            unsafe { sys::ibv_post_srq_recv(self.0.raw(), first, bad) }
        })
    }
}
